"""An engine that looks at the result of every call."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from weakref import WeakKeyDictionary

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import Error, TraceError
from mpipar._base.location import user_frame, user_line
from mpipar._comm.verdict import name_ranks
from mpipar._graph import autodiff
from mpipar._graph.context import now
from mpipar._graph.engine import Engine
from mpipar._graph.primitive import Op
from mpipar._graph.value import Value
from mpipar._runtime.eager import EAGER, Eager
from mpipar._tensor.operator import OPERATORS


class NanError(Error, FloatingPointError):
    """An operator made a NaN under `check_nans`."""


def check_nans() -> AbstractContextManager[object]:
    """From now on, raise a NanError on every rank at the first operator whose result has a NaN.

    The error names the operator and your line; in the backward pass, those of the forward call. Jitted functions
    run eagerly, and ranks compare notes after each operator, so this is slow. Used as `with check_nans():`, the
    check ends with the block.
    """
    if now.engine.records:
        raise TraceError("there are no values to check under jit or dry_run; put check_nans() around the jitted call")
    ending = ExitStack()
    ending.callback(setattr, now, "engine", now.engine)
    now.engine = _Checker()
    return ending


class _Checker(Eager):
    def __init__(self) -> None:
        self._operators: WeakKeyDictionary[Value, str] = WeakKeyDictionary()

    @property
    def root(self) -> Engine:
        return EAGER

    def run(self, out: Value, op: Op, operands: tuple[Value, ...], why: str) -> None:
        super().run(out, op, operands, why)
        if out.dtype not in dtypes.FLOATS:
            return
        if out.tracked:
            self._operators[out] = _operator(op)
        layout, found = op.type.layout, _has_nan(out)
        if not layout.is_whole or layout.grid.size < self.world.size:
            found = bool(self.world.extremes([found], "check_nans")[1][0])
        if found:
            raise NanError(self._describe(out, op, operands))

    def _describe(self, out: Value, op: Op, operands: tuple[Value, ...]) -> str:
        seen = self.world.share((_has_nan(out), any(map(_has_nan, operands))), "the report of check_nans")
        forward = next((f.f_locals["value"] for f in _frames() if f.f_code is autodiff._step.__code__), None)
        name = _operator(op)
        if forward is not None:
            name = f"the gradient of {self._operators.get(forward) or forward.op.primitive.name}"
        verb = "got a NaN in an operand" if any(came_in for _, came_in in seen) else "made a NaN"
        ranks = name_ranks(rank for rank, (has_nan, _) in enumerate(seen) if has_nan)
        return (
            f"{name} at {now.where or user_line()} {verb}, on {ranks}: "
            f"{op.primitive.name}({', '.join(str(x.type) for x in operands)}) -> {op.type}"
        )


def _has_nan(value: Value) -> bool:
    return value.dtype in dtypes.FLOATS and value.data is not None and bool(np.isnan(value.data).any())


def _frames(stop: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def _operator(op: Op) -> str:
    """The public operator that the user's line called, or else the primitive."""
    names = [
        frame.f_code.co_name
        for frame in _frames(user_frame())
        if frame.f_code.co_name in OPERATORS and frame.f_globals["__name__"].startswith("mpipar._tensor.ops")
    ]
    return names[-1] if names else op.primitive.name
