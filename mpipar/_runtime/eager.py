"""The engine that computes each call at once, so that it never waits for a compiler."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from time import perf_counter
from typing import Any

import numpy as np

from mpipar._backends.selection import selected
from mpipar._base.errors import Error, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import Context, now, setting
from mpipar._ir.graph import LazyValue, Value
from mpipar._ir.primitive import Op
from mpipar._partition.calls import Partitioning
from mpipar._runtime.consensus import first_error
from mpipar._runtime.hooks import announce, eager_observers, watchers
from mpipar._runtime.session import session
from mpipar._runtime.state import host_block
from mpipar._runtime.threads import turn
from mpipar._sharding.collective import describe
from mpipar._sharding.exchange import takes_part
from mpipar._sharding.grid import Grid, world_grid
from mpipar._sharding.leg import Leg
from mpipar._sharding.messages import bucket
from mpipar._sharding.network import Network
from mpipar._transport.transfer import Transfer
from mpipar._transport.world import World

_KEPT_BYTES = 1 << 14
_RESHARD_DEPTH = 4
"""`_reshard`, `run`, `emit` and its caller."""


class Eager(Partitioning):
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

    @cached_property
    def threads(self) -> int:  # type: ignore[override]
        """How many each rank computes with."""
        return session().threads

    @cached_property
    def network(self) -> Network:  # type: ignore[override]
        """Where the ranks are."""
        return session().network

    def run(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str) -> None:
        """Compute this rank's blocks of the results."""
        started = eager_observers and perf_counter()
        digest, arrays = op.digest, []
        for x in operands:
            digest = hash((digest, x.digest))
            arrays.append(x.data)
        if op.communicates:
            with turn:
                blocks: Sequence[Any] = [self._reshard(op.params["leg"], operands[0], digest, why)]
        else:
            blocks = self._compute_together(op, arrays) if op.may_fail else self._compute(op, arrays)
        if len(results) == 1:
            results[0].data, results[0].digest = blocks[0], digest
        else:
            for index, result in enumerate(results):
                result.data, result.digest = blocks[index], digest + index
        if started:
            for observer in eager_observers:
                observer(op, started, perf_counter())

    def adopt(self, holder: Any) -> Value:
        """Compute a lazy value, or take a snapshot of state that plans overwrite."""
        with turn:  # another thread may be tracing a function that uses the tensor, or overwriting it
            return self.materialized(holder._value).snapshot()

    def materialized(self, value: Value) -> Value:
        """`value`, computed now if it is lazy."""
        if isinstance(value, LazyValue) and value.initializer is not None:
            with setting(engine=self, transcript=None, taping=False, stage=None, scope=None):
                made = value.initializer(value.type)
            value.data, value.digest, value.initializer = made.data, made.digest, None
        if value.data is None and value.storage is None:
            raise TraceError(
                f"the tensor used at {user_line()} was made under jit or dry_run and has no data; "
                "return it from the jitted function, or store it with mp.assign"
            )
        return value

    def read_scalar(self, value: Value) -> Any:
        """The number in a scalar that this rank holds."""
        return host_block(value).item()

    def _compute(self, op: Op, arrays: list[Any]) -> Sequence[Any]:
        if op.is_identity:
            return arrays
        block = op.block(self.rank)
        if block is None:
            return [np.empty(type.local_shape(self.rank), type.dtype) for type in op.types]
        return selected.backend.evaluate(block, arrays)

    def _compute_together(self, op: Op, arrays: list[Any]) -> Sequence[Any]:
        """Raise on all ranks what only those that hold the wrong values can see."""
        try:
            blocks, problem = self._compute(op, arrays), None
        except Error as error:
            blocks, problem = (), type(error)(f"{error} (at {now.where or user_line()})")
        if not all(x.layout.is_whole for x in op.operands) or op.grid.size < self.world.size:
            with turn:
                problem = first_error(problem, "a check of indices")
        if problem:
            raise problem
        return blocks

    def _reshard(self, leg: Leg, value: Value, digest: int, why: str) -> np.ndarray:
        world = self.world
        if value.settled is not None and leg.target.layout is leg.source.layout.settled:
            return value.settled
        if watchers:
            announce(
                [
                    (
                        describe((leg,), world.rank, self.network, now.where or user_line(), why),
                        takes_part(leg, world.rank),
                    )
                ]
            )
        source = host_block(value)
        if kept := _kept_transfer(world, leg):
            held, transfer, target = kept
            held[...] = source
        else:
            transfer, target = _transfer(world, leg, np.asarray(source, order="C"))
        try:
            transfer.start(world.begin(digest, leg, _RESHARD_DEPTH))
            world.wait(transfer)
        except BaseException as error:
            if transfer.may_call_library and not isinstance(error, Error):  # a signal handler may raise anything
                world.note_interrupt()
                _kept_transfer.cache_clear()  # MPI may still write to their arrays
            raise
        return target.copy() if kept else target


def _transfer(world: World, leg: Leg, source: np.ndarray) -> tuple[Transfer, np.ndarray]:
    """A leg bound to `source` and to a new target."""
    planned, target = (
        bucket((leg,), world.rank, EAGER.network),
        np.empty(leg.target.local_shape(world.rank), source.dtype),
    )
    return Transfer(world, planned, np.empty(planned.scratch_bytes, np.uint8), [source], [target]), target


@lru_cache(maxsize=128)
def _kept_transfer(world: World, leg: Leg) -> tuple[np.ndarray, Transfer, np.ndarray] | None:
    """For small blocks, copying in and out of arrays that stay bound is quicker than binding new ones."""
    if max(leg.source.block_bytes, leg.target.block_bytes) > _KEPT_BYTES:
        return None
    source = np.empty(leg.source.local_shape(world.rank), leg.source.dtype)
    return source, *_transfer(world, leg, source)


EAGER = Context.engine = Eager()
