"""`mpipar.compat.paddle`, against NumPy."""

import numpy as np
import pytest
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar.compat import NotCoveredError, paddle
from mpipar.compat.paddle import distributed as dist
from mpipar.compat.paddle.nn import functional as F

pytestmark = pytest.mark.quick

X = distinct(4, 1, 6)
CUBE = X.reshape(4, 2, 3)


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
        (lambda x: paddle.gather(x, paddle.to_tensor([[3], [0]]), None), X[[3, 0]]),
        (lambda x: x[:, 0, :4].dot(x[:, 0, 2:]), (X[:, 0, :4] * X[:, 0, 2:]).sum(1)),
        (lambda x: paddle.dot(x[0, 0], x[1, 0]), X[0, 0] @ X[1, 0]),
        (lambda x: x.repeat(2, 1, 3), np.tile(X, (2, 1, 3))),
        (lambda x: x.squeeze([]), X[:, 0]),
        (lambda x: x.sum(()) + x.prod([]) + x.std([]), X.sum() + X.prod() + X.std(ddof=1)),
        (lambda x: x.reshape([4, 2, 3])[1, :, [2, 0, 1]], CUBE[1][:, [2, 0, 1]]),
        (lambda x: x.reshape([4, 2, 3])[-1, ..., x[0, 0, :3] > 0], CUBE[-1][:, X[0, 0, :3] > 0]),
        (lambda x: x[x > 0], X[X > 0]),
        (lambda x: paddle.to_tensor([[-7, 2], [7, 2]]).mean(1), np.array([-2, 4])),
        (lambda x: paddle.to_tensor([3]).scale(2.5, 1.5), np.array([7])),
        (lambda x: ~paddle.full([2], True), np.zeros(2, bool)),
        (
            lambda x: F.layer_norm(x, [1, 6], x[0, 0], epsilon=0),
            (X - X.mean(2)[..., None]) / X.std(2)[..., None] * X[0],
        ),
        (
            lambda x: F.cross_entropy(x[:, 0], paddle.to_tensor([1, 5, 2, 5]), paddle.arange(6, dtype="float64"), 5),
            np.average(np.log(np.exp(X[[0, 2], 0]).sum(1)) - X[[0, 2], 0, [1, 2]], weights=[1, 2]),
        ),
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


CLEARING = {
    "optimizer": lambda layer, optimizer, *to_zero: optimizer.clear_grad(*to_zero),
    "layer": lambda layer, optimizer, *to_zero: layer.clear_gradients(*to_zero),
    "tensor": lambda layer, optimizer, *to_zero: layer.weight.clear_gradient(*to_zero),
}


@pytest.mark.mpi
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("clear", CLEARING.values(), ids=CLEARING)
def test_momentum_goes_on_after_a_gradient_is_cleared_to_zeros(clear, compiled):
    def step(to_zero):
        optimizer.step()
        clear(layer, optimizer, *to_zero)

    for to_zero, expected in ((), 0.81), ((False,), 0.9):
        layer = paddle.nn.Linear(5, 2)
        layer.weight = dist.shard_tensor(layer.weight, line(), [dist.Shard(0)])
        layer.weight.set_value(paddle.ones([5, 2]))
        optimizer, run = paddle.optimizer.Momentum(0.1, 0.9, layer.parameters()), mp.jit(step) if compiled else step
        layer.weight.sum().backward()
        with mp.forbid_collectives():
            run(to_zero)
            run(to_zero)
        close(layer.weight, np.full((5, 2), expected))
        assert layer.bias.grad is None
        assert layer.weight.grad is None if to_zero else layer.weight.grad.tolist() == [[0, 0]] * 5


def test_a_parameter_that_is_frozen_later_stops_moving():
    w = paddle.to_tensor([1.0], stop_gradient=False)
    optimizer = paddle.optimizer.Momentum(0.1, 0.9, [w])
    w.backward()
    optimizer.step()
    optimizer.clear_grad()
    w.stop_gradient = True
    optimizer.step()
    close(w, [0.9])


def test_a_group_multiplies_the_rate_and_has_its_own_settings():
    a, b = (paddle.to_tensor([1.0], stop_gradient=False) for _ in range(2))
    groups = [{"params": [a], "learning_rate": 0.5, "epsilon": 1.0, "weight_decay": 2.0}, {"params": [b]}]
    optimizer = paddle.optimizer.AdamW(0.1, parameters=groups, weight_decay=0.0)
    (a + b).backward()
    optimizer.step()
    close(paddle.concat([a, b]), [1 - 0.05 * 2 - 0.05 / 2, 0.9])


def test_gradients_at_the_edges():
    x = paddle.to_tensor([[0.0, -1.0]], stop_gradient=False)
    ignored = F.cross_entropy(x, paddle.to_tensor([-100]))
    (ignored + F.leaky_relu(x, 0.25).sum()).backward()
    assert ignored.item() == 0 and x.grad.tolist() == [[1, 0.25]]


def test_what_numpy_would_take_for_something_else_is_an_error():
    with pytest.raises(mp.ShapeError, match="one shape"):
        paddle.ones([2, 3]).dot(paddle.ones([3, 2]))
    with pytest.raises(mp.IndexingError):
        F.embedding(paddle.to_tensor([-1]), paddle.ones([3, 2]))


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: paddle.fft, "paddle.fft"),
        (lambda: dist.fleet.init, "paddle.distributed.fleet.init"),
        (lambda: F.ctc_loss, "paddle.nn.functional.ctc_loss"),
        (lambda: paddle.ones([2]).cholesky, "paddle.Tensor.cholesky"),
        (lambda: dist.Partial(dist.ReduceType.kRedMax), "kRedMax"),
        (lambda: paddle.nn.Embedding(3, 2, sparse=True), "sparse=True"),
        (lambda: F.dropout(paddle.ones([2]), mode="downscale_in_infer"), "downscale_in_infer"),
        (lambda: F.max_pool2d(paddle.ones([1, 1, 4, 4]), 2, padding="SAME"), "padding='SAME'"),
        (lambda: F.conv2d(*[paddle.ones([1, 1, 1, 1])] * 2, data_format="NHWC"), "NHWC"),
        (lambda: paddle.amp.auto_cast(custom_black_list=["matmul_v2"]), "matmul_v2"),
        (lambda: paddle.amp.decorate(paddle.nn.ReLU(), level="O2", master_weight=False), "master_weight=False"),
        (lambda: (paddle.to_tensor(X, stop_gradient=False) * 2).register_hook(print), "computed tensor"),
        (lambda: dist.shard_dataloader(None, line(), is_dataset_splitted=True), "is_dataset_splitted"),
        (lambda: dist.to_static(paddle.nn.ReLU(), strategy="amp"), "strategy"),
        (lambda: paddle.optimizer.SGD(0.1, [{"params": [], "grad_clip": 1}]), "'grad_clip' in a group"),
        (lambda: paddle.optimizer.Adam(parameters=paddle.ones([2], "float16"), multi_precision=True), "multi_prec"),
    ],
)
def test_what_is_not_covered_is_named(use, name):
    with pytest.raises(NotCoveredError, match=name):
        use()
