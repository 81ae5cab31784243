"""Paddle's further import paths, whose few names are all defined elsewhere."""

import sys
from types import ModuleType
from typing import Any

from mpipar.compat._foreign import uncovered


def module(path: str, /, **names: Any) -> Any:
    """A module of `names`, which can be imported as `path` below `paddle`."""
    made = ModuleType(f"{__package__}.{path}", f"`paddle.{path}`.")
    vars(made).update(names, __all__=sorted(names), __path__=[], __getattr__=uncovered(f"paddle.{path}"))
    sys.modules[made.__name__] = made
    return made
