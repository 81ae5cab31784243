"""What the array API standard asks about dtypes and devices."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._base.limits import MAX_DIMS
from mpipar._tensor.creation import asarray, zeros
from mpipar._tensor.operands import broadcast_shape, check_device, common_dtype
from mpipar._tensor.tensor import API_VERSIONS, DEVICE, Tensor

__array_api_version__ = API_VERSIONS[-1]
newaxis = None

_KINDS = {
    "bool": {dtypes.bool_},
    "signed integer": {dtype for dtype in dtypes.INTEGERS if dtype.kind == "i"},
    "unsigned integer": {dtype for dtype in dtypes.INTEGERS if dtype.kind == "u"},
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.SUPPORTED - {dtypes.bool_},
}


class FloatInfo(NamedTuple):
    """The limits of a float dtype."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype


def _dtype_of(x: Any) -> np.dtype:
    return x.dtype if isinstance(x, Tensor | np.ndarray) else dtypes.as_dtype(x)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, of a complex one's parts, or of a tensor's."""
    found = ml_dtypes.finfo(dtype := dtypes.real_of(_dtype_of(type)))
    return FloatInfo(
        found.bits, float(found.eps), float(found.max), float(found.min), float(found.smallest_normal), dtype
    )


def iinfo(type: Any, /) -> Any:
    """The `bits`, `min` and `max` of an integer dtype, or of a tensor's."""
    return np.iinfo(_dtype_of(type))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether `to` holds every value of a dtype, or of a tensor's."""
    return bool(np.can_cast(_dtype_of(from_), dtypes.as_dtype(to)))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is `kind`: another dtype, a name such as `"real floating"`, or any of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ArgumentError(f"the kinds of dtypes are {[*_KINDS]}, not {kind!r}")
    return dtypes.as_dtype(dtype) in (_KINDS[kind] if isinstance(kind, str) else {dtypes.as_dtype(kind)})


def result_type(*operands: Any) -> np.dtype:
    """The dtype that operators give these tensors, numbers and dtypes, which is not always the one NumPy would."""
    return common_dtype([zeros(0, x) if isinstance(x, np.dtype | type | str) else x for x in operands])[1]


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to which these all broadcast."""
    return broadcast_shape("tensors", *shapes)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """Another library's array as a replicated tensor."""
    return asarray(x, device=device, copy=copy)


class __array_namespace_info__:
    """What the standard lets a program ask of its array library."""

    def capabilities(self) -> dict[str, Any]:
        """Shapes may depend on data, though not under `jit`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_DIMS}

    def default_device(self) -> str:
        """The only one."""
        return DEVICE

    def devices(self) -> tuple[str]:
        """There is one."""
        return (DEVICE,)

    def default_dtypes(self, *, device: Any = None) -> dict[str, np.dtype]:
        """By kind."""
        check_device(device)
        real = dtypes.get_default_dtype()
        floats = {"real floating": real, "complex floating": dtypes.complex_of(real)}
        return floats | {"integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, np.dtype]:
        """Those that the standard knows, by name."""
        check_device(device)
        return {x.name: x for x in dtypes.SUPPORTED - dtypes.HALVES if kind is None or isdtype(x, kind)}
