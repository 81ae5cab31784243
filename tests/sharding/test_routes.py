"""The reshard planner, played out with NumPy for worlds larger than a test can start."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpipar._partition.route import route
from mpipar._sharding.exchange import exchanges
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import TensorType, make_layout

pytestmark = pytest.mark.quick

WORLD = 48


@st.composite
def layouts(draw, may_be_pending):
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3).filter(lambda s: math.prod(s) <= WORLD)))
    ranks = tuple(draw(st.permutations(range(WORLD)))[: math.prod(shape)])
    uses = {axis: draw(st.integers(0, 2 + may_be_pending)) for axis in draw(st.permutations(range(len(shape))))}
    first, second, _, pending = (tuple(axis for axis, use in uses.items() if use == kind) for kind in range(4))
    return make_layout(Grid(ranks, shape, tuple("xyz"[: len(shape)])), (first, second), pending)


def play_round(leg, number, blocks):
    """Every piece that a rank sends must be the one that its peer expects."""
    rounds = [exchanges(leg, rank)[number] for rank in range(WORLD)]
    sent = {(rank, peer): blocks[rank][box.slices] for rank, x in enumerate(rounds) for peer, box in x.sends.boxes()}
    results = [np.zeros(x.target.local_shape(rank), int) for rank, x in enumerate(rounds)]
    for rank, x in enumerate(rounds):
        for peer, box in x.addends.boxes():
            piece = blocks[rank][x.own[0].slices] if peer == rank else sent.pop((peer, rank))
            assert piece.shape == box.shape
            results[rank][box.slices] += piece
    assert not sent
    return results


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.sampled_from([1, 2, 7, 12, 150])] * 2), layouts(True), layouts(False))
def test_sends_pair_with_receives_and_give_each_rank_its_block(shape, old, new):
    source, array = TensorType(shape, np.dtype(int), old), np.arange(math.prod(shape)).reshape(shape)
    shares = dict(zip(old.grid.ranks, 1 + old.grid.index_along(old.pending)))
    blocks = [shares[rank] * array[source.box(rank).slices] if rank in shares else None for rank in range(WORLD)]
    for leg in route(source, new):
        for number in range(len(leg.types) - 1):
            blocks = play_round(leg, number, blocks)
    total = sum(set(shares.values())) * array
    for rank in new.grid.ranks:
        np.testing.assert_array_equal(blocks[rank], total[source.laid_out(new).box(rank).slices])
