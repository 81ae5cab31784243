"""Paddle's functions and layers on cut tensors, against their documented formulas in NumPy."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from oracles import close, distinct

import mpipar as mp
from mpipar.compat import paddle
from mpipar.compat.paddle import distributed as dist
from mpipar.compat.paddle import nn
from mpipar.compat.paddle.nn import functional as F
from mpipar.compat.paddle.nn import initializer

X = distinct(5, 4, 7)
N = (X * 9).astype(np.int32)
IMAGES = distinct(2, 4, 7, 5)
IDS = np.array([[4, 0, 2], [3, 3, 1]])


def cut(array, dim=0):
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["x"])
    return dist.shard_tensor(array, mesh, [dist.Shard(dim)])


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def attended(q, k, v, bias=0):
    weights = softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]) + bias)
    return np.einsum("bhqk,bkhd->bqhd", weights, v)


def windows(images, size, stride, padding=0, fill=0.0):
    padded = np.pad(images, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def binary_entropy(x, y, weight, positive):
    return weight * (positive * y * np.log1p(np.exp(-x)) + (1 - y) * np.log1p(np.exp(x)))


def ints(x):
    return (x * 9).astype("int32")


def four(x):
    return x.reshape([5, 4, 1, 7]) * paddle.to_tensor([[1.0], [-0.5]], "float64")


FOUR = X[:, :, None] * np.array([[1], [-0.5]])
CAUSAL = np.triu(np.full((4, 4), -np.inf), 1)
CASES = {
    "add_n": (lambda x: paddle.add_n([x, x * x, x], name="total"), 2 * X + X * X),
    "bitwise_and": (lambda x: paddle.bitwise_and(ints(x), ints(x[0])), N & N[0]),
    "bitwise_or": (lambda x: paddle.bitwise_or(ints(x), ints(x[0])), N | N[0]),
    "bitwise_xor": (lambda x: paddle.bitwise_xor(ints(x), ints(x[0])), N ^ N[0]),
    "bitwise_not": (lambda x: paddle.bitwise_not(ints(x)), ~N),
    "logical_xor": (lambda x: paddle.logical_xor(x > 0, x[1] > 0), (X > 0) ^ (X[1] > 0)),
    "less_equal": (lambda x: paddle.less_equal(x, x[1]), X[1] >= X),
    "greater_equal": (lambda x: paddle.greater_equal(x, x[1]), X[1] <= X),
    "equal_all": (lambda x: paddle.stack([x.equal_all(x), x.equal_all(-x), x.equal_all(x[0])]), [True, False, False]),
    "isclose": (lambda x: paddle.isclose(x, x + 0.1, 0.1), np.isclose(X, X + 0.1, 0.1)),
    "isnan": (lambda x: x.sqrt().isnan(), X < 0),
    "isinf": (lambda x: (1 / F.relu(x)).isinf(), X < 0),
    "isfinite": (lambda x: x.log().isfinite(), X > 0),
    "ceil": (paddle.ceil, np.ceil(X)),
    "tan": (paddle.tan, np.tan(X)),
    "expm1": (paddle.expm1, np.expm1(X)),
    "log2": (lambda x: x.abs().log2(), np.log2(abs(X))),
    "log10": (lambda x: x.abs().log10(), np.log10(abs(X))),
    "reciprocal": (paddle.reciprocal, 1 / X),
    "mod": (lambda x: paddle.mod(x, x[0] + 0.01), X % (X[0] + 0.01)),
    "remainder": (lambda x: paddle.remainder(ints(x), paddle.to_tensor(-4, "int32")), N % -4),
    "scale": (lambda x: paddle.scale(x, 3, 2, bias_after_scale=False), 3 * (X + 2)),
    "logsumexp": (lambda x: paddle.logsumexp(x, [0, 2], True), np.log(np.exp(X).sum((0, 2), keepdims=True))),
    "outer": (lambda x: paddle.outer(x[:, 0], x[0, 0]), np.outer(X[:, 0], X[0, 0])),
    "clone": (paddle.clone, X),
    "numel": (paddle.numel, np.int64(X.size)),
    "slice": (lambda x: paddle.slice(x, [2, 0], [-3, 1], [99, -1]), X[1:-1, :, -3:]),
    "strided_slice": (lambda x: paddle.strided_slice(x, [0, 2], [4, 1], [1, 7], [-2, 3]), X[4:1:-2, :, 1::3]),
    "unbind": (lambda x: paddle.unbind(x, -1)[2], X[..., 2]),
    "chunk": (lambda x: paddle.chunk(x, 2, 1)[1], X[:, 2:]),
    "moveaxis": (lambda x: paddle.moveaxis(x, 0, -1), np.moveaxis(X, 0, -1)),
    "expand_as": (lambda x: paddle.expand_as(x[:, :1], x), np.broadcast_to(X[:, :1], X.shape)),
    "broadcast_to": (lambda x: paddle.broadcast_to(x[:, :1], [-1, 3, 7]), np.broadcast_to(X[:, :1], (5, 3, 7))),
    "flip": (lambda x: paddle.flip(x, [0, 2]), X[::-1, :, ::-1]),
    "roll": (lambda x: paddle.roll(x, shifts=2, axis=0), np.roll(X, 2, 0)),
    "repeat_interleave": (lambda x: paddle.repeat_interleave(x, 2, 0), np.repeat(X, 2, 0)),
    "tril": (lambda x: paddle.tril(x, diagonal=-1), np.tril(X, -1)),
    "triu": (lambda x: paddle.triu(x, 2), np.triu(X, 2)),
    "eye": (lambda x: x @ paddle.eye(7, 3, "float64"), X[..., :3]),
    "index_select": (lambda x: paddle.index_select(x, paddle.to_tensor([4, 0, 4])), X[[4, 0, 4]]),
    "masked_select": (lambda x: paddle.masked_select(x, x[0] > 0), X[:, X[0] > 0].ravel()),
    "masked_fill": (lambda x: paddle.masked_fill(x, x[0] > 0, 0.1), np.where(X[0] > 0, 0.1, X)),
    "sort": (lambda x: paddle.sort(x, 0, True), -np.sort(-X, 0)),
    "argsort": (paddle.argsort, np.argsort(X)),
    "swish": (nn.Swish(), X / (1 + np.exp(-X))),
    "LeakyReLU": (nn.LeakyReLU(0.2), np.maximum(X, 0.2 * X)),
    "LogSoftmax": (nn.LogSoftmax(0), np.log(softmax(X, 0))),
    "Flatten": (nn.Sequential(("same", nn.Identity()), ("flat", nn.Flatten())), X.reshape(5, 28)),
    "MSELoss": (lambda x: nn.loss.MSELoss()(x, x[0, 0]), np.mean((X - X[0, 0]) ** 2)),
    "L1Loss": (lambda x: nn.L1Loss("none")(x[:, :1], x[0]), abs(X[:, :1] - X[0])),
    "BCEWithLogitsLoss": (
        lambda x: nn.BCEWithLogitsLoss(x[0, 0].abs(), "sum", x[1, 0].abs())(x, F.sigmoid(-x)),
        binary_entropy(X, 1 / (1 + np.exp(X)), abs(X[0, 0]), abs(X[1, 0])).sum(),
    ),
    "embedding": (
        lambda x: F.embedding(paddle.to_tensor(IDS), x[:, 0], padding_idx=-2),
        X[:, 0][IDS] * (IDS != 3)[..., None],
    ),
    "MaxPool2D": (lambda x: nn.MaxPool2D(3, 2, 1)(x[None]), windows(X[None], 3, 2, 1, -np.inf).max((4, 5))),
    "AvgPool2D": (lambda x: nn.AvgPool2D(3, 2, 1)(x[None]), np.nanmean(windows(X[None], 3, 2, 1, np.nan), (4, 5))),
    "avg_pool2d": (
        lambda x: F.avg_pool2d(x[None], 3, None, 1, exclusive=False),
        windows(X[None], 3, 3, 1).mean((4, 5)),
    ),
    "AdaptiveAvgPool2D": (lambda x: nn.AdaptiveAvgPool2D([2, 1])(x[None]), X.reshape(1, 5, 2, 1, 14).mean(-1)),
    "masked attention": (
        lambda x: F.scaled_dot_product_attention(four(x), four(-x), four(x * x), x[:1, None, :, :4]),
        attended(FOUR, -FOUR, FOUR * X[:, :, None], X[0, :, :4]),
    ),
    "flash_attention": (
        lambda x: F.flash_attention.flash_attention(four(x), four(-x), four(x), 0.5, True, training=False)[0],
        attended(FOUR, -FOUR, FOUR, CAUSAL),
    ),
}


@pytest.mark.mpi
@pytest.mark.parametrize(("call", "expected"), CASES.values(), ids=CASES)
@pytest.mark.filterwarnings("ignore:.*gather")
def test_function(call, expected):
    for dim in 0, 2:
        result = call(cut(X, dim))
        assert type(result) is paddle.Tensor and result.numpy().dtype == np.asarray(expected).dtype
        close(result, expected)


@pytest.mark.mpi
def test_rotary_embeddings_multiply_pairs_as_complex_numbers():
    rotate, q = paddle.incubate.nn.functional.fused_rotary_position_embedding, distinct(2, 5, 3, 4)
    turned = q.view(complex) * np.exp(1j * np.arange(5)[:, None, None] * [1, 0.01])
    close(rotate(cut(q, 1))[0], turned.view(float))
    close(rotate(cut(q.swapaxes(0, 1)), time_major=True)[0], turned.view(float).swapaxes(0, 1))
    angles, ids = distinct(6, 2), np.array([[5, 0, 1, 1, 3], [2, 4, 0, 5, 1]])
    sin, cos = (paddle.to_tensor(np.tile(f(angles), 2)[None, :, None]) for f in (np.sin, np.cos))
    _, k, v = rotate(cut(q), cut(q[:, :, :1]), None, sin, cos, paddle.to_tensor(ids), use_neox_rotary_style=False)
    turned = (q[:, :, :1, :2] + 1j * q[:, :, :1, 2:]) * np.exp(1j * angles[ids][:, :, None])
    close(k, np.concatenate([turned.real, turned.imag], -1))
    assert v is None


def test_item_takes_a_flat_index_or_one_for_each_dim():
    x = cut(X)
    assert (x.item(4, 1, 2), x.item(30), x[1, 2, 3].item()) == (X[4, 1, 2], X.flat[30], X[1, 2, 3])
    with pytest.raises(mp.IndexingError, match="one flat index or 3"):
        x.item(1, 1)


def test_integers_take_stop_gradient_and_get_no_gradient():
    ids, table = paddle.randint(0, 5, [9], "int32"), paddle.to_tensor(X[:, 0], stop_gradient=False)
    ids.stop_gradient = False
    F.embedding(ids, table).backward()
    assert ids.dtype == paddle.int32 and ids.grad is None
    close(table.grad[:, 0], np.bincount(ids.numpy(), minlength=5))


def test_the_default_dtype():
    ones = mp.jit(lambda: paddle.ones([1]))
    assert ones().dtype == paddle.float32
    paddle.set_default_dtype("float64")
    try:
        made = [paddle.to_tensor([0.1]), ones(), paddle.full([1], 2), paddle.rand([1]), nn.Linear(1, 1).bias]
        kept = [paddle.to_tensor(np.ones(1, "float32")), paddle.ones([1], "float32")]
    finally:
        paddle.set_default_dtype("float32")
    assert all(x.dtype == paddle.float64 for x in made) and made[0].item() == 0.1
    assert all(x.dtype == paddle.float32 for x in [*kept, paddle.to_tensor(0.1)])


@pytest.mark.mpi
def test_convolution_and_batch_norm():
    filters, shift = distinct(6, 2, 3, 3, dtype="float32"), distinct(6, dtype="float32")
    attrs = {"weight_attr": initializer.Assign(filters), "bias_attr": initializer.Assign(shift)}
    conv, norm = nn.Conv2D(4, 6, 3, 2, 1, groups=2, **attrs), nn.BatchNorm2D(6, 0.8, bias_attr=attrs["bias_attr"])
    seen = windows(IMAGES, 3, 2, 1).reshape(2, 2, 2, 4, 3, 3, 3)
    y = np.einsum("ngihwab,goiab->ngohw", seen, filters.reshape(2, 3, 2, 3, 3)).reshape(2, 6, 4, 3)
    y, shift = y + shift[:, None, None], shift[:, None, None]
    mean, variance = y.mean((0, 2, 3))[:, None, None], y.var((0, 2, 3))[:, None, None]
    convolved = conv(cut(IMAGES.astype("float32"), 2))
    close(convolved, y)
    close(norm(convolved), (y - mean) / np.sqrt(variance + 1e-5) + shift)
    norm.eval()
    close(norm(convolved), (y - 0.2 * mean) / np.sqrt(0.8 + 0.2 * variance + 1e-5) + shift)


def test_a_padding_row_is_zeros_and_stays_so():
    layer = nn.Embedding(5, 2, padding_idx=3)
    layer(paddle.to_tensor(IDS)).sum().backward()
    assert (layer.weight.numpy() == 0).all(1).tolist() == [False, False, False, True, False]
    assert layer.weight.grad[:, 0].tolist() == [1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("first", "shape", "mean", "std", "is_uniform"),
    [
        (None, [40, 90], 0, (2 / 130) ** 0.5, True),
        (initializer.Uniform(), [40, 90], 0, 3**-0.5, True),
        (initializer.Uniform(1, 4), [3600], 2.5, 3 / 12**0.5, True),
        (initializer.Normal(2, 3), [40, 90], 2, 3, False),
        (initializer.XavierNormal(), [40, 10, 3, 3], 0, (2 / 450) ** 0.5, False),
        (initializer.XavierUniform(10, gain=2), [40, 90], 0, 2 * (2 / 100) ** 0.5, True),
        (initializer.KaimingNormal(), [40, 90], 0, (2 / 40) ** 0.5, False),
        (initializer.KaimingUniform(None, 1.0, "leaky_relu"), [40, 10, 3, 3], 0, 90**-0.5, True),
    ],
)
def test_initializer(first, shape, mean, std, is_uniform):
    paddle.seed(0)
    draws = (paddle.create_parameter(shape, "float32", default_initializer=first).numpy() - mean) / std
    assert abs(draws.mean()) < 0.06 and abs(draws.std() - 1) < 0.04 and (abs(draws).max() < 1.74) == is_uniform


def test_a_filter_starts_with_a_variance_of_two_over_its_inputs():
    paddle.seed(0)
    assert nn.Conv2D(20, 50, [3, 2], groups=2).weight.numpy().var() == pytest.approx(2 / 120, 0.1)


@pytest.mark.mpi
def test_an_initializer_gives_a_cut_parameter_the_values_of_a_whole_one():
    whole, placed = nn.Linear(5, 7).weight, cut(nn.Linear(5, 7).weight, 1)
    for parameter in whole, placed:
        paddle.seed(3)
        initializer.KaimingUniform()(parameter)
    assert placed.placements == [dist.Shard(1)] and placed.tolist() == whole.tolist()


def test_layers_hold_and_name_their_parts():
    class TwoParts(nn.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = nn.LayerList([nn.LayerNorm(3, bias_attr=False)])
            self.blocks.append(nn.Sequential(("first", nn.Linear(3, 3, "given")), ("last", nn.ReLU())))
            frozen = paddle.ParamAttr(initializer=initializer.Constant(7), trainable=False)
            self.gains = nn.ParameterList([self.create_parameter([2], frozen)])

    net, visited = TwoParts(), []
    net.apply(lambda layer: visited.append(type(layer).__name__))
    assert visited == ["LayerNorm", "Linear", "ReLU", "Sequential", "LayerList", "ParameterList", "TwoParts"]
    assert [(path, re.sub(r"_\d+\.", ".", p.name)) for path, p in net.named_parameters()] == [
        ("blocks.0.weight", "layer_norm.w_0"),
        ("blocks.1.first.weight", "given"),
        ("blocks.1.first.bias", "linear.b_0"),
        ("gains.0", "two_parts.w_0"),
    ]
    assert net.gains[0].tolist() == [7, 7] and net.gains[0].stop_gradient and len(net.sublayers()) == 6
    assert net.blocks[-1]["last"] is net.blocks[1:][0][1] and len(net.blocks) == 2


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: paddle.add_n([cut(X), cut(X[0])]), mp.ShapeError, "one shape"),
        (lambda: paddle.slice(cut(X), [0, 1], [0], [1]), mp.ArgumentError, "for each axis"),
        (lambda: paddle.slice(cut(X), [3], [0], [1]), mp.ShapeError, "axis 3"),
        (lambda: paddle.masked_select(cut(X), cut(N)), mp.DTypeError, "bools"),
        (lambda: nn.Linear(2, 3, initializer.Assign(np.ones((3, 2)))), mp.ShapeError, "Assign"),
        (lambda: nn.Linear(2, 3, 0.5), mp.DTypeError, "ParamAttr"),
        (lambda: paddle.set_default_dtype("int32"), mp.DTypeError, "a float"),
    ],
)
def test_bad_input(use, error, words):
    with pytest.raises(error, match=words):
        use()
