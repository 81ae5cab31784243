"""Every tuned kernel against the NumPy back end, with odd sizes, NaN and infinity, on each width of vector."""

import numpy as np
import pytest
from emulator import emulate_arm
from kernel_checks import on_threads, only_c
from oracles import close

import mpipar as mp
from mpipar._backends.c import blas, library, processor
from mpipar._backends.c.cache import build

PADDING = np.arange(150) < np.array([150, 61]).reshape(2, 1, 1, 1)

# Each function is run with its gradients, on operands of these shapes.
PROGRAMS = [
    (lambda x, w, b: x @ w + b, (131, 533), (533, 77), (77,)),
    (lambda x, w, v: (x @ w) @ v.T, (3, 70), (70, 97), (21, 97)),
    (lambda *qkv: mp.attention(*qkv, causal=True), (1, 4, 77, 24), (1, 2, 77, 24), (1, 2, 77, 19)),
    (lambda *qkv: mp.attention(*qkv, mask=PADDING, dropout=0.2), (2, 1, 33, 16), (2, 1, 150, 16), (2, 1, 150, 16)),
    (lambda *qkv: mp.attention(*qkv), (2, 2, 1, 32), (2, 1, 37, 32), (2, 1, 37, 16)),
    (lambda x, w: mp.conv2d(x, w, stride=2), (3, 3, 13, 11), (21, 3, 5, 3)),
    (lambda x, w: mp.conv2d(x, w), (3, 29, 6, 7), (37, 29, 3, 2)),
    (lambda x, w: mp.conv2d(x, w), (2, 32, 11, 12), (48, 32, 3, 3)),
    (lambda x, w: mp.conv2d(x, w, groups=23), (2, 23, 7, 6), (23, 1, 3, 3)),
    (lambda x: mp.avg_pool2d(x, 3, 2, 1), (2, 23, 7, 6)),
    (lambda x: mp.softmax(mp.gelu(x, approximate=False)) + mp.tanh(x), (5, 67)),
]

# The flags that take instructions away, the feature that is needed, and the floats in a vector.
X86 = {"AVX-512": ("", "avx512f", 16), "AVX2": ("-mno-avx512f", "avx2", 8), "SSE": ("-mno-avx", "sse2", 4)}


@pytest.fixture(params=[*X86, "NEON"])
def instruction_set(request, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setattr(blas, "library_for_large_products", lambda threads: None)
    if request.param == "NEON":
        emulate_arm(monkeypatch, tmp_path)
        check = "defined __aarch64__ && LANES == 4"
    else:
        flags, feature, lanes = X86[request.param]
        if feature not in processor.features():
            pytest.skip(f"the processor has no {request.param}")
        monkeypatch.setenv("CC", f"cc {flags}")
        check = f"LANES == {lanes}"
    build([library.fixed_source("pieces.c", None) + f"#if !({check})\n#error not the instruction set\n#endif\n"])


def slow(dtype):
    return pytest.param(dtype, marks=pytest.mark.slow)


def all_with_gradients(operands):
    found = []
    for (function, *_), arrays in zip(PROGRAMS, operands):
        result, pullback = mp.vjp(function, *arrays)
        found.append([result, *pullback(mp.ones_like(result).at[..., ::3].set(-0.5))])
    return found


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [mp.float32, *map(slow, (mp.float64, mp.bfloat16))], ids=str)
def test_the_kernels_agree_with_numpy(instruction_set, dtype):
    rng, compiled = np.random.default_rng(0), mp.jit(all_with_gradients)
    operands = [[rng.standard_normal(shape).astype(dtype) for shape in shapes] for _, *shapes in PROGRAMS]
    for has_special_values in False, True:
        for first, *_ in operands if has_special_values else ():
            first.flat[[1, -2]] = np.nan, np.inf
        mp.random.seed(0)
        expected = all_with_gradients([[*map(mp.tensor, arrays)] for arrays in operands])
        mp.random.seed(0)
        with only_c(), on_threads(2):
            found = compiled(operands)
        for number, results in enumerate(zip(found, expected)):
            for ours, reference in zip(*results, strict=True):
                ours, reference = ours.numpy(), reference.numpy()
                is_finite = np.isfinite(reference)
                assert (np.isfinite(ours) == is_finite).all(), f"program {number}"
                close(ours[is_finite], reference[is_finite])
