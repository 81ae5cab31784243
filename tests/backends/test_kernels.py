"""The compiled kernels against NumPy, at the edges of their number formats and tiles."""

import math

import numpy as np
import pytest
from jobs import run_script
from oracles import close

import mpipar as mp

EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-38, -1e-20, 88.7, 88.8, -87.5, -103.0, -104.5, 3e38, -3e38, 1.0]
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_vectorised_functions_are_within_a_few_units_of_the_last_place():
    spread = np.exp(RNG.uniform(-100, 88, 20_000)) * RNG.choice([-1, 1], 20_000)
    x = np.concatenate([EDGES, spread, RNG.uniform(-90, 90, 20_000), normal(20_003), EDGES]).astype(np.float32)
    oracles = {
        mp.exp: np.exp,
        mp.log: np.log,
        mp.tanh: np.tanh,
        mp.erf: np.vectorize(math.erf),
        mp.sqrt: np.sqrt,
        mp.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    }
    for ours, oracle in zip(mp.jit(lambda x: [f(x) for f in oracles])(x), oracles.values()):
        expected = oracle(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(
            ours.numpy(), expected, rtol=4e-7, atol=3e-39 if oracle not in (np.exp, np.tanh) else 3e-45
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("half", [mp.float16, mp.bfloat16])
def test_half_precision_converts_exactly_as_numpy_does(half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
    floats = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([*EDGES, 65519, 65520])]
    )
    widened, narrowed, rounded = mp.jit(
        lambda h, f: (h.astype("f4"), f.astype(half), (f * 1.5).astype(half).astype("f4"))
    )(every, floats)
    np.testing.assert_array_equal(widened.numpy(), wide)
    np.testing.assert_array_equal(narrowed.numpy().astype("f4"), floats.astype(half).astype("f4"))
    np.testing.assert_array_equal(rounded.numpy(), (floats * np.float32(1.5)).astype(half).astype("f4"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("length", [3, 49, 5000])
def test_reductions_keep_nan_and_infinity_wherever_they_stand(length):
    x = normal(12, length)
    for row, special in enumerate([np.nan, np.inf, -np.inf] * 3):
        x[row, [0, length // 2, -1][row // 3]] = special
    calls = [(name, axis) for name in ("sum", "max", "min") for axis in (0, 1, None)]
    results = mp.jit(lambda x: [getattr(x, name)(axis) for name, axis in calls] + [mp.softmax(x), mp.relu(x)])(x)
    for result, (name, axis) in zip(results, calls):
        close(result, getattr(x.astype(np.float64), name)(axis))
    powers = np.exp(x - x.max(1, keepdims=True))
    close(results[-2], powers / powers.sum(1, keepdims=True))
    close(results[-1], np.maximum(x, 0))


def test_a_long_sum_does_not_lose_its_small_terms():
    x = np.full(4_000_000, 0.1, np.float32)
    assert mp.jit(mp.sum)(x).item() == pytest.approx(x.sum(dtype=np.float64), rel=1e-6)


@pytest.mark.parametrize("function", [mp.gelu, mp.softmax, mp.layer_norm, mp.log_softmax])
def test_an_activation_and_its_gradient_are_one_kernel_each(function):
    x, g = normal(64, 100), normal(64, 100)
    backward = mp.jit(lambda x, g: mp.vjp(function, x)[1](g)[0])
    assert len(mp.jit(function).plan(x).kernels) == len(backward.plan(x, g).kernels) == 1
    close(backward(x, g), mp.vjp(function, x.astype(np.float64))[1](g)[0].numpy())


def test_threads_split_kernels_without_changing_their_results(tmp_path):
    source = """
        mp.init(threads=3)
        rng = np.random.default_rng(0)
        x, w, s = (rng.standard_normal(shape) for shape in [(5, 301, 130), (130, 200), (200,)])
        rows = rng.integers(0, 130, 1000)
        def loss(x, w, s):
            return mp.gelu(mp.layer_norm(x @ w, s)).var() + (w[rows] ** 2).max(0).sum() + (x @ x.swapaxes(1, 2)).mean()
        gradients = mp.grad(loss, (0, 1, 2))
        for ours, exact in zip(mp.jit(gradients)(*(a.astype("f4") for a in (x, w, s))), gradients(x, w, s)):
            np.testing.assert_allclose(ours.numpy(), exact.numpy(), atol=1e-4 * abs(exact.numpy()).max())
    """
    job = run_script(1, tmp_path, source)
    assert job.returncode == 0, job.stderr
