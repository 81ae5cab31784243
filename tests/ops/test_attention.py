import numpy as np
import pytest
from oracles import check_operator, close, distinct, square_mesh

import mpipar as mp
from mpipar import Shard


def reference(q, k, v, causal=False, mask=True, scale=None):
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    seen = (np.tri(*scores.shape[-2:], dtype=bool) | (not causal)) & mask
    powers = np.exp(np.where(seen, scores, -np.inf))
    return powers / powers.sum(-1, keepdims=True) @ v


def with_gradients(q, k, v, g, **options):
    result, pullback = mp.vjp(lambda *operands: mp.attention(*operands, **options), q, k, v)
    return result, *pullback(g)


@pytest.mark.mpi
@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": 0.3}, {"mask": np.arange(4) != 1}])
def test_any_dim_may_be_cut(options):
    arrays = distinct(2, 2, 3, 2), distinct(2, 1, 4, 2, seed=1), distinct(2, 1, 4, 3, seed=2)
    check_operator(lambda *x: mp.attention(*x, **options), lambda *x: reference(*x, **options), *arrays, compiled=0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 33, 5), (1, 2, 64, 32), (2, 1, 100, 80), (1, 1, 300, 64)])
def test_the_fused_kernel_agrees_with_the_composition_in_float64(shape, causal):
    arrays = np.random.default_rng(0).standard_normal((4, *shape)).astype(np.float32)
    expected = with_gradients(*arrays.astype(np.float64), causal=causal)
    close(expected[0], reference(*arrays[:3].astype(np.float64), causal))
    compiled = mp.jit(lambda *x: with_gradients(x[0].swapaxes(2, 3), *x[1:], causal=causal))
    arguments = arrays[0].swapaxes(2, 3), *arrays[1:]
    assert {"attend", "attend_gradients"} <= {kernel.name for kernel in compiled.plan(*arguments).kernels}
    for found in compiled(*arguments), with_gradients(*arrays, causal=causal):
        for ours, exact in zip(found, expected):
            close(ours, exact.numpy())


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(4))
def test_the_fused_kernel_spreads_nan_and_infinity_as_the_composition_does(operand, special):
    arrays = np.random.default_rng(0).standard_normal((4, 1, 2, 70, 8)).astype(np.float32)
    arrays[operand, 0, 1, 40, 3] = special
    expected = with_gradients(*arrays.astype(np.float64), causal=True)
    for ours, exact in zip(mp.jit(with_gradients)(*arrays, causal=True), expected):
        close(ours, exact.numpy())


@pytest.mark.mpi
def test_cut_batches_and_heads_cost_nothing():
    arrays = np.random.default_rng(0).standard_normal((4, 3, 5, 9, 4)).astype(np.float32)
    cut = [mp.shard_tensor(array, square_mesh(), [Shard(0), Shard(1)]) for array in arrays]
    with mp.record_collectives() as log:
        found = mp.jit(with_gradients)(*cut, causal=True)
    assert not log
    for ours, exact in zip(found, with_gradients(*arrays.astype(np.float64), causal=True)):
        assert ours.placements == [Shard(0), Shard(1)]
        close(ours, exact.numpy())


def test_the_fused_path_has_a_second_derivative():
    def penalty(x):
        return (mp.grad(lambda x: (mp.attention(x, 2 * x, x, causal=True) ** 2).sum())(x) ** 2).sum()

    x = distinct(1, 2, 4, 3) / 2
    close(mp.grad(penalty)(x.astype(np.float32)), mp.grad(penalty)(x).numpy())


def test_long_sequences_never_hold_all_their_scores():
    with mp.dry_run(1):
        x = mp.zeros((1, 4, 4096, 32))
        assert mp.jit(with_gradients).plan(x, x, x, x, causal=True).peak_bytes < 4 * 4096**2  # the scores of one head
