"""What operators do with their arguments: conversion, promotion, and checks of axes and shapes."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, AxisError, ShapeError, TraceError
from mpipar._base.limits import MAX_DIMS
from mpipar._base.pytorch import refuse_pytorch
from mpipar._ir.context import now
from mpipar._ir.graph import Value, constant
from mpipar._primitives.elementwise import cast
from mpipar._tensor.foreign import is_torch_tensor
from mpipar._tensor.host import as_array, from_whole, is_masked
from mpipar._tensor.registry import OPERATORS
from mpipar._tensor.tensor import DEVICE, Tensor, read, wrap
from mpipar._tensor.varying import Varying, input_for, sample_of, value_of

Operand = Any
"""A Tensor, a NumPy array, a number or nested lists of numbers."""
Axis = int | Iterable[int] | None


def is_scalar(x: Operand) -> bool:
    """Whether `x` is a Python or NumPy number."""
    if isinstance(x, int | float | complex):
        return True
    return isinstance(x, np.generic | np.ndarray) and not x.ndim and not is_masked(x)


def as_value(x: Operand, dtype: np.dtype | None = None) -> Value:
    """An operand's value, converted to `dtype` if one is given."""
    if isinstance(x, Tensor):
        return read(x) if dtype is None else converted(read(x), dtype)
    if isinstance(x, Varying):
        value = input_for(x, dtypes.as_dtype(as_array(sample_of(x)).dtype) if dtype is None else dtype)
        return value or as_value(value_of(x), dtype)
    if is_scalar(x):
        return constant(x, dtypes.as_dtype(as_array(x).dtype) if dtype is None else dtype)
    if has_tensors(x):  # NumPy would gather them, and lose their gradients
        return read(OPERATORS["stack"](x if dtype is None else [wrap(as_value(item, dtype)) for item in x]))
    if now.taping and is_torch_tensor(x) and x.requires_grad:  # it would get no gradient
        refuse_pytorch(x, "an operator")
    return from_whole(as_array(x, dtype), dtype=dtype)


def has_tensors(x: Operand) -> bool:
    """Whether `x` is a Tensor, or nested lists with one in them."""
    return isinstance(x, Tensor) or (isinstance(x, list | tuple) and any(map(has_tensors, x)))


def as_tensor(x: Operand) -> Tensor:
    """An operand as a plain Tensor, whatever a subclass has overridden."""
    return x if type(x) is Tensor else wrap(as_value(x))


def as_tensors(*operands: Operand) -> list[Tensor]:
    """`as_tensor` of each, but beside an operand in double precision, Python's floats are not rounded to single."""
    values = [*map(as_value, operands)]
    if any(value.dtype in dtypes.DOUBLES for value in values):
        values = [value if hasattr(x, "dtype") else _unrounded_again(x, value) for x, value in zip(operands, values)]
    return [*map(wrap, values)]


def _unrounded_again(numbers: Operand, value: Value) -> Value:
    """`value`, which was made of `numbers`, or if that rounded them, them in double precision."""
    is_single = value.dtype in dtypes.INEXACT - dtypes.DOUBLES
    return as_value(numbers, dtypes.promote([value.dtype, dtypes.float64])) if is_single else value


def converted(value: Value, dtype: np.dtype | None) -> Value:
    """`value` in `dtype`."""
    return value if dtype is None or value.type.dtype == dtype else cast(value, dtype=dtype)


def promoted(*operands: Operand, floating: bool = False) -> list[Value]:
    """The operands in their common dtype, which is a float if `floating`. Scalars never widen a float tensor."""
    items, dtype = common_dtype(operands, floating)
    return all_converted(items, dtype)


def for_arithmetic(*operands: Operand, floating: bool = False) -> tuple[list[Value], np.dtype]:
    """Like `promoted`, but in float32 where half precision would round an operand; and the dtype of the result."""
    items, dtype = common_dtype(operands, floating)
    return _unrounded(items, dtype), dtype


def for_comparison(*operands: Operand) -> list[Value]:
    """The operands in a dtype that rounds no integer tensor.

    As in NumPy and PyTorch a scalar is rounded, so that `float16(0.1) == 0.1`, but never to 0 or infinity. No dtype
    holds both uint64 and a signed integer, so those keep their own.
    """
    items, dtype = common_dtype(operands)
    has_floats = (isinstance(x, float) or getattr(x, "dtype", None) in dtypes.FLOATS for x in items)
    if dtype in dtypes.FLOATS and not any(has_floats):
        return [x if isinstance(x, Value) else as_value(x) for x in items]
    if dtype in dtypes.INEXACT and any(isinstance(x, Value) and x.dtype in dtypes.INTEGERS for x in items):
        dtype = dtypes.promote([dtype, dtypes.float64])
    if dtype in dtypes.HALVES:
        items = [x if isinstance(x, Value) else _rounded_in_range(x, dtype) for x in items]
    return _unrounded(items, dtype)


def _rounded_in_range(number: Any, half: np.dtype) -> Any:
    with np.errstate(over="ignore"):
        rounded = float(np.array(float(number), half))
    return rounded if 0 < abs(rounded) < np.inf else number


def common_dtype(operands: Sequence[Operand], floating: bool = False) -> tuple[list[Any], np.dtype]:
    """The operands as Values, but scalars as they are, and the dtype to which they promote."""
    items = [read(x) if isinstance(x, Tensor) else x if is_scalar(x) else as_value(x) for x in operands]
    present = {x.type.dtype for x in items if isinstance(x, Value)}
    if len(present) > 1 and not present.isdisjoint(dtypes.DOUBLES):
        items = [_unrounded_again(x, item) if isinstance(x, list | tuple) else item for x, item in zip(operands, items)]
    if present.isdisjoint(dtypes.INEXACT):
        present |= {_scalar_dtype(sample_of(x), present) for x in items if not isinstance(x, Value)}
    elif any([type(x) not in (Value, int, float) and np.iscomplexobj(sample_of(x)) for x in items]):
        present.add(dtypes.complex64)
    if floating and present.isdisjoint(dtypes.INEXACT):
        return items, dtypes.get_default_dtype()
    return items, present.pop() if len(present) == 1 else dtypes.promote(present)


def all_converted(items: Iterable[Any], dtype: np.dtype) -> list[Value]:
    """Values and scalars as Values of `dtype`."""
    return [converted(x, dtype) if isinstance(x, Value) else _number(x, dtype) for x in items]


def _number(x: Any, dtype: np.dtype) -> Value:
    return as_value(x, dtype) if isinstance(x, Varying) else constant(x, dtype)


def _unrounded(items: list[Any], dtype: np.dtype) -> list[Value]:
    return all_converted(items, dtypes.float32 if would_round(items, dtype) else dtype)


def would_round(items: list[Any], dtype: np.dtype) -> bool:
    """Whether `dtype` is half precision, and may not hold one of these Values and scalars exactly."""
    return dtype in dtypes.HALVES and not all(_is_exact_in(dtype, x) for x in items)


def _is_exact_in(half: np.dtype, item: Any) -> bool:
    if isinstance(item, Value):
        return item.dtype in (half, dtypes.bool_)
    with np.errstate(over="ignore"):
        return float(np.array(float(item), half)) == float(item)


def _scalar_dtype(number: Any, others: set[np.dtype]) -> np.dtype:
    """What a scalar adds to integer operands. A Python int takes their dtype if it fits."""
    dtype = as_array(number).dtype
    if dtype in dtypes.INEXACT:
        default = dtypes.get_default_dtype()
        return dtype if not others else default if dtype in dtypes.FLOATS else dtypes.complex_of(default)
    if type(number) is int and others - {dtypes.bool_}:
        common = dtypes.promote(others)
        if common in dtypes.FLOATS or np.iinfo(common).min <= number <= np.iinfo(common).max:
            return common
    return dtypes.as_dtype(dtype)


def is_several(argument: Any) -> bool:
    """Whether an argument that may be one number or several is several."""
    return isinstance(argument, Iterable) and getattr(argument, "ndim", 1) != 0


def _whole(number: Any) -> int | None:
    """The int that an integer of Python or NumPy, or an integer scalar tensor, stands for."""
    try:
        return index(number)
    except TraceError:
        raise
    except TypeError:
        return None


def as_axis(axis: Any, ndim: int) -> int:
    """An axis counted from the front."""
    dim = _whole(axis)
    if dim is None or not -ndim <= dim < ndim:
        cure = f"use one from {-ndim} to {ndim - 1}" if ndim else "a scalar has none"
        raise AxisError(f"axis {axis!r} is out of range for a tensor of {ndim} dims; {cure}")
    return dim % ndim


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes, in the order given. None is all of them."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(as_axis(a, ndim) for a in (axis if is_several(axis) else [axis]))
    if len(set(axes)) != len(axes):
        raise AxisError(f"axes {axis} name a dim twice")
    return axes


def as_shape(shape: Any, least: int = 0) -> tuple[int, ...]:
    """A tuple of sizes."""
    sizes = tuple(map(_whole, shape if is_several(shape) else [shape]))
    if not all(size is not None and size >= least for size in sizes):
        raise ShapeError(f"a shape is made of whole numbers of at least {least}, not {shape!r}")
    if len(sizes) > MAX_DIMS:
        raise ShapeError(f"a tensor may have {MAX_DIMS} dims, not {len(sizes)}; merge some of them")
    return sizes  # type: ignore[return-value]


def as_integer(number: Any, name: str, least: int | None = None) -> int:
    """The argument called `name`, which must be a whole number."""
    whole = _whole(number)
    if whole is None or (least is not None and whole < least):
        bound = "" if least is None else f" of at least {least}"
        raise ArgumentError(f"{name} must be a whole number{bound}, not {number!r}")
    return whole


def broadcast_shape(what: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to which the shapes of `what` all broadcast."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        found = " and ".join(map(str, shapes))
        raise ShapeError(f"cannot broadcast {what} of shapes {found}: trailing dims must be equal or 1") from None


def check_device(device: Any) -> None:
    """The array API standard's `device` argument, which has one value."""
    if device not in (None, DEVICE):
        raise ArgumentError(f"the only device is {DEVICE!r}, not {device!r}; mesh= and placements= lay a tensor out")
