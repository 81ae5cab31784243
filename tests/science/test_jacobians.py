"""Forward mode, Jacobians and Hessians against finite differences and formulas."""

import numpy as np
import pytest
from everyday_cases import CASES
from oracles import close, distinct, distinct_complex, eagerly_and_compiled

import mpipar as mp

X, W = distinct(5, 4), distinct(4, 3, seed=1)


def cut(array, dim=0):
    return mp.shard_tensor(array, mp.make_mesh(x=-1), [mp.Shard(dim)])


def slope(function, arrays, directions, step=1e-6):
    after, before = (
        function(*(a if t is None else a + s * t for a, t in zip(arrays, directions))) for s in (step, -step)
    )
    return (np.asarray(after) - np.asarray(before)) / (2 * step)


def test_forward_mode_of_every_operator():
    for case in CASES:
        directions = [
            distinct(*a.shape, seed=at + 3) if a.dtype.kind == "f" else None for at, a in enumerate(case.arrays)
        ]
        if case.is_smooth and any(t is not None for t in directions):
            _, tangent = mp.jvp(case.ours, [*map(mp.tensor, case.arrays)], directions)
            if tangent is not None:
                try:
                    close(tangent, slope(case.numpys, case.arrays, directions), 1e-5)
                except AssertionError as error:
                    raise AssertionError(str(case)) from error


@pytest.mark.mpi
@eagerly_and_compiled
def test_forward_mode_of_complex_numbers_and_of_a_scan(run):
    def program(xp, z):
        if xp is mp:
            return abs(mp.scan(lambda c, row: (mp.sin(c) * row.conj(), None), z[0], z)[0]) + mp.fft.fft(z)
        carry = z[0]
        for row in z:
            carry = np.sin(carry) * row.conj()
        return abs(carry) + np.fft.fft(z)

    z, t = distinct_complex(3, 4) / 2, distinct_complex(3, 4, seed=1)
    found = run(lambda z, t: mp.jvp(lambda z: program(mp, z), (z,), (t,))[1])(cut(z, 1), cut(t))
    close(found, slope(lambda z: program(np, z), [z], [t]), 1e-6)


def newton_root(a):
    return mp.while_loop(lambda x: abs(x * x - a).max() > 1e-13, lambda x: (x + a / x) / 2, a)


@pytest.mark.mpi
@eagerly_and_compiled
def test_forward_mode_goes_through_while_loops(run):
    a = distinct(5, low=0.5, high=4)

    def derivative(function):
        return lambda a: mp.jvp(function, (a,), (mp.ones_like(a),))[1]

    def in_a_scan(a):
        return mp.scan(lambda carry, _: (newton_root(carry), None), a, length=2)[0]

    close(run(derivative(newton_root))(cut(a)), 0.5 * a**-0.5)
    close(run(derivative(derivative(newton_root)))(cut(a)), -0.25 * a**-1.5)
    close(run(derivative(in_a_scan))(cut(a)), 0.25 * a**-0.75)
    close(run(derivative(mp.vmap(newton_root)))(cut(a)), 0.5 * a**-0.5)
    close(run(mp.jacfwd(newton_root))(cut(a)), np.diag(0.5 * a**-0.5))
    for reverse in newton_root, derivative(newton_root):
        with pytest.raises(mp.GradientError, match="no reverse gradient"):
            run(mp.grad(lambda a, reverse=reverse: reverse(a).sum()))(cut(a))


@pytest.mark.mpi
@eagerly_and_compiled
@pytest.mark.parametrize("jacobian", [mp.jacrev, mp.jacfwd])
def test_jacobians_have_the_dims_of_results_and_then_of_arguments(run, jacobian):
    def function(x, p):
        return {"y": mp.tanh(x @ p["w"]), "total": x.sum()}, x.max()

    found, aux = run(jacobian(function, (0, 1), has_aux=True))(cut(X), {"w": cut(W, 1)})
    bend = 1 / np.cosh(X @ W) ** 2
    close(found["y"][0], np.einsum("nk,ik,nm->nkmi", bend, W, np.eye(5)))
    close(found["y"][1]["w"], np.einsum("nk,ni,kl->nkil", bend, X, np.eye(3)))
    close(found["total"][0], np.ones(X.shape))
    close(found["total"][1]["w"], np.zeros(W.shape))
    close(aux, X.max())


@pytest.mark.mpi
@eagerly_and_compiled
def test_second_derivatives_compose_in_any_order_and_have_gradients(run):
    def laplacians(hessian, w, x):
        return mp.einsum("nii->n", mp.vmap(hessian(lambda row: mp.tanh(row @ w).sum()))(x))

    def expected(w):
        return (-2 * np.tanh(X @ w) / np.cosh(X @ w) ** 2) @ (w * w).sum(0)

    direction = distinct(4, 3, seed=5)
    for hessian in mp.hessian, lambda f: mp.jacfwd(mp.grad(f)), lambda f: mp.jacrev(mp.jacfwd(f)):
        total, gradient = run(mp.value_and_grad(lambda w, x, h=hessian: (laplacians(h, w, x) ** 2).sum()))(W, cut(X))
        close(total, (expected(W) ** 2).sum())
        close((gradient * direction).sum(), slope(lambda w: (expected(w) ** 2).sum(), [W], [direction]), 1e-6)


@pytest.mark.mpi
def test_a_pullback_from_outside_is_mapped_also_in_a_loop_body_and_through_jit():
    def rows(x):
        _, pullback = mp.vjp(mp.jit(lambda x: mp.recompute(mp.sin)(x) * mp.roll(x, 1)), x)
        return mp.vmap(mp.vmap(pullback))(mp.eye(4, dtype=x.dtype).reshape(2, 2, 4))[0].reshape(4, 4)

    def expected(x):
        return np.diag(np.cos(x) * np.roll(x, 1)) + np.sin(x)[:, None] * np.roll(np.eye(4), 1, 0)

    for function in rows, mp.jit(rows):
        close(function(cut(X[0])), expected(X[0]))
    close(mp.jit(lambda x: mp.scan(lambda _, row: (None, rows(row)), None, x)[1])(cut(X, 1)), [*map(expected, X)])


def test_a_jacobian_lets_python_look_at_values():
    close(mp.jacrev(lambda x: x**2 if x[0] > -9 else x)(X[0]), np.diag(2 * X[0]))
    close(mp.hessian(lambda x: x**3)(np.float64(2)), 12)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: mp.jvp(mp.sin, X, X), mp.ArgumentError, "tuple"),
        (lambda: mp.jvp(mp.sin, (X,), (X, X)), mp.ArgumentError, "nested"),
        (lambda: mp.jvp(mp.sin, (X,), (W,)), mp.ShapeError, "tangent"),
        (lambda: mp.jacrev(mp.fft.fft)(X[0]), mp.GradientError, "real"),
        (lambda: mp.jacrev(lambda n: n * 1.5)(mp.arange(3)), mp.GradientError, "only floats"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_every_row_of_a_jacobian_has_the_dropout_of_the_call():
    q, found = distinct(1, 1, 3, 2), []
    for jacobian in mp.jacrev, mp.jacfwd:
        mp.random.seed(0)
        found.append(jacobian(lambda v: mp.attention(q, q, v, dropout=0.4))(q).numpy())
    mp.random.seed(0)
    close(np.tensordot(found[0], q, 4), mp.attention(q, q, q, dropout=0.4).numpy())
    close(*found)


def test_forward_mode_follows_a_rule_of_ones_own_or_says_that_it_cannot():
    def slope_with(backward):
        doubled = mp.custom_vjp(lambda x: 2 * x)
        doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (backward(g),))
        return mp.jvp(doubled, (X,), (X,))[1]

    close(slope_with(lambda g: 3 * g), 3 * X)
    close(slope_with(lambda g: None), 0 * X)
    for off_the_tape in lambda g: 2 * g.numpy(), lambda g: 2 * g.detach():
        with pytest.raises(mp.GradientError, match="transposes"):
            slope_with(off_the_tape)
