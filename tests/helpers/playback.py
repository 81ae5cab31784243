"""Carries a bucket out for all ranks of a world in one process, as MPI would."""

from collections import defaultdict, deque

import numpy as np

from mpipar._sharding.messages import bucket
from mpipar._transport.rounds import rounds_of


def play(legs, sources, network):
    """From each rank's source blocks, its target blocks. Also gives the bytes that have gone from host to host."""
    ranks, crossed = range(len(sources)), []
    buckets = [bucket(legs, rank, network) for rank in ranks]
    targets = [[np.full(leg.target.local_shape(rank), -7, leg.target.dtype) for leg in legs] for rank in ranks]
    arrays = [[np.full(x.scratch_bytes, 0x55, np.uint8), *a, *b] for x, a, b in zip(buckets, sources, targets)]
    hosts, plans = network.hosts_of(np.array(ranks)), [*map(rounds_of, buckets)]

    def work(phase):
        for rank, plan in current.items():
            for function, *regions in getattr(plan, phase):
                function(*(region(arrays[rank]) for region in regions))

    def deliver(sender, receiver, sent, room):
        assert sent.nbytes == room.nbytes
        room[...] = sent
        crossed.append(sent.nbytes * (hosts[sender] != hosts[receiver]))

    def bytes_of(rank, message):
        return arrays[rank][message.array].reshape(-1).view(np.uint8)[message.span]

    for number in range(max(map(len, plans))):
        current = {rank: plans[rank][number] for rank in ranks if number < len(plans[rank])}
        work("before")
        mail, calls = defaultdict(deque), defaultdict(lambda: defaultdict(list))
        for rank, plan in current.items():
            for message in plan.sends:
                mail[rank, message.peer].append(bytes_of(rank, message).copy())
            for hop, *places in plan.collectives:
                calls[tuple(hop.ranks)][rank].append((hop, *(place.region()(arrays[rank]) for place in places)))
        work("during")
        for rank, plan in current.items():
            for message in plan.receives:
                deliver(message.peer, rank, mail[message.peer, rank].popleft(), bytes_of(rank, message))
        assert not any(mail.values()), "a message has no receiver"
        for group, made in calls.items():
            for members in zip(*(made[rank] for rank in group), strict=True):
                _play_collective(group, members, deliver)
        work("after")
    return targets, sum(crossed)


def _play_collective(group, members, deliver):
    def span(array, spans, place):
        return array[spans.starts[place] :][: spans.sizes[place]]

    assert len({hop.call for hop, _, _ in members}) == 1
    for i, (sending, source, own_target) in enumerate(members):
        for j, (receiving, _, target) in enumerate(members):
            if i != j:
                sent = span(own_target, sending.receives, i) if sending.is_gather else span(source, sending.sends, j)
                deliver(group[i], group[j], sent, span(target, receiving.receives, i))
