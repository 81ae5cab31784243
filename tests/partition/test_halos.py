"""Calls that read across a cut keep it, and receive only what they lack."""

import warnings

import numpy as np
import pytest
from convolutions import correlated, gradients_by_definition
from oracles import close, distinct, eager, eagerly_and_compiled, finite_difference, kinds, square_mesh

import mpipar as mp
from mpipar import Shard
from mpipar._sharding.exchange import exchanges

pytestmark = pytest.mark.meshes

ROW = 4 * 64


def cut(shape, *dims, **axes):
    return mp.zeros(shape, mesh=mp.make_mesh(**axes or {"x": mp.world_size()}), placements=[*map(Shard, dims)])


def updated(x, key, values):
    if isinstance(x, mp.Tensor):
        return x.at[key].set(values)
    x = x.copy()
    x[key] = values
    return x


def movements(m, x):
    """The last two are fused loops, which read the pieces where they lie."""
    results = [
        m.roll(x, (2, -19), (0, 1)),
        x[1:, 30:2:-1],
        x[::-3, 1::2],
        m.pad(x, [(3, 0), (1, 2)]),
        m.pad(x, [(2, 1), (0, 3)], "reflect"),
        m.concatenate([x[:1], 2 * x], 0),
        updated(x, (slice(1, None), slice(3, 9)), 3 * x[:-1, :6]),
        m.cumsum(x, 0) + m.cumsum(x, 1),
        x.reshape(7, 4, 5),
    ]
    return [*results, (m.roll(x, 1, 1) * m.roll(x, -1, 0)).sum(1), m.sin(m.pad(x, 1))]


@pytest.mark.mpi
@pytest.mark.parametrize("run, dims", [(eager, (0, 0)), (eager, (1, 0)), (mp.jit, (0, 1))])
def test_movements_on_uneven_and_empty_blocks(run, dims):
    array = distinct(4, 35)
    expected = movements(np, array)
    weights = [distinct(*y.shape, seed=3) for y in expected]

    def values_and_gradient(x):
        results, pullback = mp.vjp(lambda x: movements(mp, x), x)
        return results, pullback(weights)[0]

    def total(x):
        return sum((y * w).sum() for y, w in zip(movements(np, x), weights))

    results, gradient = run(values_and_gradient)(mp.shard_tensor(array, square_mesh(), [*map(Shard, dims)]))
    for result, wanted in zip(results, expected):
        close(result, wanted)
    close(gradient, finite_difference(total, [array], 0, 1.0, step=1e-3), 1e-6)


@pytest.mark.mpi
@eagerly_and_compiled
@pytest.mark.parametrize(
    "shape, taps, options",
    [
        ((1, 2, 5, 7), (5, 3), {"padding": 4, "dilation": 2, "stride": (1, 2)}),
        ((4, 32, 25, 18), (3, 3), {"padding": 1}),
    ],
    ids=["halos wider than a block", "winograd"],
)
def test_convolution_on_cut_images(run, shape, taps, options):
    x, w = distinct(*shape, dtype=np.float32), distinct(shape[1], shape[1], *taps, dtype=np.float32, seed=1)
    expected = correlated(x.astype(np.float64), w, **options)
    g = distinct(*expected.shape, dtype=np.float32, seed=2)

    def value_and_gradients(x, w):
        result, pullback = mp.vjp(lambda x, w: mp.conv2d(x, w, **options), x, w)
        return result, *pullback(g)

    images = mp.shard_tensor(x, square_mesh(), [Shard(3), Shard(2)])
    found = run(value_and_gradients)(images, w)
    for result, wanted in zip(found, [expected, *gradients_by_definition(x, w, g.astype(np.float64), **options)]):
        close(result, wanted)
    assert found[0].placements == found[1].placements == images.placements


def diffused(m, u, rate):
    around = m.roll(u, 1, 0) + m.roll(u, -1, 0) + m.roll(u, 1, 1) + m.roll(u, -1, 1)
    return u + rate * (around - 4 * u)


def scanned(u, rate):
    return mp.scan(lambda u, _: (diffused(mp, u, rate), None), u, mp.zeros(3))[0]


@pytest.mark.mpi
def test_a_stencil_in_a_scan():
    def unrolled(u, rate):
        return diffused(np, diffused(np, diffused(np, u, rate), rate), rate)

    arrays, g = [distinct(5, 17), distinct(5, 17, seed=1) / 8], distinct(5, 17, seed=2)
    operands = [mp.shard_tensor(x, mp.make_mesh(x=mp.world_size()), [Shard(0)]) for x in arrays]
    value, gradients = mp.jit(mp.value_and_grad(lambda *xs: (scanned(*xs) * g).sum(), (0, 1)))(*operands)
    close(value, (unrolled(*arrays) * g).sum())
    for index, gradient in enumerate(gradients):
        close(gradient, finite_difference(unrolled, arrays, index, g), 1e-6)


@pytest.mark.parametrize("shape", [(5000,), (3, 4500)])
def test_a_loop_over_long_rows_does_not_overwrite_what_it_reads_shifted(shape):
    array = distinct(*shape)
    state = mp.tensor(array)
    mp.jit(lambda: mp.assign(state, state * mp.roll(state, 2100, -1) + mp.roll(state, 1, 0)))()
    close(state, array * np.roll(array, 2100, -1) + np.roll(array, 1, 0))


@pytest.mark.mpi
def test_a_second_derivative_under_recompute():
    array = distinct(7)
    x = mp.shard_tensor(array, mp.make_mesh(x=mp.world_size()), [Shard(0)])
    first = mp.grad(lambda x: mp.recompute(lambda x: mp.roll(x, 2, 0) ** 2 * x)(x).sum())
    second = mp.grad(lambda x: first(x).sum())
    for function in second, mp.jit(second):
        close(function(x), 2 * (array + np.roll(array, 2) + np.roll(array, -2)))


@pytest.mark.mpi
def test_the_serial_reference_runs_calls_that_read_across_cuts():
    x = mp.shard_tensor(distinct(1, 2, 7, 5), square_mesh(), [Shard(3), Shard(2)])
    mp.testing.assert_matches_serial(lambda x: mp.max_pool2d(mp.roll(x, 1, 2), 3, 1, 1).cumsum(2)[:, :, 1:], x)


@pytest.mark.parametrize(
    "function, rows",
    [
        (lambda u: mp.roll(u, 3, 0), 3),
        (lambda u: mp.roll(u, 20, 0), 16),
        (lambda u: u[1:], 1),
        (lambda u: u[1::3], 1),
        (lambda u: mp.pad(u, [(1, 0), (0, 0)]), 1),
        (lambda u: mp.pad(u, [(1, 0), (0, 0)], "edge"), 1),
        (lambda u: mp.concatenate([u, u[:2]]), 3),
        (lambda u: u.at[1:].set(u[:-1]), 1),
        (lambda u: mp.avg_pool1d(u.T[None], 5, 1, 2)[0].T, 4),
    ],
)
def test_only_edges_travel(function, rows):
    with mp.dry_run(4, rank=1), mp.record_collectives() as log:
        assert function(cut((64, 64), 0)).placements[0] == Shard(0)
    assert set(kinds(log)) == {"halo"}
    assert sum(entry.bytes_received for entry in log) == rows * ROW


def test_a_running_sum_gathers_one_total_of_each_block():
    with mp.dry_run(4, rank=1), mp.record_collectives() as log:
        assert cut((64, 64), 0).cumsum(0).placements[0] == Shard(0)
    assert [(entry.kind, entry.bytes_received) for entry in log] == [("all_gather", 3 * ROW)]


def test_heads_that_do_not_divide_are_cut_anew_between_neighbours():
    with mp.dry_run(2), mp.record_collectives() as log:
        heads = cut((5, 9 * 64), 1).reshape(5, 9, 64)
        assert heads.placements == heads.reshape(5, -1).placements == cut((5, 1), 1).placements
    assert [(entry.kind, entry.bytes_received) for entry in log] == [("halo", 5 * 32 * 4), ("halo", 0)]


def test_the_inner_rank_of_a_cube_gets_faces_edges_and_corners_in_one_bucket():
    with mp.dry_run(27, rank=13):
        x = cut((1, 1, 12, 12, 12), 2, 3, 4, x=3, y=3, z=3)
        plan = mp.jit(lambda x: mp.max_pool3d(x, 3, 1, 1)).plan(x)
    assert [(entry.kind, entry.bytes_received) for entry in plan.collectives] == [("halo", 4 * (6**3 - 4**3))]
    (legs,) = [step.legs for action, step in plan._compilation.events if action == "start"]
    for side in "sends", "receives":
        peers = [peer for leg in legs for peer in getattr(exchanges(leg, 13)[0], side).peers]
        assert sorted(peers) == [rank for rank in range(27) if rank != 13]


def test_an_operand_that_is_whole_is_not_sent():
    with mp.dry_run(4, rank=1), mp.record_collectives() as log:
        assert mp.concatenate([mp.zeros((3, 64)), cut((0, 64), 0)]).placements[0] == Shard(0)
    assert not log


def test_a_turn_of_a_stencil_is_one_exchange_and_one_loop():
    with mp.dry_run(4, rank=1):
        plan = mp.jit(scanned).plan(cut((64, 64), 0), cut((64, 64), 0))
    assert [(entry.kind, entry.bytes_received) for entry in plan.collectives] == [("halo", 2 * ROW)]
    assert [kernel.name for kernel in plan.kernels if kernel.name != "copy"] == ["assemble+add+multiply+subtract"]
    assert plan.peak_bytes < 5 * 16 * ROW  # two operands, and the carry twice


def test_a_wasteful_gather_warns_once_with_the_line():
    with mp.dry_run(4), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        large = cut((4096, 1024), 0)
        for _ in range(2):
            mp.jit(mp.grad(lambda x: mp.prod(x, 0).sum())).plan(large)
        mp.tile(large, (2, 1))
    assert [(x.filename, "4 ranks each hold 16 MiB" in str(x.message)) for x in caught] == [(__file__, True)] * 2
    assert caught[1].lineno == caught[0].lineno + 1


@pytest.mark.filterwarnings("error")
def test_no_warning_if_it_is_small_was_asked_for_or_shares_out_the_work():
    with mp.dry_run(4), mp.record_collectives() as log:
        large = cut((4096, 1024), 0)
        mp.prod(cut((64, 64), 0), 0)
        mp.prod(mp.reshard(large, large.mesh, [mp.Replicate()]), 0)
        mp.prod(mp.nn.Parameter(large), 0)
        large @ cut((1024, 8192), 1)
    assert kinds(log) == ["all_gather"] * 4
