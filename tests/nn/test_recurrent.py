"""Recurrent layers: under layouts, autocast and pipelines, and what they communicate."""

import numpy as np
import pytest
from operator_cases import sigmoid
from oracles import check_operator, close, distinct, eagerly_and_compiled, finite_difference

import mpipar as mp
from mpipar import Shard, nn
from mpipar._ops.recurrent import recurrent

X = distinct(4, 5, 2)


def lstm(x, w_ih, w_hh, b_ih=0, b_hh=0):
    h = c = np.zeros((x.shape[1], w_hh.shape[1]))
    outputs = []
    for entry in x:
        i, f, g, o = np.split(entry @ w_ih.T + b_ih + h @ w_hh.T + b_hh, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        outputs.append(h := sigmoid(o) * np.tanh(c))
    return np.stack(outputs)


def expected(layer, x):
    return lstm(x, *(p.numpy().astype(np.float64) for p in layer.parameters()))


def functional(x, *weights):
    state = [mp.zeros((1, x.shape[1], 2), x.dtype)] * 2
    return recurrent("lstm", x, state, weights, len(weights) == 4, 1, 0, False, False, False)[0]


@pytest.mark.mpi
def test_any_cuts_of_the_input_and_the_weights():
    arrays = X[:3, :2], distinct(8, 2), distinct(8, 2, seed=1), distinct(8), distinct(8, seed=1)
    check_operator(functional, lstm, *arrays, layouts=4)


def test_second_derivatives():
    x, w_ih, w_hh, step = X[:3, :2], distinct(8, 2), distinct(8, 2, seed=1), 1e-4
    direction = distinct(8, 2, seed=2)
    slope = mp.grad(lambda w: functional(mp.tensor(x), w_ih, w).sum())
    curvature = (mp.grad(lambda w: (slope(w) * direction).sum())(w_hh) * direction).sum()
    low, middle, high = (lstm(x, w_ih, w_hh + at * step * direction).sum() for at in (-1, 0, 1))
    close(curvature, (low - 2 * middle + high) / step**2, 1e-5)


@pytest.mark.parametrize("splits_parameters", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_cut_batch_costs_nothing_for_each_step(kind, splits_parameters):
    def collectives(steps):
        with mp.dry_run(4):
            mesh = mp.make_mesh(dp=4)
            layer = mp.parallelize(kind(8, 16, bidirectional=True), mesh)
            if splits_parameters:
                mp.shard_parameters(layer, "dp")
            with mp.record_collectives() as log:
                output = layer(mp.zeros((steps, 6, 8), mesh=mesh, placements=[Shard(1)]))[0]
                assert output.placements == [Shard(1)] and bool(log) == splits_parameters
                output.sum().backward()
            return [(entry.kind, entry.bytes_received) for entry in log]

    assert collectives(2) == collectives(5) != []


@pytest.mark.mpi
def test_parameters_that_are_split_over_the_batchs_axis():
    mesh, layer = mp.make_mesh(dp=-1), nn.LSTM(2, 3, dtype=mp.float64)
    mp.shard_parameters(mp.parallelize(layer, mesh), "dp")
    output = layer(mp.shard_tensor(X, mesh, [Shard(1)]))[0]
    output.sum().backward()
    close(output, expected(layer, X))
    close(layer.weight_hh_l0.grad, finite_difference(lstm, [X, *(p.numpy() for p in layer.parameters())], 2, 1), 1e-6)


def test_a_plan_does_not_grow_with_the_length():
    with mp.dry_run(1):
        layer = nn.GRU(2, 3)
        step = mp.jit(lambda x: layer(x)[0].sum().backward())
        assert len(step.plan(mp.zeros((5, 4, 2))).kernels) == len(step.plan(mp.zeros((500, 4, 2))).kernels) > 0


@eagerly_and_compiled
def test_autocast_lowers_only_the_products(run):
    layer = nn.LSTM(2, 3)

    @mp.autocast(mp.bfloat16)
    def step(x):
        output, (_, c) = layer(x)
        c.sum().backward()
        return output

    output = run(step)(mp.tensor(X, mp.bfloat16))
    assert output.dtype == layer.weight_hh_l0.grad.dtype == mp.float32
    assert 1e-5 < np.abs(output.numpy() - expected(layer, X)).max() < 2e-2


def test_half_precision_weights():
    layer = nn.LSTM(2, 3, dtype=mp.bfloat16)
    output, (h, c) = layer(mp.tensor(X, mp.bfloat16))
    output.sum().backward()
    assert output.dtype == h.dtype == c.dtype == layer.weight_hh_l0.grad.dtype == mp.bfloat16
    close(output, expected(layer, X))


@pytest.mark.mpi
@eagerly_and_compiled
def test_in_a_pipeline_stage(run):
    def gradients(is_staged):
        mp.random.seed(1)
        first, second = nn.LSTM(2, 3, dtype=mp.float64), nn.GRU(3, 2, dtype=mp.float64)
        if is_staged:
            mesh = mp.make_mesh(pp=-1)
            first, second = mp.parallelize(first, mesh.select(pp=0)), mp.parallelize(second, mesh.select(pp=-1))
        loss = mp.microbatch(lambda x: mp.sin(second(first(x.swapaxes(0, 1))[0])[1]).mean(), 2, combine="mean")
        (run(lambda x: loss(x).backward()) if is_staged else lambda x: loss(x).backward())(mp.tensor(X))
        return [p.grad.numpy() for p in (*first.parameters(), *second.parameters())]

    for staged, plain in zip(gradients(True), gradients(False), strict=True):
        close(staged, plain)


def test_first_values_are_uniform_within_the_root_of_the_hidden_size():
    for parameter in nn.LSTM(3, 100, proj_size=5).parameters():
        assert -0.1 <= parameter.min().item() < -0.09 and 0.09 < parameter.max().item() <= 0.1


def test_dropout_acts_between_layers_in_train_mode():
    layer = nn.GRU(2, 3, 2, dropout=0.5)
    (output, h), (_, plain) = layer(X), layer.eval()(X)
    close(h[0], plain[0].numpy())
    assert (output != 0).all() and not mp.allclose(h[1], plain[1]) and mp.array_equal(layer(X)[1], plain)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.LSTM(2, 3, proj_size=3), mp.ArgumentError, "larger hidden_size"),
        (lambda: nn.GRU(2, 3, proj_size=1), mp.ArgumentError, "needs an LSTM"),
        (lambda: nn.GRU(2, 3, dropout=2), mp.ArgumentError, "between 0 and 1"),
        (lambda: nn.GRU(3, 3)(X), mp.ShapeError, "input_size=3"),
        (lambda: nn.GRU(2, 3)(X[:0]), mp.ShapeError, "at least one step"),
        (lambda: nn.GRU(2, 3)(X, mp.zeros((5, 3))), mp.ShapeError, r"a state of \[\(1, 5, 3\)\]"),
        (lambda: nn.LSTM(2, 3)(X, mp.zeros((1, 5, 3))), mp.ArgumentError, "a pair"),
        (lambda: functional(mp.tensor(X), distinct(8, 2), distinct(2, 8)), mp.ShapeError, r"weight_hh_l0 of \(8, 2\)"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
