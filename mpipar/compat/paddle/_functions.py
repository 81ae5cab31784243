"""The table of `paddle`'s functions."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import all_if_empty, is_integer, mean, over_all_if_empty
from mpipar.compat._foreign import keep_class, returning, retyped
from mpipar.compat.paddle import _shapes
from mpipar.compat.paddle._settings import or_default
from mpipar.compat.paddle._shapes import sizes
from mpipar.compat.paddle._tensor import Tensor


def translated(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as Paddle calls it: it gives Paddle's tensors, and takes a `name`, which only labels a graph."""

    @wraps(function, updated=())
    def call(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
        return retyped(Tensor, function(*args, **kwargs))

    return call


def _to_tensor(data: Any, dtype: Any = None, place: Any = None, stop_gradient: bool = True) -> Tensor:
    """Python's floats get the default dtype."""
    result = Tensor(data, dtype)
    if dtype is None and result.dtype == mp.float32 and not hasattr(data, "dtype") and np.asarray(data).dtype == float:
        result = Tensor(data, or_default(None))
    result.stop_gradient = stop_gradient
    return result


def _matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> mp.Tensor:
    pairs = (x, transpose_x), (y, transpose_y)
    return mp.matmul(*(mp.swapaxes(side, -1, -2) if flip and side.ndim > 1 else side for side, flip in pairs))


def _dot(x: Any, y: Any) -> mp.Tensor:
    """Of two vectors, or of each row of a matrix with the same row of another."""
    if list(x.shape) != list(y.shape) or x.ndim > 2:
        raise mp.ShapeError(f"dot needs vectors or matrices of one shape, not {x.shape} and {y.shape}; see matmul")
    return mp.einsum("ij,ij->i", x, y) if x.ndim == 2 else mp.dot(x, y)


def _scale(x: Any, scale: Any = 1.0, bias: Any = 0.0, bias_after_scale: bool = True) -> mp.Tensor:
    """The numbers are converted to the dtype of `x` first."""
    if is_integer(x):
        scale, bias = int(scale), int(bias)
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def _add_n(inputs: Any) -> mp.Tensor:
    addends = [inputs] if isinstance(inputs, mp.Tensor) else list(inputs)
    if len(shapes := {tuple(x.shape) for x in addends}) != 1:
        raise mp.ShapeError(f"add_n needs tensors of one shape, not {sorted(shapes)}; add broadcasts")
    return reduce(mp.add, addends)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> mp.Tensor:
    is_bool = dtype is None and isinstance(fill_value, bool)
    return mp.full(sizes(shape), fill_value, mp.bool_ if is_bool else or_default(dtype))


def _randint(low: int = 0, high: int | None = None, shape: Any = (1,), dtype: Any = None) -> mp.Tensor:
    return mp.random.integers(sizes(shape), low, high, mp.int64 if dtype is None else dtype)


def _uniform(shape: Any, dtype: Any = None, min: float = -1, max: float = 1) -> mp.Tensor:
    return mp.random.uniform(sizes(shape), min, max, or_default(dtype))


def _reduction(operator: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    return lambda x, axis=None, keepdim=False: operator(x, all_if_empty(axis), keepdims=keepdim)


def _spread(operator: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    return lambda x, axis=None, unbiased=True, keepdim=False: operator(x, all_if_empty(axis), None, unbiased, keepdim)


_SAME_NAME = (
    "abs add bitwise_and bitwise_or bitwise_xor ceil clip cos divide equal erf exp expm1 floor greater_equal isfinite "
    "isinf isnan less_equal log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum "
    "multiply not_equal outer remainder rsqrt sign sin sqrt square subtract tan tanh where "
    "ones_like zeros_like full_like"
)
_SHAPES = "expand gather masked_select reshape slice split squeeze strided_slice unbind unsqueeze"
_REDUCTIONS = "all any argmax argmin logsumexp max min"
METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(mp, name) for name in _SAME_NAME.split()},
    **{name: getattr(_shapes, name) for name in _SHAPES.split()},
    **{name: _reduction(getattr(mp, name)) for name in _REDUCTIONS.split()},
    "mean": _reduction(mean),
    "sum": lambda x, axis=None, dtype=None, keepdim=False: mp.sum(x, all_if_empty(axis), dtype, keepdim),
    "var": _spread(mp.var),
    "std": _spread(mp.std),
    "cumsum": mp.cumsum,
    "pow": mp.power,
    "mod": mp.remainder,
    "neg": mp.negative,
    "reciprocal": lambda x: 1 / x,
    "bitwise_not": mp.invert,
    "less_than": mp.less,
    "greater_than": mp.greater,
    "equal_all": lambda x, y: mp.all(x == y) if list(x.shape) == list(y.shape) else mp.tensor(False),
    "isclose": mp.isclose,
    "cast": mp.astype,
    "clone": lambda x: +x,
    "numel": lambda x: mp.tensor(x.size, mp.int64),
    "scale": _scale,
    "dot": _dot,
    "matmul": _matmul,
    "transpose": lambda x, perm: mp.transpose(x, perm),
    "moveaxis": mp.moveaxis,
    "flatten": lambda x, start_axis=0, stop_axis=-1: mp.flatten(x, start_axis, stop_axis),
    "chunk": lambda x, chunks, axis=0: mp.split(x, int(chunks), axis),
    "broadcast_to": _shapes.expand,
    "expand_as": lambda x, y: mp.broadcast_to(x, y.shape),
    "tile": lambda x, repeat_times: mp.tile(x, sizes(repeat_times)),
    "repeat_interleave": mp.repeat,
    "flip": lambda x, axis: mp.flip(x, axis),
    "roll": lambda x, shifts, axis=None: mp.roll(x, shifts, axis),
    "tril": lambda x, diagonal=0, *, k=0: mp.tril(x, diagonal + k),
    "triu": lambda x, diagonal=0, *, k=0: mp.triu(x, diagonal + k),
    "index_select": lambda x, index, axis=0: mp.take(x, index, axis),
    "masked_fill": lambda x, mask, value: mp.where(mask, mp.astype(value, x.dtype), x),
    "sort": lambda x, axis=-1, descending=False: mp.sort(x, axis, descending=descending),
    "argsort": lambda x, axis=-1, descending=False: mp.argsort(x, axis, descending=descending),
    "topk": lambda x, k, axis=None, largest=True: mp.top_k(x, k, -1 if axis is None else axis, largest=largest),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "to_tensor": _to_tensor,
    "is_tensor": lambda x: isinstance(x, mp.Tensor),
    "shape": lambda input: mp.tensor(list(input.shape), mp.int64),
    "zeros": lambda shape, dtype=None: mp.zeros(sizes(shape), or_default(dtype)),
    "ones": lambda shape, dtype=None: mp.ones(sizes(shape), or_default(dtype)),
    "full": _full,
    "eye": lambda num_rows, num_columns=None, dtype=None: mp.eye(num_rows, num_columns, dtype=or_default(dtype)),
    "arange": lambda start=0, end=None, step=1, dtype=None: mp.arange(start, end, step, dtype),
    "rand": lambda shape, dtype=None: _uniform(shape, dtype, 0, 1),
    "randn": lambda shape, dtype=None: mp.random.normal(sizes(shape), dtype=or_default(dtype)),
    "randint": _randint,
    "uniform": _uniform,
    "add_n": _add_n,
    "concat": lambda x, axis=0: mp.concatenate(x, axis),
    "stack": lambda x, axis=0: mp.stack(x, axis),
    "einsum": mp.einsum,
    "allclose": mp.allclose,
}
FUNCTIONS = {name: translated(function) for name, function in (METHODS | _OTHERS).items()}

for _name in METHODS:
    setattr(Tensor, _name, FUNCTIONS[_name])
for _name, _method in {"prod": over_all_if_empty(mp.prod), "repeat": _shapes.repeat}.items():
    setattr(Tensor, _name, returning(Tensor, _method))
keep_class(Tensor, "paddle.Tensor")
