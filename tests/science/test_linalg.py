"""Linear algebra against NumPy's and finite differences, and what tall matrices send and hold."""

import numpy as np
import pytest
from oracles import check_operator, close, distinct, eagerly_and_compiled

import mpipar as mp
from mpipar._primitives import matrices


def matrix(*shape, kind=float, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if kind is complex else 0)


def h(x):
    return x.swapaxes(-1, -2).conj()


def joined(xp, *parts):
    return xp.concatenate([part.reshape(-1) for part in parts])


def qr(xp, a, **options):
    q, r = xp.linalg.qr(a, **options)
    if xp is np:  # with a positive diagonal
        phases = np.diagonal(r, 0, -2, -1) / abs(np.diagonal(r, 0, -2, -1))
        q, r = q * phases[..., None, :], r / phases[..., None]
    return joined(xp, q, r)


def svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return joined(xp, (u * s[..., None, :] ** 2) @ vh, u[..., :1] @ vh[..., :1, :], abs(u), s)


def full_svd(xp, a):
    u, s, vh = xp.linalg.svd(a)
    return joined(xp, u[:, len(s) :] @ h(u[:, len(s) :]), h(vh[1:]) @ vh[1:], s)


def eigh(xp, a, **options):
    values, vectors = xp.linalg.eigh(a, **options)
    return joined(xp, values, vectors[..., :2] @ h(vectors[..., :2]))


def eig(xp, a):
    values, vectors = xp.linalg.eig(a)
    return (vectors * xp.exp(values)) @ h(vectors) + (xp.linalg.eigvals(a) ** 3).sum() + 0j


def lstsq(xp, a, b):
    x, residuals, _, values = xp.linalg.lstsq(a, b, rcond=None)
    return joined(xp, x, residuals, values)


def definite(a):
    return a + 6 * np.eye(a.shape[-1])


CALLS = {
    "solve": (lambda xp, a, b: xp.linalg.solve(a, b), (2, 3, 3), (2, 3, 2)),
    "solve for a vector": (lambda xp, a, b: xp.linalg.solve(a, b), (4, 4), (4,)),
    "solve with one matrix": (lambda xp, a, b: xp.linalg.solve(a[None], b), (3, 3), (4, 3, 2)),
    "inv": (lambda xp, a: xp.linalg.inv(a), (2, 3, 3)),
    "det": (lambda xp, a: joined(xp, xp.linalg.det(a), *xp.linalg.slogdet(a)), (2, 3, 3)),
    "cholesky": (lambda xp, a: xp.linalg.cholesky(definite(a)), (2, 3, 3)),
    "eigh": (eigh, (2, 3, 3)),
    "eigh of the upper triangle": (lambda xp, a: joined(xp, eigh(xp, a, UPLO="U"), xp.linalg.eigvalsh(a)), (4, 4)),
    "eig": (eig, (3, 3)),
    "qr": (qr, (7, 3)),
    "qr of a batch": (qr, (2, 5, 2)),
    "wide qr": (qr, (2, 4)),
    "svd": (svd, (7, 3)),
    "square svd": (svd, (2, 3, 3)),
    "wide svd": (svd, (2, 5)),
    "full svd": (full_svd, (4, 2)),
    "lstsq": (lstsq, (7, 3), (7, 2)),
    "wide lstsq": (lstsq, (2, 4), (2,)),
    "pinv": (lambda xp, a: joined(xp, xp.linalg.pinv(a), xp.linalg.pinv(a.T)), (5, 2)),
    "powers": (lambda xp, a: sum(xp.linalg.matrix_power(a, n) for n in (0, 5, -2)), (3, 3)),
    "norms": (
        lambda xp, a: sum(xp.linalg.norm(a, o, (2, 0)) for o in (2, -2, "nuc")) + xp.linalg.cond(a[0]),
        (3, 2, 2),
    ),
}


@pytest.mark.mpi
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name, kind):
    call, *shapes = CALLS[name]
    arrays = [matrix(*shape, kind=kind, seed=seed) for seed, shape in enumerate(shapes)]
    compiled = int(kind is float and name in ("solve", "qr", "lstsq"))
    check_operator(lambda *x: call(mp, *x), lambda *x: call(np, *x), *arrays, layouts=2, compiled=compiled)


@pytest.mark.parametrize("name", CALLS)
def test_forward_and_second_derivatives(name):
    call, *shapes = CALLS[name]
    a, *others = (matrix(*shape, seed=seed) for seed, shape in enumerate(shapes))
    direction, slope = matrix(*a.shape, seed=7), mp.grad(lambda a: (abs(call(mp, a, *others) + 9) ** 2).sum())
    ends = [(call(np, a + step * direction, *others), slope(a + step * direction).numpy()) for step in (1e-6, -1e-6)]
    found = mp.jvp(lambda a: (call(mp, a, *others), slope(a)), (a,), (direction,))[1]
    for ours, after, before in zip(found, *ends):
        close(ours, (after - before) / 2e-6, 1e-6)


@pytest.mark.mpi
@pytest.mark.meshes
@pytest.mark.parametrize("rows", [4, 5, 9, 30])
def test_tall_factors_do_not_depend_on_the_layout_and_survive_a_low_rank(rows):
    mesh, a = mp.make_mesh(x=-1), matrix(rows, 3)
    for factor in mp.linalg.qr, lambda a: mp.linalg.svd(a, full_matrices=False):
        for dim in 0, 1:
            for cut, whole in zip(factor(mp.shard_tensor(a, mesh, [mp.Shard(dim)])), factor(a)):
                close(cut, whole.numpy())
    flat = a[:, :1] @ np.array([[1.0, 0, 2]])
    q, r = mp.linalg.qr(cut := mp.shard_tensor(flat, mesh, [mp.Shard(0)]))
    close(q.T @ q, np.eye(3))
    close(q @ r, flat)
    close(mp.linalg.lstsq(cut, a[:, 1])[0], np.linalg.lstsq(flat, a[:, 1], rcond=None)[0])
    assert mp.linalg.matrix_rank(cut).item() == 1 and q.placements == [mp.Shard(0)]


@pytest.mark.parametrize("name", ["qr", "svd", "lstsq", "pinv"])
def test_tall_rows_are_never_gathered_in_either_pass(name):
    calls = {
        "qr": lambda a: mp.linalg.qr(a)[0],
        "svd": lambda a: mp.linalg.svd(a, full_matrices=False)[0],
        "lstsq": lambda a: mp.linalg.lstsq(a, a[:, :2] ** 2)[0],
        "pinv": mp.linalg.pinv,
    }
    with mp.dry_run(16, rank=3):
        a = mp.zeros((160_001, 8), mesh=mp.make_mesh(x=16), placements=[mp.Shard(0)])
        plan = mp.jit(mp.value_and_grad(lambda a: (calls[name](a) ** 4).sum())).plan(a)
    assert sum(c.bytes_received for c in plan.collectives) < 100_000 and plan.peak_bytes < 10 * 4 * a.size / 16


def test_least_squares_has_a_gradient_where_singular_values_repeat():
    check_operator(
        lambda a, b: mp.linalg.lstsq(a, b)[0],
        lambda a, b: np.linalg.lstsq(a, b, rcond=None)[0],
        np.eye(4, 2),
        distinct(4),
    )


def test_the_other_modes_and_names():
    a = matrix(5, 3, kind=complex)
    q, r = mp.linalg.qr(a, "complete")
    close(h(q) @ q, np.eye(5))
    close(q @ r, a)
    close(mp.linalg.qr(a, "r"), r[:3].numpy())
    close(mp.linalg.svd(a, compute_uv=False), np.linalg.svd(a)[1])
    close(mp.linalg.svdvals(a.T), np.linalg.svd(a)[1])
    close(mp.linalg.cholesky(h(a) @ a, upper=True), h(np.linalg.cholesky(h(a) @ a)))
    close(mp.linalg.vector_norm(a, ord=3), np.linalg.norm(a.ravel(), 3))
    close(mp.linalg.matrix_norm(a, ord=1), np.linalg.norm(a, 1))
    assert mp.linalg.inv(mp.zeros((2, 0, 0))).shape == (2, 0, 0) and mp.linalg.det(mp.zeros((0, 0))).item() == 1
    with mp.autocast(mp.bfloat16):
        close(mp.linalg.pinv(a.real.astype(np.float32)), np.linalg.pinv(a.real))


@pytest.mark.mpi
@eagerly_and_compiled
def test_a_bad_matrix_on_one_rank_raises_on_all(run):
    batch = np.stack([np.eye(2)] * 4 + [np.ones((2, 2))])
    cut = mp.shard_tensor(batch, mp.make_mesh(x=-1), [mp.Shard(0)])
    for function, words in (mp.linalg.inv, "singular"), (mp.linalg.cholesky, "positive definite"):
        with pytest.raises(np.linalg.LinAlgError, match=words) as caught:
            run(function)(cut)
        assert isinstance(caught.value, mp.Error)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: mp.linalg.inv(np.ones((2, 3))), "square"),
        (lambda: mp.linalg.qr(np.ones(3)), "matrix"),
        (lambda: mp.linalg.solve(np.ones((4, 3, 3)), np.ones((4, 3))), r"b\[..., None\]"),
        (lambda: mp.linalg.solve(np.ones((4, 3, 3)), np.ones((2, 3, 1))), "batches"),
    ],
)
def test_errors(call, words):
    with pytest.raises(mp.ShapeError, match=words):
        call()


def test_a_long_fit_in_single_precision_keeps_its_small_column():
    t = np.linspace(0, 100, 100_000, dtype=np.float32)
    a = np.stack([t, np.ones_like(t)], 1)
    for fit in mp.linalg.lstsq(a, 2 * t + 30)[0], mp.linalg.pinv(a) @ (2 * t + 30):
        close(fit, [2, 30], 1e-4)


def test_the_order_of_eigenvalues_does_not_turn_on_rounding():
    a = matrix(40, 40)
    for square in a @ a.T, a - a.T:
        close(mp.linalg.eigvals(square * (1 + 1e-15 * matrix(40, 40, seed=1))), mp.linalg.eigvals(square).numpy())


@pytest.mark.parametrize("kind", [float, complex])
def test_gradients_where_a_matrix_is_singular_or_an_entry_is_zero(kind):
    a = matrix(3, 3, 3, kind=kind)
    a[0, :, 1], a[1] = 0, 0
    check_operator(mp.linalg.det, np.linalg.det, a, layouts=1)
    check_operator(
        mp.grad(lambda a: abs(mp.linalg.det(a))), lambda a: abs(np.linalg.det(a)) * h(np.linalg.inv(a)), a[2], layouts=1
    )
    close(mp.grad(mp.linalg.det)(np.diag(np.float32([1e-39, 1, 1]))), np.diag([1, 0, 0]))
    assert mp.isnan(mp.grad(mp.linalg.det)(np.array([[0, np.nan], [0, 1]]))).all()
    close(mp.grad(lambda v: mp.linalg.norm(v, 0.5))(np.array([0.0, 1, 4])), [0, 3, 1.5])
    for order in None, 1, -2, "fro":
        close(mp.linalg.cond(a[2], order), np.linalg.cond(a[2], order).real)
    assert mp.linalg.cond(a[1]).item() == np.inf


def test_right_hand_sides_stay_cut():
    with mp.dry_run(4), mp.record_collectives() as log:
        x = mp.linalg.solve(mp.eye(3), mp.zeros((3, 99), mesh=mp.make_mesh(x=4), placements=[mp.Shard(1)]))
    assert not log and x.placements == [mp.Shard(1)]


@pytest.mark.mpi
def test_long_blocks_are_factored_in_slabs(monkeypatch):
    monkeypatch.setattr(matrices, "_SLAB_ELEMENTS", 1)
    a = matrix(2, 1001, 2, kind=complex)
    close(qr(mp, mp.shard_tensor(a, mp.make_mesh(x=-1), [mp.Shard(1)])), qr(np, a))
