"""Runs a function as one process would. This is all that `mp.testing` uses of the internals."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mpipar._backends.numpy.interpret import evaluate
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


def serial_arrays(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[np.ndarray]]:
    """The `host_arrays` of a call in which NumPy computes every operator whole. Its writes to tensors are undone."""
    if now.engine.records:
        raise TraceError("there are no values to compare under jit or dry_run; pass the jitted function instead")
    serial, python_state = _Serial(), PythonState()
    try:
        with setting(engine=serial), python_state.following():
            python_state.enter(fn, args, kwargs)
            structure, expected = host_arrays(fn(*args, **kwargs))
    finally:
        serial.journal.restore()
    if not expected:
        raise ArgumentError("the function returned nothing to compare; return its results, or the state that it wrote")
    return structure, expected


def host_arrays(result: Any) -> tuple[Any, list[np.ndarray]]:
    """How a result is nested, and its leaves as whole NumPy arrays."""
    leaves: list[Any] = []
    structure = flatten(result, leaves)
    return structure, [Tensor.numpy(x) if isinstance(x, Tensor) else np.asarray(x) for x in leaves if x is not None]


def assert_on_all_ranks(problem: str | None, name: str) -> None:
    """Raise an AssertionError on every rank if the function `name` has a `problem` on any."""
    if problems := problems_by_rank(problem, "assert_matches_serial"):
        raise AssertionError(f"{name} does not match one process on {name_ranks(problems)}: {problems[min(problems)]}")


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
