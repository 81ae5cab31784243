"""Paddle's page lists every name that the translation covers, and each of its modules can be imported."""

import importlib

import pytest
from jobs import ROOT

pytestmark = pytest.mark.quick

PATHS = "amp distributed distributed.auto_parallel.api distributed.fleet.utils incubate.nn.functional io nn"
PATHS += " nn.functional nn.functional.flash_attention nn.initializer nn.loss optimizer optimizer.lr regularizer"


@pytest.mark.parametrize("path", ["paddle", *(f"paddle.{path}" for path in PATHS.split())])
def test_each_name_exists_and_is_listed(path):
    page, module = (ROOT / "docs/paddle.md").read_text(), importlib.import_module(f"mpipar.compat.{path}")
    assert [name for name in module.__all__ if not hasattr(module, name) or f"`{name}`" not in page] == []
