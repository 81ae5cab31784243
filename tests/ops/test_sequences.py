"""Attention over a cut sequence. Heads that outnumber the ranks go by all-to-all, and a single one around a ring."""

import itertools
from functools import partial

import numpy as np
import pytest
from attending import all_close, formula, kept_by_dropout, masks, operands, with_gradients
from kernel_checks import only_c
from oracles import close, distinct, eagerly_and_compiled, finite_difference, kinds, square_mesh

import mpipar as mp
from mpipar import Shard
from mpipar._primitives.attention import attend, positions

pytestmark = pytest.mark.meshes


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
    flying = {}
    for action, step in plan._compilation.events:
        if action == "start":
            flying[step] = False
        elif action == "wait":
            assert flying.pop(step) or "ring" not in step.origin.why
        elif step.flops:
            flying = dict.fromkeys(flying, True)


def turns_of(plan):
    return [node.op for node in plan._compilation.graph.nodes if node.op.primitive is attend]


def test_each_turn_of_a_causal_ring_gives_all_ranks_the_same_work():
    plan, share = planned(4, 1, 1, 1022, causal=True)
    pairs = [
        [np.greater_equal.outer(*(positions(op.block(rank), side) for side in (0, 1))).sum() for rank in range(4)]
        for op in turns_of(plan)
    ]
    assert np.shape(pairs) == (4, 4) and np.sum(pairs) == 1022 * 1023 // 2
    assert np.max(pairs) < 1.02 * np.min(pairs)
    assert received(plan) < (6 * 3 + 8) * 1.01 * share


@pytest.mark.parametrize(
    "ranks, heads, key_heads, length, turns",
    [
        (16, 8, 8, 8192, 2),
        (256, 8, 8, 1 << 16, 32),
        (4, 8, 4, 4096, 1),
        (4, 5, 5, 1 << 16, 4),  # an all-to-all would leave a rank without heads
        (4, 32, 1, 4096, 4),  # keys are so few that a ring moves less
    ],
)
def test_bytes_and_work_choose_the_ring(ranks, heads, key_heads, length, turns):
    plan, share = planned(ranks, heads, key_heads, length, causal=key_heads > 1)
    assert len(turns_of(plan)) == turns
    assert plan.peak_bytes < 30 * share


def test_half_precision_travels_as_it_is():
    full, half = [received(planned(4, 1, 1, 4096, dtype=dtype)[0]) for dtype in (mp.float32, mp.bfloat16)]
    assert half / full == (4 * 3 / 2 + 2 * 4) / (4 * 3 + 2 * 4)  # but gradients are added up in float32


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", [mp.float32, mp.bfloat16, mp.float16])
def test_the_kernel_resumes_from_block_to_block(dtype):
    arrays = operands(1, 1, 1, 70 * mp.world_size() + 1, 140 * mp.world_size(), 16, 24, dtype)
    cut = along_sequence(*arrays)
    with only_c():
        found = mp.jit(with_gradients)(*cut, causal=True)
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    all_close(found, formula(*arrays, causal=True))


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("placements", [[Shard(0), Shard(2)], [Shard(2), Shard(1)], [Shard(2), Shard(2)]])
def test_other_axes_may_cut_the_batch_the_heads_and_the_mask(placements, dim):
    arrays, scores = operands(3, 3, 1, 14, 11, 4, 5), (3, 3, 14, 11)
    mask, cut = masks(*scores)["random"], [mp.shard_tensor(x, square_mesh(), placements) for x in arrays]
    expected = formula(*arrays, mask, True, kept=kept_by_dropout(0.25, *scores))
    mask = mp.shard_tensor(mask, square_mesh(), [Shard(dim)] * 2)
    all_close(with_gradients(*cut, mask=mask, causal=True, dropout=0.25), expected)


@pytest.mark.mpi
@eagerly_and_compiled
def test_nan_and_infinity_reach_what_they_reach_on_one_process(run):
    function = run(partial(with_gradients, causal=True))
    for operand, special in itertools.product(range(4), (np.nan, np.inf)):
        arrays = operands(1, 1, 1, 70 * mp.world_size(), 70 * mp.world_size(), 8, 8)
        arrays[operand][0, 0, -3, 3] = special
        for ours, exact in zip(function(*along_sequence(*arrays)), formula(*arrays, causal=True)):
            close(*(np.where(np.isfinite(x), x, np.nan) for x in (ours.numpy(), exact)))


@pytest.mark.mpi
@eagerly_and_compiled
def test_blocks_that_a_row_cannot_see_leave_its_softmax_alone(run):
    """Row 0 sees no key, row 1 only the last and with a very low score, and row 2 all of them equally little."""
    arrays, mask = operands(1, 1, 1, 4, 9, 4, 5), np.zeros((4, 9), np.float32)
    mask[:2], mask[1, -1], mask[2] = -np.inf, -1e4, -1e30
    found = run(with_gradients)(*along_sequence(*arrays), mask=mask)
    all_close(found, formula(*arrays, mask))
    assert not found[0].numpy()[0, 0, 0].any()


@pytest.mark.mpi
def test_a_ring_has_a_second_derivative():
    def penalty(x):
        return (mp.grad(lambda x: (mp.attention(x, 2 * x, x, causal=True) ** 2).sum())(x) ** 2).sum()

    x = distinct(1, 1, 5, 2) / 2
    close(mp.grad(penalty)(*along_sequence(x)), finite_difference(lambda x: penalty(x).item(), [x], 0, 1), 1e-6)


@pytest.mark.mpi
@eagerly_and_compiled
def test_a_ring_can_be_recomputed(run):
    def gradients(q, k, v, g):
        return mp.vjp(lambda *x: mp.recompute(partial(mp.attention, causal=True))(*x), q, k, v)[1](g)

    arrays = operands(2, 1, 1, 13, 13, 4, 5)
    all_close(run(gradients)(*along_sequence(*arrays)), formula(*arrays, causal=True)[1:])


@pytest.mark.mpi
def test_gpt_learns_the_same_from_a_cut_sequence():
    def losses(tokens, labels):
        mp.random.seed(0)
        model = mp.models.GPT(vocab_size=11, context=13, width=8, layers=1, heads=2, dropout=0.1)
        optimizer = mp.optim.SGD(model.parameters(), lr=0.5)

        def step(tokens, labels):
            loss = mp.cross_entropy(model(tokens), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return np.float32([step(tokens, labels).item() for _ in range(3)])

    text = np.random.default_rng(0).integers(11, size=(2, 2, 13))
    cut = [mp.shard_tensor(x, mp.make_mesh(sp=-1), [Shard(1)]) for x in text]
    with mp.record_collectives() as log:
        found = losses(*cut)
    close(found, losses(*map(mp.tensor, text)))
    assert mp.world_size() == 1 or any("cut sequence" in entry.why for entry in log)
