"""The copies, messages, collectives and sums that carry a bucket out, for any arrays of its shapes."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from mpipar._sharding.exchange import Pieces
from mpipar._sharding.hops import Hop, Spans
from mpipar._sharding.layout import Box
from mpipar._sharding.messages import Bucket, Part, is_packed
from mpipar._sharding.relay import Packed, Relay
from mpipar._transport.places import Message, Place, Region, Round, Scratch, combiner, copy, cut_into_messages, zero

Stops = Sequence[Sequence[Place]]
"""For each leg its source, its block between rounds if it has two, and its target."""


@lru_cache(maxsize=4096)
def rounds_of(bucket: Bucket) -> list[Round]:
    """Each relay's hops take a round each, beside the rounds of the other relays and of the direct legs."""
    scratch, count = Scratch(), len(bucket.legs)
    stops = []
    for index, leg in enumerate(bucket.legs):
        shapes, dtype = [t.local_shape(bucket.rank) for t in leg.types], leg.source.dtype
        scratch.align()
        between = [scratch.take(shape, dtype) for shape in shapes[1:-1]]
        source, target = (Place(1 + index + side * count, 0, shapes[-side], dtype, False) for side in (0, 1))
        stops.append([source, *between, target])
    rounds: defaultdict[int, Round] = defaultdict(Round)
    for number, parts in enumerate(bucket.rounds):
        _add_direct(rounds[number], bucket, number, parts, stops, scratch)
    for relays in bucket.relays:
        following = map(rounds.__getitem__, itertools.count())
        for relay in relays:
            _add_relay([next(following) for _ in relay.hops], relay, stops, scratch)
    return list(rounds.values())


def _add_direct(
    plan: Round, bucket: Bucket, number: int, parts: Sequence[Part], stops: Stops, scratch: Scratch
) -> None:
    sources, targets = ([stops[part.index][number + side] for part in parts] for side in (0, 1))
    packed = [is_packed(bucket.legs, bucket.legs[part.index]) for part in parts]
    outgoing = [(part.exchange.sends, part.packs_sends) for part in parts]
    incoming = [(part.exchange.receives, part.stages_receives) for part in parts]
    plan.sends, packs = _messages(outgoing, sources, packed, scratch)
    plan.receives, staged = _messages(incoming, targets, packed, scratch)
    for part, source, target, pack, stage in zip(parts, sources, targets, packs, staged):
        plan.before.extend((copy, place.region(), source.region(box)) for box, place in pack.values())
        _finish(plan, part, source, target, stage, bucket.rank)


Staged = dict[int, tuple[Box, Place]]


def _messages(
    sides: Sequence[tuple[Pieces, bool]], blocks: Sequence[Place], packed: Sequence[bool], scratch: Scratch
) -> tuple[list[Message], list[Staged]]:
    """The messages of one direction and, for each part, where in the scratch each peer's piece lies."""
    messages: list[Message] = []
    staged: list[Staged] = [{} for _ in sides]
    shared: dict[int, list[tuple[int, Box]]] = {}
    for index, ((pieces, stages), block) in enumerate(zip(sides, blocks)):
        for peer, box in pieces.boxes():
            if packed[index]:
                shared.setdefault(peer, []).append((index, box))
            elif stages:
                start = scratch.align()
                staged[index][peer] = box, scratch.take(box.shape, block.dtype)
                messages += cut_into_messages(peer, 0, start, scratch.used)
            else:
                messages += block.messages(peer, box)
    for peer, boxes in shared.items():
        start = scratch.align()
        for index, box in boxes:
            staged[index][peer] = box, scratch.take(box.shape, blocks[index].dtype)
        messages += cut_into_messages(peer, 0, start, scratch.used)
    return messages, staged


def _finish(plan: Round, part: Part, source: Place, target: Place, staged: Staged, rank: int) -> None:
    """Add the work that turns this rank's own piece and those that arrive into the target block."""
    exchange = part.exchange
    if exchange.is_zero:
        plan.during.append((zero, target.region()))
    if not exchange.reduces:
        if exchange.own:
            plan.during.append((copy, target.region(exchange.own[1]), source.region(exchange.own[0])))
        plan.after.extend((copy, target.region(box), place.region()) for box, place in staged.values())
        return
    addends: dict[Box, list[Region]] = {}
    for peer, box in exchange.addends.boxes():
        if peer == rank and exchange.own:
            region = source.region(exchange.own[0])
        else:
            region = staged[peer][1].region() if peer in staged else target.region(box)
        addends.setdefault(box, []).append(region)
    combine = combiner(exchange.source.layout.reduction)
    plan.after.extend((combine, target.region(box), *regions) for box, regions in addends.items())


def _add_relay(rounds: Sequence[Round], relay: Relay, stops: Stops, scratch: Scratch) -> None:
    buffers = []
    for number, (size, dtype) in enumerate(relay.buffers):
        scratch.align()
        block = stops[relay.packs[0].leg][relay.round + (number > 0)]
        buffers.append(block.run(0, (size,)) if number in relay.shared else scratch.take((size,), dtype))
    if 0 not in relay.shared:
        rounds[0].before += [(copy, *pair) for pair in _pieces(relay.packs, buffers[0], stops, relay.round)]
    for plan, hop in zip(rounds, relay.hops):
        if hop is not None:
            _add_hop(plan, hop, buffers, relay.reduction)
    if len(buffers) - 1 not in relay.shared:
        rounds[-1].after += [(copy, b, a) for a, b in _pieces(relay.unpacks, buffers[-1], stops, relay.round + 1)]


def _pieces(all_packed: Iterable[Packed], flat: Place, stops: Stops, stop: int) -> Iterator[tuple[Region, Region]]:
    """Where each piece lies in a flat buffer, and in its block."""
    for index, pieces, offsets in all_packed:
        for (_, box), offset in zip(pieces.boxes(), offsets.tolist()):
            if 0 not in box.shape:
                yield flat.run(offset, box.shape).region(), stops[index][stop].region(box)


def _add_hop(plan: Round, hop: Hop, buffers: Sequence[Place], reduction: str) -> None:
    source, target = buffers[hop.source], buffers[hop.target]
    sends, receives = _runs(source, hop.sends), _runs(target, hop.receives)
    own = sends.pop(hop.place, None)
    if own is not None and hop.total is not None and not (hop.calls_library and hop.is_gather):
        receives[hop.place] = own  # an addend is read where it lies
    elif own is not None and source is not target:
        (plan.before if hop.calls_library else plan.during).append((copy, receives[hop.place].region(), own.region()))
    if hop.calls_library:
        plan.collectives.append((hop, source, target))
    else:
        for messages, runs in (plan.sends, sends), (plan.receives, receives):
            for place, run in runs.items():
                messages += run.messages(int(hop.ranks[place]), Box((0,), run.shape)) if place != hop.place else []
    if hop.total is not None and receives:
        plan.after.append((combiner(reduction), *(run.region() for run in (buffers[hop.total], *receives.values()))))


def _runs(buffer: Place, spans: Spans) -> dict[int, Place]:
    """Those that are not empty, by the places of their members."""
    pairs = zip(spans.starts.tolist(), spans.sizes.tolist())
    return {place: buffer.run(start, (size,)) for place, (start, size) in enumerate(pairs) if size}
