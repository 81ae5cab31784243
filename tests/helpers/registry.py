"""The registry of primitives, with those too that mpipar imports only when they are first used."""

import importlib
import pkgutil

from mpipar import _primitives
from mpipar._ir.primitive import PRIMITIVES

for module in pkgutil.walk_packages(_primitives.__path__, f"{_primitives.__name__}."):
    importlib.import_module(module.name)

ALL_PRIMITIVES = dict(sorted(PRIMITIVES.items()))
