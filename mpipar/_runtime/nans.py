"""`check_nans`: an eager engine that looks for NaN in the result of every call."""

from contextlib import AbstractContextManager, ExitStack

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import Error, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import Engine, now
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Op
from mpipar._job.verdict import name_ranks
from mpipar._runtime.eager import EAGER, Eager
from mpipar._runtime.state import host_block


class NanError(Error, FloatingPointError):
    """An operator made a NaN under `check_nans`."""


def check_nans() -> AbstractContextManager[object]:
    """From now on, raise a NanError on every rank at the first operator whose result has a NaN.

    The error names the operator and your line; in the backward pass, those of the forward call. Jitted functions
    run eagerly, and ranks communicate after each operator, so this is slow. Used as `with check_nans():`, the
    check ends with the block.
    """
    if now.engine.records:
        raise TraceError("there are no values to check under jit or dry_run; put check_nans() around the jitted call")
    ending = ExitStack()
    ending.callback(setattr, now, "engine", now.engine)
    now.engine = _Checker()
    return ending


class _Checker(Eager):
    """Computes as usual, and after each call asks whether any rank has a NaN."""

    names_operators = True

    @property
    def root(self) -> Engine:
        return EAGER

    def run(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str) -> None:
        super().run(op, operands, results, why)
        if not any(result.dtype in dtypes.INEXACT for result in results):
            return
        found = any(map(_has_nan, results))
        if not all(type.layout.is_whole for type in op.types) or op.grid.size < self.world.size:
            found = bool(self.world.extremes([found], "check_nans")[1][0])
        if found:
            raise NanError(self._describe(op, operands, results))

    def _describe(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...]) -> str:
        seen = self.world.share([any(map(_has_nan, side)) for side in (results, operands)], "the report of check_nans")
        name = now.operator or op.name
        if now.forward is not None:
            name = f"the gradient of {now.forward.origin.operator or now.forward.op.name}"
        verb = "got a NaN in an operand" if any(came_in for _, came_in in seen) else "made a NaN"
        ranks = name_ranks(rank for rank, (has_nan, _) in enumerate(seen) if has_nan)
        return (
            f"{name} at {now.where or user_line()} {verb}, on {ranks}: "
            f"{op.name}({', '.join(str(x.type) for x in operands)}) -> {', '.join(map(str, op.types))}"
        )


def _has_nan(value: Value) -> bool:
    return value.dtype in dtypes.INEXACT and value.data is not None and bool(np.isnan(host_block(value)).any())
