"""The operators that make, reduce, multiply and rearrange arrays. Keyword-only parameters are attributes."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import mpipar as mp
from mpipar.compat._arithmetic import all_if_empty, is_integer, mean
from mpipar.compat.mindspore._primitive import Primitive, primitive, primitives, register, without_attributes


def _reduction(operator: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(x: Any, axis: Any = (), *, keep_dims: bool = False) -> mp.Tensor:
        return _as_narrow(operator(x, all_if_empty(axis), keepdims=keep_dims), x)

    return reduced


def _as_narrow(result: mp.Tensor, x: Any) -> mp.Tensor:
    """Integers keep their dtype, where NumPy widens them."""
    return result.astype(x.dtype) if is_integer(x) and is_integer(result) else result


def _cumsum(x: Any, axis: int, *, exclusive: bool = False, reverse: bool = False) -> mp.Tensor:
    if reverse:
        return mp.flip(_cumsum(mp.flip(x, axis), axis, exclusive=exclusive), axis)
    if exclusive:
        before = mp.moveaxis(x, axis, 0)
        x = mp.moveaxis(mp.concatenate([mp.zeros_like(before[:1]), before[:-1]]), 0, axis)
    return _as_narrow(mp.cumsum(x, axis), x)


def broadcast_to(x: Any, shape: Any) -> mp.Tensor:
    """A size of -1 keeps that of `x`."""
    sizes = (-1,) * (len(shape) - x.ndim) + x.shape
    return mp.broadcast_to(x, [own if size == -1 else size for size, own in zip(shape, sizes)])


def _with_value(index: Callable[..., mp.Tensor]) -> Callable[..., Any]:
    def both(x: Any, *, axis: int = 0, keep_dims: bool = False) -> tuple[mp.Tensor, mp.Tensor]:
        """Of equal values, only the one at the index has a gradient."""
        found = index(x, axis, True).astype(mp.int32)
        value = mp.take_along_axis(x, found, axis)
        return (found, value) if keep_dims else (mp.squeeze(found, axis), mp.squeeze(value, axis))

    return both


def _linspace(start: Any, stop: Any, count: int) -> mp.Tensor:
    share = (mp.arange(count) / max(count - 1, 1)).astype(start.dtype)
    return mp.expand_dims(start, -1) * (1 - share) + mp.expand_dims(stop, -1) * share


def _distances(x: Any, y: Any, *, p: float = 2.0) -> mp.Tensor:
    return mp.linalg.norm(mp.expand_dims(x, -2) - mp.expand_dims(y, -3), p, -1)


def _split_sizes(x: Any, *, size_splits: Any, split_dim: int, num_split: int) -> tuple[mp.Tensor, ...]:
    """One size may be -1, which takes what is left."""
    sizes = [x.shape[split_dim] - sum(size_splits) - 1 if size == -1 else size for size in size_splits]
    if len(sizes) != num_split or sum(sizes) != x.shape[split_dim] or min(sizes) < 0:
        raise mp.ShapeError(f"{size_splits} are not {num_split} sizes that make up dim {split_dim} of {x.shape}")
    return tuple(mp.split(x, list(accumulate(sizes[:-1])), split_dim))


primitives(
    {
        "Shape": lambda x: x.shape,
        "DType": lambda x: x.dtype,
        "Rank": lambda x: x.ndim,
        "Size": lambda x: x.size,
        "Depend": lambda value, earlier: value,
        "Identity": lambda x: x,
        "_VirtualDataset": lambda *inputs: inputs if len(inputs) > 1 else inputs[0],
        "StopGradient": lambda x: x.detach(),
        "Zeros": without_attributes(mp.zeros),
        "Ones": without_attributes(mp.ones),
        "ZerosLike": without_attributes(mp.zeros_like),
        "OnesLike": without_attributes(mp.ones_like),
        "Fill": lambda dtype, shape, value: mp.full(shape, value, dtype),
        "FillV2": lambda shape, value: mp.broadcast_to(value, shape.tolist() if hasattr(shape, "tolist") else shape),
        "Eye": lambda rows, columns, dtype: mp.eye(rows, columns, dtype=dtype),
        "LinSpace": _linspace,
        "ScalarToArray": lambda number: mp.tensor(number),
        "ScalarToTensor": lambda number, dtype=mp.float32: mp.tensor(number, dtype),
        "TupleToArray": lambda numbers: mp.tensor(numbers, mp.int32 if is_integer(numbers[0]) else mp.float32),
        "Diag": lambda x: mp.where(mp.eye(x.size, dtype=mp.bool_), mp.ravel(x), 0).reshape(x.shape * 2),
        "UniformReal": lambda shape, *, seed=0, seed2=0: mp.random.uniform(shape),
        "StandardNormal": lambda shape, *, seed=0, seed2=0: mp.random.normal(shape),
        "ReduceSum": _reduction(mp.sum),
        "ReduceMean": _reduction(mean),
        "ReduceMax": _reduction(mp.max),
        "ReduceMin": _reduction(mp.min),
        "ReduceProd": _reduction(mp.prod),
        "ReduceAll": _reduction(mp.all),
        "ReduceAny": _reduction(mp.any),
        "SquareSumAll": lambda x, y: tuple(mp.sum(mp.square(mp.stack([x, y])), range(1, x.ndim + 1))),
        "Argmax": lambda x, *, axis=-1, output_type=mp.int32: mp.argmax(x, axis).astype(output_type),
        "Argmin": lambda x, *, axis=-1, output_type=mp.int32: mp.argmin(x, axis).astype(output_type),
        "ArgMaxWithValue": _with_value(mp.argmax),
        "ArgMinWithValue": _with_value(mp.argmin),
        "CumSum": _cumsum,
        "Cdist": _distances,
        "Einsum": lambda tensors, *, equation: mp.einsum(equation, *tensors),
        "BroadcastTo": lambda x, *, shape: broadcast_to(x, shape),
        "Reshape": mp.reshape,
        "Transpose": mp.transpose,
        "ExpandDims": mp.expand_dims,
        "Flatten": lambda x: mp.reshape(x, (x.shape[0], math.prod(x.shape[1:]))),
        "Squeeze": lambda x, *, axis=(): mp.squeeze(x, all_if_empty(axis)),
        "Concat": lambda tensors, *, axis=0: mp.concatenate(tensors, axis),
        "Stack": lambda tensors, *, axis=0: mp.stack(tensors, axis),
        "Unstack": lambda x, *, axis=0: tuple(mp.moveaxis(x, axis, 0)),
        "Split": lambda x, *, axis=0, output_num=1: tuple(mp.split(x, output_num, axis)),
        "SplitV": _split_sizes,
        "ReverseV2": lambda x, *, axis: mp.flip(x, axis),
        "Pad": lambda x, *, paddings: mp.pad(x, paddings),
    }
)


@register
class Cast(Primitive):
    """A parameter is cut as its cast is."""

    compute = staticmethod(without_attributes(mp.astype))
    _written = (0,)  # so that a parameter is converted from its own dtype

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

    compute = staticmethod(without_attributes(mp.tile))

    def _sharded(self, strategy: Any, out_strategy: Any) -> Callable[..., Any]:
        cut = self._operator(lambda tiled: tiled).shard(strategy, out_strategy)
        return lambda x, multiples: cut(mp.tile(x, multiples))

    def _note_cuts(self, inputs: tuple[Any, ...]) -> None:
        """The operand stays whole."""


@primitive
def TopK(x: Any, k: int, *, sorted: bool = True) -> tuple[mp.Tensor, mp.Tensor]:
    """The largest values along the last axis, always sorted, and their indices."""
    values, indices = mp.top_k(x, k)
    return values, indices.astype(mp.int32)
