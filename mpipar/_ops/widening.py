"""Compositions that compute half precision in float32, and round only their result.

On half-precision operands such a composition is one request of the one-process graph, which so keeps the dtypes that
the user wrote. The casts appear when the partitioner expands it.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._partition.requests import macro
from mpipar._primitives.elementwise import narrow
from mpipar._tensor.operands import all_converted, common_dtype, converted
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.trees import flatten, unflatten

Function = TypeVar("Function", bound=Callable[..., Any])
_LONG_INTEGERS = {dtype for dtype in dtypes.INTEGERS if dtype.itemsize >= 4}
"""float32 would round these before their differences are taken, as in the variance of time stamps."""


def widening(
    count: int | None = 1,
    *,
    floating: bool = True,
    promoting: int = 0,
    name: str = "",
    stays_wide: bool = False,
    real: bool = False,
) -> Callable[[Function], Function]:
    """Hand a function its operands as Tensors of their common dtype, or of float32 if that is half precision.

    Its result, or the first of a tuple, is converted to the common dtype, but a real one stays real. Since the
    partitioner may call it again, it may read no tensor but its arguments, and may neither assign nor take a key from
    the random stream.

    Args:
        count: How many of its first parameters are those operands. None is all positional arguments.
        floating: Whether integers and bools become the default float.
        promoting: How many further positional arguments, each a Tensor or None, count towards the result's dtype.
        name: Of the request, by default the function's.
        stays_wide: Whether under `autocast` its result is float32, as that of a norm or a loss is.
        real: Whether complex operands are an error.
    """

    def decorate(function: Function) -> Function:
        signature, label = inspect.signature(function), name or function.__name__.lstrip("_")

        def run(items: Sequence[Any], rest: Sequence[Any], kwargs: dict[str, Any], dtype: np.dtype) -> Any:
            values = [x for x in items if isinstance(x, Value)]
            are_long = dtype in dtypes.FLOATS and values and all(x.dtype in _LONG_INTEGERS for x in values)
            wide = dtypes.float64 if are_long else dtypes.computing(dtype)
            returned = function(*map(wrap, all_converted(items, wide)), *rest, **kwargs)
            return finish(returned, rest, dtype)

        def finish(returned: Any, rest: Sequence[Any], dtype: np.dtype) -> Any:
            if promoting:
                dtype = dtypes.promote([dtype, *(x.dtype for x in rest[:promoting] if x is not None)])
            if isinstance(returned, tuple):
                return _rounded(returned[0], dtype), *returned[1:]
            return _rounded(returned, dtype)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if count == 1 and args and type(args[0]) is Tensor and args[0].dtype is dtypes.float32:  # the common case
                return finish(function(*args, **kwargs), args[1:], dtypes.float32)
            if count is not None and len(args) < count:
                bound = signature.bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            items, dtype = common_dtype(args[:count], floating)
            if real:
                dtypes.check_real(label, dtype)
            if stays_wide and now.autocast is not None:
                dtype = dtypes.computing(dtype)
            arguments = items, args[len(items) :], kwargs, dtype
            if now.transcript is None or dtype not in dtypes.HALVES:
                return run(*arguments)
            return _as_request(label, run, arguments)

        return cast(Function, call)

    return decorate


def _rounded(result: Tensor, dtype: np.dtype) -> Tensor:
    if dtype in dtypes.COMPLEX and result.dtype not in dtypes.COMPLEX:
        dtype = dtypes.real_of(dtype)
    return result if result.dtype == dtype else wrap(converted(read(result), dtype))


def _as_request(name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`function(*arguments)` as one request, whose operands are the Tensors and Values anywhere in `arguments`."""
    leaves: list[Any] = []
    structure = flatten(arguments, leaves)
    operands = {
        at: read(x) if isinstance(x, Tensor) else x for at, x in enumerate(leaves) if isinstance(x, Tensor | Value)
    }
    is_tensor = {at: isinstance(leaves[at], Tensor) for at in operands}
    # The caller may change an array before the graph is partitioned again.
    others = [None if at in operands else x.copy() if isinstance(x, np.ndarray) else x for at, x in enumerate(leaves)]

    def expand(operands: list[Value]) -> Value | list[Value]:
        filled = list(others)
        for (at, wraps_it), value in zip(is_tensor.items(), operands):
            filled[at] = wrap(value) if wraps_it else value
        returned = function(*unflatten(structure, filled))
        return [*map(read, returned)] if isinstance(returned, tuple) else read(returned)

    expand.__name__ = name
    results = macro(expand)([*operands.values()])
    return tuple(map(wrap, results)) if isinstance(results, list) else wrap(results)


def shared_half_dtype(*operands: Tensor) -> np.dtype | None:
    """The half-precision dtype that all these tensors have, if there is one."""
    dtype = operands[0].dtype
    return dtype if dtype in dtypes.HALVES and all(x.dtype == dtype for x in operands) else None


def product_operand(x: Tensor, half: np.dtype | None) -> Value:
    """`x`, whose elements were widened from `half`, in that dtype again: a back end may multiply it faster.

    An eager call keeps float32, since only the compiler can cancel or fuse the conversions.
    """
    return narrow(read(x), dtype=half) if half is not None and now.engine.records else read(x)
