import numpy as np
import pytest
from attending import all_close, formula, kept_by_dropout, masks, operands, with_gradients
from kernel_checks import on_threads, only_c
from oracles import check_operator, close, distinct, eagerly_and_compiled, finite_difference, square_mesh

import mpipar as mp
from mpipar import Replicate, Shard
from mpipar._backends.c import processor


def reference(q, k, v, causal=False, mask=True, scale=None):
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    seen = (np.tri(*scores.shape[-2:], dtype=bool) | (not causal)) & mask
    powers = np.exp(np.where(seen, scores, -np.inf))
    return powers / powers.sum(-1, keepdims=True) @ v


@pytest.mark.mpi
@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": 0.3}, {"mask": np.arange(4) != 1}])
def test_any_dim_may_be_cut(options):
    arrays = distinct(2, 2, 3, 2), distinct(2, 1, 4, 2, seed=1), distinct(2, 1, 4, 3, seed=2)
    check_operator(lambda *x: mp.attention(*x, **options), lambda *x: reference(*x, **options), *arrays, compiled=0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 33, 5), (1, 2, 64, 32), (2, 1, 100, 80), (1, 1, 300, 64)])
def test_the_fused_kernel_agrees_with_the_composition_in_float64(shape, causal):
    arrays = np.random.default_rng(0).standard_normal((4, *shape)).astype(np.float32)
    expected = formula(*arrays, causal=causal)
    close(expected[0], reference(*arrays[:3].astype(np.float64), causal))
    compiled = mp.jit(lambda *x: with_gradients(x[0].swapaxes(2, 3), *x[1:], causal=causal))
    arguments = arrays[0].swapaxes(2, 3), *arrays[1:]
    assert {"attend", "attend_gradients"} <= {kernel.name for kernel in compiled.plan(*arguments).kernels}
    for found in compiled(*arguments), with_gradients(*arrays, causal=causal):
        all_close(found, expected)


SIZES = [
    (2, 4, 2, 70, 150, 24, 40),
    (1, 2, 2, 301, 261, 64, 64),
    (2, 6, 1, 33, 131, 5, 97),
    (2, 2, 2, 1, 203, 32, 80),
    (1, 6, 2, 1, 130, 128, 16),
    (1, 2, 1, 2, 7, 16, 32),
]


def check_options(run, sizes, dtype):
    arrays, scores = operands(*sizes, dtype), (*sizes[:2], *sizes[3:5])
    for number, (name, mask) in enumerate([("none", None), *masks(*scores).items()]):
        for causal in False, True:
            p, scale = 0.3 * ((number + causal) % 3 == 0), -0.2 if name == "window" else None
            expected = formula(*arrays, True if mask is None else mask, causal, scale, kept_by_dropout(p, *scores))
            found = run(with_gradients)(*arrays, mask=mask, causal=causal, scale=scale, dropout=p)
            assert {x.dtype for x in found} == {np.dtype(dtype)}
            all_close(found, expected)


@pytest.mark.parametrize("sizes", SIZES)
@eagerly_and_compiled
def test_every_mask_with_groups_and_dropout(run, sizes):
    check_options(run, sizes, np.float32)


@pytest.mark.parametrize("sizes", SIZES[::2])
@pytest.mark.parametrize("dtype, in_pairs", [(mp.bfloat16, True), (mp.bfloat16, False), (mp.float64, False)])
def test_the_kernel_in_other_dtypes(dtype, in_pairs, sizes, monkeypatch):
    monkeypatch.setattr(processor, "gains_from_bfloat16", lambda: in_pairs)
    with only_c():
        check_options(mp.jit, sizes, dtype)


@pytest.mark.parametrize("sizes", SIZES[:3])
def test_threads_may_share_one_head(sizes):
    with on_threads(3):
        check_options(mp.jit, sizes, np.float32)


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("options", [{"causal": True}, {"mask": np.arange(200) < 30}], ids=["causal", "padded"])
@eagerly_and_compiled
def test_nan_and_infinity_spread_as_in_the_formula_though_keys_are_skipped(run, options, operand, special):
    arrays = operands(1, 2, 2, 200, 200, 8, 8)
    arrays[operand][0, 1, 140, 3] = special
    for ours, exact in zip(run(with_gradients)(*arrays, **options), formula(*arrays, **options)):
        assert (np.isfinite(ours.numpy()) == np.isfinite(exact)).all()
        close(np.nan_to_num(ours.numpy(), posinf=0, neginf=0), np.nan_to_num(exact, posinf=0, neginf=0))


@pytest.mark.mpi
def test_cut_batches_and_heads_cost_nothing():
    arrays = np.random.default_rng(0).standard_normal((4, 3, 5, 9, 4)).astype(np.float32)
    cut = [mp.shard_tensor(array, square_mesh(), [Shard(0), Shard(1)]) for array in arrays]
    with mp.record_collectives() as log:
        found = mp.jit(with_gradients)(*cut, causal=True)
    assert not log
    assert all(x.placements == [Shard(0), Shard(1)] for x in found)
    all_close(found, formula(*arrays, causal=True))


@pytest.mark.mpi
@pytest.mark.parametrize("heads, key_heads", [(6, 6), (6, 2), (6, 3), (5, 1), (16, 8)])
@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (1, 2), (2, 0), (2, 3)])
@eagerly_and_compiled
def test_groups_masks_and_dropout_follow_any_cut(run, dims, heads, key_heads):
    arrays, scores = operands(3, heads, key_heads, 7, 11, 4, 5), (3, heads, 7, 11)
    mask, placements = masks(*scores)["random"], [*map(Shard, dims)]
    for of_keys in placements, [Replicate()] * 2:
        each = zip(arrays, (placements, of_keys, of_keys, placements))
        cut = [mp.shard_tensor(array, square_mesh(), how) for array, how in each]
        expected = formula(*arrays, mask, True, kept=kept_by_dropout(0.25, *scores))
        all_close(run(with_gradients)(*cut, mask=mask, causal=True, dropout=0.25), expected)


@eagerly_and_compiled
def test_an_added_mask_has_a_gradient(run):
    (q, k, v, g), bias = operands(2, 4, 2, 3, 5, 2, 3, np.float64), distinct(4, 3, 5)
    found = run(mp.grad(lambda bias: (mp.attention(q, k, v, mask=bias) * g).sum()))(bias)
    close(found, finite_difference(lambda bias: formula(q, k, v, g, bias)[0], [bias], 0, g), 1e-6)


def test_heads_that_form_no_groups_and_masks_that_do_not_fit_are_named():
    q, k, v, _ = operands(2, 6, 4, 3, 5, 2, 2)
    with pytest.raises(mp.ShapeError, match="must divide those of q"):
        mp.attention(q, k, v)
    with pytest.raises(mp.ShapeError, match=r"\[batch, 1, 1, keys\]"):
        mp.attention(q[:, :4], k, v, mask=np.ones((2, 5), bool))


def test_the_fused_path_has_a_second_derivative():
    def penalty(x):
        return (mp.grad(lambda x: (mp.attention(x, 2 * x, x, causal=True) ** 2).sum())(x) ** 2).sum()

    x = distinct(1, 2, 4, 3) / 2
    close(mp.grad(penalty)(x.astype(np.float32)), finite_difference(lambda x: penalty(x).item(), [x], 0, 1))


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": np.arange(4096) > 9}, {"dropout": 0.1}])
@pytest.mark.parametrize("dtype", [mp.float32, mp.bfloat16])
def test_long_sequences_never_hold_all_their_scores(dtype, options):
    with mp.dry_run(1):
        q, k = mp.zeros((1, 4, 4096, 32), dtype), mp.zeros((1, 2, 4096, 32), dtype)
        assert mp.jit(with_gradients).plan(q, k, k, q, **options).peak_bytes < 10 * 4 * q.size
