"""The kernels for convolutions and pooling against their definitions, at the edges of their tiles, boxes and blocks."""

import numpy as np
import pytest
from convolutions import correlated, gradients_by_definition, pooled_by_definition, spread_out
from kernel_checks import on_threads, only_c
from oracles import close

import mpipar as mp
from mpipar._backends.c import processor
from mpipar._backends.c.library import Library

RNG = np.random.default_rng(0)

# The shapes of the images and the filters, and the options.
CONVOLUTIONS = {
    "stem": ((3, 3, 23, 18), (70, 3, 7, 7), {"stride": 2, "padding": 3}),
    "small images": ((37, 64, 4, 4), (64, 64, 3, 3), {"padding": 1}),
    "several blocks": ((2, 250, 5, 6), (150, 250, 3, 3), {"padding": (1, 2), "stride": (2, 1)}),
    "pointwise": ((5, 33, 9, 7), (81, 33, 1, 1), {}),
    "skipping": ((2, 16, 8, 7), (32, 16, 1, 1), {"stride": 2}),
    "dilated": ((2, 17, 40, 31), (5, 17, 3, 2), {"stride": (3, 2), "dilation": (2, 4), "padding": (5, 1)}),
    "only padding": ((1, 2, 2, 1), (3, 2, 2, 2), {"padding": 3}),
    "grouped": ((3, 39, 6, 5), (21, 13, 2, 3), {"groups": 3, "padding": 1}),
    "multiplier": ((2, 4, 6, 5), (8, 1, 3, 3), {"groups": 4}),
    "depthwise": ((3, 117, 11, 12), (117, 1, 3, 3), {"groups": 117, "padding": 1, "stride": (1, 2)}),
    "narrow depthwise": ((2, 3, 9, 8), (3, 1, 5, 4), {"groups": 3, "padding": 2}),
    "signal": ((1, 14, 40_001), (6, 14, 5), {"padding": 2}),
    "patches": ((3, 48, 13, 10), (80, 48, 3, 3), {"padding": 1}),
    "patches in blocks": ((2, 144, 12, 15), (272, 144, 3, 3), {"padding": (0, 2)}),
    "patches of padding": ((2, 32, 9, 10), (32, 32, 3, 3), {"padding": (4, 3)}),
    "many patches": ((3, 32, 110, 112), (32, 32, 3, 3), {}),
    "volume": ((3, 20, 5, 9, 7), (18, 20, 3, 2, 3), {"padding": 1, "stride": (1, 2, 1)}),
}


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def convolved_with_gradients(x, w, b, g, **options):
    convolve = getattr(mp, f"conv{x.ndim - 2}d")
    result, pullback = mp.vjp(lambda x, w: convolve(x, w, b, **options), x, w)
    return result, *pullback(g)


def check(name, dtype, run=mp.jit):
    images, filters, options = CONVOLUTIONS[name]
    x, w, b = normal(*images, dtype=dtype), normal(*filters, dtype=dtype), normal(filters[0], dtype=dtype)
    result = correlated(np.float64(x), np.float64(w), np.float64(b), **options)
    g = normal(*result.shape, dtype=dtype)
    expected = result, *gradients_by_definition(*map(np.float64, (x, w, g)), **options)
    for ours, exact in zip(run(convolved_with_gradients)(x, w, b, g, **options), expected, strict=True):
        close(ours, exact, 2**-8 if dtype == mp.bfloat16 else None)


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    "dtype, in_pairs", [(mp.float32, False), (mp.float64, False), (mp.bfloat16, False), (mp.bfloat16, True)]
)
def test_a_convolution_and_its_gradients(name, dtype, in_pairs, monkeypatch):
    monkeypatch.setattr(processor, "gains_from_bfloat16", lambda: in_pairs)
    with only_c():
        check(name, dtype)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_eager_calls_agree(name):
    check(name, mp.float32, lambda function: function)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_threads_share_images_pixels_or_columns(name, threads):
    with on_threads(threads):
        check(name, mp.float32)


@pytest.mark.parametrize("channels, groups", [(20, 1), (20, 2), (20, 20), (48, 1)])
def test_a_bias_or_a_residual_is_added_as_the_result_is_written(channels, groups):
    x, w, b = normal(3, channels, 10, 7), normal(channels, channels // groups, 3, 3), normal(channels)

    @mp.jit
    def residual(x, w, b):
        y = mp.conv_transpose2d(x, w, b, padding=1, groups=groups)
        return y + mp.conv2d(x, w, padding=1, groups=groups)

    expected = spread_out(x, w, b, padding=1, groups=groups) + correlated(x, w, padding=1, groups=groups)
    close(residual(x, w, b), expected)
    names = [kernel.name for kernel in residual.plan(x, w, b).kernels if kernel.name != "copy"]
    assert names == ["convolve_transposed", "convolve"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["stem", "grouped", "depthwise", "patches"])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(name):
    images, filters, options = CONVOLUTIONS[name]
    x, w = normal(*images), normal(*filters)
    x[0, 0, 0, 0], x[1, -1, -1, -1], x[-1, 1, 3, 2] = np.nan, np.inf, -np.inf
    close(mp.jit(mp.conv2d)(x, w, **options), correlated(np.float64(x), w, **options))


def kernel_files(monkeypatch):
    """Gives a list that grows by the file of each hand-written kernel that a plan loads."""
    files, address = [], Library.address
    monkeypatch.setattr(Library, "address", lambda self, x: files.append(getattr(x, "file", None)) or address(self, x))
    return files


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_winograds_method_takes_only_the_convolutions_that_it_suits(name, monkeypatch):
    files = kernel_files(monkeypatch)
    check(name, mp.float32)
    assert files.count("winograd.c") == (3 if "patches" in name or name == "small images" else 0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("value", [np.inf, 3e38])
@pytest.mark.parametrize("spoilt", ["images", "cotangents"])
def test_winograds_method_makes_no_nan_of_an_infinity_or_an_overflow(spoilt, value, threads):
    x, w, g, residual = normal(3, 32, 12, 10), normal(32, 32, 3, 3) / 9, normal(3, 32, 12, 10), normal(3, 32, 12, 10)
    other, chosen = (g, x) if spoilt == "images" else (x, g)
    other /= 100
    chosen[2, 5, 6, 4:6] = value

    def run(x, w, g, residual):
        result, pullback = mp.vjp(lambda x, w: 2 * residual + mp.conv2d(x, w, padding=1), x, w)
        return result, *pullback(g)

    expected = 2 * residual + correlated(np.float64(x), w, padding=1), *gradients_by_definition(x, w, g, padding=1)
    with on_threads(threads):
        for ours, exact in zip(mp.jit(run)(x, w, g, residual), expected, strict=True):
            close(ours, exact)


def test_a_block_of_a_residual_net_copies_only_its_input_and_unfolds_nothing():
    def loss(x, filters):
        y = x
        for w in filters:
            y = mp.relu(mp.batch_norm(mp.conv2d(y, w, padding=1)))
        return mp.max_pool2d(y, 2).sum()

    with mp.dry_run(1):
        x = mp.zeros((8, 64, 32, 32))
        plan = mp.jit(mp.grad(loss, 1)).plan(x, [mp.zeros((64, 64, 3, 3))] * 3)
    assert [kernel.name for kernel in plan.kernels].count("copy") <= 2
    assert plan.peak_bytes < 10 * 4 * x.size


@pytest.mark.parametrize("dtype", [mp.float32, mp.float64, mp.bfloat16])
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(
    "shape, size, stride, padding",
    [((3, 64, 9, 8), 3, 2, 1), ((2, 37, 7, 9), 2, 2, 0), ((2, 3, 29), 5, 3, 2), ((1, 18, 5, 4, 6), 3, 1, 1)],
)
def test_pooling_and_its_gradient(shape, size, stride, padding, kind, dtype):
    x = np.round(normal(*shape) * 4).astype(dtype)  # with ties
    pool = getattr(mp, f"{kind}_pool{x.ndim - 2}d")
    expected, gradient_for = pooled_by_definition(np.float64(x), kind, size, stride, padding)
    g = normal(*expected.shape, dtype=dtype)

    def run(x, g):
        result, pullback = mp.vjp(lambda x: pool(x, size, stride, padding), x)
        return result, *pullback(g)

    with only_c(), on_threads(3):
        compiled = mp.jit(run)(x, g)
    for result, gradient in compiled, run(x, g):
        close(result, expected)
        close(gradient, gradient_for(np.float64(g)))
