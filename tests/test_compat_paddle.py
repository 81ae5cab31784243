"""`mpipar.compat.paddle`, against NumPy."""

import numpy as np
import pytest
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar.compat import NotCoveredError, paddle
from mpipar.compat.paddle import distributed as dist
from mpipar.compat.paddle.nn import functional as F

X = distinct(4, 1, 6)


def line():
    return dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["x"])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: x.reshape([0, -1, paddle.shape(x)[-1] // 2]), X.reshape(4, 2, 3)),
        (lambda x: paddle.reshape(x, paddle.shape(x)[::-1]), X.reshape(6, 1, 4)),
        (lambda x: paddle.matmul(x, x, transpose_x=True), X.swapaxes(1, 2) @ X),
        (lambda x: x.transpose([2, 0, 1]), X.transpose(2, 0, 1)),
        (lambda x: x.squeeze([0, 1]), X[:, 0]),
        (lambda x: x.unsqueeze([0, 2]), X[None, :, None]),
        (lambda x: paddle.split(x, [1, -1, 2], axis=2)[1], X[..., 1:4]),
        (lambda x: x.expand([2, -1, 3, -1]), np.broadcast_to(X, (2, 4, 3, 6))),
        (lambda x: x.sum(axis=[0, 2], keepdim=True), X.sum((0, 2), keepdims=True)),
        (lambda x: x.var(0), X.var(0, ddof=1)),
        (lambda x: x.flatten(1), X[:, 0]),
        (lambda x: paddle.concat([x, 2 * x], axis=1)[1:], np.concatenate([X, 2 * X], 1)[1:]),
        (lambda x: paddle.gather(x, paddle.to_tensor([3, 0])), X[[3, 0]]),
        (lambda x: paddle.nn.Softmax(0)(x), np.exp(X) / np.exp(X).sum(0)),
        (
            lambda x: F.cross_entropy(x[:, 0], paddle.ones([4, 1], "int64"), reduction="none"),
            np.log(np.exp(X).sum(2)) - X[..., 1],
        ),
    ],
)
def test_function(call, expected):
    result = call(paddle.to_tensor(X))
    assert (type(result), result.shape, result.stop_gradient) == (paddle.Tensor, list(expected.shape), True)
    close(result, expected)


@pytest.mark.mpi
def test_a_placed_tensor_is_a_leaf_whose_gradient_lies_as_it_does():
    mesh, whole = line(), paddle.to_tensor(distinct(24, 2, 3), stop_gradient=False)
    x = dist.shard_tensor(whole, mesh, [dist.Shard(0), dist.Replicate(), dist.Replicate()])
    with mp.record_collectives() as log:
        y = x.reshape([-1, 3]).square()
        y.backward()
    rows = 24 // mesh.get_dim_size("x")
    assert (y.placements, y._local_shape, y.process_mesh, log) == ([dist.Shard(0)], [2 * rows, 3], mesh, [])
    assert (x.grad.placements, x.grad._local_shape, whole.grad) == ([dist.Shard(0)], [rows, 2, 3], None)
    close(x.grad, 2 * distinct(24, 2, 3))


def test_reshard_and_placement_lists():
    with mp.dry_run(4), mp.record_collectives() as log:
        mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
        x = dist.shard_tensor(paddle.rand([4, 4]), mesh, [dist.Shard(0)])
        assert (x.placements, x.process_mesh.shape) == ([dist.Shard(0), dist.Replicate()], [2, 2])
        assert dist.unshard_dtensor(dist.reshard(x, mesh, [dist.Shard(1)]))._local_shape == [4, 4]
        with pytest.raises(mp.ShardingError, match="one placement for each"):
            dist.reshard(x, mesh, [dist.Shard(0), dist.Replicate(), dist.Shard(1)])
    assert kinds(log) == ["all_to_all", "all_gather"]


def test_stop_gradient_cuts_a_computed_tensor_off():
    x = paddle.to_tensor(X, stop_gradient=False)
    y = x * 3
    y.stop_gradient = True
    (x * y).backward()
    close(x.grad, 3 * X)


@pytest.mark.mpi
def test_training_a_sharded_layer():
    def by_columns(name, layer, mesh):
        if isinstance(layer, paddle.nn.Linear):
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])

    net = dist.shard_layer(paddle.nn.Sequential(paddle.nn.Linear(6, 5), paddle.nn.Tanh()), line(), by_columns)
    optimizer = paddle.optimizer.SGD(learning_rate=0.1, parameters=net.parameters())
    x, weight, bias = X[:, 0], net[0].weight.numpy(), np.zeros(5)
    for _ in range(2):
        paddle.nn.MSELoss()(net(paddle.to_tensor(x, "float32")), paddle.ones([4, 5])).backward()
        optimizer.step()
        optimizer.clear_grad()
        y = np.tanh(x @ weight + bias)
        error = (y - 1) * (1 - y * y) / 10
        weight, bias = weight - 0.1 * x.T @ error, bias - 0.1 * error.sum(0)
    assert net[0].weight.placements == [dist.Shard(1)]
    close(net[0].weight, weight)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: paddle.fft, "paddle.fft"),
        (lambda: dist.fleet, "paddle.distributed.fleet"),
        (lambda: F.ctc_loss, "paddle.nn.functional.ctc_loss"),
        (lambda: paddle.ones([2]).cholesky, "paddle.Tensor.cholesky"),
        (lambda: paddle.nn.Linear(2, 2, weight_attr="w"), "attr='w'"),
    ],
)
def test_what_is_not_covered_is_named(use, name):
    with pytest.raises(NotCoveredError, match=name):
        use()
