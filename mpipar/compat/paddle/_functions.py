"""The table of `paddle`'s functions."""

from collections.abc import Callable
from typing import Any

import mpipar as mp
from mpipar.compat._arithmetic import all_if_empty, is_integer, mean, over_all_if_empty
from mpipar.compat._foreign import keep_class, returning
from mpipar.compat.paddle._tensor import Tensor


def _sizes(shape: Any) -> list[int]:
    """A shape, in which tensors may stand for numbers."""
    return [int(size) if isinstance(size, mp.Tensor) else size for size in shape]


def _reshape(x: Any, shape: Any, *more: Any) -> mp.Tensor:
    sizes = _sizes([shape, *more] if more or isinstance(shape, int) else shape)
    if 0 in sizes[x.ndim :]:
        raise mp.ShapeError(f"a 0 in {sizes} copies that dim of the input, but {x.shape} has none there")
    return mp.reshape(x, [size or x.shape[dim] for dim, size in enumerate(sizes)])


def _matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> mp.Tensor:
    pairs = (x, transpose_x), (y, transpose_y)
    return mp.matmul(*(mp.swapaxes(side, -1, -2) if flip and side.ndim > 1 else side for side, flip in pairs))


def _dot(x: Any, y: Any) -> mp.Tensor:
    """Of two vectors, or of each row of a matrix with the same row of another."""
    if list(x.shape) != list(y.shape) or x.ndim > 2:
        raise mp.ShapeError(f"dot needs vectors or matrices of one shape, not {x.shape} and {y.shape}; see matmul")
    return mp.einsum("ij,ij->i", x, y) if x.ndim == 2 else mp.dot(x, y)


def _gather(x: Any, index: Any, axis: int | None = None) -> mp.Tensor:
    """A column of indices counts as a vector."""
    is_column = list(getattr(index, "shape", ()))[1:] == [1]
    return mp.take(x, mp.ravel(index) if is_column else index, axis or 0)


def _repeat(x: Any, repeats: Any, *more: Any, axis: int | None = None) -> mp.Tensor:
    """`tile`. With `axis=`, which Paddle does not have, it is `mp.repeat`."""
    if axis is not None:
        return mp.repeat(x, repeats, axis)
    return mp.tile(x, _sizes([repeats, *more] if more or isinstance(repeats, int) else repeats))


def _scale(x: Any, scale: Any = 1.0, bias: Any = 0.0) -> mp.Tensor:
    """The numbers are converted to the dtype of `x` first."""
    return x * int(scale) + int(bias) if is_integer(x) else x * scale + bias


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> mp.Tensor:
    return mp.full(_sizes(shape), fill_value, dtype or (mp.bool_ if isinstance(fill_value, bool) else mp.float32))


def _squeeze(x: Any, axis: Any = None) -> mp.Tensor:
    """Dims that are longer than 1 stay."""
    axes = range(x.ndim) if all_if_empty(axis) is None else [axis] if isinstance(axis, int) else axis
    return mp.squeeze(x, tuple(dim for dim in axes if not -x.ndim <= dim < x.ndim or x.shape[dim] == 1))


def _unsqueeze(x: Any, axis: Any) -> mp.Tensor:
    """Several axes are inserted one after another."""
    for dim in [axis] if isinstance(axis, int) else axis:
        x = mp.expand_dims(x, dim)
    return x


def _split(x: Any, num_or_sections: Any, axis: int = 0) -> list[mp.Tensor]:
    """Sections are sizes, of which one may be -1."""
    if isinstance(num_or_sections, int):
        return mp.split(x, num_or_sections, axis)
    given = _sizes(num_or_sections)
    sizes = [x.shape[axis] - sum(given) - 1 if size == -1 else size for size in given]
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise mp.ShapeError(f"sections {given} do not add up to dim {axis} of {x.shape}")
    return mp.split(x, [sum(sizes[:count]) for count in range(1, len(sizes))], axis)


def _expand(x: Any, shape: Any) -> mp.Tensor:
    """A size of -1 keeps that of `x`."""
    own = [-1] * (len(shape) - x.ndim) + list(x.shape)
    return mp.broadcast_to(x, [kept if size == -1 else size for size, kept in zip(_sizes(shape), own)])


def _reduction(operator: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    return lambda x, axis=None, keepdim=False: operator(x, all_if_empty(axis), keepdims=keepdim)


def _spread(operator: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    return lambda x, axis=None, unbiased=True, keepdim=False: operator(x, all_if_empty(axis), None, unbiased, keepdim)


_SAME_NAME = (
    "abs add clip cos divide equal erf exp floor log log1p logical_and logical_not logical_or maximum minimum multiply "
    "not_equal rsqrt sign sin sqrt square subtract tanh where ones_like zeros_like full_like tril triu"
)
METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(mp, name) for name in _SAME_NAME.split()},
    **{name: _reduction(getattr(mp, name)) for name in ("max", "min", "argmax", "argmin", "all", "any")},
    "mean": _reduction(mean),
    "sum": lambda x, axis=None, dtype=None, keepdim=False: mp.sum(x, all_if_empty(axis), dtype, keepdim),
    "var": _spread(mp.var),
    "std": _spread(mp.std),
    "cumsum": mp.cumsum,
    "pow": mp.power,
    "neg": mp.negative,
    "less_than": mp.less,
    "greater_than": mp.greater,
    "cast": mp.astype,
    "scale": _scale,
    "dot": _dot,
    "matmul": _matmul,
    "reshape": _reshape,
    "transpose": lambda x, perm: mp.transpose(x, perm),
    "flatten": lambda x, start_axis=0, stop_axis=-1: mp.flatten(x, start_axis, stop_axis),
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "split": _split,
    "expand": _expand,
    "tile": lambda x, repeat_times: mp.tile(x, _sizes(repeat_times)),
    "gather": _gather,
    "topk": lambda x, k, axis=None, largest=True: mp.top_k(x, k, -1 if axis is None else axis, largest=largest),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "to_tensor": lambda data, dtype=None, place=None, stop_gradient=True: Tensor(data, dtype, not stop_gradient),
    "shape": lambda input: mp.tensor(list(input.shape), mp.int64),
    "zeros": lambda shape, dtype=None: mp.zeros(_sizes(shape), dtype),
    "ones": lambda shape, dtype=None: mp.ones(_sizes(shape), dtype),
    "full": _full,
    "arange": lambda start=0, end=None, step=1, dtype=None: mp.arange(start, end, step, dtype),
    "rand": lambda shape, dtype=None: mp.random.uniform(_sizes(shape), dtype=dtype or mp.float32),
    "randn": lambda shape, dtype=None: mp.random.normal(_sizes(shape), dtype=dtype or mp.float32),
    "randint": lambda low=0, high=None, shape=(1,): mp.random.integers(_sizes(shape), low, high),
    "uniform": lambda shape, dtype=None, min=-1, max=1: mp.random.uniform(_sizes(shape), min, max, dtype or mp.float32),
    "concat": lambda x, axis=0: mp.concatenate(x, axis),
    "stack": lambda x, axis=0: mp.stack(x, axis),
    "einsum": mp.einsum,
    "allclose": mp.allclose,
}
FUNCTIONS = {name: returning(Tensor, function) for name, function in (METHODS | _OTHERS).items()}

for _name in METHODS:
    setattr(Tensor, _name, FUNCTIONS[_name])
for _name, _method in {"prod": over_all_if_empty(mp.prod), "repeat": _repeat}.items():
    setattr(Tensor, _name, returning(Tensor, _method))
keep_class(Tensor, "paddle.Tensor")
