"""The operators on arrays. Each function is named as its class, and its keyword-only parameters are its attributes."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import mpipar as mp
from mpipar.compat._arithmetic import all_if_empty, is_integer, mean, truncated_quotient
from mpipar.compat.mindspore._primitive import Primitive, primitive, register


def _same(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: operator(*inputs)


def _reduction(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=(), *, keep_dims=False: operator(x, all_if_empty(axis), keepdims=keep_dims)


_SAME: dict[str, Callable[..., Any]] = {
    "Add": mp.add,
    "TensorAdd": mp.add,
    "Sub": mp.subtract,
    "Mul": mp.multiply,
    "Div": mp.divide,
    "FloorDiv": mp.floor_divide,
    "FloorMod": mp.remainder,
    "Pow": mp.power,
    "Maximum": mp.maximum,
    "Minimum": mp.minimum,
    "Neg": mp.negative,
    "Abs": mp.absolute,
    "Sign": mp.sign,
    "Floor": mp.floor,
    "Ceil": mp.ceil,
    "Round": mp.round,
    "Square": mp.square,
    "Sqrt": mp.sqrt,
    "Rsqrt": mp.rsqrt,
    "Exp": mp.exp,
    "Expm1": mp.expm1,
    "Log": mp.log,
    "Log1p": mp.log1p,
    "Sin": mp.sin,
    "Cos": mp.cos,
    "Erf": mp.erf,
    "Tanh": mp.tanh,
    "Sigmoid": mp.sigmoid,
    "Softplus": mp.softplus,
    "ReLU": mp.relu,
    "GeLU": mp.gelu,
    "Gelu": mp.gelu,
    "Equal": mp.equal,
    "NotEqual": mp.not_equal,
    "Less": mp.less,
    "LessEqual": mp.less_equal,
    "Greater": mp.greater,
    "GreaterEqual": mp.greater_equal,
    "LogicalAnd": mp.logical_and,
    "LogicalOr": mp.logical_or,
    "LogicalNot": mp.logical_not,
    "IsFinite": mp.isfinite,
    "Select": mp.where,
    "Reshape": mp.reshape,
    "Transpose": mp.transpose,
    "ExpandDims": mp.expand_dims,
    "CumSum": mp.cumsum,
    "ZerosLike": mp.zeros_like,
    "OnesLike": mp.ones_like,
    "Zeros": mp.zeros,
    "Ones": mp.ones,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": mp.sum,
    "Mean": mean,
    "Max": mp.max,
    "Min": mp.min,
    "Prod": mp.prod,
    "All": mp.all,
    "Any": mp.any,
}
_SHORT: dict[str, Callable[..., Any]] = {
    "Shape": lambda x: x.shape,
    "DType": lambda x: x.dtype,
    "Rank": lambda x: x.ndim,
    "Size": lambda x: x.size,
    "Fill": lambda dtype, shape, value: mp.full(shape, value, dtype),
    "Depend": lambda value, earlier: value,
    "StopGradient": lambda x: x.detach(),
    "Reciprocal": lambda x: mp.divide(1, x),
    "ReLU6": lambda x: mp.clip(mp.relu(x), None, 6),  # slope 0 at 0, and 1 at 6
    "AddN": lambda tensors: reduce(mp.add, tensors),
    "BiasAdd": lambda x, bias: mp.add(x, mp.reshape(bias, (-1, *[1] * (x.ndim - 2)))),
    "Softmax": lambda x, *, axis=-1: mp.softmax(x, axis),
    "LogSoftmax": lambda x, *, axis=-1: mp.log_softmax(x, axis),
    "L2Normalize": lambda x, *, axis=0, epsilon=1e-4: mp.l2_normalize(x, axis, epsilon),
    "Argmax": lambda x, *, axis=-1, output_type=mp.int32: mp.argmax(x, axis).astype(output_type),
    "Argmin": lambda x, *, axis=-1, output_type=mp.int32: mp.argmin(x, axis).astype(output_type),
    "Flatten": lambda x: mp.reshape(x, (x.shape[0], math.prod(x.shape[1:]))),
    "Squeeze": lambda x, *, axis=(): mp.squeeze(x, all_if_empty(axis)),
    "Concat": lambda tensors, *, axis=0: mp.concatenate(tensors, axis),
    "Stack": lambda tensors, *, axis=0: mp.stack(tensors, axis),
    "Split": lambda x, *, axis=0, output_num=1: tuple(mp.split(x, output_num, axis)),
    "Pad": lambda x, *, paddings: mp.pad(x, paddings),
    "Einsum": lambda tensors, *, equation: mp.einsum(equation, *tensors),
}
for _name, _operator in _SAME.items():
    primitive(_same(_operator), _name)
for _name, _operator in _REDUCTIONS.items():
    primitive(_reduction(_operator), f"Reduce{_name}")
for _name, _function in _SHORT.items():
    primitive(_function, _name)


@register
class Cast(Primitive):
    """A parameter is cut as its cast is."""

    compute = staticmethod(_same(mp.astype))

    def __call__(self, *inputs: Any) -> Any:
        """Convert a tensor to a dtype."""
        result = super().__call__(*inputs)
        result._cast_from = inputs[0] if isinstance(inputs[0], mp.nn.Parameter) else None
        return result


@primitive
def BatchMatMul(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> mp.Tensor:
    """A matrix product over the last two dims."""
    return mp.matmul(mp.swapaxes(a, -1, -2) if transpose_a else a, mp.swapaxes(b, -1, -2) if transpose_b else b)


@register
class MatMul(Primitive):
    """Without transposes it also takes two identical strategies that span the world, and cuts its result so."""

    compute = staticmethod(BatchMatMul)

    def _sharded(self, strategy: Any, out_strategy: Any) -> Callable[..., Any]:
        match strategy:
            case [[int(rows), int(columns)], [same_rows, same_columns]] if (rows, columns) == (same_rows, same_columns):
                if rows > 0 and rows * columns == mp.world_size() and not any(self._function.keywords.values()):
                    strategy = (rows, 1), (1, columns)
        return super()._sharded(strategy, out_strategy)


@register
class Tile(Primitive):
    """Its strategy has a cut for each of the multiples, and cuts the result."""

    compute = staticmethod(_same(mp.tile))

    def _sharded(self, strategy: Any, out_strategy: Any) -> Callable[..., Any]:
        cut = self._operator(lambda tiled: tiled).shard(strategy, out_strategy)
        return lambda x, multiples: cut(mp.tile(x, multiples))

    def _note_cuts(self, inputs: tuple[Any, ...]) -> None:
        """The operand stays whole."""


@primitive
def BroadcastTo(x: Any, *, shape: Any) -> mp.Tensor:
    """A size of -1 keeps that of `x`."""
    sizes = (-1,) * (len(shape) - x.ndim) + x.shape
    return mp.broadcast_to(x, [own if size == -1 else size for size, own in zip(shape, sizes)])


@primitive
def Gather(table: Any, indices: Any, axis: int, *, batch_dims: int = 0) -> mp.Tensor:
    """`take`, but the first `batch_dims` dims of the table and the indices go together."""
    if not batch_dims:
        return mp.take(table, indices, axis)
    axis, batch_dims = axis + table.ndim * (axis < 0), batch_dims + indices.ndim * (batch_dims < 0)
    batch, picks = indices.shape[:batch_dims], indices.shape[batch_dims:]
    if not 0 <= batch_dims <= axis < table.ndim or table.shape[:batch_dims] != batch:
        raise mp.ShapeError(
            f"Gather needs the first {batch_dims} dims of {table.shape} and {indices.shape} to be equal, and axis "
            f"{axis} to come after them"
        )
    before, after, spread = table.shape[:axis], table.shape[axis + 1 :], picks or (1,)
    picked = mp.take_along_axis(
        mp.reshape(table, before + (1,) * (len(spread) - 1) + table.shape[axis:]),
        mp.reshape(indices, batch + (1,) * (axis - batch_dims) + spread + (1,) * len(after)),
        axis + len(spread) - 1,
    )
    return mp.reshape(picked, before + picks + after)


primitive(Gather, "GatherV2")


@primitive
def GatherD(x: Any, dim: int, index: Any) -> mp.Tensor:
    """`take_along_axis` without broadcasting: the result has the shape of `index`."""
    sizes = enumerate(zip(index.shape, x.shape))
    part = tuple(slice(None if axis == dim % x.ndim or size == own else size) for axis, (size, own) in sizes)
    return mp.take_along_axis(x[part], index, dim)


@primitive
def RealDiv(x: Any, y: Any) -> mp.Tensor:
    """The quotient, which for two integers is rounded towards 0."""
    return truncated_quotient(x, y) if is_integer(x) and is_integer(y) else mp.divide(x, y)


@primitive
def Slice(x: Any, begin: Any, size: Any) -> mp.Tensor:
    """`size` elements from `begin` along each dim; -1 is all that are left."""
    return x[tuple(slice(start, None if count == -1 else start + count) for start, count in zip(begin, size))]


@primitive
def StridedSlice(
    x: Any,
    begin: Any,
    end: Any,
    strides: Any,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> mp.Tensor:
    """Indexing, in which bit i of a mask changes the meaning of entry i."""
    if not len(begin) == len(end) == len(strides):
        raise mp.ShapeError(f"begin {begin}, end {end} and strides {strides} must be equally long")

    def entry(bit: int, start: int, stop: int, step: int) -> Any:
        for mask, meaning in (ellipsis_mask, ...), (new_axis_mask, None), (shrink_axis_mask, start):
            if mask & bit:
                return meaning
        return slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)

    return x[tuple(entry(1 << index, *bounds) for index, bounds in enumerate(zip(begin, end, strides)))]


@primitive
def OneHot(indices: Any, depth: int, on_value: Any, off_value: Any, *, axis: int = -1) -> mp.Tensor:
    """`on_value` at each index along a new axis, and `off_value` elsewhere."""
    return mp.moveaxis(mp.where(mp.expand_dims(indices, -1) == mp.arange(depth), on_value, off_value), -1, axis)


@primitive
def TopK(x: Any, k: int, *, sorted: bool = True) -> tuple[mp.Tensor, mp.Tensor]:
    """The largest values along the last axis, always sorted, and their indices."""
    values, indices = mp.top_k(x, k)
    return values, indices.astype(mp.int32)


@primitive
def ArgMaxWithValue(x: Any, *, axis: int = 0, keep_dims: bool = False) -> tuple[mp.Tensor, mp.Tensor]:
    """The index of the maximum, and the maximum."""
    return mp.argmax(x, axis, keep_dims).astype(mp.int32), mp.max(x, axis, keep_dims)


@register
class Assign(Primitive):
    """Writes to a variable. A strategy and a precision apply to working out the new value."""

    compute = staticmethod(lambda variable, value: mp.where(True, value, variable))

    def __call__(self, *inputs: Any) -> Any:
        """Write, and return the variable."""
        return mp.assign(inputs[0], super().__call__(*inputs))


@register
class AssignAdd(Assign):
    """Adds to a variable."""

    compute = staticmethod(_same(mp.add))


@register
class AssignSub(Assign):
    """Subtracts from a variable."""

    compute = staticmethod(_same(mp.subtract))


@register
class InplaceAssign(Assign):
    """Assigns, and returns its third input."""

    def __call__(self, *inputs: Any) -> Any:
        """Write `value` to `variable`, and return `out`."""
        variable, value, out = inputs
        super().__call__(variable, value)
        return out
