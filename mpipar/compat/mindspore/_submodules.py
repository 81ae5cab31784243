"""MindSpore's import paths. Each is a module that shows the names of one of the flat ones."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from mpipar.compat._foreign import refuse

ROOT = __name__.rpartition(".")[0]

PATHS = {
    "": "amp common dataset parallel train",
    "common": "api dtype initializer jit_config lazy_inline parameter seed tensor",
    "communication": "_comm_helper management",
    "nn": "cell learning_rate_schedule metrics",
    "nn.layer": "activation basic container conv embedding normalization pooling",
    "nn.loss": "loss",
    "nn.optim": "ada_grad adafactor adam ftrl lamb lars lazyadam momentum optimizer sgd",
    "nn.wrap": "cell_wrapper loss_scale",
    "ops": "composite functional primitive",
    "ops.operations": "array_ops comm_ops math_ops nn_ops",
    "parallel": "_auto_parallel_context _cost_model_context _utils algo_parameter_config",
    "train": "amp callback loss_scale_manager metrics model",
}
"""Packages, and the modules in them."""


class Importable:
    """A name that is not covered, but which programs often import without using it. Any use is refused."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse."""
        refuse(self._what)

    def __getattr__(self, name: str) -> NoReturn:
        refuse(object.__getattribute__(self, "_what"))


class _View(ModuleType):
    """Shows the names of `flat`. A call goes to the function of its own name, which it hides in its package."""

    def __init__(self, name: str, flat: ModuleType) -> None:
        super().__init__(name)
        self._flat, self.__path__, self.__all__ = flat, [], flat.__all__

    def __getattr__(self, name: str) -> Any:
        is_internal = self.__name__.rpartition(".")[2].startswith("_") and not name.startswith("__")
        if is_internal and not hasattr(self._flat, name):
            return Importable(f"mindspore{self.__name__.removeprefix(ROOT)}.{name}")
        return getattr(self._flat, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function := getattr(self._flat, self.__name__.rpartition(".")[2]), ModuleType):
            raise TypeError(f"{self.__name__} is a module, and cannot be called")
        return function(*args, **kwargs)


def _module(path: str) -> ModuleType:
    """The module at `path`. If there is none, a view of the nearest real one around it."""
    name = f"{ROOT}.{path}".rstrip(".")
    if name not in sys.modules:
        outer, _, last = path.rpartition(".")
        parent = _module(outer)
        sys.modules[name] = vars(parent)[last] = _View(name, vars(parent).get("_flat", parent))
    return sys.modules[name]


class _Aliases(MetaPathFinder, Loader):
    """Once `sys.modules["mindspore"]` is this package, `mindspore.a.b` is its `a.b`."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        is_ours = top == "mindspore" and sys.modules.get(top) is sys.modules[ROOT] and f"{ROOT}.{rest}" in sys.modules
        return ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[f"{ROOT}.{module.__name__.partition('.')[2]}"]


def install() -> None:
    """Make the modules of `PATHS`."""
    sys.modules[f"{ROOT}.common.dtype"] = vars(_module("common"))["dtype"] = _module("dtype")
    for package, modules in PATHS.items():
        vars(_module(package)).setdefault("__path__", [])
        for module in modules.split():
            _module(f"{package}.{module}".lstrip("."))
    _module("_c_expression")
    sys.meta_path.insert(0, _Aliases())
