"""Two-phase collective writing: ranks exchange their blocks' bytes so that each writes whole, aligned stripes.

An NFS client caches and writes back whole pages, so two hosts that write parts of one page overwrite each other's
bytes. Byte-range locks prevent that only where they work, and many cluster file systems are mounted without them. A
stripe is a multiple of every host's page size and has one writer, which needs no lock on any file system.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpipar._runtime.session import session
from mpipar._sharding.layout import Box, Shape

MIN_STRIPE_BYTES = 1 << 18
"""The largest page size that Linux has on any processor. Fixed, since hosts of one job may differ in theirs."""
_MAX_STRIPE_BYTES = 1 << 24
_STRIPES_PER_RANK = 8


class Source(NamedTuple):
    """A row-major array at `offset` in the file, and the disjoint blocks of it that `ranks` contribute."""

    offset: int
    dtype: np.dtype
    shape: Shape
    ranks: np.ndarray
    starts: np.ndarray
    """[contributor, dim], as `stops` is."""
    stops: np.ndarray
    block: np.ndarray
    """This rank's block, if it is among `ranks`."""


class _Slab(NamedTuple):
    """A box of a source that is contiguous in the file, from `offset` on."""

    source: Source
    box: Box
    offset: int

    def overlaps(self) -> tuple[np.ndarray, np.ndarray]:
        """[contributor, dim] starts and sizes of each block's intersection with the box."""
        starts = np.maximum(self.source.starts, self.box.start)
        return starts, np.maximum(np.minimum(self.source.stops, np.add(self.box.start, self.box.shape)) - starts, 0)


class _Stripe(NamedTuple):
    start: int
    stop: int
    writer: int
    slabs: list[_Slab]
    """Those that this rank has a part in."""


def own_stripes(sources: Sequence[Source]) -> Iterator[tuple[int, np.ndarray]]:
    """The offset and the bytes of each stripe that this rank must write. Collective: every rank must exhaust it.

    `sources` tile the file. In each round a rank assembles at most one stripe, which bounds its memory.
    """
    world = session().world
    for stripes in _schedule(sources, world.rank, world.size):
        yield from _assemble(stripes, world.rank)


def _schedule(sources: Sequence[Source], rank: int, ranks: int) -> list[list[_Stripe]]:
    """The rounds. A stripe goes to the least loaded of the ranks that hold much of it, so few bytes travel."""
    sources = [source for source in sources if math.prod(source.shape)]
    ends = [source.offset + math.prod(source.shape) * source.dtype.itemsize for source in sources]
    size, width = max(ends), MIN_STRIPE_BYTES
    while 2 * width <= min(_MAX_STRIPE_BYTES, size // (_STRIPES_PER_RANK * ranks)):
        width *= 2
    contents: list[list[_Slab]] = [[] for _ in range(0, size, width)]
    for source, end in zip(sources, ends):
        for index in range(source.offset // width, -(-end // width)):
            contents[index] += _slabs(source, max(source.offset, index * width), min(end, (index + 1) * width))
    rounds: dict[int, list[_Stripe]] = {}
    loads = np.zeros(ranks, np.int64)
    for index, slabs in enumerate(contents):
        held, mine = np.zeros(ranks, np.int64), []
        for slab in slabs:
            counts = slab.overlaps()[1].prod(axis=1)
            held[slab.source.ranks] += counts * slab.source.dtype.itemsize
            if counts[slab.source.ranks == rank].any():
                mine.append(slab)
        candidates = np.flatnonzero(2 * held >= held.max())
        writer = int(candidates[loads[candidates].argmin()])
        stripes = rounds.setdefault(int(loads[writer]), [])
        loads[writer] += 1
        if writer == rank or mine:
            stop = min(size, (index + 1) * width)
            stripes.append(_Stripe(index * width, stop, writer, slabs if writer == rank else mine))
    return list(rounds.values())


def _slabs(source: Source, start: int, stop: int) -> Iterator[_Slab]:
    """The fewest boxes that cover these bytes of the file: the rest of a row, whole rows, the start of a row."""
    shape = source.shape
    strides = [math.prod(shape[dim + 1 :]) * source.dtype.itemsize for dim in range(len(shape))]
    while start < stop:
        at = start - source.offset
        corner = tuple(at // stride % size for stride, size in zip(strides, shape))
        dim = next(dim for dim, stride in enumerate(strides) if at % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[dim], shape[dim] - corner[dim])
        yield _Slab(source, Box(corner, (*(1,) * dim, count, *shape[dim + 1 :])), start)
        start += count * strides[dim]


def _assemble(stripes: list[_Stripe], rank: int) -> list[tuple[int, np.ndarray]]:
    """One round: send this rank's pieces of others' stripes, and gather its own stripe, if it has one."""
    sends = [
        (np.ascontiguousarray(_own_piece(slab, rank), slab.source.dtype), stripe.writer)
        for stripe in stripes
        if stripe.writer != rank
        for slab in stripe.slabs
    ]
    receives, targets, assembled = [], [], []
    for stripe in (stripe for stripe in stripes if stripe.writer == rank):
        buffer = np.empty(stripe.stop - stripe.start, np.uint8)
        assembled.append((stripe.start, buffer))
        for slab in stripe.slabs:
            view = np.ndarray(slab.box.shape, slab.source.dtype, buffer, slab.offset - stripe.start)
            starts, sizes = slab.overlaps()
            for index in np.flatnonzero(sizes.all(axis=1)):
                target = view[Box(starts[index] - slab.box.start, sizes[index]).slices]
                if (peer := int(slab.source.ranks[index])) == rank:
                    target[...] = _own_piece(slab, rank)
                else:
                    receives.append((np.empty(target.shape, target.dtype), peer))
                    targets.append(target)
    session().world.exchange(receives, sends, "the stripes of a file")
    for target, (piece, _) in zip(targets, receives):
        target[...] = piece
    return assembled


def _own_piece(slab: _Slab, rank: int) -> np.ndarray:
    """A view of the part of this rank's block that lies in the slab."""
    (starts, sizes), index = slab.overlaps(), (slab.source.ranks == rank).argmax()
    return slab.source.block[Box(starts[index] - slab.source.starts[index], sizes[index]).slices]
