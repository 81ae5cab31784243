"""Reverse-mode differentiation of the one-process program. No collective has a backward of its own."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._graph.context import now, setting
from mpipar._graph.contraction import sum_to
from mpipar._graph.elementwise import add, cast
from mpipar._graph.primitive import move, reshard
from mpipar._graph.replay import Recall
from mpipar._graph.value import Value, ancestry, next_serial
from mpipar._sharding.layout import Layout

Cotangent = dict[Any, Value]
"""Contributions to one value's cotangent, summed by layout, so that each pending sum is reduced only once.

For a weight in half precision, or a value that micro-batches share, they are float32, so that nothing is rounded before
the sum over uses, micro-batches and ranks is whole.
"""


def tape(outputs: Iterable[Value], stop: Collection[Value] = ()) -> list[Value]:
    """The tracked values that lead to `outputs`, oldest first, looking no further than `stop`."""
    tracked = [value for value in outputs if value.tracked]
    return ancestry(tracked, lambda v: () if v.owner or v in stop else [x for x in v.inputs if x.tracked])


def cotangents(seeds: Sequence[tuple[Value, Value]], wanted: dict[Value, Layout]) -> dict[Value, Value]:
    """Propagate `seeds`, pairs of an output and its cotangent, back to the `wanted` values.

    Each that they reach gets its cotangent fully reduced, under the layout that `wanted` gives for it.
    """
    needed = set(wanted)
    users: Counter[Value] = Counter()
    for value in tape((output for output, _ in seeds), wanted):
        inputs = [x for x in value.inputs if x in needed] if value not in wanted and not value.owner else []
        users.update(inputs)
        if inputs:
            needed.add(value)
    found: dict[Value, Cotangent] = {}
    for output, seed in seeds:
        if output in needed:
            _accumulate(found.setdefault(output, {}), seed)

    ready = [_turn(value) for value in found if not users[value]]
    heapq.heapify(ready)
    recall = Recall()
    with setting(stage=None, scope=now.scope, where=None, defers=False):
        outer = now.scope
        while ready:
            value = heapq.heappop(ready)[-1]
            if value in wanted:
                continue
            if value in found:
                now.where, now.scope, now.defers = value.where, outer or value.scope, value.is_weight
                _step(value, found.pop(value), needed, found, recall)
            recall.release(value)
            for x in value.inputs:
                users[x] -= 1
                if x in needed and not users[x]:
                    heapq.heappush(ready, _turn(x))

    with setting(bucket=next_serial(), stage=None):  # every reshard first, so that none depends on another
        moved = {x: [move(g, wanted[x], "gradient") for g in found[x].values()] for x in wanted if x in found}
    with setting(stage=None):
        return {x: _converted(reduce(_add, parts), x.dtype) for x, parts in moved.items()}


def _turn(value: Value) -> tuple[int, int, int, int, Value]:
    """Latest first, but micro-batches in their own order, which is the one in which their gradients can be added."""
    call, piece = value.scope[:2] if value.scope else (value.serial, 0)
    return -call, piece, -value.serial, next_serial(), value


def _step(value: Value, parts: Cotangent, needed: set[Value], found: dict[Value, Cotangent], recall: Recall) -> None:
    """Hand the cotangent of `value` on to its inputs."""
    assert value.op is not None and value.op.primitive.gradient is not None
    primitive, params, scope = value.op.primitive, value.op.params, now.scope

    def enter_phase(x: Value) -> None:
        now.scope = scope and scope._replace(phase="weights" if x.is_weight else "backward")

    enter_phase(value)
    if primitive is reshard:
        (x,) = value.inputs
        for passed in (_as_addend(part, x, value) for part in parts.values()):
            # The gradient of a gathered parameter is as large as all of it, so it is scattered at once.
            gathered = value.transient and value.is_weight and value.op.communicates
            _accumulate(
                found.setdefault(x, {}), move(passed, x.type.layout.settled, "gradient") if gathered else passed
            )
        return
    g: Any = parts if value.dtype.hasobject else _settle(value, parts)
    arguments = [g, value if value.dtype.hasobject else recall(value), *map(recall, value.inputs)]
    joint = value.op.primitive.gradient(*_rounded(*arguments), **params) if primitive.joint else None
    for index, x in enumerate(value.inputs):
        if x in needed:
            enter_phase(x)
            if joint is None:
                given = map(_widened, arguments) if x.is_weight else _rounded(*arguments)
                part = value.op.primitive.gradient(index, *given, **params)
            else:
                part = joint[index]
            if isinstance(part, dict):
                found.setdefault(x, {}).update(part)
            elif part is not None:
                _accumulate(found.setdefault(x, {}), sum_to(_as_addend(part, x, value), x.shape))


def _as_addend(part: Value, x: Value, user: Value) -> Value:
    """A contribution to the cotangent of `x`, in the dtype in which those are added up."""
    is_shared_by_micro_batches = user.scope is not None and x.scope is None
    return _widened(part) if x.is_weight or is_shared_by_micro_batches else part


def _converted(value: Value, dtype: np.dtype) -> Value:
    return value if value.dtype == dtype else cast(value, dtype=dtype)


def _widened(value: Value) -> Value:
    return _converted(value, dtypes.computing(value.dtype))


def _rounded(g: Any, result: Value, *operands: Value) -> list[Any]:
    """The arguments of a gradient rule, with the cotangent in the dtype of the result."""
    return [g if result.dtype.hasobject else _converted(g, result.dtype), result, *operands]


def _add(a: Value, b: Value) -> Value:
    return add(a, b) if a.dtype == b.dtype else add(_widened(a), _widened(b))


def _accumulate(parts: Cotangent, g: Value) -> None:
    layout = g.type.layout
    parts[layout] = _add(parts[layout], g) if layout in parts else g


def _settle(value: Value, parts: Cotangent) -> Value:
    """The sum of the parts, in the layout of `value`. For a weight, sums that can stay pending do."""
    layout = value.type.layout.settled
    if value.is_weight and len(parts) == 1:
        (g,) = parts.values()
        held = g.type.layout
        if layout.is_replicated and not held.cut_axes:
            return g
        if held.grid is layout.grid:
            layout = layout.with_pending(tuple(axis for axis in held.pending if axis not in layout.cut_axes))
    return reduce(_add, [move(g, layout, "cotangent") for g in parts.values()])
