"""Sends NumPy's functions on Tensors to the operators of the same name. Any other is an error, never a gather."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from mpipar._base.errors import DTypeError
from mpipar._tensor import creation
from mpipar._tensor.registry import METHODS, OPERATORS

_OTHER_NAMES = {"amax": "max", "amin": "min", "around": "round", "rint": "round", "fabs": "absolute"}
_OTHER_KEYWORDS = {"a": "x", "arrays": "tensors", "a_min": "min", "a_max": "max", "newshape": "shape"}
_WITHOUT_EFFECT = {"sort": ("kind", "stable"), "argsort": ("kind", "stable"), "einsum": ("optimize",)}
_NO_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x, axis=None: x.size if axis is None else x.shape[axis],
    np.positive: lambda x: +x,
    np.reciprocal: lambda x: 1 / x,
    np.zeros_like: creation.zeros_like,
    np.ones_like: creation.ones_like,
    np.full_like: creation.full_like,
}


@cache
def _counterpart(function: Any) -> tuple[Callable[..., Any], inspect.Signature] | None:
    name = function.__name__
    found = _NO_OPERATORS.get(function)
    if found is None and function is getattr(np.linalg if name == "norm" else np, name, None):
        found = OPERATORS.get(_OTHER_NAMES.get(name, name))
    return None if found is None else (found, inspect.signature(found))


@cache
def _place_of_out(function: Any) -> int | None:
    """Operators have no `out`, so NumPy's positional arguments after it come one place earlier."""
    try:
        return list(inspect.signature(function).parameters).index("out")
    except ValueError:
        return None


def _cure(function: Any) -> str:
    """How to call NumPy's own. Only an element-wise function is sure to give the right result on blocks."""
    gather = "to use NumPy's own, gather the tensor with .numpy()"
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    return f"{gather}, or run it on each block with mp.local_map" if is_elementwise else gather


def numpy_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a NumPy function or ufunc gives for arguments among which is a Tensor."""
    name, counterpart = function.__name__, _counterpart(function)
    if counterpart is None:
        raise DTypeError(f"NumPy's {name} has no counterpart for tensors; {_cure(function)}")
    out, place = kwargs.get("out"), _place_of_out(function)
    if place is not None and place < len(args) and function is not np.einsum:
        out, args = args[place], (*args[:place], *args[place + 1 :])
    if out is not None:
        raise DTypeError(f"NumPy's {name} cannot write a tensor to an array; write a = a + x, not a += x or out=a")
    ours, signature = counterpart
    ignored = ("out", *_WITHOUT_EFFECT.get(name, ()))
    kwargs = {_OTHER_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key not in ignored}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        parameters = ", ".join(signature.parameters)
        raise DTypeError(f"on tensors, {name} takes ({parameters}): {error}; {_cure(function)}") from None
    return ours(*args, **kwargs)


METHODS["numpy_call"] = numpy_call
