"""Sends NumPy's functions on Tensors to the operators of the same name. Any other is an error, never a gather."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import Parameter
from typing import Any

import numpy as np

from mpipar._base.errors import DTypeError
from mpipar._ops.reductions import count
from mpipar._ops.standard import result_type
from mpipar._ops.ufuncs import method_of, only_where
from mpipar._tensor import creation
from mpipar._tensor.registry import METHODS, OPERATORS

_OTHER_NAMES = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "rint": "round",
    "fabs": "absolute",
    "conjugate": "conj",
    "trapz": "trapezoid",
    "radians": "deg2rad",
    "degrees": "rad2deg",
    "fix": "trunc",
    **{f"linalg.{x}": x for x in ("norm", "matmul", "tensordot", "vecdot", "matrix_transpose", "cross", "outer")},
}
_OTHER_KEYWORDS = {"a": "x", "arrays": "tensors", "a_min": "min", "a_max": "max", "newshape": "shape"}
_WITHOUT_EFFECT = {
    "sort": ("kind", "stable"),
    "argsort": ("kind", "stable"),
    "einsum": ("optimize",),
    "isin": ("kind",),
    **dict.fromkeys(("copy", "zeros_like", "ones_like", "full_like", "empty_like"), ("order",)),
}
_NEVER_OF_EFFECT = "out", "overwrite_input", "subok"
_IN_PLACE = "fill_diagonal", "put_along_axis", "put", "putmask", "place", "copyto", "at"


_NO_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x, axis=None: count(x, axis),
    np.linspace: creation.linspace,
    np.zeros_like: creation.zeros_like,
    np.ones_like: creation.ones_like,
    np.full_like: creation.full_like,
    np.empty_like: creation.zeros_like,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.result_type: result_type,
    np.can_cast: lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting),
}


def _ufunc_of(function: Any) -> np.ufunc | None:
    """The ufunc of which this is a method."""
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, np.ufunc) else None


@cache
def _counterpart(function: Any) -> tuple[Callable[..., Any], inspect.Signature] | None:
    name, found = function.__name__, _NO_OPERATORS.get(function)
    if (ufunc := _ufunc_of(function)) is not None and vars(np).get(ufunc.__name__) == ufunc:
        found = method_of(ufunc.__name__, name)
    for prefix, module in ("", np), ("linalg.", np.linalg), ("fft.", np.fft):
        if found is None and function is getattr(module, name, None):
            found = OPERATORS.get(prefix + name) or OPERATORS.get(_OTHER_NAMES.get(prefix + name, ""))
    return None if found is None else (found, inspect.signature(found))


@cache
def _parameters(function: Any) -> Mapping[str, Parameter]:
    """Those of NumPy's function, if it tells them."""
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


@cache
def _from_out_on(function: Any) -> tuple[int, list[str]]:
    """The place of `out`, and the names of the positional parameters from there on."""
    names = [p.name for p in _parameters(function).values() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    place = names.index("out") if "out" in names else len(names)
    return place, names[place:]


def _keywords(function: Any, kwargs: Mapping[str, Any], ours: Mapping[str, Parameter]) -> dict[str, Any]:
    """NumPy's keywords as the operator spells them, without those that it lacks and that change nothing."""
    theirs, spelled = _parameters(function), {}
    for key, value in kwargs.items():
        default = theirs[key].default if key in theirs else None if key == "dtype" else Parameter.empty
        if key in ours:
            spelled[key] = value
        elif key in _OTHER_KEYWORDS:
            spelled[_OTHER_KEYWORDS[key]] = value
        elif key in theirs and default is Parameter.empty:  # a required one has the same place
            spelled[dict(zip(theirs, ours)).get(key, key)] = value
        elif key not in (*_NEVER_OF_EFFECT, *_WITHOUT_EFFECT.get(function.__name__, ())):
            is_default = value is default or (isinstance(value, str) and value == default)
            spelled |= {} if is_default else {key: value}
    return spelled


def _is_elementwise(function: Any) -> bool:
    return isinstance(function, np.ufunc) and function.signature is None


def _cure(function: Any) -> str:
    """How to call NumPy's own. Only an element-wise function is sure to give the right result on blocks."""
    gather = "to use NumPy's own, gather the tensor with .numpy()"
    return f"{gather}, or run it on each block with mp.local_map" if _is_elementwise(function) else gather


def _name(function: Any) -> str:
    ufunc = _ufunc_of(function)
    return function.__name__ if ufunc is None else f"{ufunc.__name__}.{function.__name__}"


def numpy_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a NumPy function or ufunc gives for arguments among which is a Tensor."""
    name, counterpart = _name(function), _counterpart(function)
    if function.__name__ in _IN_PLACE:
        raise DTypeError(f"NumPy's {name} writes in place, which tensors do not; use x = x.at[key].set(v) or .add(v)")
    if counterpart is None:
        raise DTypeError(f"NumPy's {name} has no counterpart for tensors; {_cure(function)}")
    (ours, signature), (place, later), named = counterpart, _from_out_on(function), dict(kwargs)
    if later:  # operators have no `out`, so what follows it goes by name
        args, named = args[:place], dict(zip(later, args[place:])) | named
    mask = named.pop("where", True) if _is_elementwise(function) else True
    if named.get("out") is not None:
        cure = "a = a + x, not a += x or out=a" if mask is True else f"a = np.where(mask, np.{name}(...), a), not out=a"
        raise DTypeError(f"NumPy's {name} cannot write a tensor to an array; write {cure}")
    named = _keywords(function, named, signature.parameters)
    try:
        signature.bind(*args, **named)
    except TypeError as error:
        parameters = ", ".join(signature.parameters)
        raise DTypeError(f"on tensors, {name} takes ({parameters}): {error}; {_cure(function)}") from None
    return ours(*args, **named) if mask is True else only_where(mask, ours, *args, **named)


METHODS["numpy_call"] = numpy_call
