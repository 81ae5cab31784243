"""Checks for your own tests."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from mpipar._transforms.serial import assert_on_all_ranks, host_arrays, serial_arrays

__all__ = ["assert_matches_serial"]

_TOLERANCES = {
    "float64": 1e-9,
    "float32": 1e-4,
    "float16": 1e-2,
    "bfloat16": 5e-2,
    "complex128": 1e-9,
    "complex64": 1e-4,
}


def assert_matches_serial(
    fn: Callable[..., Any], *args: Any, rtol: float | None = None, atol: float | None = None, **kwargs: Any
) -> Any:
    """Check that `fn(*args, **kwargs)` gives what it gives on one process, and return its result.

    `fn` is called twice. First each rank computes every operator on whole tensors with NumPy, whatever their
    layouts, strategies and `jit` say, and its writes to tensors, gradients and the random stream are undone. Then it
    runs as usual. Every rank needs the memory for the whole computation.

    Args:
        fn: Returns tensors, arrays or numbers, in any nesting of tuples, lists and dicts. To check gradients, return
            them too.
        args: Its arguments.
        rtol: Relative to each element. By default 1e-9 for float64, 1e-4 for float32, 1e-2 for float16 and 5e-2 for
            bfloat16, and for a complex dtype that of its parts. Integers must be equal, and NaNs in the same places.
        atol: By default `rtol` times the largest magnitude in the result, and at least one rounding error of the
            largest in all the results, since a sum that should be zero leaves only noise.
        kwargs: Its keyword arguments.

    Raises:
        AssertionError: On every rank, if a result differs on any.
    """
    structure, expected = serial_arrays(fn, args, kwargs)
    result = fn(*args, **kwargs)
    found_structure, found = host_arrays(result)
    problem = "the results are nested differently" if found_structure != structure else None
    overall = max(map(_magnitude, expected))
    for index, (ours, theirs) in enumerate(zip(found, expected)):
        if not problem and (difference := _difference(ours, theirs, rtol, atol, overall)):
            problem = f"result {index} {difference}"
    assert_on_all_ranks(problem, getattr(fn, "__name__", type(fn).__name__))
    return result


def _magnitude(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.name in _TOLERANCES else 0.0


def _difference(
    found: np.ndarray, expected: np.ndarray, rtol: float | None, atol: float | None, overall: float
) -> str | None:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{list(found.shape)}, and on one process {expected.dtype}{list(expected.shape)}"
    wrong = np.asarray(found != expected)
    if expected.dtype.name in _TOLERANCES:
        rtol = _TOLERANCES[expected.dtype.name] if rtol is None else rtol
        if atol is None:
            atol = max(rtol * _magnitude(expected), float(ml_dtypes.finfo(expected.dtype).eps) * overall)
        found, expected = (x.astype(complex if x.dtype.kind == "c" else float) for x in (found, expected))
        wrong = ~np.isclose(found, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements; at {list(first)} it is {found[first]}, "
        f"and on one process {expected[first]}"
    )
