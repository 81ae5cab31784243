"""Primitives that sum or otherwise reduce over dims."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError
from mpipar._ir.graph import Value, constant
from mpipar._ir.primitive import Block, Kind, Op, Primitive
from mpipar._primitives.elementwise import cast, conjugated, divide, equal, multiply, where
from mpipar._primitives.movement import broadcast, reshape
from mpipar._primitives.summation import blocked_matmul, blocked_sum
from mpipar._sharding.layout import Axes, Shape, TensorType, largest_block
from mpipar._sharding.rule import Rule, all_but

Labels = tuple[int, ...]


def _reduce_rule(x: TensorType, axes: Axes, kind: str) -> Rule:
    if kind != "sum" and x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"complex numbers have no {kind}; take that of .real or abs() of them")
    shape = tuple(1 if dim in axes else size for dim, size in enumerate(x.shape))
    return Rule(shape, x.dtype, (all_but(x.ndim),), all_but(x.ndim, *axes), ((0,),) if kind == "sum" else (), kind)


def _reduce(block: Block, x: np.ndarray, axes: Axes, kind: str) -> np.ndarray:
    if kind == "sum":
        return blocked_sum(x, axes)
    function, start = (np.maximum if kind == "max" else np.minimum), dtypes.extreme(x.dtype, highest=kind == "min")
    return function.reduce(x, axes, keepdims=True, initial=start)


def _reduce_gradient(index: int, g: Value, out: Value, x: Value, axes: Axes, kind: str) -> Value:
    if kind == "sum":
        return broadcast(g, shape=x.shape, hint=x.type.layout)
    wide = dtypes.computing(x.dtype)
    winners = where(equal(x, out), constant(1, wide), 0)  # ties share the gradient equally
    share = divide(winners, reduce(winners, axes=axes, kind="sum"))
    return multiply(g, share if wide == x.dtype else cast(share, dtype=x.dtype))


# `kind` is "sum", "max" or "min". The reduced dims stay, with size 1.
reduce = Primitive("reduce", _reduce_rule, _reduce, _reduce_gradient, Kind.REDUCTION)


def sum_to(value: Value, shape: Shape) -> Value:
    """Undo broadcasting: sum `value` down to `shape`."""
    padded = (1,) * (value.type.ndim - len(shape)) + shape
    axes = tuple(dim for dim, size in enumerate(padded) if size != value.shape[dim])
    if axes:
        value = reduce(value, axes=axes, kind="sum")
    return value if value.shape == shape else reshape(value, shape=shape)


class Roles(NamedTuple):
    """The labels of a dot product by what they do: the result's batch, rows and columns, and the summed ones."""

    batch: Labels
    rows: Labels
    columns: Labels
    inner: Labels


@lru_cache(maxsize=1024)
def roles(left: Labels, right: Labels, out: Labels) -> Roles:
    """Sort the labels of a dot product, each of which is in at least two of its three tensors."""
    return Roles(
        tuple(label for label in out if label in left and label in right),
        tuple(label for label in out if label not in right),
        tuple(label for label in out if label not in left),
        tuple(label for label in left if label not in out),
    )


def _dot_rule(
    x: TensorType, y: TensorType, left: Labels, right: Labels, out: Labels, dtype: np.dtype | None = None
) -> Rule:
    sizes = dict(zip(left + right, x.shape + y.shape))
    return Rule(
        tuple(sizes[label] for label in out), x.dtype if dtype is None else dtype, (left, right), out, ((0,), (1,))
    )


def _dot(
    block: Block, x: np.ndarray, y: np.ndarray, left: Labels, right: Labels, out: Labels, dtype: np.dtype | None = None
) -> np.ndarray:
    batch, rows, columns, inner = roles(left, right, out)
    sizes = dict(zip(left + right, x.shape + y.shape))

    def matrices(array: np.ndarray, labels: Labels, *sides: Labels) -> np.ndarray:
        array = array.transpose([labels.index(label) for label in sum(sides, batch)])
        merged = (math.prod([sizes[label] for label in side]) for side in sides)
        return array.reshape(*array.shape[: len(batch)], *merged)

    order = batch + rows + columns
    product = blocked_matmul(matrices(x, left, rows, inner), matrices(y, right, inner, columns))
    product = product.reshape([sizes[label] for label in order])
    return product.transpose([order.index(label) for label in out])


def _dot_gradient(
    index: int, g: Value, _: Value, x: Value, y: Value, left: Labels, right: Labels, out: Labels, **params: np.dtype
) -> Value:
    if index == 0:
        return dot(g, conjugated(y), left=out, right=right, out=left, **params)
    return dot(conjugated(x), g, left=left, right=out, out=right, **params)


def _dot_flops(op: Op) -> int:
    left, right = (largest_block(t.shape, t.layout) for t in op.operands)
    return 2 * math.prod(dict(zip(op.params["left"] + op.params["right"], left + right)).values())


# An einsum of two operands, with an integer label for each dim. Its gradients need no transposes or reshapes.
# With `dtype=float32` that is the dtype of the result and of the gradients, and either operand may be half precision.
dot = Primitive("dot", _dot_rule, _dot, _dot_gradient, Kind.CONTRACTION, flops=_dot_flops)
