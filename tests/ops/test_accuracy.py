"""Numbers that a narrow accumulator, an early rounding or an empty row would spoil."""

import numpy as np
import pytest
from jobs import run_script
from oracles import close, distinct, eagerly_and_compiled

import mpipar as mp
from mpipar._backends.c import loops

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")
halves = pytest.mark.parametrize("half", [mp.float16, mp.bfloat16], ids=str)


def cut(array, dim=0):
    return mp.shard_tensor(np.asarray(array), mp.make_mesh(x=-1), [mp.Shard(dim)])


def same(actual, expected):
    expected = np.asarray(expected)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.numpy().astype(np.float64), expected.astype(np.float64))


@pytest.mark.mpi
@pytest.mark.parametrize("additive, dim", [(False, 0), (True, 2)])
@eagerly_and_compiled
def test_a_query_that_sees_no_key_gives_zeros_and_no_gradient(run, additive, dim):
    x, keep = distinct(3, 2, 5, 4, dtype=np.float32), np.arange(5) >= 2
    mask = np.where(keep, 0, -np.inf) if additive else keep

    def loss(x, mask, dropout=0):
        result = mp.attention(x, x * 2, x + 1, mask=mask, causal=True, dropout=dropout)
        return (result**2).sum(), result

    both = mp.grad(loss, has_aux=True)
    padded, dropped = run(lambda x: (both(x, mask), both(x, mask, 0.5)))(cut(x, dim))
    for ours, unpadded in zip(padded, both(x[:, :, 2:].astype(np.float64), None)):
        close(ours.numpy()[:, :, 2:], unpadded.numpy())
    for ours in *padded, *dropped:
        assert np.isfinite(ours.numpy()).all() and not ours.numpy()[:, :, :2].any()


@eagerly_and_compiled
def test_a_mask_does_not_hide_nan_in_a_visible_score(run):
    q, k = np.float32([[np.nan], [1]]), np.float32([[1], [2]])
    same(run(mp.attention)(q, k, k, mask=np.array([[True, False], [False, False]])), np.float32([[np.nan], [0]]))


@pytest.mark.mpi
@halves
@eagerly_and_compiled
def test_scalars_and_integers_are_not_rounded_to_half_precision(run, half):
    x, counts = distinct(9, low=0.001, high=0.9).astype(half), np.arange(70_001, 70_010)
    wide, eye = x.astype(np.float32), np.diag(counts)

    def results(np_, x, counts):
        by_counts = x * counts, x @ eye.astype(counts.dtype), np_.dot(x, 70_000)
        return x * 0.9, x + np.float32(0.3), 0.7 - x, x / 70_000, x**1.3, 1.7**x, x % 0.013, *by_counts

    ours = run(lambda x, counts: results(mp, x, counts))(cut(x), cut(counts))
    for actual, expected in zip(ours, results(np, wide, counts.astype(np.float32)), strict=True):
        same(actual, expected.astype(half))
    einsum, added = run(lambda x: (mp.einsum("i,ij", x, eye), x.at[np.arange(9)].add(0.3)))(cut(x))
    same(einsum, (wide * counts).astype(half))
    same(added, (wide + np.float32(0.3)).astype(half))


@halves
@eagerly_and_compiled
def test_a_comparison_rounds_its_scalar_but_never_to_zero_or_infinity(run, half):
    x = np.array([0, 1, 2, np.inf], half)

    def results(x):
        tests = x >= 1e-42, x < 1.0001, x == 1.0001, x > 70_000, mp.isclose(x, 1.0001)
        return tests, mp.grad(lambda x: (mp.clip(x, 1.0001, 2) + mp.maximum(x, 1.0001)).sum())(x)

    tests, gradient = run(results)(x)
    assert [test.tolist() for test in tests] == [[0, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]]
    same(gradient, np.array([0, 1, 2, 1], half))


@pytest.mark.mpi
@halves
@eagerly_and_compiled
def test_micro_batches_are_summed_in_float32(run, half):
    big = 2 ** (12 if half == mp.float16 else 9)  # to which 1 adds nothing
    x = np.array([big, 1, 1, 1, 1, -big], half)

    def total(w, shared, x):
        shared = shared * mp.ones(1, half)  # which is no weight
        return mp.microbatch(lambda x: (x * w).sum() + (x * shared).sum(), 6, combine="sum")(x)

    value, gradients = run(mp.value_and_grad(total, (0, 1)))(np.ones(1, half), np.zeros(1, half), cut(x))
    same(value, half.type(4))
    for gradient in gradients:
        same(gradient, np.array([4], half))


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", [mp.float32, mp.bfloat16], ids=str)
@eagerly_and_compiled
def test_the_gradient_of_a_weight_is_not_rounded_on_each_rank(run, dtype):
    x = np.float32([[256], [1], [0], [0], [0], [0], [0], [-256]])

    def loss(weights, x):
        w, transposed, bias, table = (weight.astype(mp.bfloat16) for weight in weights)
        x = x.astype(mp.bfloat16)
        return (x @ w + x @ transposed.T + x * (x * 0 + bias) + x * table[(x[:, 0] > 999).astype(mp.int32)]).sum()

    for gradient in run(mp.grad(loss))([np.ones((1, 1), dtype)] * 4, cut(x)):
        same(gradient, np.ones((1, 1), dtype))


@pytest.mark.mpi
@pytest.mark.parametrize("split", ["contiguous", "strided"])
@eagerly_and_compiled
def test_a_short_batch_has_fewer_micro_batches(run, split):
    x, sizes = distinct(3, 2), []
    mean = mp.microbatch(lambda x: sizes.append(len(x)) or x.mean(), 4, combine="mean", split=split)
    close(run(mean)(cut(x)), x.mean())
    assert sizes == [1, 1, 1]
    close(run(mp.microbatch(mp.exp, 4, combine="concat", split=split))(cut(x)), np.exp(x))
    assert run(mp.microbatch(mp.sum, 4, combine="sum", split=split))(cut(x[:0])).item() == 0


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [0, 1])
@eagerly_and_compiled
def test_long_sums_do_not_drift(run, dim):
    rows, tenth = 300_001, np.float32(0.1)
    x = np.full((rows, 2), tenth) * np.float32([1, 2])

    def sums(x, index):
        looked_up = mp.vjp(lambda table: table[index], mp.zeros((3, 2)))[1](x)[0]
        bias = mp.vjp(lambda b: x + b, mp.zeros(2))[1](x)[0]
        cube = x[1:].reshape(100, 60, 50, 2).sum((0, 1, 2)) + x[0]
        return x.sum(0), x.T.sum(1), x.cumsum(0)[-1], looked_up[1], bias, cube, (x.T @ (x * 0 + 1))[:, 0]

    for result in run(sums)(cut(x, dim), np.ones(rows, np.int64)):
        close(result, x.sum(0, np.float64))


@eagerly_and_compiled
def test_blocked_sums_count_each_term_once(run):
    x = distinct(3, 300, 5, 7, dtype=np.float32)
    axes = 1, (0, 1), (1, 2), (1, 3), (0, 1, 3)
    *sums, tiled = run(lambda x: [x.sum(a) for a in axes] + [(x[0, :, :1, 0] * x.ravel()[:2100]).sum(0)])(x)
    for result, axis in zip(sums, axes):
        close(result, x.sum(axis, np.float64))
    close(tiled, x[0, :, 0, 0].sum(dtype=np.float64) * x.ravel()[:2100])


@eagerly_and_compiled
def test_a_long_scatter_add_puts_each_sum_in_its_place(run):
    index, updates = np.arange(1000) ** 2 % 37, distinct(1000, 3, dtype=np.float32)
    expected = np.zeros((2000, 3))
    np.add.at(expected, index, updates)
    close(run(lambda index, updates: mp.zeros((2000, 3)).at[index].add(updates))(index, updates), expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_long_row_is_reduced_in_small_scratch_memory(monkeypatch, dtype):
    x, scratch = (distinct(100_003) * 1000 + 7).astype(dtype), []
    launch = loops._Writer.launch
    monkeypatch.setattr(loops._Writer, "launch", lambda self: scratch.append(launch(self)) or scratch[-1])
    results = mp.jit(lambda x: (x.sum(), x.max(), x.min()))(x)
    for result, expected in zip(results, (x.sum(dtype=np.result_type(dtype, np.int64)), x.max(), x.min())):
        close(result, expected)
    assert 0 < max(x.scratch_bytes for x in scratch) <= 3 * 8192


@pytest.mark.mpi
def test_a_rank_with_an_empty_block_keeps_the_bits_of_its_replicas():
    mesh = mp.make_mesh(x=-1)
    rows = mp.shard_tensor(distinct(500, 1, dtype=np.float32), mesh, [mp.Replicate()])
    array = distinct(500, max(mp.world_size() - 1, 1), dtype=np.float32)

    @mp.jit
    def scaled(rows, x):
        scale = mp.tanh(mp.exp(rows))
        return scale, (x * scale).sum(1), (x * scale).max()

    scale, sums, peak = scaled(rows, cut(array, 1))
    assert len(set(mesh.comm().allgather(scale.local.tobytes()))) == 1
    close(sums, (array * scale.numpy()).sum(1))
    close(peak, (array * scale.numpy()).max())


@pytest.mark.mpi
@eagerly_and_compiled
def test_a_huge_factor_meets_the_sum_and_not_its_addends(run):
    x = cut(np.float32([6e4, -6e4]))
    assert [y.item() for y in run(lambda x: (x.sum() * 1e35, -1e35 * x.sum(), x.sum() / 1e-35))(x)] == [0, 0, 0]
    with mp.record_collectives() as log:
        x.sum() * 65536 / 1e9 * 1e-30
    assert not log


@pytest.mark.mpi
@eagerly_and_compiled
def test_uniform_draws_stay_within_their_bounds(run):
    cases = (mp.bfloat16, 1.001, 1.1), (mp.float16, -2, -1), (mp.float32, 1e6, 1e6 + 1), (mp.float64, 2**50, 2**50 + 1)
    where = {"mesh": mp.make_mesh(x=-1), "placements": [mp.Shard(0)]}
    draws = run(lambda: [mp.random.uniform(9999, low, high, dtype, **where) for dtype, low, high in cases])()
    for draw, (_, low, high) in zip(draws, cases):
        values = draw.numpy().astype(np.float64)
        assert low <= values.min() < (low + high) / 2 < values.max() < high


@halves
def test_compiled_casts_to_half_precision_round_once(half):
    every = np.arange(0x7BFF if half == mp.float16 else 0x7F7F, dtype=np.uint16).view(half).astype(np.float64)
    ties = (every[:-1] + every[1:]) / 2
    x = np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e300, np.inf, np.nan, 1e-300]])
    expected = np.concatenate([every[:-1], every[1:], [np.inf, np.inf, np.nan, 0]])
    same(mp.jit(lambda x: x.astype(half))(np.stack([x, -x])), np.stack([expected, -expected]).astype(half))


def test_a_compiler_that_defaults_to_fast_math_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -ffast-math")
    source = """
        import warnings
        warnings.simplefilter("error")
        missing, rounded = mp.jit(lambda x: (mp.isnan(x), x + 1e8 - 1e8))(np.float32([np.nan, 1]))
        assert missing.tolist() == [True, False] and rounded.tolist()[1] == 0
    """
    job = run_script(1, tmp_path, source)
    assert job.returncode == 0, job.stderr
