"""NumPy code on local blocks, and NumPy's own functions on tensors."""

import numpy as np
import pytest
from oracles import check_operator, close, distinct, kinds, square_mesh

import mpipar as mp
from mpipar import Partial, Replicate, Shard

X, W = distinct(5, 3), distinct(3, 4, seed=1)
ROWS = [Shard(0)]
pytestmark = pytest.mark.mpi


def by_rows(array, **options):
    return mp.shard_tensor(array, mp.make_mesh(dp=-1), ROWS, **options)


def test_a_product_whose_batch_and_contraction_are_cut():
    product = mp.local_map(
        np.matmul,
        [[Shard(0), Shard(1)], {"y": Shard(0)}],
        [Shard(0), Partial()],
        out_shapes=(5, 4),
        vjp=lambda g, x, w: (g @ w.T, x.T @ g),
        mesh=square_mesh(),
    )
    check_operator(product, np.matmul, X, W, layouts=3)


def test_several_results_of_several_dtypes_and_layouts():
    def function(x, power, w, scale):
        return scale * x**power, np.sin(w), x.argmax(1), x.sum()

    def vjp(g, x, power, w, scale):
        return g[0] * scale * power * x ** (power - 1) + g[3], None, g[1] * np.cos(w)

    mapped = mp.local_map(
        function,
        [ROWS, None, [Replicate()]],
        [ROWS, [Replicate()], ROWS, [Partial()]],
        [(5, 3), (3, 4), ((5,), mp.int32), ()],
        vjp,
        mesh=mp.make_mesh(dp=-1),
    )

    def combined(results):
        powers, sines, largest, total = results
        return powers @ sines * total + largest[:, None]

    check_operator(
        lambda x, w: combined(mapped(x, 3, w, scale=2)), lambda x, w: combined(function(x, 3, w, 2)), X, W, layouts=2
    )
    assert mapped(X, 3, W, scale=2)[2].dtype == mp.int32


def test_arguments_are_resharded_and_nothing_else_moves():
    x, seen = mp.shard_tensor(distinct(8, 8), mp.make_mesh(dp=-1), [Shard(1)]), []
    with mp.record_collectives() as log:
        result = mp.local_map(lambda block: seen.append(block) or np.median(block, 1), ROWS, ROWS)(x)
    assert kinds(log) == ["all_to_all"] * (mp.world_size() > 1)
    assert seen[0].shape == (*result.local_shape, 8) and not seen[0].flags.writeable
    close(result, np.median(distinct(8, 8), 1))


def test_eager_blocks_may_have_any_size():
    close(mp.local_map(lambda block: block[block > 0], ROWS, ROWS)(by_rows(X)), X[X > 0])


def test_a_plan_calls_it_each_time_on_the_ranks_of_its_mesh_and_on_empty_blocks():
    mesh, calls = mp.ProcessMesh(list(range(mp.world_size()))[-2:], ["dp"]), []
    doubled = mp.local_map(lambda block: calls.append(block) or block * 2, ROWS, ROWS, (1, 3))
    run = mp.jit(lambda x: doubled(x + 1) - 1)
    for row in X[:1], X[1:2]:
        close(run(mp.shard_tensor(row, mesh, ROWS)), 2 * row + 1)
    close(doubled(mp.shard_tensor(X[:1], mesh, ROWS)), 2 * X[:1])
    assert len(calls) == (0 if mesh.coordinate is None else 3)
    if calls and calls[0].size:
        close(calls[0], X[:1] + 1)


def test_a_dry_run_never_calls_it():
    with mp.dry_run(64, rank=3):
        x = mp.zeros((128, 3), mesh=mp.make_mesh(dp=-1), placements=ROWS)
        mapped = mp.local_map(pytest.fail, ROWS, ROWS, ((128,), mp.bool_))
        assert (mapped(x).local_shape, mapped(x).dtype) == ((2,), mp.bool_)
        assert "local_map" in str(mp.jit(mapped).plan(x))


def test_mistakes_are_named_on_every_rank():
    x = by_rows(X, requires_grad=True)
    with_vjp = mp.local_map(np.exp, ROWS, ROWS, vjp=lambda g, x: g * np.exp(x))
    for call, error, words in [
        (lambda: mp.jit(mp.local_map(np.exp, ROWS, ROWS))(x), mp.TraceError, "out_shapes"),
        (lambda: mp.local_map(np.exp, ROWS, ROWS)(x).sum().backward(), mp.GradientError, "give it a vjp"),
        (lambda: mp.grad(lambda x: mp.grad(lambda x: with_vjp(x).sum())(x).sum())(x), mp.GradientError, "itself"),
        (lambda: mp.local_map(np.add, ROWS, ROWS)(x, x), mp.ArgumentError, "2 positional"),
        (lambda: mp.local_map(np.add, [ROWS, None], ROWS)(x, x), mp.ShardingError, "has placements"),
        (lambda: mp.local_map(np.exp, ROWS, [ROWS, ROWS])(x), mp.ArgumentError, "2 results"),
        (lambda: mp.local_map(np.exp, ROWS, ROWS, [(5, 3)] * 2), mp.ArgumentError, "each of 1 results"),
        (lambda: mp.local_map(np.isnan, ROWS, ROWS, (5, 3))(x), mp.DTypeError, r"\(shape, dtype\)"),
        (lambda: mp.local_map(lambda b: b[mp.rank() == 0 :], ROWS, ROWS, (5, 3))(x), mp.ShapeError, "rank 0 holds"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_numpy_functions_give_tensors_and_gather_nothing():
    def function(x):
        scaled = np.clip(np.exp(x) * np.float64(2) + W[:, 0], a_min=0, a_max=9) - np.ones_like(x)
        rows = np.concatenate([np.sort(scaled, kind="stable"), np.where(W[:, 1] < x, x, 0)], axis=1)
        return np.linalg.norm(np.einsum("ij,ik->ik", x, rows, optimize=True), axis=1) / np.amax(x, 1) + np.shape(x)[0]

    x = by_rows(X)
    with mp.record_collectives() as log:
        result = function(x)
    assert not log and result.placements == ROWS
    close(result, function(X))
    close(np.sum(x), X.sum())
    close(np.var(x, 0, None, None, 1, True), X.var(0, ddof=1, keepdims=True))
    close(W.T @ x.T, W.T @ X.T)
    assert np.allclose(x, X) and not np.array_equal(x, X + 1)


def test_numpy_functions_without_a_counterpart_are_errors():
    x, array = by_rows(X), X.copy()
    with mp.record_collectives() as log:
        for call in np.cbrt, np.modf, lambda x: np.heaviside(x, x):
            with pytest.raises(mp.DTypeError, match="local_map"):
                call(x)
        across_blocks = [np.sort_complex, np.trim_zeros, np.packbits, np.subtract.accumulate, np.subtract.reduce]
        for call in *across_blocks, lambda x: np.take(x, [0], mode="wrap"), lambda x: np.matmul(x, x, axes=[]):
            with pytest.raises(mp.DTypeError, match=r"gather the tensor with \.numpy\(\)$"):
                call(x)
        with pytest.raises(mp.DTypeError, match=r"a = a \+ x"):
            array += x
    assert not log
    close(np.asarray(x), X)
