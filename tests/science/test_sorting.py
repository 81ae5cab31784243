"""Sorting along a cut dim, and the extremes of scattered values."""

import numpy as np
import pytest
from oracles import check_operator, close, distinct, eagerly_and_compiled, kinds, place, square_mesh

import mpipar as mp
from mpipar._partition import sorting


@pytest.fixture(autouse=True)
def never_gathered(monkeypatch):
    monkeypatch.setattr(sorting, "_GATHERED_ELEMENTS", 0)


@pytest.mark.mpi
@pytest.mark.meshes
@pytest.mark.parametrize(
    "shape, axis", [((1,), 0), ((7,), 0), ((1001,), 0), ((2, 150), 1), ((31, 9), 0), ((5, 9), None)]
)
def test_ties_and_nans_keep_their_order(shape, axis):
    rng, mesh = np.random.default_rng(3), square_mesh()
    x = rng.choice([np.nan, np.inf, -np.inf, *range(20)], shape)
    for array in x, np.nan_to_num(x, posinf=127, neginf=-128).astype(np.int8):
        cut = place(array, mesh, [mp.Shard(-1 if axis is None else axis)] * 2)
        ranks = np.nan_to_num(array.astype(float), nan=999, posinf=500, neginf=-500)
        for descending in False, True:
            order = np.argsort(-ranks if descending else ranks, axis, "stable")
            close(mp.argsort(cut, axis, descending=descending), order)
            close(result := mp.sort(cut, axis, descending=descending), np.take_along_axis(array, order, axis))
            assert axis is None or result.placements == cut.placements


@pytest.mark.mpi
@pytest.mark.parametrize("shape", [(29,), (9, 8)])
def test_gradients_of_two_orders(shape):
    x = distinct(*shape)
    check_operator(lambda x: mp.sort(x, 0), lambda x: np.sort(x, 0), x, layouts=3)
    cut, weights = mp.shard_tensor(x, mp.make_mesh(x=-1), [mp.Shard(0)]), distinct(*shape, seed=1)
    curvature = mp.grad(lambda x: mp.grad(lambda x: (mp.sort(x, 0) ** 3 * weights).sum())(x).sum())(cut)
    close(curvature, 6 * x * np.take_along_axis(weights, x.argsort(0).argsort(0), 0))


@pytest.mark.parametrize("shape, dim", [((1_000_003,), 0), ((2, 500_001), 1), ((10_001, 100), 0)])
def test_no_rank_holds_or_receives_the_whole(shape, dim):
    with mp.dry_run(32, rank=7):
        x = mp.zeros(shape, mp.float64, mesh=mp.make_mesh(x=32), placements=[mp.Shard(dim)])
        for function in mp.sort, mp.argsort, lambda x, dim: mp.grad(lambda x: (mp.sort(x, dim) ** 2).sum())(x):
            plan = mp.jit(function).plan(x, dim)
            assert plan.peak_bytes < 8 * x.size / 2 and sum(c.bytes_received for c in plan.collectives) < 8 * x.size


def test_many_lines_are_dealt_out_whole():
    with mp.dry_run(4), mp.record_collectives() as log:
        mp.sort(mp.zeros((100, 8), mesh=mp.make_mesh(x=4), placements=[mp.Shard(0)]), 0)
    assert kinds(log) == ["all_to_all"] * 2


KEYS = [
    np.array([2, 0, 2, 2, 0]),
    (slice(1, None), np.array([1, 1, 0])),
    (slice(None, 2), 1),
    (np.array([1, 1]), np.array([2, 2])),
]


@pytest.mark.mpi
@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_the_extremes_of_what_lands_on_each_place(key, kind):
    def numpys(x, values):
        x = x.copy()
        (np.maximum if kind == "max" else np.minimum).at(x, key, values)
        return x

    x = distinct(4, 3)
    check_operator(lambda x, v: getattr(x.at[key], kind)(v), numpys, x, distinct(*x[key].shape, seed=1), layouts=3)


@eagerly_and_compiled
def test_tied_messages_share_a_gradient_and_nan_arrives(run):
    to, messages = np.array([0, 0, 1, 0]), np.array([3.0, 3, 5, 1])
    close(run(mp.grad(lambda m: mp.full(3, -np.inf, m.dtype).at[to].max(m)[:2].sum()))(messages), [0.5, 0.5, 1, 0])
    close(run(lambda m: mp.zeros(2).at[to].min(m))(np.array([1, np.nan, -2, 0])), [np.nan, -2])
    close(run(lambda x: x.at[x > 2].min(4))(np.array([1, 3, 7])), [1, 3, 4])


@pytest.mark.parametrize("descending", [False, True])
def test_zeros_of_both_signs_keep_their_order_along_a_whole_dim(descending):
    zeros = np.copysign(0, distinct(200))
    close(mp.signbit(mp.sort(zeros, descending=descending)), np.signbit(zeros))
