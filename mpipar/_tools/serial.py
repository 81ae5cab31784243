"""Compares a function with what one process computes."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np

from mpipar._backends.numpy.interpret import evaluate
from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, TraceError
from mpipar._ir.context import Engine, now, setting
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Block, Op
from mpipar._job.verdict import name_ranks
from mpipar._runtime.consensus import problems_by_rank
from mpipar._runtime.eager import EAGER, Eager
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._transforms.journal import Journal
from mpipar._transforms.python_state import PythonState
from mpipar._transforms.trees import flatten

_TOLERANCES = {dtypes.float64: 1e-9, dtypes.float32: 1e-4, dtypes.float16: 1e-2, dtypes.bfloat16: 5e-2}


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
            bfloat16. Integers must be equal, and NaNs must be in the same places.
        atol: By default `rtol` times the largest magnitude in the result, and at least one rounding error of the
            largest in all the results, since a sum that should be zero leaves only noise.
        kwargs: Its keyword arguments.

    Raises:
        AssertionError: On every rank, if a result differs on any.
    """
    if now.engine.records:
        raise TraceError("there are no values to compare under jit or dry_run; pass the jitted function instead")
    serial, python_state = _Serial(), PythonState()
    try:
        with setting(engine=serial), python_state.following():
            python_state.enter(fn, args, kwargs)
            structure, expected = _arrays(fn(*args, **kwargs))
    finally:
        serial.journal.restore()
    if not expected:
        raise ArgumentError("the function returned nothing to compare; return its results, or the state that it wrote")
    result = fn(*args, **kwargs)
    found_structure, found = _arrays(result)
    problem = "the results are nested differently" if found_structure != structure else None
    overall = max(map(_magnitude, expected))
    for index, (ours, theirs) in enumerate(zip(found, expected)):
        if not problem and (difference := _difference(ours, theirs, rtol, atol, overall)):
            problem = f"result {index} {difference}"
    if problems := problems_by_rank(problem, "assert_matches_serial"):
        name = getattr(fn, "__name__", type(fn).__name__)
        raise AssertionError(f"{name} does not match one process on {name_ranks(problems)}: {problems[min(problems)]}")
    return result


class _Serial(Eager):
    """Computes each result whole. Values still hold their blocks, so that all that reads them works as usual."""

    def __init__(self) -> None:
        self._wholes: WeakKeyDictionary[Value, np.ndarray] = WeakKeyDictionary()
        self.journal = Journal()

    @property
    def root(self) -> Engine:
        return EAGER

    def run(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str) -> None:
        arrays = [self._whole(x) for x in operands]
        block = Block(op.type.shape, (0,) * op.type.ndim, tuple((0,) * x.ndim for x in arrays), op, self.rank)
        digest = hash((op.digest, *[x.digest for x in operands]))
        for index, (result, whole) in enumerate(zip(results, arrays if op.leg else evaluate(block, arrays))):
            self._wholes[result], result.digest = whole, digest + index
            layout, box = result.type.layout, result.type.box(self.rank)
            coordinate = layout.grid.coordinate(self.rank) or ()
            if box is None or (layout.reduction == "sum" and any(coordinate[axis] for axis in layout.pending)):
                result.data = np.zeros(result.type.local_shape(self.rank), result.dtype)
            else:
                result.data = np.array(whole[box.slices], order="C")

    def adopt(self, holder: Any) -> Value:
        return EAGER.adopt(holder)

    def touch(self, holder: Any, attribute: str) -> None:
        self.journal.note(holder, attribute)

    def assigning(self, holder: Any) -> None:
        self.touch(holder, "_value")

    def _whole(self, value: Value) -> np.ndarray:
        if value not in self._wholes:
            with setting(engine=EAGER, stage=None):
                self._wholes[value] = wrap(value).numpy()
        return self._wholes[value]


def _arrays(result: Any) -> tuple[Any, list[np.ndarray]]:
    leaves: list[Any] = []
    structure = flatten(result, leaves)
    return structure, [Tensor.numpy(x) if isinstance(x, Tensor) else np.asarray(x) for x in leaves if x is not None]


def _magnitude(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype in dtypes.FLOATS else 0.0


def _difference(
    found: np.ndarray, expected: np.ndarray, rtol: float | None, atol: float | None, overall: float
) -> str | None:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{list(found.shape)}, and on one process {expected.dtype}{list(expected.shape)}"
    wrong = np.asarray(found != expected)
    if expected.dtype in dtypes.FLOATS:
        rtol = _TOLERANCES[expected.dtype] if rtol is None else rtol
        if atol is None:
            atol = max(rtol * _magnitude(expected), float(ml_dtypes.finfo(expected.dtype).eps) * overall)
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        wrong = ~np.isclose(found, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements; at {list(first)} it is {found[first]}, "
        f"and on one process {expected[first]}"
    )
