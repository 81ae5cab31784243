"""Half precision stays in the one-process graph, reaches the products, and is rounded once for each operator."""

import numpy as np
import pytest
from graphs import compiled, trace
from oracles import distinct

import mpipar as mp
from mpipar._ir.printer import graph_text
from mpipar._partition.recording import partitioned

X, ROW, HEADS = distinct(5, 6), distinct(6), [distinct(3, 2, 5, 4, seed=seed) for seed in range(3)]
IMAGES, FILTERS, LABELS = distinct(3, 4, 5, 5), distinct(6, 2, 3, 3), np.array([1, 0, 4, 2, 2])
UNARY = "leaky_relu silu softplus gelu softmax log_softmax dropout l2_normalize tan sum mean var std prod cumsum"
CALLS = {name: (getattr(mp, name), X) for name in [*UNARY.split(), "logsumexp", "round"]} | {
    "power": (lambda x: x**3, X),
    "norm": (mp.linalg.norm, X),
    "rsqrt": (mp.rsqrt, abs(X)),
    "multiply": (lambda x: x * 0.3, X),
    "layer_norm": (mp.layer_norm, X, ROW, X[0]),
    "rms_norm": (mp.rms_norm, X, ROW),
    "batch_norm": (mp.batch_norm, X, ROW, X[0]),
    "cross_entropy": (lambda x, w: mp.cross_entropy(logits=x, labels=LABELS, weight=[*w]), X, abs(ROW)),
    "mse_loss": (mp.mse_loss, X, ROW),
    "attention": (lambda *qkv: mp.attention(*qkv, causal=True), *HEADS),
    "attention with dropout": (lambda *qkv: mp.attention(*qkv, mask=X[:, :5] > 0, dropout=0.2), *HEADS),
    "convolution": (lambda *operands: mp.conv2d(*operands, padding=1, groups=2), IMAGES, FILTERS, ROW),
    "avg_pool": (lambda x: mp.avg_pool2d(x, 3, 1, 1, False), IMAGES),
    "einsum": (lambda x: mp.einsum("ij,kj,kl->i", x, x, x), X),
    "bincount": (lambda w: mp.bincount(LABELS, w, 6), ROW[:5]),
    "add_at": (lambda x, v: x.at[LABELS].add(v), X, ROW),
}


def halves(arrays):
    return [mp.tensor(array, mp.bfloat16) for array in arrays]


@pytest.mark.parametrize("name", CALLS)
def test_the_one_process_graph_has_one_request_and_no_float32(name):
    function, *arrays = CALLS[name]
    text = graph_text(trace(function, *halves(arrays)).graph)
    assert "f32" not in text and text.count(f"= {name.split()[0]}(") == 1


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("einsum", "cross_entropy", "round")])
def test_results_and_gradients_are_those_of_float32_rounded_once(name):
    function, *arrays = CALLS[name]

    def outcome(dtype):
        mp.random.seed(3)
        leaves = [mp.tensor(x, requires_grad=True) for x in halves(arrays)]
        data = [x * mp.ones((), x.dtype) for x in leaves]  # unlike a weight's, their cotangents are half precision
        result = function(*(x.astype(dtype) for x in data)).astype(mp.bfloat16)
        mp.sin(result).sum().backward()
        return [x.numpy().tobytes() for x in (result, *(leaf.grad for leaf in leaves))]

    assert outcome(mp.bfloat16) == outcome(mp.float32)


def test_running_statistics_are_written_without_float32_in_the_graph():
    layer, (x,) = mp.nn.BatchNorm2d(4, dtype=mp.bfloat16), halves([IMAGES + 3])
    assert "f32" not in graph_text(trace(layer, x).graph)
    mp.jit(layer)(x)
    expected = x.numpy().astype(np.float64).mean((0, 2, 3)) / 10
    np.testing.assert_allclose(layer.running_mean.numpy().astype(np.float64), expected, rtol=2**-8)


@pytest.mark.parametrize(
    "function, arrays, product",
    [
        (mp.attention, HEADS, "attend"),
        (lambda *qkv: mp.attention(*qkv, dropout=0.5), HEADS, "attend"),
        (lambda x, w: mp.conv2d(x, w, groups=2), [IMAGES, FILTERS], "convolve"),
        (lambda x, y: mp.einsum("ij,kj->ki", x, y), [X, X], "dot"),
    ],
)
def test_a_back_end_is_given_products_of_half_precision(function, arrays, product):
    graph = trace(function, *halves(arrays)).graph
    first = next(node for node in partitioned(graph, [x.type for x in graph.inputs]).nodes if node.op.name == product)
    assert {x.dtype for x in first.inputs} - {np.dtype(np.uint64)} == {mp.bfloat16}  # but for the key of dropout


def test_the_c_back_end_gives_attention_its_half_operands_as_they_are():
    names = [node.op.name for node in compiled(mp.attention, *halves(HEADS)).graph.nodes]
    assert names == ["attend", "cast"]
