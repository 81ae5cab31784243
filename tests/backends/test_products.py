"""The product kernel against NumPy, in each of its modes, at the edges of its tiles and blocks."""

import numpy as np
import pytest
from kernel_checks import on_threads, only_c
from oracles import close

import mpipar as mp
from mpipar._backends.c import blas, processor

RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


@pytest.fixture(
    params=[
        (mp.float32, None),
        (mp.float64, None),
        (mp.bfloat16, "in pairs"),
        (mp.bfloat16, "widened"),
        (mp.float32, "numpy_blas"),
        (mp.float64, "numpy_blas"),
        (mp.float32, "mkl"),
    ],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def dtype(request, monkeypatch):
    """The operands' dtype, with the way in which they are multiplied."""
    dtype, way = request.param
    library = getattr(blas, way)() if way in ("numpy_blas", "mkl") else None
    if library is None and way in ("numpy_blas", "mkl"):
        pytest.skip(f"{way} is not installed")
    monkeypatch.setattr(blas, "library_for_large_products", lambda threads: library)
    monkeypatch.setattr(processor, "gains_from_bfloat16", lambda: way == "in pairs")
    return dtype


def assert_is_product(result, exact):
    """bfloat16 is added up in float32 and rounded once, so each element is within half a unit."""
    if result.dtype == mp.bfloat16:
        np.testing.assert_allclose(result.numpy().astype(np.float64), exact, rtol=2**-8, atol=1e-4)
    else:
        close(result, exact)


FEW_ROWS = [(1, 1, 1), (7, 1, 33), (1, 300, 17), (19, 5, 1), (3, 1100, 1157), (6, 70, 64)]
SEVERAL_BLOCKS = [(211, 531, 97), (50, 70, 2100), (1601, 34, 20), (130, 1030, 600)]


@pytest.mark.parametrize("m, k, n", [(8, 16, 64), (17, 33, 47), *FEW_ROWS, *SEVERAL_BLOCKS])
def test_products_of_any_size_and_transposition_need_no_copy(dtype, m, k, n):
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)

    @mp.jit
    def products(a, at, b, bt):
        return a @ b, at.T @ b, a @ bt.T, at.T @ bt.T

    arguments = a, a.T.copy(), b, b.T.copy()
    with only_c():
        results = products(*arguments)
    for result in results:
        assert_is_product(result, a.astype(np.float64) @ b.astype(np.float64))
    assert [kernel.name for kernel in products.plan(*arguments).kernels] == ["dot"] * 4


@pytest.mark.parametrize("m, k, n", [(1, 300, 17), (3, 1100, 157), (211, 1031, 97)])
def test_a_bias_or_a_residual_is_added_as_the_product_is_written(dtype, m, k, n):
    wide = mp.float64 if dtype == mp.float64 else mp.float32
    a, b, c = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(m, n, dtype=wide)

    @mp.jit
    def sums(a, b, bt, c):
        a, b, bt = (x.astype(wide) for x in (a[::-1], b, bt.T))
        return c[0] + a @ b, c + a @ bt

    arguments, exact = (a, b, b.T.copy(), c), a[::-1].astype(np.float64) @ b.astype(np.float64)
    for result, expected in zip(sums(*arguments), [c[0] + exact, c + exact]):
        close(result, expected)
    assert [kernel.name for kernel in sums.plan(*arguments).kernels] == ["dot"] * 2


ACTIVATIONS = [
    (mp.relu, lambda x: np.maximum(x, 0)),
    (mp.silu, lambda x: x / (1 + np.exp(-x))),
    (lambda x: mp.tanh(x.astype(mp.float64) / 3).astype(x.dtype), lambda x: np.tanh(x / 3)),
]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("m, k, n", [(1, 300, 77), (3, 70, 157), (211, 1031, 97), (53, 40, 2100)])
def test_an_activation_is_applied_as_the_product_is_written(dtype, m, k, n, threads):
    a, b, bias = (normal(m, k) / k**0.5).astype(dtype), normal(2, k, n, dtype=dtype), normal(n, dtype=dtype)
    a[-1, -1], has_bias = np.nan if m > 1 else 1, dtype != mp.bfloat16

    @mp.jit
    def layers(a, at, b, bt, bias):
        products = a @ b[0] + bias if has_bias else a @ b[0], at.T @ b, a @ bt.T
        return [ours(x) for x, (ours, _) in zip(products, ACTIVATIONS)]

    arguments, exact = (a, a.T.copy(), b, b[0].T.copy(), bias), a.astype(np.float64) @ b.astype(np.float64)
    with only_c(), on_threads(threads):
        results = layers(*arguments)
    for result, x, (_, oracle) in zip(results, [exact[0] + has_bias * bias, exact, exact[0]], ACTIVATIONS):
        close(result, oracle(x))
    assert [kernel.name for kernel in layers.plan(*arguments).kernels] == ["dot"] * 3


@pytest.mark.parametrize("activation, loops", [(mp.relu, 0), (mp.tanh, 0), (mp.gelu, 1)])
def test_in_training_an_activation_is_an_epilogue_if_its_gradient_needs_only_its_result(activation, loops):
    operands = normal(40, 30), normal(30, 20), normal(20), normal(20, 9)
    gradients = mp.value_and_grad(lambda x, w, b, v: mp.sin(activation(x @ w + b) @ v).sum(), (1, 2, 3))
    (_, compiled), (_, exact) = mp.jit(gradients)(*operands), gradients(*map(np.float64, operands))
    for ours, expected in zip(compiled, exact):
        close(ours, expected.numpy())
    names = [kernel.name for kernel in mp.jit(gradients).plan(*operands).kernels]
    assert names[0] == "dot" and names.index("dot", 1) == 1 + loops


@pytest.mark.parametrize("m, k, n", [(5, 9, 3), (150, 600, 140)])
def test_bfloat16_beside_float32_is_widened_as_it_is_packed(m, k, n):
    half, wide = normal(k, m, dtype=mp.bfloat16), normal(k, n)

    @mp.jit
    def products(half, wide):
        return half.astype(mp.float32).T @ wide, (wide.T @ half.astype(mp.float32)).astype(mp.bfloat16)

    exact = half.astype(np.float64).T @ wide
    for result, expected in zip(products(half, wide), [exact, exact.T]):
        assert_is_product(result, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [2, 130])
def test_products_keep_nan_and_infinity_in_their_own_rows_and_columns(dtype, rows):
    a, b = normal(rows, 141, dtype=dtype), normal(141, 150, dtype=dtype)
    a[0, 5], a[-1, -1], b[7, -1] = np.nan, np.inf, -np.inf
    results = mp.jit(lambda a, at, b, bt: (a @ b, at.T @ bt.T))(a, a.T.copy(), b, b.T.copy())
    for result in results:
        assert_is_product(result, a.astype(np.float64) @ b.astype(np.float64))


def test_heads_are_multiplied_where_they_lie():
    q, k = normal(3, 70, 4, 9), normal(3, 70, 4, 9)

    @mp.jit
    def mixed(q, k):
        q, k = q.swapaxes(1, 2), k.swapaxes(1, 2)
        return mp.exp(((q @ k.swapaxes(2, 3)) @ k).swapaxes(1, 2).reshape(3, 70, 36) / 100)

    close(mixed(q, k), np.exp(np.einsum("bshd,bthd,bthe->bshe", q, k, k).reshape(3, 70, 36) / 100))
    assert "copy" not in [kernel.name for kernel in mixed.plan(q, k).kernels]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("m, k, n", [(7, 1, 33), (16, 33, 47), (9, 1031, 597), (100, 70, 2100)])
def test_a_loop_packs_its_weights_once(dtype, m, k, n, threads):
    xs, w = normal(3, m, k, dtype=dtype), normal(k, n, dtype=dtype)

    @mp.jit
    def products(xs, w, wt):
        return mp.scan(lambda _, x: ((), (x @ w, x @ wt.T, (w.T @ x.T).T)), (), xs)[1]

    with on_threads(threads):
        results = products(xs, w, w.T.copy())
    for result in results:
        assert_is_product(result, xs.astype(np.float64) @ w.astype(np.float64))
    names = [kernel.name for kernel in products.plan(xs, w, w.T.copy()).kernels]
    assert names[:2] == ["pack"] * 2 and names.count("dot") == 3


def test_a_loop_that_python_unrolls_packs_its_weights_once_for_each_way_that_it_reads_them():
    xs, w, rows = normal(5, 12, 20), mp.nn.Parameter(normal(20, 20) / 4), np.array([3, 0, 3])

    def recurrence(xs, w):
        h = xs[0]
        for x in xs:
            h = mp.tanh(x + h @ w)
        return h[mp.tensor(rows)].sum()  # the index may fail, so no state is written before it

    @mp.jit
    def step(xs):
        mp.assign(w, w.detach() - mp.grad(recurrence, 1)(xs, w))

    for _ in range(2):
        before = w.numpy().astype(np.float64)
        step(xs)
        close(w.numpy(), before - mp.grad(recurrence, 1)(np.float64(xs), before).numpy())
    assert [kernel.name for kernel in step.plan(xs).kernels].count("pack") == 2


@pytest.mark.parametrize("rows, columns, threads", [(40, 100, 1), (12, 8, 3)])
def test_sharing_a_packed_copy_changes_no_bits(dtype, rows, columns, threads):
    xs, w = normal(4, rows, 600, dtype=dtype), normal(columns, 600, dtype=dtype)
    with on_threads(threads):
        shared, alone = mp.jit(lambda xs, w: [x @ w.T for x in xs])(xs, w), mp.jit(lambda x, w: x @ w.T)(xs[-1], w)
    assert shared[-1].numpy().tobytes() == alone.numpy().tobytes()


def test_a_loop_packs_again_what_changes_from_turn_to_turn_or_from_call_to_call():
    xs, w = normal(4, 12, 20), normal(20, 20)

    @mp.jit
    def products(xs, w):
        return mp.scan(lambda carried, x: (carried + 1, x @ w + x @ carried), w, xs)[1]

    for weights in w, w[::-1] * 2:
        close(products(xs, weights), xs @ (2 * weights + np.arange(4)[:, None, None]))
    assert [kernel.name for kernel in products.plan(xs, w).kernels].count("pack") == 1
