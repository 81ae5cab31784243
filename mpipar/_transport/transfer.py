"""Carries a bucket of legs out, as non-blocking point-to-point messages and ordered local sums.

Sums are done here and not by MPI, whose MAX drops NaN, which has no half precision, and whose non-blocking
reductions advance too little while a kernel runs. Every replica adds in the same order, so all get the same bits.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.quiet import quiet_runner
from mpipar._sharding.exchange import Pieces
from mpipar._sharding.layout import Box, Shape
from mpipar._sharding.messages import Bucket, Part, is_packed
from mpipar._transport.world import World

MESSAGE_BYTES = 1 << 30
"""Longer runs are cut into several messages, since some MPIs count in 32 bits."""

_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}

Region = Callable[[list[np.ndarray]], np.ndarray]
"""Finds part of a block among a transfer's arrays: its scratch, then its sources, then its targets."""


class _Message(NamedTuple):
    peer: int
    array: int
    span: slice


class _Round(NamedTuple):
    """Copies `before` sending, the messages, copies `during` their flight and the work `after` it."""

    before: list[tuple[Any, ...]]
    receives: list[_Message]
    sends: list[_Message]
    during: list[tuple[Any, ...]]
    after: list[tuple[Any, ...]]


class Transfer:
    """A bucket bound to contiguous arrays. It can be started again and again."""

    arrived = 0.0
    """The `perf_counter` at which it was last found complete."""

    def __init__(
        self, world: World, bucket: Bucket, scratch: np.ndarray, sources: list[np.ndarray], targets: list[np.ndarray]
    ) -> None:
        arrays = [scratch, *sources, *targets]
        raw = world.MPI.buffer

        def bind(jobs: list[tuple[Any, ...]]) -> list[tuple[Any, list[np.ndarray]]]:
            return [(job[0], [region(arrays) for region in job[1:]]) for job in jobs]

        def messages(post: Any, planned: list[_Message]) -> list[tuple[Any, Any, int]]:
            return [(post, raw(arrays[array])[span], peer) for peer, array, span in planned]

        self._rounds = [
            (
                plan.before and bind(plan.before),
                messages(world.comm.Irecv, plan.receives) + messages(world.comm.Isend, plan.sends),
                plan.during and bind(plan.during),
                plan.after and bind(plan.after),
            )
            for plan in _plan(bucket)
        ]
        self._round = self._end = len(self._rounds)
        self._have_arrived, self._tag_limit = world.MPI.Request.Testall, world.tag_limit

    def start(self, tag: int) -> None:
        """Post the first round. Rounds use `tag`, `tag + 1`, ..."""
        self._tag, self._round = tag, 0
        self._post()

    def test(self) -> bool:
        """Finish the rounds whose messages have arrived, and say whether that was all of them."""
        while self._round < self._end:
            if not self._have_arrived(self._requests):
                return False
            for function, arrays in self._rounds[self._round][3]:
                function(*arrays)
            self._round += 1
            if self._round < self._end:
                self._post()
            else:
                self.arrived = time.perf_counter()
        return True

    def peers(self) -> set[int]:
        """The ranks whose messages are still under way."""
        if self._round == self._end:
            return set()
        messages = self._rounds[self._round][1]
        return {peer for (_, _, peer), request in zip(messages, self._requests) if not request.Get_status()}

    def _post(self) -> None:
        before, messages, during, _ = self._rounds[self._round]
        tag = (self._tag + self._round) % self._tag_limit
        for function, arrays in before:
            function(*arrays)
        self._requests = [post(buffer, peer, tag) for post, buffer, peer in messages]
        for function, arrays in during:
            function(*arrays)


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    target[...] = source


def _zero(target: np.ndarray) -> None:
    target[...] = 0


def _combine(function: np.ufunc, target: np.ndarray, first: np.ndarray, *others: np.ndarray) -> None:
    total = np.empty(target.shape, np.float32) if target.dtype in dtypes.HALVES else target
    quietly = quiet_runner()
    for other in others:
        first = quietly(function, first, other, out=total, dtype=total.dtype)
    if first is not target:
        quietly(_copy, target, first)


class _Place(NamedTuple):
    """A contiguous block: one of the arrays, or a run of the scratch."""

    array: int
    offset: int
    shape: Shape
    dtype: np.dtype

    def region(self, box: Box | None = None) -> Region:
        array, offset, shape, dtype = self
        whole = box is None or box.shape == shape
        index: Any = (*box.slices, ...) if box else ...
        if array:
            return (lambda arrays: arrays[array]) if whole else lambda arrays: arrays[array][index]
        if whole:
            return lambda arrays: np.ndarray(shape, dtype, arrays[0], offset)
        return lambda arrays: np.ndarray(shape, dtype, arrays[0], offset)[index]

    def messages(self, peer: int, box: Box) -> list[_Message]:
        first = self.offset + self.dtype.itemsize * int(
            np.ravel_multi_index(box.start, self.shape) if self.shape else 0
        )
        return _cut(peer, self.array, first, first + self.dtype.itemsize * math.prod(box.shape))


def _cut(peer: int, array: int, start: int, stop: int) -> list[_Message]:
    return [_Message(peer, array, slice(at, min(at + MESSAGE_BYTES, stop))) for at in range(start, stop, MESSAGE_BYTES)]


class _Scratch:
    """Hands out runs of the scratch array."""

    def __init__(self) -> None:
        self.used = 0

    def align(self) -> int:
        self.used = -(-self.used // 64) * 64
        return self.used

    def take(self, shape: Shape, dtype: np.dtype) -> _Place:
        place = _Place(0, self.used, shape, dtype)
        self.used += math.prod(shape) * dtype.itemsize
        return place


@lru_cache(maxsize=4096)
def _plan(bucket: Bucket) -> list[_Round]:
    """The copies, messages and sums of each round, for any arrays of the bucket's shapes."""
    scratch, count = _Scratch(), len(bucket.legs)
    stops = []
    for index, leg in enumerate(bucket.legs):
        shapes, dtype = [t.local_shape(bucket.rank) for t in leg.types], leg.source.dtype
        scratch.align()
        between = [scratch.take(shape, dtype) for shape in shapes[1:-1]]
        stops.append(
            [_Place(1 + index, 0, shapes[0], dtype), *between, _Place(1 + count + index, 0, shapes[-1], dtype)]
        )
    rounds = []
    for number, parts in enumerate(bucket.rounds):
        sources, targets = ([stops[part.index][number + side] for part in parts] for side in (0, 1))
        packed = [is_packed(bucket.legs, bucket.legs[part.index]) for part in parts]
        outgoing = [(part.exchange.sends, part.packs_sends) for part in parts]
        incoming = [(part.exchange.receives, part.stages_receives) for part in parts]
        sends, packs = _messages(outgoing, sources, packed, scratch)
        receives, staged = _messages(incoming, targets, packed, scratch)
        plan = _Round([], receives, sends, [], [])
        for part, source, target, pack, stage in zip(parts, sources, targets, packs, staged):
            plan.before.extend((_copy, place.region(), source.region(box)) for box, place in pack.values())
            _finish(plan, part, source, target, stage, bucket.rank)
        rounds.append(plan)
    return rounds


Staged = dict[int, tuple[Box, _Place]]


def _messages(
    sides: Sequence[tuple[Pieces, bool]], blocks: Sequence[_Place], packed: Sequence[bool], scratch: _Scratch
) -> tuple[list[_Message], list[Staged]]:
    """The messages of one direction and, for each part, where in the scratch each peer's piece lies."""
    messages: list[_Message] = []
    staged: list[Staged] = [{} for _ in sides]
    shared: dict[int, list[tuple[int, Box]]] = {}
    for index, ((pieces, stages), block) in enumerate(zip(sides, blocks)):
        for peer, box in pieces.boxes():
            if packed[index]:
                shared.setdefault(peer, []).append((index, box))
            elif stages:
                start = scratch.align()
                staged[index][peer] = box, scratch.take(box.shape, block.dtype)
                messages += _cut(peer, 0, start, scratch.used)
            else:
                messages += block.messages(peer, box)
    for peer, boxes in shared.items():
        start = scratch.align()
        for index, box in boxes:
            staged[index][peer] = box, scratch.take(box.shape, blocks[index].dtype)
        messages += _cut(peer, 0, start, scratch.used)
    return messages, staged


def _finish(plan: _Round, part: Part, source: _Place, target: _Place, staged: Staged, rank: int) -> None:
    """Add the work that turns this rank's own piece and those that arrive into the target block."""
    exchange = part.exchange
    if exchange.is_zero:
        plan.during.append((_zero, target.region()))
    if not exchange.reduces:
        if exchange.own:
            plan.during.append((_copy, target.region(exchange.own[1]), source.region(exchange.own[0])))
        plan.after.extend((_copy, target.region(box), place.region()) for box, place in staged.values())
        return
    addends: dict[Box, list[Region]] = {}
    for peer, box in exchange.addends.boxes():
        if peer == rank and exchange.own:
            region = source.region(exchange.own[0])
        else:
            region = staged[peer][1].region() if peer in staged else target.region(box)
        addends.setdefault(box, []).append(region)
    combine = partial(_combine, _COMBINE[exchange.source.layout.reduction])
    plan.after.extend((combine, target.region(box), *regions) for box, regions in addends.items())
