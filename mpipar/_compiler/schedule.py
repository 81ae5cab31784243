"""The list scheduler: one order of all steps, starts and waits, for all ranks.

A rank's program is that order with other ranks' steps left out. Starts never block and every wait follows its
start in the one order, so a plan cannot deadlock.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from mpipar._compiler.buckets import held_bytes, in_marked_buckets, in_parameter_buckets
from mpipar._compiler.priorities import Priority, priorities
from mpipar._compiler.simplify import base
from mpipar._compiler.steps import Step
from mpipar._ir.graph import Purpose, Value
from mpipar._sharding.exchange import takes_part

_IN_FLIGHT_BYTES = 1 << 25
"""Gradients stay in memory until their reduction is awaited. Beyond this much, the oldest is awaited at once."""
_SENDS_IN_FLIGHT = 2
_AT_ONCE: Priority = (-2,)
_NEXT: Priority = (-1,)


class Event(NamedTuple):
    """`run` a step that computes; `start` or `wait` for one that communicates."""

    action: str
    step: Step


def schedule(steps: Sequence[Step], replaces: Mapping[Value, Value]) -> list[Event]:
    """Order `steps`, which are in program order. `replaces` gives the old state that a result is written over."""
    steps = in_marked_buckets(steps)
    needs = _needs(steps)
    early = _early_updates(steps, needs, replaces)
    merged = in_parameter_buckets(steps, _joined(needs, early))
    if len(merged) < len(steps):
        steps, needs = merged, _needs(merged)
    order = _ordered(steps, _joined(needs, early), early)
    return _with_waits(_prefetched(order, needs), needs)


def _needs(steps: Sequence[Step]) -> dict[Step, list[Step]]:
    """For each step, those whose results it reads."""
    producer = {node: step for step in steps for node in step.outputs}
    return {step: list(dict.fromkeys(producer[x] for x in map(base, step.inputs) if x in producer)) for step in steps}


def _joined(needs: Mapping[Step, list[Step]], more: Mapping[Step, list[Step]]) -> dict[Step, list[Step]]:
    return {step: needs[step] + more.get(step, []) for step in needs}


def _early_updates(
    steps: Sequence[Step], needs: Mapping[Step, Sequence[Step]], replaces: Mapping[Value, Value]
) -> dict[Step, list[Step]]:
    """The steps that run as soon as they can, each with those that it must follow all the same.

    An update of state, and the scalars that it uses, run while the gradient is still in the cache, and free it. They
    follow the readers of the old state, and the steps that may fail, before which no state is written.
    """
    early: dict[Step, list[Step]] = {}
    readers: dict[Value, list[Step]] = defaultdict(list)
    checks: list[Step] = []
    for step in steps:
        before = [reader for node in step.outputs if node in replaces for reader in readers[replaces[node]]]
        updates = not replaces.keys().isdisjoint(step.outputs)
        is_plain = not any(other.legs or other.scope for other in (step, *needs[step], *before))
        if is_plain and step.domain is not None and (updates or not step.domain.ndim):
            early[step] = list(dict.fromkeys(x for x in before + checks * updates if x not in needs[step]))
        for source in map(base, step.inputs):
            readers[source].append(step)
        if step.op.may_fail:
            checks.append(step)
    return early


def _ordered(steps: Sequence[Step], needs: Mapping[Step, Sequence[Step]], early: Container[Step]) -> list[Step]:
    """Always take the most urgent ready step. A step is as urgent as any that needs it."""
    own = priorities(steps, needs)
    users = defaultdict(list)
    for step in steps:
        for need in needs[step]:
            users[need].append(step)
    urgency = dict(own)
    for step in reversed(_listed(steps, needs, users, own)):
        urgency[step] = min([own[step], *(urgency[user] for user in users[step])])
    # Collectives start as soon as they can, but a gathered parameter takes memory, so it waits to be needed.
    keys = {
        s: (_AT_ONCE if s.legs and s.anchor.purpose is not Purpose.PARAMETER else _NEXT if s in early else urgency[s])
        + own[s]
        for s in steps
    }
    return _listed(steps, needs, users, keys)


def _listed(
    steps: Sequence[Step],
    needs: Mapping[Step, Sequence[Step]],
    users: Mapping[Step, Sequence[Step]],
    keys: Mapping[Step, Priority],
) -> list[Step]:
    missing = {step: len(needs[step]) for step in steps}
    ready = sorted((keys[step], step) for step in steps if not missing[step])
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for user in users[order[-1]]:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, (keys[user], user))
    assert len(order) == len(steps), "fusion and buckets never make a cycle"
    return order


def _prefetched(order: list[Step], needs: Mapping[Step, Sequence[Step]]) -> list[Step]:
    """Start each gather of a parameter one gather ahead, so that it travels while the last one is used."""
    place: dict[Step, float] = {step: index for index, step in enumerate(order)}
    previous: dict[object, float] = {}
    for index, step in enumerate(order):
        if step.anchor.purpose is Purpose.PARAMETER:
            place[step] = max([previous.get(step.grid, index), *(place[need] for need in needs[step])]) + 0.25
            previous[step.grid] = index
            place[step] = min(place[step], index)
    return sorted(order, key=place.__getitem__)


def _with_waits(order: Sequence[Step], needs: Mapping[Step, Sequence[Step]]) -> list[Event]:
    """Wait for each collective as late as possible."""
    events: list[Event] = []
    flying: dict[Step, int] = {}

    def wait(step: Step) -> None:
        del flying[step]
        events.append(Event("wait", step))

    for step in order:
        for need in needs[step]:
            if need in flying:
                wait(need)
        if step.legs and step.anchor.purpose is Purpose.GRADIENT:
            earlier = deque(other for other in flying if flying[other] and other.grid is step.grid)
            while earlier and sum(flying[other] for other in earlier) + held_bytes(step) > _IN_FLIGHT_BYTES:
                wait(earlier.popleft())
        events.append(Event("start" if step.legs else "run", step))
        if step.legs:
            flying[step] = held_bytes(step) if step.anchor.purpose is Purpose.GRADIENT else 0
    return events + [Event("wait", step) for step in flying]


def events_of(events: Sequence[Event], rank: int) -> list[Event]:
    """The events in which `rank` has a part.

    A rank that only sends does not stop for the receiver until a few more sends have started. Waiting later than
    the one order says cannot cause a deadlock.
    """
    mine: list[Event] = []
    sending: deque[Step] = deque()
    for event in events:
        step = event.step
        if rank in step.grid.members:
            mine.append(event)
        elif step.legs and takes_part(step.legs[0], rank):
            if event.action == "wait":
                sending.append(step)
                continue
            mine.append(event)
            while len(sending) >= _SENDS_IN_FLIGHT:
                mine.append(Event("wait", sending.popleft()))
    return mine + [Event("wait", step) for step in sending]
