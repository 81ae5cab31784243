"""MindSpore's parallel modes and its Model: each must train as NumPy does."""

import numpy as np
import pytest
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar.compat import mindspore as ms
from mpipar.compat.mindspore import Tensor, nn

pytestmark = pytest.mark.usefixtures("mindspore_defaults")

UP, DOWN = distinct(5, 3) / 2, distinct(2, 5, seed=1) / 2


def network():
    first = nn.Dense(3, 5, Tensor(UP), has_bias=False, activation="tanh")
    return nn.SequentialCell(first, nn.Dense(5, 2, Tensor(DOWN), has_bias=False))


def model_of(net, wrap=lambda cell: cell):
    loss = wrap(nn.WithLossCell(net, nn.MSELoss("sum")))
    return ms.Model(loss, optimizer=nn.Momentum(loss.infer_param_pipeline_stage(), 0.01, 0.9))


def batches(rows):
    return [(distinct(rows, 3, seed=seed), distinct(rows, 2, seed=seed + 2)) for seed in (0, 1)]


def assert_trained(net, data):
    weights, velocities = [UP, DOWN], [0, 0]
    for x, y in data:
        hidden = np.tanh(x @ weights[0].T)
        error = 2 * (hidden @ weights[1].T - y)
        gradients = (error @ weights[1] * (1 - hidden**2)).T @ x, error.T @ hidden
        velocities = [0.9 * v + g for v, g in zip(velocities, gradients)]
        weights = [w - 0.01 * v for w, v in zip(weights, velocities)]
    for layer, expected in zip(net, weights):
        close(layer.weight.asnumpy(), expected)


def parallel(mode="semi_auto_parallel", **more):
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_auto_parallel_context(parallel_mode=mode, **more)


@pytest.mark.mpi
@pytest.mark.parametrize(
    "settings",
    [
        {"full_batch": False},
        {"enable_parallel_optimizer": True, "parallel_optimizer_config": {"parallel_optimizer_threshold": 0}},
        {"mode": "auto_parallel", "search_mode": "recursive_programming"},
    ],
    ids=["per_rank", "parallel_optimizer", "search"],
)
def test_each_rank_reads_its_own_rows(settings, monkeypatch):
    monkeypatch.setattr(mp.Machine, "measure", mp.Machine)  # measuring takes seconds
    parallel(**settings)
    net, ranks = network(), mp.world_size()
    net[0].recompute()
    data = batches(2 * ranks)
    model_of(net).train(1, [[np.split(column, ranks)[mp.rank()] for column in batch] for batch in data])
    assert_trained(net, data)
    if "enable_parallel_optimizer" in settings and ranks > 1:
        assert np.prod(net[0].weight.local_shape) < UP.size


@pytest.mark.mpi
def test_a_pipeline():
    stages = mp.world_size()
    parallel(pipeline_stages=stages, full_batch=True)
    net, data = network(), batches(5)
    net[0].pipeline_stage, net[1].pipeline_stage = 0, stages - 1
    model_of(net, lambda cell: nn.PipelineCell(cell, 2)).train(1, data)
    assert_trained(net, data)
    assert [layer.weight.mesh.ranks.ravel().tolist() for layer in net] == [[0], [stages - 1]]


def test_a_stage_that_is_not_there():
    parallel(device_num=4, pipeline_stages=2)
    net = network()
    net[1].pipeline_stage = 2
    with pytest.raises(mp.ShardingError, match="pipeline_stage=2, but pipeline_stages is 2"):
        net.compile(Tensor(np.ones((4, 3))))


def test_the_search_cuts_weights_that_do_not_fit_and_planning_leaves_them():
    parallel("auto_parallel", device_num=4)
    net, x = nn.Dense(256, 256, has_bias=False), Tensor(np.ones((4, 256)), ms.float32)
    ms.set_cost_model_context(device_memory_capacity=200_000.0)
    assert net.compile(x).peak_bytes <= 200_000 < 4 * net.weight.size
    _, placements = ms.Model(net).infer_predict_layout(x)["weight"]
    assert any(isinstance(placement, mp.Shard) for placement in placements)
    assert net.weight.local_shape == (256, 256)
    ms.set_cost_model_context(device_memory_capacity=1000.0)
    with pytest.raises(mp.ArgumentError, match="no layout fits"):
        net.compile(x)


def test_strategies_do_not_count_in_bprop():
    class Doubles(nn.Cell):
        def construct(self, x):
            return x + 1

        def bprop(self, x, out, dout):
            return (ms.ops.Mul().shard(((7, 1), (7, 1)))(2, x),)

    parallel()
    gradient = ms.grad(Doubles())
    for x in UP, UP + 1:
        close(gradient(Tensor(x)), 2 * x)
    assert ms.get_auto_parallel_context("parallel_mode") == "semi_auto_parallel"


def test_recompute_computes_again():
    def kernels(net):
        return nn.TrainOneStepCell(net, nn.SGD(net.trainable_params())).compile(Tensor(np.ones((4, 3)))).kernels

    assert len(kernels(network().recompute())) > len(kernels(network()))


def test_one_process_that_is_told_of_more_warns_and_only_plans():
    parallel(device_num=4)
    net = network()
    with pytest.warns(RuntimeWarning, match="computes nothing.*mpirun -n 4"):
        plan = model_of(net).train(1, batches(2))
    assert "all_reduce" in kinds(plan.collectives)
    assert_trained(net, [])


@pytest.mark.mpi
def test_metrics_are_those_of_all_shards():
    parallel()
    x, labels = distinct(3 * mp.world_size(), 3), np.arange(3 * mp.world_size()) % 2
    shard = {"num_shards": mp.world_size(), "shard_id": mp.rank()}
    dataset = ms.dataset.NumpySlicesDataset((x, labels), **shard).batch(3)
    found = ms.Model(network(), nn.CrossEntropyLoss(), metrics={"acc", "loss"}).eval(dataset)
    scores = np.tanh(x @ UP.T) @ DOWN.T
    close(found["acc"], np.mean(scores.argmax(1) == labels))
    close(found["loss"], np.mean(np.log(np.exp(scores).sum(1)) - scores[np.arange(len(x)), labels]))


def test_callbacks_follow_the_loop_and_can_stop_it():
    seen = []

    class Stop(ms.train.Callback):
        def step_end(self, context):
            now = context.original_args()
            seen.append((now.cur_epoch_num, now.cur_step_num))
            if now.cur_step_num == 3:
                context.request_stop()

    net, data = network(), batches(2)
    model_of(net).train(5, data, Stop())
    assert seen == [(1, 1), (1, 2), (2, 3)]
    assert_trained(net, [*data, data[0]])


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
@pytest.mark.parametrize("method", ["eval", "predict"])
def test_training_goes_on_in_train_mode_after_a_callback_evaluates(method, mode):
    ms.set_context(mode=mode)
    net, x = nn.BatchNorm1d(3), distinct(4, 3).astype(np.float32)
    model = ms.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params()), {"loss"})

    class Validate(ms.train.Callback):
        def on_train_epoch_end(self, context):
            model.eval([(x, x)]) if method == "eval" else model.predict(Tensor(x))

    model.train(3, [(x, x)], Validate())
    np.testing.assert_allclose(net.moving_mean.asnumpy(), (1 - 0.9**3) * x.mean(0), atol=1e-6)


@pytest.mark.mpi
def test_a_rank_that_looks_at_its_dataset_does_not_change_what_model_reads():
    parallel()
    rows, seen = np.arange(8.0 * mp.world_size()), []
    dataset = ms.dataset.NumpySlicesDataset(rows, num_shards=mp.world_size(), shard_id=mp.rank())
    dataset = dataset.map(abs).batch(8).repeat(1)
    if mp.rank() == 0:
        next(dataset.create_tuple_iterator(output_numpy=True))

    class Collect(ms.train.Callback):
        def step_end(self, context):
            seen.append(context.original_args().net_outputs.asnumpy().tolist())

    ms.Model(nn.Identity()).train(2, dataset, Collect())
    assert sorted(seen[0]) == sorted(seen[1]) == rows.tolist()
    assert seen[0] != seen[1]
