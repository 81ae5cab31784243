"""The C of every primitive in the registry, and of every pattern of the back end, against the NumPy evaluation."""

import re

import ml_dtypes
import numpy as np
import pytest
from attending import copied
from kernel_checks import only_c, primitives_of
from oracles import close, distinct
from registry import ALL_PRIMITIVES

import mpipar as mp
from mpipar._backends.c.backend import CBackend
from mpipar._backends.c.launch import SingleCall
from mpipar._base import dtypes
from mpipar._ir.primitive import Op
from mpipar._partition.caches import attended
from mpipar._tensor.tensor import read, wrap

pytestmark = pytest.mark.quick

FLOATS = [0, -0.0, 1e-9, -1e-4, 0.3, 0.5, -0.5, 1, 1.5, 2.5, -2.5, 3.7, -7.1, 20, 100, 1e4, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 3, 5, -7, 31, 64, 100, -128, 127]
COMPLEX = [0.3 + 2j, -1.5 - 0.5j, 1e-9j, 2.5, -0.7, -3j, -7 + 1e-4j, 1e-4 - 6j, np.nan]
LENGTH = len(FLOATS) ** 2
INTEGRAL = mp.int8, mp.int32, mp.int64, mp.uint64
DTYPES = mp.float32, mp.float64, mp.float16, mp.bfloat16, *INTEGRAL, mp.complex64, mp.complex128


def special_values(dtype, count=1):
    """`count` operands. The last two hold every pair of the special values."""
    values = np.array(FLOATS if dtype in dtypes.FLOATS else COMPLEX if dtype.kind == "c" else INTEGERS).astype(dtype)
    return [mp.tensor(np.resize(side, LENGTH)) for side in (np.meshgrid(values, values) * count)[:count]]


def expression_for(primitive, dtype):
    type = read(mp.zeros(1, dtype)).type
    return primitive.expression(Op(primitive, (), (type,), type))


def plain_calls(primitive):
    """For each dtype that has an expression, as many operands as that names, and no parameters."""
    for dtype in DTYPES:
        if (primitive.takes_complex or dtype.kind != "c") and (expression := expression_for(primitive, dtype)):
            yield special_values(dtype, 1 + max(map(int, re.findall(r"{(\d+)}", expression)), default=0)), {}


def unusual_calls(name):
    """The operands and parameters of a primitive that has parameters, or takes only some dtypes."""
    match name:
        case "bitwise_and" | "bitwise_or" | "bitwise_xor" | "left_shift" | "right_shift":
            return [(special_values(dtype, 2), {}) for dtype in INTEGRAL]
        case "real" | "imag" | "conj":
            return [(special_values(dtype), {}) for dtype in dtypes.COMPLEX]
        case "from_parts" | "nextafter":
            return [(special_values(dtype, 2), {}) for dtype in (mp.float32, mp.float64)]
        case "threefry":
            return [(special_values(mp.uint64, 2), {})]
        case "where":
            return [([mp.tensor(np.arange(LENGTH) % 3 == 0), *special_values(dtype, 2)], {}) for dtype in DTYPES]
        case "cast":
            targets = mp.float32, mp.float64, mp.float16, mp.bfloat16, mp.bool_, mp.complex64, mp.complex128
            pairs = [(old, new) for old in DTYPES for new in targets if old.kind != "c" or new.kind in "cb"]
            return [(special_values(old), {"dtype": new}) for old, new in pairs if new != old]
        case "narrow":
            return [([x.astype(mp.float32) for x in special_values(half)], {"dtype": half}) for half in dtypes.HALVES]
        case "broadcast":
            return [(special_values(dtype), {"shape": (2, LENGTH)}) for dtype in DTYPES]
        case "iota":
            layout = read(mp.zeros((1, LENGTH))).type.layout
            return [([], {"shape": (1, LENGTH), "axis": 1, "dtype": x, "hint": layout}) for x in (mp.int32, mp.int64)]
    return None


def assert_agree(compiled, eager, message):
    assert compiled.dtype == eager.dtype, message
    if eager.dtype in dtypes.INEXACT:
        found, expected = (x.numpy().astype(complex if x.dtype.kind == "c" else float) for x in (compiled, eager))
        np.testing.assert_allclose(found, expected, 4 * float(ml_dtypes.finfo(eager.dtype).eps), 1e-37, err_msg=message)
    else:
        np.testing.assert_array_equal(compiled.numpy(), eager.numpy(), message)


@pytest.mark.parametrize("name", [name for name, primitive in ALL_PRIMITIVES.items() if primitive.expression])
def test_an_expression_agrees_with_numpy(name):
    primitive = ALL_PRIMITIVES[name]
    calls = unusual_calls(name) or list(plain_calls(primitive))
    if not calls:
        assert not any(expression_for(primitive, dtype) for dtype in dtypes.SUPPORTED), "add its dtype to DTYPES"
        return

    def apply(operands):
        if name == "store":  # the compiler puts it before a result that is an argument's view
            return [x[::-1] for (x,) in operands]
        return [wrap(primitive(*map(read, tensors), **params)) for tensors, (_, params) in zip(operands, calls)]

    operands = [tensors for tensors, _ in calls]
    with only_c() as steps:
        results = mp.jit(apply)(operands)
    assert primitives_of(steps).count(primitive) == len(calls)
    for (tensors, params), compiled, eager in zip(calls, results, apply(operands), strict=True):
        assert_agree(compiled, eager, f"{[str(x.dtype) for x in tensors]} {params}")


@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_a_reduction_agrees_with_numpy(kind):
    def apply(tensors):
        return [getattr(x, kind)(axis) for x in tensors for axis in (0, 1)]

    tensors = [mp.tensor(np.rint(distinct(7, 37, low=-9, high=9)).astype(int).astype(dtype)) for dtype in DTYPES]
    tensors = [x * (1 - 2j) if x.dtype.kind == "c" else x for x in tensors if kind == "sum" or x.dtype.kind != "c"]
    with only_c():
        results = mp.jit(apply)(tensors)
    for compiled, eager in zip(results, apply(tensors), strict=True):
        assert_agree(compiled, eager, str(eager.dtype))


def from_cache(q, k, v):
    """It has no gradient."""
    spans = mp.tensor(np.array([[0, 3], [2, 5]])[:, None, None])
    with mp.no_grad():
        seen = wrap(attended(*map(read, (q, k, v, spans)), 0.5))
    return q * seen + k[:, :, :1] * v[:, :, :1]


# Between them, these functions and their gradients use every pattern. Each comes with its float32 operands' shapes.
PROGRAMS = [
    (lambda x, w, b, v: (x @ w + b) @ v.T, (5, 7), (7, 3), (5, 3), (4, 3)),
    (lambda x, w: mp.grouped_matmul(x, w, np.array([2, 0, 7])), (11, 7), (3, 7, 5)),
    (lambda q, k, v: mp.attention(q, k, v, causal=True), *[(2, 3, 5, 4)] * 3),
    (from_cache, (2, 3, 1, 4), *[(2, 3, 5, 4)] * 2),
    (lambda table: mp.take(table, np.array([[2, 0], [2, 4]]), 0), (5, 3)),
    (lambda x, v: x.at[np.array([2, 0, 2])].max(v) + x.at[np.array([1, 1, 3])].min(v), (5, 3), (3, 3)),
    (lambda x: x * copied(x.T).T, (4, 5)),
    (lambda x: mp.roll(x, (1, -2), (0, 1)), (4, 5)),
    (lambda x: x[1:, ::-2] * x[:3, :3], (4, 5)),
    (lambda x, y: mp.concatenate([x.T, y, x.T[:, ::-2]], 1), (4, 5), (5, 1)),
    (lambda x: mp.avg_pool2d(x, 3, 2) + mp.max_pool2d(x, 3, 2), (2, 2, 5, 7)),
    (lambda x, w, v: mp.conv2d(mp.conv2d(x, w), v, padding=1, groups=3), (2, 2, 5, 4), (3, 2, 2, 2), (3, 1, 3, 3)),
    (lambda x, w: mp.conv2d(x, w / 32, padding=1), (2, 32, 9, 10), (32, 32, 3, 3)),
]


def with_gradients(function):
    def run(*operands):
        result, pullback = mp.vjp(function, *operands)
        return result, *pullback(mp.cos(result))

    return run


@pytest.mark.parametrize("pattern", CBackend.patterns, ids=lambda pattern: type(pattern).__name__)
def test_a_pattern_agrees_with_numpy(pattern):
    matched = []
    for function, *shapes in PROGRAMS:
        run = with_gradients(function)
        arrays = [distinct(*shape, dtype=np.float32, seed=seed) for seed, shape in enumerate(shapes)]
        with only_c(pattern) as steps:
            results = mp.jit(run)(*arrays)
        if steps:
            for compiled, eager in zip(results, run(*(mp.tensor(x, mp.float64) for x in arrays)), strict=True):
                close(compiled, eager.numpy())
        matched += steps
    assert matched, "add a function that it matches to PROGRAMS"
    if isinstance(pattern, SingleCall):
        missed = {x.name for x in ALL_PRIMITIVES.values() if x in pattern._primitives}
        missed -= {x.name for x in primitives_of(matched)}
        assert not missed, "add functions that use these to PROGRAMS"


def test_a_call_that_runs_on_numpy_is_noticed():
    with only_c(), pytest.raises(pytest.fail.Exception, match="sort ran on NumPy"):
        mp.jit(mp.argsort)(distinct(5))


@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_double_precision_functions_are_right_to_the_last_bits(name):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-750, 712, 20_000), rng.normal(size=20_000), 10 ** rng.uniform(-300, 0, 2000)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(float)
    np.testing.assert_array_max_ulp(mp.jit(getattr(mp, name))(x).numpy(), expected, {"exp": 1, "tanh": 3}[name])
