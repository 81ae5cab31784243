"""`vmap` against a loop over the examples."""

import numpy as np
import pytest
from everyday_cases import CASES
from oracles import check_operator, close, distinct, eager, eagerly_and_compiled, kinds

import mpipar as mp

X, W = distinct(5, 4), distinct(4, 3, seed=1)


def cut(array, dim=0):
    return mp.shard_tensor(array, mp.make_mesh(x=-1), [mp.Shard(dim)])


def looped(function, axes, *arrays):
    size = next(len(a) for a, axis in zip(arrays, axes) if axis == 0)
    examples = ([a if axis is None else a[n] for a, axis in zip(arrays, axes)] for n in range(size))
    return np.stack([np.asarray(function(*example)) for example in examples])


def with_gradients(function):
    def both(*operands):
        result, pullback = mp.vjp(function, *operands)
        found = pullback(mp.cos(result)) if result.dtype.kind == "f" else ()
        return mp.concatenate([x.reshape(-1).astype(mp.float64) for x in (result, *found) if x is not None])

    return both


def test_every_operator_and_its_gradient_with_each_operand_mapped():
    for case in CASES:
        if not case.is_smooth or not case.arrays:
            continue
        count, function = len(case.arrays), with_gradients(case.ours)
        try:
            mp.jit(function).plan(*case.arrays)
        except mp.TraceError:  # its shape depends on values
            continue
        for axes in {(0,) * count, *(tuple(0 if at == one else None for at in range(count)) for one in range(count))}:
            arrays = [
                a
                if axis is None
                else np.stack([a, a * 1.01 if a.dtype.kind == "f" and case.name != "arccosh" else np.flip(a)])
                for a, axis in zip(case.arrays, axes)
            ]
            try:
                close(mp.vmap(function, axes)(*arrays), looped(eager(function), axes, *arrays))
            except Exception as error:
                raise AssertionError(f"{case} with in_axes {axes}") from error


def scanned(xp, row, w):
    if xp is mp:
        last, all_of_them = mp.scan(lambda c, x: (mp.tanh(c * x[0] + x[1]), c.sum()), w[0], (row, w), reverse=True)
        return last + all_of_them @ w
    carry, sums = w[0], []
    for number, line in zip(row[::-1], w[::-1]):
        carry, sums = np.tanh(carry * number + line), [carry.sum(), *sums]
    return carry + np.array(sums) @ w


def branched(xp, row, w):
    branches = lambda: xp.sqrt(row[0]) * (row @ w), lambda: w[1] ** 2
    return mp.cond(row[0] > 0, *branches) if xp is mp else branches[not row[0] > 0]()


def shared_branch(xp, row, w):
    return mp.cond(w[0, 0] < 9, lambda: row @ w, lambda: w[0]) if xp is mp else row @ w


def solved(xp, row, w):
    return xp.linalg.solve(w.T @ w + row[0] ** 2 * np.eye(3), row[1:]) + xp.linalg.solve(w[:3], row[:3])


def spectral(xp, row, w):
    return xp.sort(xp.fft.irfft2(xp.fft.rfft2(row[:, None] * w) ** 2, (4, 3)), 0) * xp.linalg.svd(w + row[:3], False)[1]


def updated(xp, row, w):
    if xp is mp:
        return w.at[mp.argsort(row)[:2]].set(row[:3]).at[[0, 3]].set(row[1:]).at[1:3, 0].add(row[2:])
    w = w.copy()
    w[np.argsort(row)[:2]], w[[0, 3]] = row[:3], row[1:]
    w[1:3, 0] += row[2:]
    return w


@pytest.mark.mpi
@pytest.mark.parametrize("program", [scanned, branched, shared_branch, solved, spectral, updated])
def test_programs_and_their_gradients_from_outside(program):
    ours = mp.vmap(lambda row, w: program(mp, row, w), (0, None))
    check_operator(ours, lambda x, w: looped(lambda *a: program(np, *a), (0, None), x, w), X, W, layouts=2)


@pytest.mark.mpi
@eagerly_and_compiled
def test_each_example_stops_its_own_loop(run):
    def halvings(x):
        return mp.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]

    def first_positive(row):  # one more turn would be out of range
        return mp.while_loop(lambda s: s[1] <= 0, lambda s: (s[0] + 1, row[s[0] + 1]), (0, row[0]))[0]

    close(run(mp.vmap(halvings))(cut(np.array([0.5, 40, 3, 1, 9]))), [0, 6, 2, 0, 4])
    close(run(mp.vmap(first_positive))(cut(np.array([[-1.0, 2], [3, -1], [-1, 1]]))), [1, 0, 1])


@pytest.mark.mpi
@eagerly_and_compiled
def test_axes_nesting_and_closures(run):
    w = cut(W, 1)

    def function(pair, scale, *, shift):
        return {"both": pair["a"] @ w * scale + shift, "shared": pair["b"].sum(), "nothing": None}

    out_axes = {"both": 1, "shared": None, "nothing": 0}
    mapped = mp.vmap(function, ({"a": 1, "b": None}, None), out_axes)
    found = run(lambda a, b, shift: mapped({"a": a, "b": b}, 2.0, shift=shift))(cut(X.T, 1), W, X[:, 0])
    close(found["both"], (2 * X @ W + X[:, :1]).T)
    close(found["shared"], W.sum())
    assert found["nothing"] is None
    distances = mp.vmap(mp.vmap(lambda a, b: mp.linalg.norm(a - b), (None, 0)), (0, None))
    close(run(distances)(cut(X), W.T), np.linalg.norm(X[:, None] - W.T, axis=-1))
    assert run(mp.vmap(lambda row: row @ w))(X[:0]).shape == (0, 3)


@pytest.mark.mpi
def test_a_module_is_mapped_and_trained_with_its_batch_cut():
    nn = mp.nn
    model = nn.Sequential(nn.Conv2d(2, 3, 3), mp.relu, nn.MaxPool2d(2), lambda x: x.reshape(-1, 12), nn.Linear(12, 2))
    images, gradients = cut(distinct(5, 2, 6, 6, dtype=np.float32)), []
    for forward in model, mp.vmap(lambda image: model(image[None])[0]):
        with mp.record_collectives() as log:
            result = forward(images)
        assert set(kinds(log)) <= {"halo"} and result.placements == [mp.Shard(0)]
        (result**2).sum().backward()
        gradients.append([p.grad.numpy() for p in model.parameters()])
        model.zero_grad()
    for mapped, plain in zip(*gradients):
        close(mapped, plain)


def test_a_shared_weight_gets_one_product_and_no_gradient_for_each_example():
    with mp.dry_run(4):
        x, w = mp.zeros((4096, 256), mesh=mp.make_mesh(x=4), placements=[mp.Shard(0)]), mp.zeros((256, 256))
        plan = mp.jit(mp.grad(lambda w, x: mp.vmap(lambda row: mp.tanh(row @ w).sum())(x).sum())).plan(w, x)
    assert kinds(plan.collectives) == ["all_reduce"] and plan.peak_bytes < 4 * x.size


@pytest.mark.mpi
@eagerly_and_compiled
def test_a_rule_of_ones_own_is_kept(run):
    clipped = mp.custom_vjp(lambda x, limit: x)
    clipped.defvjp(lambda x, limit: (x, limit), lambda limit, g: (mp.clip(g, -limit, limit), 2 * g.sum()))
    loss = mp.grad(lambda x, limit: (mp.vmap(clipped, (0, None))(x, limit) ** 2).sum() / 2, (0, 1))
    for found, expected in zip(run(loss)(cut(X), np.array(0.5)), (X.clip(-0.5, 0.5), 2 * X.sum())):
        close(found, expected)


def test_attention_in_single_precision():
    q = distinct(3, 2, 2, 5, 4, dtype=np.float32)
    function = with_gradients(lambda q, k: mp.attention(q, k, k * 2, causal=True))
    close(mp.jit(mp.vmap(function, (0, None)))(q, q[0]), looped(function, (0, None), q, q[0]), 1e-5)


STATE = mp.zeros(4)
ROWS = [mp.Replicate()]


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: mp.vmap(mp.add)(X, W), mp.ShapeError, "one size"),
        (lambda: mp.vmap(mp.sin, None)(X), mp.ShapeError, "at least one"),
        (lambda: mp.vmap(mp.add, (0, 0, 0))(X, X), mp.ArgumentError, "in_axes"),
        (lambda: mp.vmap(mp.sin, out_axes=None)(X), mp.ArgumentError, "out_axes"),
        (lambda: mp.vmap(lambda x: mp.dropout(x, 0.5))(X), mp.TraceError, "random"),
        (lambda: mp.vmap(lambda x: mp.assign(STATE, x))(X), mp.TraceError, "assign"),
        (lambda: mp.vmap(lambda x: x if x[0] > 0 else -x)(X), mp.TraceError, "mp.where"),
        (lambda: mp.vmap(mp.local_map(np.sin, ROWS, ROWS, 4))(X), mp.TraceError, "local_map"),
        (lambda: mp.vmap(lambda i: STATE[i])(np.array([1, 4])), mp.IndexingError, "out of range"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_an_example_never_enters_a_loop_that_would_not_end_for_it():
    def doubled(x):
        return mp.while_loop(lambda u: u < 1, lambda u: 2 * u, x)

    x = np.array([0.4, -1])
    close(mp.vmap(lambda x: mp.cond(x > 0, doubled, lambda x: x, x))(x), [1.6, -1])
    close(mp.vmap(lambda x: mp.while_loop(lambda s: s > 0, lambda s: s - doubled(s), x))(x), [-1.2, -1])
