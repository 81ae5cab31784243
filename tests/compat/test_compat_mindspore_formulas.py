"""MindSpore's operators, layers and optimizers against their formulas in NumPy."""

import math

import numpy as np
import pytest
from oracles import close, distinct

import mpipar as mp
from mpipar.compat import mindspore as ms
from mpipar.compat.mindspore import Tensor, nn, ops

X, Y = distinct(4, 3), distinct(4, 3, seed=1)
ROWS, WHOLE = np.array([2, 0, 2, 1]), np.array([7, -7, 7, -7], np.int32)
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
RMS = np.sqrt((X * X).mean(1, keepdims=True) + 0.5)
ANGLES = np.linspace(0, np.pi, 400, endpoint=False) + np.pi / 800


def scattered(function, start, rows):
    result = start.copy()
    function.at(result, rows, Y)
    return result


OPERATORS = {  # the operator, its inputs, and the result
    "Mod": (ops.Mod(), [WHOLE, np.int32([2, 2, -2, -2])], np.fmod(WHOLE, [2, 2, -2, -2])),
    "TruncateDiv": (ops.TruncateDiv(), [3 * X, Y], np.trunc(3 * X / Y)),
    "DivNoNan": (ops.DivNoNan(), [X[0, :2], np.array([0.0, 2])], [0, X[0, 1] / 2]),
    "MulNoNan": (ops.MulNoNan(), [np.array([np.inf, 3]), np.array([0.0, 2])], [0, 6]),
    "Xlogy": (ops.Xlogy(), [np.array([0.0, 3]), np.array([0.0, 2])], [0, 3 * math.log(2)]),
    "HSwish": (ops.HSwish(), [3 * X], 3 * X * np.clip(3 * X + 3, 0, 6) / 6),
    "FastGeLU": (ops.FastGeLU(), [X], X / (1 + np.exp(-1.702 * X))),
    "exact GELU": (nn.GELU(False), [X], X * (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2),
    "BesselI0e": (ops.BesselI0e(), [20 * X], np.i0(20 * X) * np.exp(-abs(20 * X))),
    "BesselJ1": (ops.BesselJ1(), [20 * X], np.cos(ANGLES - 20 * X[..., None] * np.sin(ANGLES)).mean(-1)),
    "BiasAdd": (ops.BiasAdd("NHWC"), [X[None], Y[0]], X[None] + Y[0]),
    "CumSum": (ops.CumSum(True, True), [X, 0], X.sum(0) - X.cumsum(0)),
    "SquareSumAll": (ops.SquareSumAll(), [X, Y], ((X * X).sum(), (Y * Y).sum())),
    "Cdist": (ops.Cdist(1.0), [X, Y], abs(X[:, None] - Y).sum(-1)),
    "SplitV": (ops.SplitV([1, -1], 0, 2), [X], (X[:1], X[1:])),
    "FillV2": (ops.FillV2(), [np.array([2, 1]), np.array(3.0)], [[3], [3]]),
    "GatherNd": (ops.GatherNd(), [X, np.array([[3, 1], [0, 2]])], X[[3, 0], [1, 2]]),
    "EmbeddingLookup": (ops.EmbeddingLookup(), [X, np.array([1, 3, 6]), 2], [0 * X[0], X[1], 0 * X[0]]),
    "UnsortedSegmentSum": (ops.UnsortedSegmentSum(), [Y, ROWS - 1, 2], [Y[3], Y[0] + Y[2]]),
    "UnsortedSegmentMax": (ops.UnsortedSegmentMax(), [Y, ROWS, 3], scattered(np.maximum, X[:3] - 9, ROWS)),
    "ScatterMul": (ops.ScatterMul(), [X, ROWS, Y], scattered(np.multiply, X, ROWS)),
    "TensorScatterSub": (ops.TensorScatterSub(), [X, ROWS[:, None], Y], scattered(np.subtract, X, ROWS)),
    "RmsNorm": (ops.RmsNorm(0.5), [X, Y[0]], (X / RMS * Y[0], 1 / RMS)),
    "KLDivLoss": (ops.KLDivLoss("batchmean"), [Y, SOFTMAX], (SOFTMAX * (np.log(SOFTMAX) - Y)).sum() / 4),
    "soft labels": (nn.CrossEntropyLoss(), [X, Y], -(np.log(SOFTMAX) * Y).sum() / 4),
    "ResizeBilinearV2": (
        ops.ResizeBilinearV2(),
        [X[None, None], (4, 5)],
        [[[np.interp(np.arange(5) * 0.6, range(3), row) for row in X]]],
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    operator, inputs, expected = OPERATORS[name]
    results = operator(*(Tensor(x) if isinstance(x, np.ndarray) else x for x in inputs))
    for result, wanted in zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]:
        close(result.asnumpy(), np.array(wanted))


def test_integers_keep_their_dtype():
    x = Tensor(WHOLE)
    assert {y.dtype for y in (ops.ReduceSum()(x), ops.ReduceProd()(x), ops.CumSum()(x, 0))} == {ms.int32}


def test_cross_entropy_has_mindspores_gradient_whatever_the_labels_sum_to():
    losses = nn.SoftmaxCrossEntropyWithLogits()
    value, (of_logits, of_labels) = ms.value_and_grad(losses, (0, 1))(Tensor(X), Tensor(Y))
    close(value, -(np.log(SOFTMAX) * Y).sum(1))
    close(of_logits, SOFTMAX - Y)
    assert not of_labels.asnumpy().any()
    assert not ms.grad(ops.SigmoidCrossEntropyWithLogits(), 1)(Tensor(X), Tensor(Y)).asnumpy().any()


def test_guarded_products_have_their_gradient_at_zero():
    zero, three = Tensor([0.0]), Tensor([3.0])
    close(ms.grad(ops.MulNoNan(), 1)(three, zero), [3])
    close(ms.grad(ops.Xlogy())(zero, three), [math.log(3)])


def test_bprop_replaces_the_gradient():
    class Product(nn.Cell):
        def construct(self, x, y):
            return x * y

        def bprop(self, x, y, out, dout):
            return dout * out, x.expand_dims(0)[0] + dout

    of_x, of_y = ms.grad(Product(), (0, 1))(Tensor(X), Tensor(Y))
    close(of_x, X * Y)
    close(of_y, X + 1)


def test_batch_norm_of_rows_moves_its_statistics():
    norm = nn.BatchNorm1d(3, eps=0.1, momentum=0.75).set_train()
    x = Tensor(X, ms.float32)
    close(norm(x), (X - X.mean(0)) / np.sqrt(X.var(0) + 0.1))
    mean, variance = X.mean(0) / 4, 0.75 + X.var(0, ddof=1) / 4
    close(norm.set_train(False)(x), (X - mean) / np.sqrt(variance + 0.1))


def nesterov(w, g, state, step):
    state[0] = 0.9 * state[0] + g / 2 + 0.2 * w
    return w - 0.1 * (g / 2 + 0.2 * w + 0.9 * state[0])


def moments(g, state):
    state[:] = 0.8 * state[0] + 0.2 * g, 0.9 * state[1] + 0.1 * g * g
    return state


def adam_weight_decay(w, g, state, step):
    first, second = moments(g, state)
    return w - 0.1 * (first / (second**0.5 + 0.3) + 0.2 * w)


def lamb(w, g, state, step):
    first, second = (mean / (1 - beta**step) for mean, beta in zip(moments(g, state), (0.8, 0.9)))
    trust = np.linalg.norm(w) / np.linalg.norm(first / (second + 0.3) ** 0.5 + 0.2 * w)
    return w - 0.1 * min(trust, 10) * (first / (second**0.5 + 0.3) + 0.2 * w)


def lars(w, g, state, step):
    size = np.linalg.norm(w)
    return w - 0.1 * 0.5 * size / (np.linalg.norm(g) + 0.2 * size + 0.3) * (g + 0.2 * w)


def ftrl(w, g, state, step):
    g = g + 0.2 * w
    old, new = (0.3 + state[0]) ** 0.5 / 0.1, (0.3 + state[0] + g * g) ** 0.5 / 0.1
    state[:] = state[0] + g * g, state[1] + g - (new - old) * w
    return -np.sign(state[1]) * np.maximum(abs(state[1]) - 2, 0) / (new + 2 * 0.4)


class Halved(nn.SGD):
    def construct(self, gradients):
        return super().construct([gradient / 2 for gradient in gradients])


OPTIMIZERS = {  # how it is made, and the formula of a step
    "nesterov": (lambda p: nn.Momentum(p, 0.1, 0.9, 0.2, 2.0, True), nesterov),
    "AdamWeightDecay": (lambda p: nn.AdamWeightDecay(p, 0.1, 0.8, 0.9, 0.3, 0.2), adam_weight_decay),
    "Lamb": (lambda p: nn.Lamb(p, 0.1, 0.8, 0.9, 0.3, 0.2), lamb),
    "LARS": (lambda p: nn.LARS(nn.SGD(p, 0.1, weight_decay=0.2), 0.3, 0.5), lars),
    "FTRL": (lambda p: nn.FTRL(p, 0.3, 0.1, l1=2.0, l2=0.4, weight_decay=0.2), ftrl),
    "a tensor as the rate": (lambda p: nn.SGD(p, Tensor(0.25)), lambda w, g, state, step: w - g / 4),
    "a rate for each step": (lambda p: nn.SGD(p, Tensor([1.0, 2, 3])), lambda w, g, state, step: w - step * g),
    "a schedule": (lambda p: nn.SGD(p, lambda step: step + 1), lambda w, g, state, step: w - step * g),
    "a subclass": (lambda p: Halved(p, 0.5), lambda w, g, state, step: w - g / 4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name):
    make, formula = OPTIMIZERS[name]
    parameter, expected, state = ms.Parameter(X, "gamma" if name == "FTRL" else "w"), X, [0, 0]
    optimizer = make([parameter])
    for step in 1, 2, 3:
        gradient = distinct(4, 3, seed=step)
        optimizer([Tensor(gradient)])
        expected = formula(expected, gradient, state, step)
    close(parameter, expected)


def test_a_step_that_overflows_is_skipped_and_changes_the_scale():
    net = nn.Dense(1, 1, "ones", has_bias=False)
    manager = nn.DynamicLossScaleUpdateCell(8.0, 2, 2)
    step = nn.TrainOneStepWithLossScaleCell(net, nn.Momentum(net.trainable_params(), 0.5, 0.5), manager)
    seen = [[x.item() for x in (*step(Tensor([[x]]))[1:], net.weight)] for x in (1.0, math.inf, 1.0, 1.0, 0.0)]
    assert seen == [[False, 8, 0.5], [True, 8, 0.5], [False, 4, -0.25], [False, 4, -1.125], [False, 8, -1.5625]]


def accuracy(scores, labels):
    nn.Accuracy().update(scores, labels)


@pytest.mark.parametrize(
    ("function", "scores", "labels"),
    [
        (nn.SoftmaxCrossEntropyWithLogits(sparse=True), X, ROWS[:, None]),
        (nn.SoftmaxCrossEntropyWithLogits(sparse=True), X, ROWS[:1]),
        (nn.SoftmaxCrossEntropyWithLogits(), X, Y[:, :1]),
        (nn.CrossEntropyLoss(), X, ROWS[:, None]),
        (ops.SigmoidCrossEntropyWithLogits(), X[:, :1], SOFTMAX[:, 0]),
        (ops.KLDivLoss(), X[:, :1], SOFTMAX[:, 0]),
        (accuracy, X, ROWS[:, None]),
        (accuracy, X, ROWS[:1]),
    ],
)
def test_labels_of_another_shape_are_not_broadcast(function, scores, labels):
    with pytest.raises(mp.ShapeError, match="labels of shape"):
        function(Tensor(scores), Tensor(labels))


@pytest.mark.parametrize(("operator", "sign"), [(ops.ArgMaxWithValue, 1), (ops.ArgMinWithValue, -1)])
@pytest.mark.parametrize("keep_dims", [False, True])
def test_of_equal_extremes_the_one_at_the_index_has_the_gradient(operator, sign, keep_dims):
    x = Tensor(sign * np.array([[1.0, 3, 3], [2, 2, 2]]))
    close(ms.grad(lambda x: operator(-1, keep_dims)(x)[1])(x), [[0, 1, 0], [1, 0, 0]])


@pytest.mark.parametrize(("begin", "size"), [((0, 2), (1, 2)), ((-1, 0), (1, 1)), ((1, 0), (-2, 1)), ((0,), (1, 1))])
def test_a_slice_must_lie_inside_its_tensor(begin, size):
    with pytest.raises(mp.ShapeError, match="Slice"):
        ops.Slice()(Tensor(X), begin, size)
    close(ops.Slice()(Tensor(X), (1, 1), (-1, 2)), X[1:, 1:])


def test_scattered_quotients_of_integers_are_integers():
    found = ops.TensorScatterDiv()(Tensor(WHOLE), Tensor([[0], [1]]), Tensor([2, 2], ms.int32))
    assert (found.dtype, found.asnumpy().tolist()) == (ms.int32, [3, -3, 7, -7])
