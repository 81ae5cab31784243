"""Calls of every operator, each with the NumPy code that it must agree with."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from convolutions import correlated, pooled_window_by_window, spread_out
from numpy.lib.stride_tricks import sliding_window_view
from oracles import distinct

from mpipar._tensor.registry import OPERATORS


class Case(NamedTuple):
    name: str
    ours: Callable
    numpys: Callable
    arrays: tuple
    is_smooth: bool
    """Whether its operands have no ties, infinities or NaNs, so that finite differences mean something."""

    def __str__(self):
        return f"{self.name}{[a.shape for a in self.arrays]}".replace(" ", "")


CASES = []


def case(name, *arrays, numpys=None, call=None, **options):
    """`call(function, *arrays)`, by default with `options` as keywords, of the operator and of NumPy's namesake."""
    call = call or (lambda function, *operands: function(*operands, **options))
    reference = numpys or getattr(np, name)
    arrays = tuple(map(np.asarray, arrays))
    is_smooth = all(np.isfinite(a).all() and a is not TIES for a in arrays)
    CASES.append(Case(name, lambda *x: call(OPERATORS[name], *x), lambda *x: call(reference, *x), arrays, is_smooth))


X, Y, ROW, CUBE = distinct(3, 5), distinct(3, 5, seed=1), distinct(5, seed=2), distinct(2, 3, 4)
POSITIVE, EMPTY, ONE, SCALAR = distinct(3, 5, low=0.3), np.zeros((0, 3)), distinct(1, 1), np.array(0.7)
INTS = np.array([[3, -7, 0, 12, 5], [-2, 9, 4, -15, 1], [25, 6, -1, 2, 8]], np.int32)
BOOLS, DIVISORS = INTS > 2, np.array([2, -3, 5, 1, -4], np.int32)
ODD = np.array([[1, np.nan, -np.inf, 1, 0], [np.inf, 2, np.nan, -3, np.nan], [0, 4, 4, -np.inf, 2.5]])
TIES = np.floor(X)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def log_softmax(x, axis=-1):
    return x - logsumexp(x, axis, True)


def grouped_matmul(x, w, sizes):
    """Row by row. The rows after the last group get a matrix of zeros."""
    group = np.searchsorted(np.cumsum(sizes), np.arange(len(x)), "right")
    return np.einsum("mk,mkn->mn", x, np.concatenate([w, 0 * w[:1]])[group])


erf = np.vectorize(math.erf)

for name in [
    "negative",
    "sign",
    "exp",
    "expm1",
    "tanh",
    "sin",
    "cos",
    "tan",
    "square",
    "absolute",
    "floor",
    "ceil",
    "round",
]:
    case(name, X)
for name in ["log", "log1p", "log2", "log10", "sqrt"]:
    case(name, POSITIVE)
for name in ["sinh", "cosh", "arctan", "arcsinh"]:
    case(name, X)
for name in ["arcsin", "arccos", "arctanh"]:
    case(name, 0.9 * np.tanh(X))
case("arccosh", POSITIVE + 1)
for name in ["arctan2", "hypot", "copysign", "logaddexp", "nextafter"]:
    case(name, X, ROW)
for name in ["hypot", "copysign", "logaddexp", "arctan2"]:
    case(name, ODD, ODD[2])
for name in [
    "deg2rad",
    "rad2deg",
    "trunc",
    "positive",
    "reciprocal",
    "signbit",
    "spacing",
    "real",
    "imag",
    "conj",
    "angle",
]:
    case(name, X)
for name in ["isposinf", "isneginf"]:
    case(name, ODD)
for name in ["left_shift", "right_shift"]:
    case(name, INTS, np.array([0, 1, 5, 31, 40], np.int32))
for name in ["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "maximum", "minimum"]:
    case(name, X, ROW)
    case(name, INTS, DIVISORS)
for name in [
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
]:
    case(name, ODD, ODD[2])
for name in ["bitwise_and", "bitwise_or", "bitwise_xor"]:
    case(name, INTS, DIVISORS)
for name in ["isnan", "isinf", "isfinite", "logical_not", "sign"]:
    case(name, ODD)
for name in ["isinf", "isfinite", "invert", "absolute"]:
    case(name, INTS)
    case(name, BOOLS)
case("maximum", ODD, ROW)
case("power", POSITIVE, ROW)
for exponent in 2, 3, 0.5, -1:
    case("power", POSITIVE, call=lambda f, x, exponent=exponent: f(x, exponent))
case("round", X, decimals=1)
case("round", INTS, decimals=-1)
case("astype", X, numpys=lambda x, dtype: x.astype(dtype), dtype=np.int16)
case("where", BOOLS, X, ROW)
case("clip", X, call=lambda f, x: f(x, -1, 0.5))
case("isclose", ODD, ODD[::-1] * 1.0, equal_nan=True, atol=1.5)
case("allclose", X, X + 1e-9)
case("array_equal", TIES, TIES)
case("array_equal", X, ROW)
case("rsqrt", POSITIVE, numpys=lambda x: x**-0.5)
case("erf", X, numpys=erf)
case("sigmoid", X, numpys=sigmoid)
case("relu", X, numpys=lambda x: np.maximum(x, 0))
case("leaky_relu", X, numpys=lambda x: np.maximum(x, 0.01 * x))
case("silu", X, numpys=lambda x: x * sigmoid(x))
case("softplus", X, numpys=lambda x: np.logaddexp(x, 0))
case("gelu", X, numpys=lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
case("gelu", X, numpys=lambda x, approximate: x / 2 * (1 + erf(x / math.sqrt(2))), approximate="none")
case("softmax", CUBE, numpys=lambda x, axis: np.exp(log_softmax(x, axis)), axis=1)
case("log_softmax", X, numpys=log_softmax)

for name in ["sum", "mean", "var", "std", "prod", "max", "min"]:
    case(name, X)
    case(name, CUBE, axis=(-1, 0), keepdims=True)
for name in ["sum", "prod", "cumsum", "mean", "max", "argmin"]:
    case(name, INTS, axis=-1)
for name in ["sum", "prod", "cumsum", "any", "all"]:
    case(name, EMPTY, axis=0)
    case(name, SCALAR)
for name in ["max", "min", "argmax", "argmin", "any", "all"]:
    case(name, ODD, axis=1)
    case(name, BOOLS)
case("std", X, axis=0, ddof=1)
case("cumsum", X, axis=-2)
case("cumsum", CUBE)
case("logsumexp", CUBE, numpys=logsumexp, axis=(0, 2))
case("logsumexp", np.array([[-np.inf, -np.inf], [np.inf, 0], [np.nan, 1]]), numpys=logsumexp, axis=1)
case("logsumexp", EMPTY, numpys=logsumexp, axis=0, keepdims=True)
case("norm", CUBE, numpys=np.linalg.norm)
for order in 0, 1, 3, -1.5, np.inf, -np.inf:
    case("norm", X, numpys=np.linalg.norm, ord=order, axis=-1)
for order in "fro", 1, -np.inf:
    case("norm", CUBE, numpys=np.linalg.norm, ord=order, axis=(2, 0), keepdims=order == 1)

case("reshape", CUBE, call=lambda f, x: f(x, (-1, 2, 2)))
case("reshape", EMPTY, call=lambda f, x: f(x, (3, 0, 2)))
case("ravel", X)
case("flatten", CUBE, numpys=lambda x, start_axis: x.reshape(2, 12), start_axis=-2)
case("transpose", CUBE, axes=(1, -1, 0))
case("swapaxes", CUBE, axis1=0, axis2=-1)
case("moveaxis", CUBE, source=(0, -1), destination=(1, 0))
case("expand_dims", X, axis=(0, -1))
case("squeeze", X[:1, :, None])
case("broadcast_to", X[:, :1], shape=(2, 3, 4))
for axis in 0, -1, None:
    case("concatenate", X, Y, call=lambda f, x, y, axis=axis: f([x, y, x], axis))
    case("flip", X, axis=axis)
    case("roll", X, shift=-7, axis=axis)
    case("repeat", X, repeats=2, axis=axis)
    case("sort", X, axis=axis)
    case("take", X, np.array([[2, -1, 0], [2, 2, 1]]), axis=axis)
case("stack", X, Y, call=lambda f, x, y: f([x, y], -2))
case("stack", SCALAR, call=lambda f, x: f([x]))
case("split", CUBE, call=lambda f, x: f(x, 2, -1)[1])
for part in range(4):
    case("split", X, call=lambda f, x, part=part: f(x, [3, -4, 9], 1)[part])
case("pad", X, pad_width=((1, 0), (2, 3)))
case("pad", X, pad_width=(1, 2), constant_values=((5, 6), (0, 8)))
case("pad", CUBE, pad_width=((0, 0), (0, 0), (0, 1)), constant_values=-3)
case("pad", BOOLS, pad_width=1, constant_values=True)
case("pad", EMPTY, pad_width=1, constant_values=2)
for mode in "edge", "reflect", "symmetric", "wrap":
    case("pad", X, pad_width=((4, 1), (0, 2)), mode=mode)
for reps in 2, (2, 1), (2, 1, 3), (0, 2):
    case("tile", X, reps=reps)
case("tile", ONE, reps=(3, 2))
case("repeat", X, repeats=[2, 0, 1], axis=0)
case("roll", CUBE, shift=(1, 2, 1), axis=(1, 2, 1))
case("roll", EMPTY, shift=1, axis=(0, 1))
case("diff", X)
case("diff", X, Y[:1], call=lambda f, x, y: f(x, 2, 0, y, 0.5))
case("diff", X, n=9)
case("diff", BOOLS, axis=0)
case("flip", EMPTY)
case("tril", CUBE, k=-1)
case("triu", X, k=1)
case("triu", BOOLS)

case("take", BOOLS, np.array([2, 0]), axis=0)
case("take_along_axis", X, INTS[:, :2] % 5 - 2, axis=1)
case("take_along_axis", CUBE[:1], np.array([[[2], [0]], [[1], [1]]]), axis=-2)
case("one_hot", INTS % 4, numpys=lambda x, classes: np.eye(classes)[x], classes=4)
case("bincount", INTS.ravel() % 6, minlength=8)
case("bincount", INTS.ravel() % 6, X.ravel(), minlength=6)
case("bincount", np.zeros(0, int))
case("getitem", CUBE, INTS[:2] % 4, numpys=lambda x, key: x[key], call=lambda f, x, i: f(x, (1, slice(None, 0, -1), i)))
case("getitem", CUBE, numpys=lambda x, key: x[key], key=(slice(1, None), None, ..., slice(None, None, 3)))
case("sort", ODD)
case("sort", EMPTY, axis=0)
for array in ODD, TIES, BOOLS:
    case("argsort", array, numpys=lambda x, axis: np.argsort(x, axis, "stable"), axis=1)
case("argsort", TIES, numpys=lambda x, descending: np.argsort(-x, -1, "stable"), descending=True)
case("top_k", distinct(2, 24), numpys=lambda x, k: [-np.sort(-x)[:, :k]], call=lambda f, x: f(x, 2)[0])
case(
    "top_k",
    TIES,
    numpys=lambda x, k, **_: [0, np.argsort(x, 0, "stable")[:k]],
    call=lambda f, x: f(x, 2, axis=0, largest=False)[1],
)
case("top_k", X, numpys=lambda x, k: [x[:, :0]], call=lambda f, x: f(x, 0)[0])

for shapes in [(3, 5), (5, 2)], [(2, 1, 2, 3), (2, 3, 2)], [(5,), (5,)], [(2, 3, 4), (4,)], [(3, 0), (0, 2)]:
    for name in "matmul", "dot":
        case(name, distinct(*shapes[0]), distinct(*shapes[1], seed=1))
case("matmul", INTS, INTS.T)
case("matmul", BOOLS, BOOLS.T)
for sizes in [2, 0, 3], [0, 1, 2]:
    case("grouped_matmul", X.T, distinct(3, 3, 2, seed=1), sizes, numpys=grouped_matmul)
case("grouped_matmul", INTS, INTS[:2, :, None], np.array([2, 1], np.uint8), numpys=grouped_matmul)
case("grouped_matmul", EMPTY, CUBE, [0, 0], numpys=grouped_matmul)
case("dot", SCALAR, X)
case("outer", X, ROW)
case("tensordot", CUBE, distinct(3, 4, 2, seed=1))
case("tensordot", CUBE, distinct(4, 2, seed=1), axes=([0, -1], [1, 0]))
for subscripts, *shapes in [
    ("ij,jk,kl->li", (2, 3), (3, 4), (4, 2)),
    ("...ij, ...jk", (2, 1, 2, 3), (2, 3, 2)),
    ("iij,j->ij", (3, 3, 2), (2,)),
    ("ii", (5, 5)),
    ("iii->i", (3, 3, 3)),
    ("ba", (2, 3)),
    ("aB,Bc", (2, 3), (3, 2)),
    ("ij,kj->", (2, 3), (4, 3)),
    ("ij,ij->i", (3, 1), (3, 4)),
    ("i,j,i,->ji", (3,), (2,), (3,), ()),
    ("b...d,bd->...b", (2, 3, 4), (2, 4)),
    ("ij,jk", (2, 0), (0, 3)),
]:
    operands = (distinct(*shape, seed=seed) for seed, shape in enumerate(shapes))
    case("einsum", *operands, call=lambda f, *x, subscripts=subscripts: f(subscripts, *x))
case("einsum", INTS, DIVISORS, call=lambda f, x, y: f("ij,k->i", x, y))


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def evaluated_batch_norm(x, running_mean, running_var, training):
    return (x - running_mean) / np.sqrt(running_var + 1e-5)


case("layer_norm", X, ROW, Y[0], numpys=lambda x, scale, shift: standardized(x, -1) * scale + shift)
case("rms_norm", X, ROW, numpys=lambda x, scale: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale)
case("l2_normalize", X, numpys=lambda x, axis, eps: x / np.sqrt(np.maximum((x * x).sum(axis), eps)), axis=0, eps=3.0)
case("batch_norm", CUBE, ROW[:3], ROW[2:], numpys=lambda x, a, b: standardized(x, (0, 2)) * a[:, None] + b[:, None])
case(
    "batch_norm",
    *(X, ROW, POSITIVE[0]),
    numpys=evaluated_batch_norm,
    call=lambda f, x, mean, variance: f(x, running_mean=mean, running_var=variance, training=False),
)


def group_norm(x, groups, weight=1.0, bias=0.0):
    return (standardized(x.reshape(len(x), groups, -1), -1).reshape(x.shape).T * np.c_[weight] + np.c_[bias]).T


case(
    "group_norm",
    distinct(2, 6, 3),
    distinct(6),
    distinct(6, seed=1),
    numpys=group_norm,
    call=lambda f, x, *a: f(x, 2, *a),
)
case("group_norm", distinct(3, 9), numpys=group_norm, call=lambda f, x: f(x, 3))
case("group_norm", distinct(1, 2, 3, 2), distinct(2), numpys=group_norm, call=lambda f, x, weight: f(x, 1, weight))


def nll_loss(x, labels, weight=None):
    weights = (labels != -100) * (1 if weight is None else weight[np.maximum(labels, 0)])
    return -(x[np.arange(len(x)), np.maximum(labels, 0)] * weights).sum() / weights.sum()


def binary_cross_entropy(x, y, weight, pos_weight):
    return -np.mean(weight * (pos_weight * y * np.log(sigmoid(x)) + (1 - y) * np.log(sigmoid(-x))))


LABELS = np.array([4, -100, 1])
case("cross_entropy", X, LABELS, numpys=lambda x, labels: nll_loss(log_softmax(x), labels))
case("nll_loss", X, LABELS, POSITIVE[0], numpys=nll_loss)
case("mse_loss", X, Y, numpys=lambda x, y: np.mean((x - y) ** 2))
case("l1_loss", X, Y, numpys=lambda x, y, reduction: np.abs(x - y).sum(), reduction="sum")
case("binary_cross_entropy_with_logits", X, POSITIVE / 2, ROW, POSITIVE[0], numpys=binary_cross_entropy)


def patches(x, size, stride, padding, dilation=(1, 1), fill=0):
    """[batch, channels, down, across, window height, window width]."""
    padded = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
    every = sliding_window_view(padded, [(n - 1) * d + 1 for n, d in zip(size, dilation)], (2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def convolution(stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    def conv2d(x, weight, bias=None, **_):
        parts = zip(
            np.split(patches(x, weight.shape[2:], stride, padding, dilation), groups, 1), np.split(weight, groups)
        )
        result = np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)
        return result if bias is None else result + bias[:, None, None]

    return conv2d


IMAGES, TALL, NONE = distinct(3, 2, 4, 3), distinct(1, 2, 12, 2), ((0, 0), (0, 0))
case("conv2d", IMAGES, distinct(3, 2, 2, 3), ROW[:3], numpys=convolution(padding=((1, 1), (1, 1))), padding=1)
case("conv2d", TALL, distinct(2, 2, 2, 1), numpys=convolution((2, 2)), stride=2, padding="valid")
OPTIONS = {"stride": (2, 1), "padding": ((2, 0), (0, 1)), "dilation": (2, 3), "groups": 2}
case("conv2d", IMAGES, distinct(4, 1, 2, 2), numpys=convolution(**OPTIONS), **OPTIONS)
case("conv2d", IMAGES, distinct(1, 2, 3, 2), numpys=convolution((2, 2), ((0, 1), (0, 1))), stride=2, padding="same")
case("conv2d", IMAGES[:1, :1], distinct(1, 1, 1, 1), numpys=convolution())
case("conv2d", IMAGES[:0], distinct(2, 2, 2, 2), numpys=convolution())
case("conv1d", distinct(2, 4, 7), distinct(4, 1, 3), numpys=correlated, stride=2, padding=1, groups=4)
case("conv3d", distinct(1, 2, 3, 2, 4), distinct(3, 2, 2, 1, 2), numpys=correlated, dilation=(1, 1, 2))
case("conv_transpose1d", distinct(1, 3, 6), distinct(3, 2, 2), ROW[:2], numpys=spread_out, stride=2)
OPTIONS = {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "dilation": (2, 1), "groups": 2}
case("conv_transpose2d", distinct(2, 4, 3, 2), distinct(4, 1, 3, 2), numpys=spread_out, **OPTIONS)
case("conv_transpose3d", distinct(1, 2, 2, 1, 3), distinct(2, 2, 2, 2, 2), numpys=spread_out, padding=(1, 0, 0))
case("max_pool2d", TALL, numpys=lambda x, **_: patches(x, (2, 2), (2, 2), NONE).max((4, 5)), kernel_size=2)
case(
    "max_pool2d",
    IMAGES - 3,
    numpys=lambda x, **_: patches(x, (3, 2), (1, 1), ((1, 1), (0, 0)), fill=-np.inf).max((4, 5)),
    kernel_size=(3, 2),
    stride=1,
    padding=(1, 0),
)
case(
    "max_pool2d",
    INTS[None, None] - 30,
    numpys=lambda x, **_: patches(x, (2, 2), (2, 2), ((0, 1), (0, 1)), fill=-99).max((4, 5)),
    kernel_size=2,
    padding="same",
)
for fill in 0, np.nan:
    case(
        "avg_pool2d",
        IMAGES,
        numpys=lambda x, fill=fill, **_: np.nanmean(patches(x, (3, 3), (2, 2), ((1, 1), (1, 1)), fill=fill), (4, 5)),
        kernel_size=3,
        stride=2,
        padding=1,
        count_include_pad=fill == 0,
    )
SIGNALS, VOLUMES = distinct(2, 3, 8), distinct(1, 2, 3, 4, 5)
HIGHEST, AVERAGE = (partial(pooled_window_by_window, reduce=reduce) for reduce in (np.max, np.mean))
OVERHANGING = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
case("max_pool1d", SIGNALS, numpys=HIGHEST, kernel_size=2, stride=2, dilation=3, ceil_mode=True)
case("max_pool2d", IMAGES - 3, numpys=HIGHEST, kernel_size=2, stride=2, padding=1, ceil_mode=True)
case("max_pool3d", VOLUMES, numpys=HIGHEST, **OVERHANGING)
case("avg_pool1d", SIGNALS, numpys=AVERAGE, **OVERHANGING)
case("avg_pool2d", IMAGES, numpys=AVERAGE, **OVERHANGING, count_include_pad=False)
case("avg_pool3d", VOLUMES, numpys=AVERAGE, kernel_size=2, stride=2, ceil_mode=True, divisor_override=3)


def adaptively_pooled(x, output_size):
    for axis, size in enumerate(output_size, x.ndim - len(output_size)):
        length, size = x.shape[axis], size or x.shape[axis]
        windows = [range(math.floor(i * length / size), math.ceil((i + 1) * length / size)) for i in range(size)]
        x = np.stack([x.take(window, axis).mean(axis) for window in windows], axis)
    return x


def interpolated(x, size, mode="nearest", align_corners=None):
    for axis, new in enumerate(size, 2):
        old = np.arange(x.shape[axis])
        if mode == "nearest":
            x = x.take(np.arange(new) * len(old) // new, axis)
        else:
            places = np.linspace(0, old[-1], new) if align_corners else (np.arange(new) + 0.5) * len(old) / new - 0.5
            x = np.apply_along_axis(partial(np.interp, places, old), axis, x)
    return x


case("adaptive_avg_pool1d", SIGNALS, numpys=adaptively_pooled, output_size=(5,))
case("adaptive_avg_pool2d", CUBE, numpys=adaptively_pooled, output_size=(None, 2))
case("adaptive_avg_pool3d", VOLUMES, numpys=adaptively_pooled, output_size=(1, 2, 7))
case("interpolate", VOLUMES[:, :1], numpys=interpolated, size=(6, 2, 7))
case("interpolate", INTS[None], numpys=interpolated, size=(8,))
case("interpolate", CUBE[None], numpys=interpolated, size=(6, 3), mode="bilinear")
case("interpolate", CUBE[None], numpys=interpolated, size=(5, 12), mode="bilinear", align_corners=True)
