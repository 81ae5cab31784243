"""The porting page lists every name that the translations cover."""

import pytest
from jobs import ROOT

from mpipar.compat import mindspore as ms
from mpipar.compat import paddle

pytestmark = pytest.mark.quick

MODULES = [ms, ms.nn, ms.ops, ms.communication, paddle, paddle.nn, paddle.nn.functional, paddle.distributed]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_each_name_exists_and_is_listed(module):
    page = (ROOT / "docs/porting.md").read_text()
    assert [name for name in module.__all__ if not hasattr(module, name) or f"`{name}`" not in page] == []
