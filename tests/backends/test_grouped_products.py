"""`grouped_matmul` in C, and its checks."""

import numpy as np
import pytest
from kernel_checks import on_threads, only_c
from oracles import close, eagerly_and_compiled

import mpipar as mp
from mpipar import Replicate, Shard
from mpipar._backends.c.backend import CBackend
from mpipar._backends.c.grouped import GroupedProduct

(PATTERN,) = (pattern for pattern in CBackend.patterns if isinstance(pattern, GroupedProduct))


def with_gradients(x, w, sizes, g):
    result, pullback = mp.vjp(lambda x, w: mp.grouped_matmul(x, w, sizes), x, w)
    return result, *pullback(g)


def group_by_group(x, w, sizes, g):
    x, w, g = (array.astype(np.float64) for array in (x, w, g))
    result, dx, dw = map(np.zeros_like, (g, x, w))
    for group, stop in enumerate(np.cumsum(sizes)):
        rows = slice(stop - sizes[group], stop)
        result[rows], dx[rows], dw[group] = x[rows] @ w[group], g[rows] @ w[group].T, x[rows].T @ g[rows]
    return result, dx, dw


def operands(rows, inner, columns, dtype):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in ((rows, inner), (5, inner, columns), (rows, columns))]


@pytest.mark.parametrize("dtype", [mp.float32, mp.float64, mp.bfloat16, mp.float16], ids=str)
@pytest.mark.parametrize("rows, inner, columns, threads", [(1201, 1100, 70, 1), (47, 33, 150, 3), (9, 1, 1, 2)])
def test_one_plan_serves_any_sizes(rows, inner, columns, threads, dtype):
    (x, w, g), compiled = operands(rows, inner, columns, dtype), mp.jit(with_gradients)
    for sizes in [1, 0, rows - 8, 7, 0], [0, 3, 0, 1, 2], [0] * 5:
        x[sum(sizes) :] = np.nan  # rows that are in no group are not read
        with on_threads(threads), only_c(PATTERN) as steps:
            found = compiled(x, w, np.array(sizes), g)
        assert len(steps) == 3
        for ours, expected in zip(found, group_by_group(x, w, sizes, g)):
            assert ours.dtype == dtype
            close(ours, expected)


@pytest.mark.mpi
@pytest.mark.parametrize("cuts", [(Shard(0), Replicate()), (Replicate(), Shard(0)), (Shard(1), Shard(1))], ids=str)
def test_a_rank_multiplies_the_rows_and_groups_that_it_holds(cuts):
    (x, w, g), sizes, mesh = operands(23, 7, 9, np.float32), np.array([3, 0, 9, 1, 8]), mp.make_mesh(x=-1)
    placed = [mp.shard_tensor(array, mesh, [cut]) for array, cut in zip((x, w), cuts)]
    with only_c(PATTERN):
        found = mp.jit(with_gradients)(*placed, sizes, g)
    for ours, expected in zip(found, group_by_group(x, w, sizes, g)):
        close(ours, expected)
    with mp.forbid_collectives():
        mp.grouped_matmul(*placed, sizes)


@pytest.mark.mpi
@eagerly_and_compiled
def test_bad_sizes_raise_on_every_rank(run):
    mesh, multiply = mp.make_mesh(x=-1), run(mp.grouped_matmul)
    x, w = mp.ones((6, 2), mesh=mesh, placements=[Shard(0)]), mp.ones((3, 2, 4))
    for sizes, message in ([2, -1, 3], "cannot have -1 rows"), ([2, 2, 3], "add up to 7"), ([2**62] * 3, "add up to"):
        with pytest.raises(mp.IndexingError, match=message):
            multiply(x, w, mp.shard_tensor(np.array(sizes), mesh, [Shard(0)]))
    with pytest.raises(mp.ShapeError, match=r"sizes \[groups\]"):
        multiply(x, w, np.array([3, 3]))
    with pytest.raises(mp.DTypeError, match="must be integers"):
        multiply(x, w, np.ones(3))
