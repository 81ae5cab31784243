"""MindSpore's page lists every name that the translation covers, and every knob that it ignores."""

import pytest
from jobs import ROOT

from mpipar.compat import mindspore as ms
from mpipar.compat.mindspore._settings import TUNING

pytestmark = pytest.mark.quick

MODULES = [ms, ms.nn, ms.ops, ms.communication]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_each_name_exists_and_is_listed(module):
    page = (ROOT / "docs/mindspore.md").read_text()
    assert [name for name in module.__all__ if not hasattr(module, name) or f"`{name}`" not in page] == []


def test_each_ignored_knob_is_listed():
    page = (ROOT / "docs/mindspore.md").read_text()
    assert [name for knobs in TUNING.values() for name in knobs if f"`{name}`" not in page] == []
