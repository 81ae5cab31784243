"""Attention over a cut sequence. Heads that outnumber the ranks go by all-to-all, and a single one around a ring."""

import pytest
from attending import all_close, formula, kept_by_dropout, masks, operands, with_gradients
from oracles import eagerly_and_compiled, kinds

import mpipar as mp
from mpipar import Shard


def along_sequence(*arrays):
    return [mp.shard_tensor(array, mp.make_mesh(sp=-1), [Shard(2)]) for array in arrays]


@pytest.mark.mpi
@pytest.mark.parametrize("heads, key_heads", [(9, 9), (8, 2), (1, 1), (2, 1)])
@eagerly_and_compiled
def test_masks_groups_and_dropout_on_uneven_blocks(run, heads, key_heads):
    for queries, keys, name, causal in (13, 22, "random", True), (17, 2, "padding", False), (2, 7, "by query", True):
        arrays, scores = operands(2, heads, key_heads, queries, keys, 4, 5), (2, heads, queries, keys)
        mask, cut = masks(*scores)[name], along_sequence(*arrays)
        expected = formula(*arrays, mask, causal, kept=kept_by_dropout(0.25, *scores))
        found = run(with_gradients)(*cut, mask=mask, causal=causal, dropout=0.25)
        all_close(found, expected)
        assert all(x.placements == [Shard(2)] for x in found)


def planned(ranks, heads, key_heads, length, rank=0, dtype=mp.float32, **options):
    """The plan of both passes, and the bytes of a rank's share of the queries."""
    with mp.dry_run(ranks, rank):
        mesh = mp.make_mesh(sp=ranks)
        q, k = (mp.zeros((1, n, length, 64), dtype, mesh=mesh, placements=[Shard(2)]) for n in (heads, key_heads))
        return mp.jit(with_gradients).plan(q, k, k + 1, q + 1, **options), 4 * q.size // ranks


def received(plan):
    return sum(collective.bytes_received for collective in plan.collectives)


def test_enough_heads_go_by_all_to_all():
    plan, share = planned(8, 16, 16, 4096, causal=True)
    assert kinds(plan.collectives) == ["all_to_all"] * 8
    assert received(plan) == 7 * share
    assert plan.peak_bytes < 22 * share


@pytest.mark.parametrize("ranks", [4, 32])
def test_a_ring_holds_a_few_blocks_and_passes_each_on_while_it_computes(ranks):
    plan, share = planned(ranks, 1, 1, 4096 * ranks, rank=2)
    assert set(kinds(plan.collectives)) == {"send_recv"}
    assert received(plan) == (6 * (ranks - 1) + 2) * share
    assert plan.peak_bytes < 28 * share
