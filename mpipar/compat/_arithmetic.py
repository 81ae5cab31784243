"""Where both frameworks depart from NumPy in the same way: an empty list of axes, and quotients of integers."""

from collections.abc import Callable
from typing import Any

import mpipar as mp


def all_if_empty(axis: Any) -> Any:
    """Their `()` and `[]` are NumPy's None."""
    return None if isinstance(axis, tuple | list) and not axis else axis


def over_all_if_empty(operator: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    """`operator`, whose second argument is `axis`, with `all_if_empty` applied to that."""
    return lambda x, axis=None, *args, **kwargs: operator(x, all_if_empty(axis), *args, **kwargs)


def is_integer(x: Any) -> bool:
    """Whether `x` is an integer, or a tensor or an array of them."""
    return x.dtype.kind in "iu" if hasattr(x, "dtype") else type(x) is int


def truncated_quotient(x: Any, y: Any) -> mp.Tensor:
    """The quotient of integers, rounded towards 0."""
    floor = mp.floor_divide(x, y)
    return mp.where((floor < 0) & (mp.remainder(x, y) != 0), floor + 1, floor)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> mp.Tensor:
    """The mean, which keeps the dtype of integers by rounding towards 0."""
    if not (isinstance(x, mp.Tensor) and is_integer(x)):
        return mp.mean(x, all_if_empty(axis), keepdims=keepdims)
    total = mp.sum(x, all_if_empty(axis), keepdims=keepdims)
    return truncated_quotient(total, x.size // max(total.size, 1)).astype(x.dtype)
