"""Every primitive's value and gradient, under every layout of each operand."""

import gc
import math

import numpy as np
import pytest
from attending import copied
from convolutions import correlated, spread_out
from operator_cases import grouped_matmul
from oracles import check_operator, distinct, square_mesh
from registry import ALL_PRIMITIVES

import mpipar as mp
from mpipar._ir import verify
from mpipar._ir.primitive import Op
from mpipar._partition.layouts import indices
from mpipar._primitives import (
    banded,
    contraction,
    convolution,
    grouped,
    indexing,
    movement,
    ordering,
    pieces,
    pooling,
    windows,
)
from mpipar._primitives import elementwise as e
from mpipar._primitives.attention import attend_spans
from mpipar._primitives.fourier import fourier
from mpipar._sharding.crossing import Piece
from mpipar._tensor.tensor import read, wrap

pytestmark = pytest.mark.quick

X, Y, ROW = distinct(3, 5), distinct(3, 5, seed=1), distinct(5, seed=2)
POSITIVE = distinct(3, 5, low=0.2)
INTS = np.arange(15).reshape(3, 5) * 7 % 11
SQUARE = np.array([[3, 0.5], [1, 2]])
INDEX = np.array([[4, 0], [2, 2], [1, 3]])
RANGES = range(1, 3), range(4, -1, -2)
PIECES = Piece(0, (range(2), range(3)), RANGES), Piece(1, (range(2, 3), range(5)), (range(1), range(5)))
SLIDES = (windows.Slide(size=2, stride=2, dilation=2),)
POOLING = {"slides": SLIDES, "before": (1,)}
FILTERING = {**POOLING, "groups": 1, "dtype": mp.float64}
SIGNALS, FILTERS, FEATURES = distinct(2, 3, 5), distinct(2, 3, 2, seed=1), distinct(2, 2, 3, seed=2)
SPARSE = np.array([[2, -1, 0, 0, 0], [0, 0, 0, 0, 0], [0.5, 3, 0, 4, 0], [0, 0, 0, 7, 0]])
BAND = banded.Band.of(4, 5, *np.indices((4, 5)), SPARSE)
HEADS = [distinct(2, 3, 3, 2, seed=seed) for seed in range(3)]


def scattered(updates, index, kind="sum"):
    table = np.full((3, 5), 0 if kind == "sum" else np.iinfo(np.int64).min, updates.dtype)
    (np.add if kind == "sum" else np.maximum).at(table, (np.arange(3)[:, None], index), updates)
    return table


def embedded(x):
    result = np.zeros((3, 5))
    result[1:3, 4::-2] = x
    return result


def replaced(x, base):
    return np.where(embedded(np.ones(x.shape)), embedded(x), base)


def put_into(updates, index, table):
    table = table.copy()
    for column, at in zip(updates.T, index):
        table[:, at] = column
    return table


def pooled(x, combine, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=fill)
    return combine(padded[..., 0:5:2], padded[..., 2:7:2])


def overlapped(x):
    result = np.zeros((2, 2, 7))
    result[..., 0:5:2] += x
    result[..., 2:7:2] += x
    return result[..., 1:-1]


def attended(q, k, v):
    """Causal, with a scale of 0.7."""
    weights = np.tril(np.exp(0.7 * q @ k.swapaxes(2, 3)))
    return weights / weights.sum(3, keepdims=True) @ v


UNARY = {
    "negative": np.negative, "exp": np.exp, "expm1": np.expm1, "tanh": np.tanh, "sin": np.sin, "cos": np.cos,
    "absolute": np.abs, "sign": np.sign, "floor": np.floor, "rint": np.rint, "erf": np.vectorize(math.erf),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "remainder", "floor_divide", "less"]
BINARY += ["hypot", "arctan2", "copysign", "nextafter"]
CIRCULAR_AND_HYPERBOLIC = "tan sinh cosh arcsin arccos arctan arcsinh arctanh"
CASES = [
    *((getattr(e, name), {}, function, X) for name, function in UNARY.items()),
    *((getattr(e, name), {}, getattr(np, name), POSITIVE) for name in ("log", "log2", "log10", "log1p", "sqrt")),
    *((getattr(e, name), {}, getattr(np, name), X / 2.1) for name in CIRCULAR_AND_HYPERBOLIC.split()),
    (e.arccosh, {}, np.arccosh, POSITIVE + 1),
    *((getattr(e, name), {}, getattr(np, name), X + 1j * Y) for name in ("real", "imag", "conj")),
    (e.from_parts, {}, lambda x, y: x + 1j * y, X, ROW),
    *((getattr(e, name), {}, getattr(np, name), X, ROW) for name in BINARY),
    *(
        (getattr(e, name), {}, getattr(np, name), INTS, INTS[::-1] % 3)
        for name in ("equal", "less_equal", "left_shift", "right_shift")
    ),
    *(
        (getattr(e, name), {}, getattr(np, name), INTS, INTS[0])
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor")
    ),
    (e.power, {}, np.power, POSITIVE, Y),
    (e.where, {}, np.where, INTS > 4, X, ROW),
    (e.cast, {"dtype": mp.int32}, lambda x: x.astype(np.int32), 3.1 * X),
    (movement.broadcast, {"shape": (2, 3, 5)}, lambda x: np.broadcast_to(x, (2, 3, 5)), X[:, :1]),
    (movement.transpose, {"axes": (2, 0, 1)}, lambda x: x.transpose(2, 0, 1), distinct(2, 3, 4)),
    (movement.reshape, {"shape": (2, 2, 1, 6)}, lambda x: x.reshape(2, 2, 1, 6), distinct(4, 6)),
    (movement.reshape, {"shape": (15,)}, np.ravel, X),
    (movement.reshape, {"shape": (6, 4)}, lambda x: x.reshape(6, 4), distinct(8, 3)),
    (movement.slice_, {"ranges": RANGES}, lambda x: x[1:3, 4::-2], X),
    (movement.slice_, {"ranges": (range(1, 8, 2), range(0))}, lambda x: x[1::2, :0], distinct(8, 2)),
    (movement.slice_, {"ranges": (range(1, 8, 2), range(2))}, lambda x: x[1::2], distinct(8, 2)),
    (movement.embed, {"ranges": RANGES, "shape": (3, 5)}, embedded, distinct(2, 3)),
    (movement.replace, {"ranges": RANGES, "whole": ()}, replaced, distinct(2, 3), X),
    (movement.replace, {"ranges": RANGES, "whole": (0, 1)}, replaced, distinct(2, 3), X),
    (movement.concatenate, {"axis": 1}, lambda x, y: np.concatenate([x, y], 1), X, Y[:, :2]),
    (
        pieces.assemble,
        {"pieces": PIECES, "shape": (3, 5)},
        lambda x, y: embedded(x) + np.pad(y[2:], [(0, 2), (0, 0)]),
        distinct(2, 3),
        Y,
    ),
    (contraction.reduce, {"axes": (0,), "kind": "sum"}, lambda x: x.sum(0, keepdims=True), X),
    (contraction.reduce, {"axes": (1,), "kind": "max"}, lambda x: x.max(1, keepdims=True), X),
    (contraction.reduce, {"axes": (0, 1), "kind": "min"}, lambda x: x.min(keepdims=True), X),
    (contraction.dot, {"left": (0, 1), "right": (2, 1), "out": (0, 2)}, lambda x, y: x @ y.T, X, distinct(2, 5)),
    (
        contraction.dot,
        {"left": (1, 0, 2), "right": (0, 2, 3), "out": (3, 0, 1)},
        lambda x, y: np.einsum("ibk,bkj->jbi", x, y),
        distinct(2, 3, 2),
        distinct(3, 2, 3),
    ),
    (grouped.checked_sizes, {"rows": 9}, lambda sizes: sizes, np.array([4, 0, 3], np.int32)),
    (
        grouped.grouped_dot,
        {},
        lambda x, w, sizes: np.array([[*map(grouped_matmul, *pair)] for pair in zip(x, [w, w], sizes)]),
        distinct(2, 2, 3, 2),
        distinct(2, 2, 2, 1, seed=1),
        np.array([[[1, 2], [0, 2]], [[3, 0], [1, 1]]]),
    ),
    (
        grouped.grouped_outer,
        {"shape": (3, 3, 2)},
        lambda x, y, _: np.stack([x[rows].T @ y[rows] for rows in (slice(3), slice(0), slice(3, 4))]),
        X.T,
        Y.T[:, :2],
        np.array([3, 0, 1]),
    ),
    (indexing.in_range, {"size": 11, "wraps": True}, lambda i: i % 11, INTS - 5),
    (indexing.gather, {"axis": 1}, lambda x, i: np.take_along_axis(x, i, 1), X, INDEX),
    (indexing.gather, {"axis": 0}, lambda x, i: x[i[:, 0]], X, np.array([[2], [0], [2], [1]])),
    (indexing.scatter, {"axis": 1, "shape": (3, 5), "kind": "sum"}, scattered, distinct(3, 2), INDEX),
    (indexing.put, {"axis": 1}, put_into, distinct(3, 4), np.array([4, 1, 4, 0]), X),
    (ordering.cumsum, {"axis": 1, "reverse": False}, lambda x: x.cumsum(1), X),
    (ordering.cumsum, {"axis": 0, "reverse": True}, lambda x: x[::-1].cumsum(0)[::-1], X),
    (fourier, {"axes": (0, 1), "inverse": False, "length": 5, "norm": "backward"}, np.fft.rfft2, X),
    (indexing.scatter, {"axis": 1, "shape": (3, 1), "kind": "min"}, lambda u, _: u.min(1, keepdims=True), X, 0 * INTS),
    (
        convolution.convolve,
        {**FILTERING, "shape": FEATURES.shape},
        lambda x, w: correlated(x, w, stride=2, padding=1, dilation=2),
        SIGNALS,
        FILTERS,
    ),
    (
        convolution.convolve_transposed,
        {**FILTERING, "shape": SIGNALS.shape},
        lambda w, y: spread_out(y, w, stride=2, padding=1, dilation=2),
        FILTERS,
        FEATURES,
    ),
    (
        convolution.filter_gradient,
        {**FILTERING, "shape": FILTERS.shape},
        lambda x, y: correlated(x.swapaxes(0, 1), y.swapaxes(0, 1), stride=2, padding=1, dilation=2).swapaxes(0, 1),
        SIGNALS,
        FEATURES,
    ),
    (pooling.window_max, {**POOLING, "shape": (2, 3, 3)}, lambda x: pooled(x, np.maximum, -np.inf), SIGNALS),
    (pooling.window_sum, {**POOLING, "shape": (2, 3, 3)}, lambda x: pooled(x, np.add, 0), SIGNALS),
    (pooling.window_spread, {**POOLING, "shape": (2, 2, 5)}, overlapped, FEATURES),
    (banded.banded_dot, {"band": BAND, "axis": 1}, lambda x: x @ SPARSE.T, X),
]


@pytest.mark.mpi
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_value_and_gradient(case):
    primitive, params, oracle, *arrays = case

    def ours(*tensors):
        result = wrap(primitive(*map(read, tensors), **params))
        is_pending_extreme = params.get("kind") in ("max", "min")
        return result + 0 if is_pending_extreme else result

    structural = primitive.expression is None or primitive in (movement.broadcast, e.where, e.divide)
    check_operator(ours, oracle, *arrays, layouts=None, compiled=int(structural))


def fused_attention(*operands):
    """The primitives are used for float32, with only the batch and the heads cut."""
    heads = [mp.reshard(x.astype(mp.float32), square_mesh(), [mp.Shard(0), mp.Shard(1)]) for x in operands]
    return mp.attention(*heads, causal=True, scale=0.7)


def cut_in_two_ways(x):
    return mp.reshard(x, square_mesh(), [mp.Shard(0), mp.Shard(1)])


def attended_in_span(q, k, v):
    spans = mp.tensor(np.tile([1, k.shape[2]], (len(q), 1, 1, 1)))
    return wrap(attend_spans(*map(read, (q[:, :, -1:], k, v, spans)), scale=0.7, whole_keys=False)[0])


def running_products(x):
    return mp.scan(lambda product, row: (product * row,) * 2, mp.ones_like(x[0]), x)[1]


def mapped_sine(x):
    rows = [mp.Shard(0), mp.Replicate()]
    return mp.local_map(np.sin, rows, rows, x.shape, lambda g, x: g * np.cos(x), mesh=square_mesh())(x)


sine = mp.custom_vjp(mp.sin)
sine.defvjp(lambda x: (mp.sin(x), x), lambda x, g: (g * mp.cos(x),))

# For primitives that cannot be called by themselves, or not so simply: a function whose graph has the primitive,
# its oracle, the operands, and whether it has a gradient.
PROGRAMS = {
    "copy_rows": (copied, lambda x: x, [X], False),
    "iota": (lambda x: x + wrap(indices(x.shape, read(x).type.layout, 1)), lambda x: x + np.arange(5), [X], True),
    "threefry": (
        lambda zeros: wrap(e.threefry(read(zeros), read(zeros))),
        lambda zeros: zeros + np.uint64(0x99BA4EFE_6B200159),
        [np.zeros((3, 5), np.uint64)],
        False,
    ),
    "narrow": (
        lambda x: wrap(e.narrow(read(x.astype(mp.float32)), dtype=mp.bfloat16)).astype(x.dtype),
        lambda x: x,
        [np.round(X * 16) / 16],
        False,
    ),
    "attend": (fused_attention, attended, HEADS, True),
    "attend_gradients": (fused_attention, attended, HEADS, True),
    "attend_spans": (
        attended_in_span,
        lambda q, k, v: attended(q[:, :, 1:], k[:, :, 1:], v[:, :, 1:])[:, :, -1:],
        HEADS,
        False,
    ),
    "alias": (lambda x: mp.grad(lambda y: (y * y * x).sum())(x), lambda x: 2 * x * x, [X], True),
    "rename": (lambda x: mp.sin(mp.reshard(x, x.mesh, x.placements)), np.sin, [X], True),
    "store": (lambda x: x.T, np.transpose, [X], True),
    "reshard": (lambda x: mp.sin(mp.reshard(x, square_mesh(), [mp.Shard(1), mp.Shard(0)])), np.sin, [X], True),
    "expanded": (lambda x: mp.roll(cut_in_two_ways(x), 1, 1), lambda x: np.roll(x, 1, 1), [X], True),
    "block_sums": (lambda x: cut_in_two_ways(x).cumsum(1), lambda x: x.cumsum(1), [X], True),
    "custom_gradient": (sine, np.sin, [X], True),
    "local_map": (mapped_sine, np.sin, [X], True),
    "scan": (running_products, lambda x: x.cumprod(0), [X], True),
    "while": (lambda x: mp.while_loop(lambda x: x.max() > 0.4, lambda x: x / 2, x), lambda x: x / 8, [X], False),
    "sort": (mp.sort, np.sort, [X], True),
    "solve": (mp.linalg.solve, np.linalg.solve, [SQUARE, ROW[:2]], True),
    **{name: (getattr(mp.linalg, name), getattr(np.linalg, name), [SQUARE], True) for name in ("cholesky", "det")},
    "adjugate": (mp.grad(mp.linalg.det), lambda x: np.linalg.det(x) * np.linalg.inv(x).T, [SQUARE], True),
    "slogdet": (lambda x: mp.linalg.slogdet(x)[1], lambda x: np.linalg.slogdet(x)[1], [SQUARE], True),
    "eigh": (mp.linalg.eigvalsh, np.linalg.eigvalsh, [SQUARE], True),
    "eig": (lambda x: mp.linalg.eigvals(x).real.max(), lambda x: np.linalg.eigvals(x).max(), [SQUARE], True),
    "qr": (lambda x: abs(mp.linalg.qr(x)[1]), lambda x: abs(np.linalg.qr(x)[1]), [SQUARE], True),
    "complete_q": (
        lambda x: mp.linalg.qr(x, "complete")[0] ** 2,
        lambda x: np.linalg.qr(x, "complete")[0] ** 2,
        [SQUARE[:, :1]],
        True,
    ),
    "svd": (mp.linalg.svdvals, lambda x: np.linalg.svd(x)[1], [SQUARE], True),
    "cond": (lambda x: mp.cond(x.max() > 0, mp.sin, mp.cos, x), np.sin, [X], True),
}


@pytest.mark.mpi
@pytest.mark.parametrize("name", PROGRAMS)
def test_value_and_gradient_in_a_program(name, monkeypatch):
    ours, oracle, arrays, gradients = PROGRAMS[name]
    seen, problems = set(), verify.problems

    def note(graph):
        seen.update(node.op.name for node in graph.nodes)
        return problems(graph)

    monkeypatch.setattr(verify, "problems", note)
    check_operator(ours, oracle, *arrays, gradients=gradients, layouts=None)
    assert name in seen or (name in ("expanded", "block_sums") and mp.world_size() == 1)  # they need a cut


@pytest.mark.mpi
def test_scatter_keeps_the_largest_update():
    def ours(updates, index):
        return wrap(indexing.scatter(read(updates), read(index), axis=1, shape=(3, 5), kind="max")) + 0

    check_operator(ours, lambda u, i: scattered(u, i, "max"), INTS[:, :2], INDEX, layouts=None)


@pytest.mark.mpi
def test_cast_passes_its_gradient_back_in_the_operands_dtype():
    gradient = mp.grad(lambda x: (x.astype(mp.float64) * Y).sum())(X.astype(np.float32))
    np.testing.assert_array_equal(gradient.numpy(), Y.astype(np.float32))
    assert gradient.dtype == mp.float32


@pytest.mark.mpi
def test_narrow_restores_half_precision_and_does_not_round_the_cotangent():
    def product(x):
        half = e.narrow(read(x), dtype=mp.bfloat16)
        assert half.dtype == mp.bfloat16
        return wrap(contraction.dot(half, read(y), left=(0, 1), right=(0, 1), out=(), dtype=mp.float32))

    x, y = mp.tensor(X, mp.bfloat16).astype(mp.float32), mp.tensor(Y, mp.float32)
    for function in mp.value_and_grad(product), mp.jit(mp.value_and_grad(product)):
        value, gradient = function(x)
        np.testing.assert_allclose(value.item(), (x.numpy() * Y).sum(), rtol=1e-5)
        np.testing.assert_array_equal(gradient.numpy(), y.numpy())


@pytest.mark.parametrize(
    "key, counter, expected",
    [  # the known answers of Random123, with the second word in the high half
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_threefry_gives_the_published_answers(key, counter, expected):
    def bits(key, counter):
        return wrap(e.threefry(read(key), read(counter)))

    operands = [mp.tensor(np.full(40, number, np.uint64)) for number in (key, counter)]
    assert bits(*operands).tolist() == mp.jit(bits)(*operands).tolist() == [expected] * 40


def test_no_primitive_is_left_untested():
    """A new primitive needs an entry in CASES if it can be called by itself, and else one in PROGRAMS."""
    tested = {case[0].name for case in CASES} | set(PROGRAMS) | {"tape_walk"}  # vmap takes that out again
    assert set(ALL_PRIMITIVES) == tested


def test_a_digest_does_not_depend_on_how_equal_parameters_are_spelled():
    """Otherwise ranks whose garbage collectors had run at different times would seem to disagree."""
    digests, type = set(), read(mp.zeros(1)).type
    for taken in range(0, 1), range(0, 7, 7):
        digests.add(Op(movement.slice_, (("ranges", (taken,)),), (type,), type).digest)
        gc.collect()
    assert len(digests) == 1
