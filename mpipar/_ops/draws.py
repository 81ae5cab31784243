"""The world's one random stream.

A draw takes a key from the stream, and each element is a hash of that key and its global index. So the numbers do
not depend on the layout, and a rank computes only its own block.
"""

import math
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.context import Engine, now, setting
from mpipar._ir.graph import LazyValue, Value, constant
from mpipar._partition.calls import move
from mpipar._partition.layouts import broadcast_as, indices
from mpipar._primitives import elementwise as e
from mpipar._sharding.layout import TensorType, replicated, row_major
from mpipar._tensor.creation import filled
from mpipar._tensor.operands import converted
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor, read, wrap

_streams: WeakKeyDictionary[Engine, dict[str, Tensor]] = WeakKeyDictionary()


def stream() -> dict[str, Tensor]:
    """The `seed` and the `count` of draws since it was set. A dry run has a stream of its own."""
    root = now.engine.root
    if root not in _streams:
        type = TensorType((), dtypes.uint64, replicated(root.grid, 0))
        _streams[root] = {name: wrap(LazyValue(type, lambda type: filled(type, 0))) for name in ("seed", "count")}
    return _streams[root]


def next_key() -> Tensor:
    """Reserve the numbers of one draw."""
    state = stream()
    with setting(stage=None):
        count = read(state["count"])
        key = e.threefry(read(state["seed"]), count)
        assign(state["count"], wrap(e.add(count, 1)))
    return wrap(key)


def bits(key: Tensor, like: TensorType | Value) -> Value:
    """64 random bits for each element of a tensor with the shape and cuts of `like`."""
    cuts = like if isinstance(like, Value) else like.layout.settled
    with setting(stage=None):
        terms = [
            e.multiply(indices(like.shape, cuts, dim, dtypes.uint64), step)
            for dim, step in enumerate(row_major(like.shape))
        ]
        position = reduce(e.add, terms) if terms else broadcast_as(constant(0, dtypes.uint64), (), cuts)
        return e.threefry(read(key), position)


def _fraction(random: Value, digits: int, dtype: np.dtype) -> Value:
    """The top bits as a float from 0 up to but not including 1."""
    top = converted(e.right_shift(random, 64 - digits), dtypes.int32 if digits < 32 else dtypes.int64)
    return e.multiply(converted(top, dtype), 2.0**-digits)


def uniform(key: Tensor, like: TensorType | Value, dtype: np.dtype | None = None) -> Value:
    """From 0 up to but not including 1, with as many random digits as `dtype` has: by default that of `like`."""
    dtype = like.dtype if dtype is None else dtype
    digits = {dtypes.float64: 53, dtypes.float32: 24, dtypes.float16: 11, dtypes.bfloat16: 8}[dtype]
    return _fraction(bits(key, like), digits, dtypes.computing(dtype))


def normal(key: Tensor, like: TensorType | Value) -> Value:
    """Box and Muller's transform, in float64, so that every kernel rounds it to the same float32."""
    random = bits(key, like)
    radius = e.sqrt(e.multiply(e.log(e.subtract(1, _fraction(random, 32, dtypes.float64))), -2))
    turn = converted(e.bitwise_and(random, 2**32 - 1), dtypes.float64)
    return e.multiply(radius, e.cos(e.multiply(turn, 2 * math.pi / 2**32)))


def stretched(draw: Value, scale: float, shift: float, type: TensorType) -> Value:
    """`draw * scale + shift` as a value of `type`."""
    with setting(stage=None):
        return move(converted(e.add(e.multiply(draw, scale), shift), type.dtype), type.layout, "a new tensor")


def between(key: Tensor, low: float, high: float, type: TensorType) -> Value:
    """Uniform from `low` up to but not including `high`, also after rounding to the dtype of `type`."""
    low, high = float(low), float(high)
    draw = stretched(uniform(key, type), high - low, low, type.laid_out(type.layout.settled))
    with setting(stage=None), np.errstate(over="ignore"):
        if low < high:
            first, last, infinity = np.array([low, high, math.inf], type.dtype)
            first = first if float(first) >= low else np.nextafter(first, infinity)
            last = last if float(last) < high else np.nextafter(last, -infinity)
            draw = e.minimum(e.maximum(draw, first), last)
        return move(draw, type.layout, "a new tensor")
