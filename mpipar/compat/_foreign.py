"""What both translations share: tensors that keep their class, and the error for a name that is not covered."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any, NoReturn

import mpipar as mp

FLOATS = (mp.float16, mp.bfloat16, mp.float32, mp.float64)

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHER_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem")
_SPECIAL_METHODS = {f"__{name}__" for name in (*_ARITHMETIC, *(f"r{n}" for n in _ARITHMETIC), *_OTHER_OPERATORS)}


class NotCoveredError(mp.Error, AttributeError):
    """A name or an option of the other framework has no translation."""


def refuse(what: str) -> NoReturn:
    """Raise the error for `what`."""
    raise NotCoveredError(f"mpipar.compat does not cover {what}; docs/porting.md lists what it does")


def uncovered(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the translation of `module`."""
    return lambda name: refuse(f"{module}.{name}")


def require(option: str, value: Any, *covered: Any) -> None:
    """Refuse the values of an option that would otherwise be ignored."""
    if value not in covered:
        refuse(f"{option}={value!r}, only {' or '.join(map(repr, covered))}")


def parameter_groups(parameters: Iterable[Any], *covered: str) -> list[dict[str, Any]]:
    """An optimizer's parameters as dicts with a list `params`. Settings other than the `covered` ones are refused."""
    given: list[Any] = [parameters] if isinstance(parameters, mp.Tensor) else list(parameters)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    for key in {key for group in groups for key in group} - {"params", *covered}:
        refuse(f"{key!r} in a group of parameters")
    return [g | {"params": [g["params"]] if isinstance(g["params"], mp.Tensor) else list(g["params"])} for g in groups]


@cache
def use_device(kind: str) -> None:
    """Warn, once and on one rank, that a kind of device is not there."""
    if kind.lower() != "cpu" and mp.rank() == 0:
        warnings.warn(f"there is no {kind} back end; running on the CPU", RuntimeWarning, stacklevel=3)


def retyped(kind: type, result: Any) -> Any:
    """`result`, with each plain Tensor in it as a `kind` that has the same value and gradients."""
    if type(result) is mp.Tensor:
        result = mp.astype(result, result.dtype)  # a handle that nobody else has
        result.__class__ = kind
    elif type(result) in (tuple, list):
        return type(result)(retyped(kind, member) for member in result)
    return result


def returning(kind: type, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but its tensors come back as `kind`."""

    @wraps(function, updated=())
    def translated(*args: Any, **kwargs: Any) -> Any:
        return retyped(kind, function(*args, **kwargs))

    return translated


def keep_class(kind: type[mp.Tensor], foreign_name: str) -> None:
    """Make the methods that a subclass of Tensor inherits return that subclass, and those that it lacks say so."""
    for name, member in vars(mp.Tensor).items():
        if name not in vars(kind) and (name in _SPECIAL_METHODS or not name.startswith("_")):
            if inspect.isfunction(member):
                setattr(kind, name, returning(kind, member))
            elif isinstance(member, property) and member.fget:
                setattr(kind, name, property(returning(kind, member.fget), member.fset))
    kind.__getattr__ = lambda self, name: refuse(f"{foreign_name}.{name}")  # type: ignore[attr-defined]
