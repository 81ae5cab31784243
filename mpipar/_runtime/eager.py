"""The engine that computes each call at once, with NumPy, so that it never waits for a compiler."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mpipar._base.errors import IndexingError, TraceError
from mpipar._base.location import user_line
from mpipar._comm.transfer import Transfer
from mpipar._comm.world import World
from mpipar._graph.context import Context, now, setting
from mpipar._graph.engine import Engine
from mpipar._graph.indexing import in_range
from mpipar._graph.primitive import Op
from mpipar._graph.value import Value
from mpipar._runtime.session import session
from mpipar._runtime.threads import turn
from mpipar._runtime.watchers import announce, watchers
from mpipar._sharding.collective import describe
from mpipar._sharding.exchange import takes_part
from mpipar._sharding.grid import Grid, world_grid
from mpipar._sharding.messages import bucket
from mpipar._sharding.route import Leg

_KEPT_BYTES = 1 << 14


class Eager(Engine):
    """Runs in the real world, which it starts when first asked about it."""

    @cached_property
    def world(self) -> World:
        """The job's ranks."""
        return session().world

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        """All the ranks."""
        return world_grid(self.world.size)

    @cached_property
    def rank(self) -> int:  # type: ignore[override]
        """This process's rank."""
        return self.world.rank

    def run(self, out: Value, op: Op, operands: tuple[Value, ...], why: str) -> None:
        """Compute this rank's block of `out`."""
        out.digest = hash((op.digest, *[x.digest for x in operands]))
        if op.communicates:
            assert op.leg is not None
            with turn:
                out.data = self._reshard(op.leg, operands[0], out.digest, why)
        elif op.primitive is in_range:
            out.data = self._check_indices(op, operands[0])
        else:
            out.data = self._compute(op, operands)

    def adopt(self, holder: Any) -> Value:
        """Make a value that was put off until now."""
        value: Value = holder._value
        if value.make is None:
            raise TraceError(
                f"the tensor used at {user_line()} was made under jit or dry_run and has no data; "
                "return it from the jitted function, or store it with mp.assign. If another thread is tracing a "
                "function that uses it, make that function's first call before the threads start"
            )
        with setting(engine=self, taping=False, stage=None, scope=None):
            made = value.make(value.type)
        value.data, value.digest, value.make = made.data, made.digest, None
        return value

    @np.errstate(all="ignore")
    def _compute(self, op: Op, operands: tuple[Value, ...]) -> np.ndarray:
        block = op.block(self.rank)
        if block is None:
            return np.empty(op.type.local_shape(self.rank), op.type.dtype)
        return np.asarray(op.primitive.evaluate(block, *[x.data for x in operands], **op.params))

    def _check_indices(self, op: Op, index: Value) -> np.ndarray:
        """Raise on all ranks what only those that hold the wrong index can see."""
        try:
            checked, problem = self._compute(op, (index,)), None
        except IndexingError as error:
            checked, problem = np.empty(0), IndexingError(f"{error} (at {now.where or user_line()})")
        if not index.type.layout.is_whole or index.type.layout.grid.size < self.world.size:
            problem = self.world.first_error(problem, "a check of indices")
        if problem:
            raise problem
        return checked

    def _reshard(self, leg: Leg, value: Value, digest: int, why: str) -> np.ndarray:
        source, world, rank = value.data, self.world, self.rank
        assert source is not None
        if isinstance(value.settled, np.ndarray) and leg.target.layout is leg.source.layout.settled:
            return value.settled
        if watchers:
            announce([(describe([leg], rank, now.where or user_line(), why), takes_part(leg, rank))])
        if kept := _kept_transfer(world, leg):
            held, transfer, target = kept
            held[...] = source
        else:
            transfer, target = _transfer(world, leg, np.asarray(source, order="C"))
        transfer.start(world.begin(digest, leg))
        world.wait(transfer)
        return target.copy() if kept else target


def _transfer(world: World, leg: Leg, source: np.ndarray) -> tuple[Transfer, np.ndarray]:
    """A leg bound to `source` and to a new target."""
    planned, target = bucket((leg,), world.rank), np.empty(leg.target.local_shape(world.rank), source.dtype)
    return Transfer(world, planned, np.empty(planned.scratch_bytes, np.uint8), [source], [target]), target


@lru_cache(maxsize=128)
def _kept_transfer(world: World, leg: Leg) -> tuple[np.ndarray, Transfer, np.ndarray] | None:
    """For small blocks, copying in and out of arrays that stay bound is quicker than binding new ones."""
    if max(leg.source.block_bytes, leg.target.block_bytes) > _KEPT_BYTES:
        return None
    source = np.empty(leg.source.local_shape(world.rank), leg.source.dtype)
    return source, *_transfer(world, leg, source)


EAGER = Context.engine = Eager()
