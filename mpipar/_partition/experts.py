"""Sends each token to the ranks that hold its experts, and the results back.

Tokens are in blocks, one for each rank that splits them. A block sorts its pairs of a token and a choice by expert, and
has room for a fixed number of them in its message to each rank. What does not fit goes in a further round, so the room
depends on the mesh but no result does.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value, constant
from mpipar._partition.calls import move
from mpipar._partition.layouts import broadcast_as, gathered_along, indices, on_all_ranks
from mpipar._partition.requests import macro
from mpipar._partition.rounds import sum_of_rounds
from mpipar._partition.sorting import argsort
from mpipar._partition.tape import with_gradient
from mpipar._primitives import elementwise as e
from mpipar._primitives.contraction import reduce
from mpipar._primitives.indexing import gather, scatter
from mpipar._primitives.movement import along, broadcast, embed, reshape, slice_, transpose
from mpipar._primitives.ordering import cumsum
from mpipar._sharding.grid import Grid, contains
from mpipar._sharding.layout import Axes, Layout, make_layout, translate

Network = Callable[[Value, Value, Sequence[Value]], Value]
"""`(rows, sizes, weights)`: what the experts make of rows in groups. Operands are batches for `grouped_dot`."""

_ROOM = 1.5
"""A message has room for this many times the pairs that even routing would put into it."""
_LEAST_ROOM = 8
_NONE = -1
"""As an expert or an index: there is none. A lookup gives zeros for it, and a scatter drops it."""


class _Spread(NamedTuple):
    """The axes that split the experts, and the others that split the tokens."""

    grid: Grid
    expert_axes: Axes
    data_axes: Axes

    def by_block(self, ndim: int) -> Layout:
        """Dim 0, the blocks of tokens, lies where those do."""
        return make_layout(self.grid, (self.data_axes + self.expert_axes, *[()] * (ndim - 1)))

    def by_holder(self, ndim: int) -> Layout:
        """Dim 1, the holders of experts, lies where those do."""
        return make_layout(self.grid, (self.data_axes, self.expert_axes, *[()] * (ndim - 2)))


@macro
def through_experts(x: Value, choices: Value, weights: list[Value], network: Network, capacity: int | None) -> Value:
    """For tokens [tokens, width] and their distinct `choices` [tokens, k], each expert's result: [tokens, k, width].

    Dim 0 of each weight is the experts. An expert takes at most `capacity` tokens: first choices before second ones,
    and so on, and earlier tokens before later ones. The others get zeros.
    """
    (tokens, width), k, experts, spread = x.shape, choices.shape[1], weights[0].shape[0], _spread(x, weights)
    holders = spread.grid.count(spread.expert_axes)
    blocks = holders * spread.grid.count(spread.data_axes)
    length, held = max(1, -(-tokens // blocks)), -(-experts // holders)

    def in_blocks(value: Value) -> Value:
        value = _padded(move(value, spread.by_block(2), "tokens for experts"), blocks * length)
        return move(reshape(value, shape=(blocks, length, value.shape[1])), spread.by_block(3), "tokens for experts")

    choices = e.add(in_blocks(e.subtract(choices, _NONE)), _NONE)
    if capacity is not None and capacity < tokens:
        choices = _within_capacity(choices, experts, capacity)
    keys = reshape(choices, shape=(blocks, length * k))
    holder = e.floor_divide(keys, held)
    place = _places(holder, holders, _positions(keys, holders * held))
    sizes = reshape(_counts(keys, holders * held), shape=(blocks, holders, held))
    copies = broadcast(reshape(in_blocks(x), shape=(blocks, length, 1, width)), shape=(blocks, length, k, width))
    copies = reshape(copies, shape=(blocks, length * k, width))
    operands = [copies, holder, place, move(sizes, spread.by_holder(3), "the numbers of tokens for experts")]
    operands += [reshape(_padded(w, holders * held), shape=(holders, held, *w.shape[1:])) for w in weights]

    most = min(length * min(k, held), held * (tokens if capacity is None else capacity)) or 1
    room = max(_LEAST_ROOM, math.ceil(_ROOM * length * k * held / experts))
    # A loop holds up all the ranks of the world, so a pipeline stage has room for the worst case instead.
    if most <= _ROOM * room or spread.grid.size < now.engine.grid.size:
        results = _round(spread, network, most)(constant(0, dtypes.int64), operands)
    else:
        last = reshape(reduce(place, axes=(0, 1), kind="max"), shape=())
        stop = on_all_ranks(e.add(last, 1), "the most tokens for one rank's experts")
        results = sum_of_rounds(_round(spread, network, room), stop, room, operands, copies)
    results = reshape(results, shape=(blocks * length, k, width))
    return results if tokens == blocks * length else slice_(results, ranges=along(results.shape, 0, range(tokens)))


def _spread(x: Value, weights: Sequence[Value]) -> _Spread:
    layouts, tokens = [w.type.layout for w in weights], x.type.layout
    layout = max(layouts, key=lambda layout: (layout.grid.count(layout.dims[0]), not layout.is_replicated))
    grid = tokens.grid if layout.is_replicated and contains(layout.grid, tokens.grid) else layout.grid
    expert_axes = layout.real_dims[0]
    return _Spread(grid, expert_axes, tuple(a for a in translate(tokens, grid).real_dims[0] if a not in expert_axes))


def _round(spread: _Spread, network: Network, room: int) -> Callable[[Value, list[Value]], Value]:
    """The results for the pairs whose place is from `start` to `start + room`, and zeros for the others."""

    def run(start: Value, operands: list[Value]) -> Value:
        copies, holder, place, sizes, *weights = operands
        (blocks, holders, _), width = sizes.shape, copies.shape[2]
        place = e.subtract(place, start)
        is_sent = e.bitwise_and(e.less_equal(0, place), e.less(place, room))
        slot = e.where(is_sent, e.add(e.multiply(holder, room), place), _NONE)
        numbers = broadcast_as(e.subtract(indices(slot.shape, slot, 1, dtypes.int64), _NONE), slot.shape, slot)
        pair = e.add(scatter(numbers, slot, axis=1, shape=(blocks, holders * room), kind="sum"), _NONE)
        slot, pair = (reshape(index, shape=(*index.shape, 1)) for index in (slot, pair))

        ends = e.subtract(cumsum(sizes, axis=2, reverse=False), start)
        sizes = e.subtract(*(e.minimum(e.maximum(bound, 0), room) for bound in (ends, e.subtract(ends, sizes))))
        rows = reshape(_permuted(copies, pair, slot), shape=(blocks, holders, room, width))
        rows = network(move(rows, spread.by_holder(4), "tokens go to their experts"), sizes, weights)
        rows = move(rows, spread.by_block(4), "tokens return from their experts")
        return _permuted(reshape(rows, shape=(blocks, holders * room, width)), slot, pair)

    return run


@macro
def _permuted(rows: Value, sources: Value, targets: Value) -> Value:
    """The rows at `sources`. `targets` says where each goes, so that the gradient is a lookup too, and adds nothing."""
    with setting(taping=False):
        result = gather(rows, sources, axis=1)
    if not (now.taping and rows.tracked):
        return result

    def rule(seeds: dict[int, Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        return [_permuted(seeds[0], given[2], given[1]), None, None]

    return with_gradient([result], [rows, sources, targets], rule)[0]


def _within_capacity(choices: Value, experts: int, capacity: int) -> Value:
    """`choices` [blocks, length, k], with none where the expert is full. Ranks exchange only counts."""
    blocks, length, k = choices.shape
    queue = e.add(choices, e.multiply(indices(choices.shape, choices, 2, dtypes.int64), experts))
    queue = reshape(e.where(e.equal(choices, _NONE), choices, queue), shape=(blocks, length * k))
    counts = reshape(gathered_along(_counts(queue, k * experts), (0,)), shape=(blocks, k, experts))
    in_turn = reshape(transpose(counts, axes=(1, 0, 2)), shape=(k * blocks, experts))
    ahead = transpose(reshape(_before(in_turn, 0), shape=(k, blocks, experts)), axes=(1, 0, 2))
    ahead = gather(reshape(ahead, shape=(blocks, k * experts)), queue, axis=1)
    place = e.add(ahead, _places(queue, k * experts, _positions(queue, k * experts)))
    return e.where(e.less(reshape(place, shape=choices.shape), capacity), choices, _NONE)


def _positions(keys: Value, classes: int) -> Value:
    """Where each key of a block comes when they are sorted. Those that are none come last."""
    order = argsort(e.where(e.equal(keys, _NONE), classes, keys), 1)
    return argsort(order, 1)


def _places(keys: Value, classes: int, positions: Value) -> Value:
    """For each key, how many equal ones of its block come before it at these sorted `positions`; or none."""
    place = e.subtract(positions, gather(_before(_counts(keys, classes), 1), keys, axis=1))
    return e.where(e.equal(keys, _NONE), keys, place)


def _counts(keys: Value, classes: int) -> Value:
    """How often each block has each key."""
    ones = broadcast_as(constant(1, dtypes.int64), keys.shape, keys)
    return scatter(ones, keys, axis=1, shape=(keys.shape[0], classes), kind="sum")


def _before(counts: Value, axis: int) -> Value:
    return e.subtract(cumsum(counts, axis=axis, reverse=False), counts)


def _padded(value: Value, size: int) -> Value:
    """With zeros after it, so that dim 0 has `size`."""
    if size == value.shape[0]:
        return value
    return embed(value, ranges=tuple(map(range, value.shape)), shape=(size, *value.shape[1:]), hint=value.type.layout)
