"""Packs the pieces of legs that meet in the same groups into flat buffers, for hops to carry."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpipar._sharding.exchange import Pieces
from mpipar._sharding.hops import Hop, Hops
from mpipar._sharding.layout import TensorType, all_boxes, row_major
from mpipar._sharding.leg import Leg
from mpipar._sharding.meeting import Form, Meeting, on_one_grid
from mpipar._sharding.network import Network

_MOST_LIBRARY_BYTES = 1 << 29
"""Some MPIs count in 32 bits, and a buffer may hold a block twice, or in float32."""


class Packed(NamedTuple):
    """Pieces of a block of a bucket's `leg`, and where each starts in a flat buffer."""

    leg: int
    pieces: Pieces
    offsets: np.ndarray

    @property
    def is_block(self) -> bool:
        """Whether the pieces lie in the buffer just as they do in the block, and are all of it."""
        pieces = self.pieces
        is_filled = pieces.shapes.prod(1) > 0
        places = pieces.starts @ np.array(row_major(pieces.block), np.int64)
        is_whole = pieces.size == np.prod(pieces.block) and pieces.are_contiguous
        return bool(is_whole and (places == self.offsets)[is_filled].all())


@dataclass(frozen=True, eq=False)
class Relay:
    """One round of some legs of a bucket, as one rank sees it."""

    round: int
    reduction: str
    packs: tuple[Packed, ...]
    """Into the first buffer."""
    hops: tuple[Hop | None, ...]
    unpacks: tuple[Packed, ...]
    """From the last."""
    buffers: tuple[tuple[int, np.dtype], ...]
    shared: frozenset[int]
    """The first buffer or the last, where that is the one leg's own block."""

    @property
    def scratch_bytes(self) -> int:
        """The memory of the other buffers, with room to align each."""
        return sum(size * dtype.itemsize + 64 for at, (size, dtype) in enumerate(self.buffers) if at not in self.shared)


def needs_relay(meeting: Meeting, rank: int, network: Network) -> bool:
    """Whether a rank's group does better than to send each piece straight from its block to its receiver."""
    if rank not in meeting.grid.members:
        return False
    size = meeting.grid.count(meeting.axes)
    if size > network.largest_direct_group:
        return True
    if network.hosts is None or meeting.form is Form.SHUFFLE:
        return False
    return 1 < len(np.unique(meeting.hosts(rank, network))) < size


def relay(legs: dict[int, Leg], round: int, meeting: Meeting, rank: int, network: Network) -> Relay:
    """The relay for a round of some legs, which are given by their indices in their bucket."""
    positions, form = meeting.positions(rank), meeting.form
    sides = [on_one_grid(leg)[round : round + 2] for leg in legs.values()]
    nbytes = sum(max(source.block_bytes, target.block_bytes) for source, target in sides)
    largest_direct = network.largest_direct_group if nbytes < _MOST_LIBRARY_BYTES else math.inf
    hops = Hops(meeting.grid.array[positions], meeting.hosts(rank, network), rank, sides[0][0].dtype, largest_direct)
    own, zero = positions[hops.place : hops.place + 1], np.zeros(1, np.int64)
    receivers = positions if form in (Form.SHUFFLE, Form.SCATTER) else own
    senders = positions if form in (Form.SHUFFLE, Form.GATHER) else own
    given = [_met(source, target, rank, receivers) for source, target in sides]
    taken = [_met(target, source, rank, senders) for source, target in sides]
    sent, received = (np.array([pieces.shapes.prod(1) for pieces in side]) for side in (given, taken))
    if form is Form.GATHER:
        starts = zero, hops.gather(received.sum(0))
    elif form is Form.SHUFFLE:
        starts = hops.shuffle(sent.sum(0), received.sum(0))
    elif form is Form.SCATTER:
        starts = hops.scatter(sent.sum(0)), zero
    else:
        hops.sum(int(sent.sum()))
        starts = zero, zero
    packs, unpacks = (
        tuple(map(Packed, legs, side, first + np.cumsum(sizes, 0) - sizes))
        for side, sizes, first in zip((given, taken), (sent, received), starts)
    )
    ends = {0: packs, len(hops.buffers) - 1: unpacks}
    shared = frozenset(at for at, side in ends.items() if len(side) == 1 and side[0].is_block)
    return Relay(round, meeting.reduction, packs, tuple(hops.hops), unpacks, tuple(hops.buffers), shared)


def _met(mine: TensorType, theirs: TensorType, rank: int, positions: np.ndarray) -> Pieces:
    """Where this rank's block meets those of `theirs` at `positions`, even if that is nowhere."""
    own = mine.layout.grid.position[rank]
    (origin, end), (starts, stops) = (
        [bounds[at] for bounds in all_boxes(type.shape, type.layout)] for type, at in ((mine, own), (theirs, positions))
    )
    starts = np.maximum(starts, origin)
    shapes = np.minimum(stops, end) - starts
    is_met = (shapes > 0).all(1, keepdims=True)
    return Pieces(
        mine.local_shape(rank), theirs.layout.grid.array[positions], (starts - origin) * is_met, shapes * is_met
    )
