"""Paddle's optimizers, loaders, loss scaling and parallel training, against NumPy."""

import importlib
import math

import numpy as np
import pytest
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar._runtime.session import session
from mpipar.compat import paddle
from mpipar.compat.paddle import distributed as dist
from mpipar.compat.paddle import io, nn
from mpipar.compat.paddle.nn.initializer import Assign
from mpipar.compat.paddle.optimizer import lr
from mpipar.compat.paddle.regularizer import L1Decay, L2Decay

FIRST = [distinct(5, 4, seed=1), distinct(7, seed=2), distinct(4, 2, seed=3)]
X, Y = distinct(11, 5, dtype="float32"), distinct(11, 2, dtype="float32", seed=1)
UP, DOWN = distinct(5, 4, dtype="float32", seed=2) / 4, distinct(4, 2, dtype="float32", seed=3) / 4


def line():
    return dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["x"])


def cut(x, dim=0):
    return dist.shard_tensor(x, line(), [dist.Shard(dim)])


def shrunk(gradients, limit):
    return [g * min(1, limit / math.sqrt(sum((g * g).sum() for g in gradients))) for g in gradients]


CLIPS = {
    None: lambda gradients: gradients,
    "ClipGradByValue": lambda gradients: [np.clip(g, -0.7, 0.7) for g in gradients],
    "ClipGradByNorm": lambda gradients: [shrunk([g], 0.7)[0] for g in gradients],
    "ClipGradByGlobalNorm": lambda gradients: shrunk(gradients, 0.7),
}


def direction(algorithm, g, state, step):
    if algorithm == "SGD":
        return g
    if algorithm == "Momentum":
        state[0] = 0.9 * state[0] + g
        return state[0]
    state[:] = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
    return state[0] / (1 - 0.9**step) / (np.sqrt(state[1] / (1 - 0.999**step)) + 1e-8)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("algorithm", "clip", "compiled"),
    [
        ("SGD", "ClipGradByValue", False),
        ("Momentum", "ClipGradByNorm", False),
        ("Adam", None, False),
        ("AdamW", "ClipGradByGlobalNorm", False),
        ("Momentum", "ClipGradByGlobalNorm", True),
    ],
)
def test_optimizer(algorithm, clip, compiled):
    """The second parameter has half the rate and an L1 penalty. The third is not clipped, nor decayed by AdamW."""
    attrs = (
        {},
        {"learning_rate": 0.5, "regularizer": L1Decay(0.25)},
        {"need_clip": False, "name": f"last {clip}{compiled}"},
    )
    parameters = [
        cut(paddle.create_parameter(x.shape, "float64", attr=paddle.ParamAttr(initializer=Assign(x), **attr)))
        for x, attr in zip(FIRST, attrs)
    ]
    options = {"weight_decay": L2Decay(0.125) if algorithm == "SGD" else 0.125}
    if algorithm == "AdamW":
        options |= {"apply_decay_param_fun": lambda name: not name.startswith("last")}
    schedule, clipping = lr.ExponentialDecay(0.25, 0.5), clip and getattr(nn, clip)(0.7)
    optimizer = getattr(paddle.optimizer, algorithm)(schedule, parameters=parameters, grad_clip=clipping, **options)

    def train():
        optimizer.clear_grad(False)
        paddle.add_n([(p**3).sum() for p in parameters]).backward()
        optimizer.step()

    run, values, states = mp.jit(train) if compiled else train, list(FIRST), [[0, 0] for _ in FIRST]
    for step in 1, 2, 3:
        run()
        schedule.step()
        raw = [3 * x * x for x in values]
        for at, g in enumerate(clipped := [*CLIPS[clip](raw[:2]), raw[2]]):
            x, rate, decay = values[at], 0.5 ** (step + 1) * (0.5 if at == 1 else 1), 0.125 * (algorithm == "AdamW")
            g = g + (0.25 * np.sign(x) if at == 1 else (0.125 - decay) * x)
            values[at] = x - rate * (direction(algorithm, g, states[at], step) + decay * x * (at != 2))
    for parameter, value, gradient in zip(parameters, values, clipped if clip == "ClipGradByGlobalNorm" else raw):
        close(parameter, value, 1e-6)
        close(parameter.grad, gradient, 1e-6)
    assert optimizer.get_lr() == 0.5**5


def test_groups_replace_the_rate_of_a_param_attr():
    w = paddle.create_parameter([1], "float32", attr=paddle.ParamAttr(learning_rate=0.5), is_bias=True)
    w.backward()
    paddle.optimizer.SGD(2.0, [{"params": [w]}]).step()
    assert w.item() == -2


def test_lr_ratio_may_stop_the_first_parameter():
    a, b = (paddle.create_parameter([n], "float32", default_initializer=nn.initializer.Constant(1)) for n in (1, 2))
    optimizer = paddle.optimizer.AdamW(0.25, parameters=[a, b], weight_decay=0.5, lr_ratio=lambda p: 2.0 * (len(p) - 1))
    (a + b).backward()
    optimizer.step()
    close(paddle.concat([a, b]), [1, 0.25, 0.25])
    assert optimizer.get_lr() == 0.25


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (lambda: lr.StepDecay(2, 2), [2, 2, 0.2, 0.2, 0.02]),
        (lambda: lr.StepDecay(2, 2, 0.5, last_epoch=2), [1, 0.5, 0.5, 0.25]),
        (lambda: lr.MultiStepDecay(8, [1, 3], 0.5), [8, 4, 4, 2, 2]),
        (lambda: lr.PiecewiseDecay([1, 3], [5, 6, 7]), [5, 6, 6, 7, 7]),
        (lambda: lr.LambdaDecay(3, lambda epoch: epoch + 1), [3, 6, 9]),
        (lambda: lr.NoamDecay(4, 4, 16), [0, 1, 2, 3, 4, 8 / 5**0.5]),
        (lambda: lr.CosineAnnealingDecay(5, 3, 1), [5, 4, 2, 1, 2, 4, 5]),
        (lambda: lr.PolynomialDecay(5, 2, 1, 2), [5, 2, 1, 1]),
        (lambda: lr.PolynomialDecay(5, 2, 1, cycle=True), [5, 3, 1, 2, 1]),
        (lambda: lr.LinearWarmup(7, 2, 0, 4), [0, 2, 7, 7]),
        (lambda: lr.LinearWarmup(lr.ExponentialDecay(4, 0.5), 2, 0, 4), [0, 2, 4, 2, 1]),
    ],
)
def test_schedule(make, rates):
    schedule, w = make(), paddle.to_tensor([0.0], stop_gradient=False)
    optimizer = paddle.optimizer.SGD(schedule, [w])
    w.backward()
    for rate in rates:
        optimizer.step()
        close(w, [-rate])
        w.set_value(paddle.zeros([1]))
        schedule.step()


def test_a_compiled_step_sees_a_schedule_and_a_scale_change():
    w, schedule = paddle.to_tensor([0.0], stop_gradient=False), lr.ExponentialDecay(1, 0.5)
    optimizer, scaler = paddle.optimizer.SGD(schedule, [w]), paddle.amp.GradScaler(True, 1, 10, incr_every_n_steps=1)

    @mp.jit
    def step():
        scaler.scale(w).backward()
        optimizer.step()
        optimizer.clear_grad(False)
        schedule.step()

    for _ in range(3):
        step()
        scaler.update()
    assert (w.item(), schedule.last_epoch, schedule()) == (-(1 + 5 + 25), 3, 0.125)
    scaler.load_state_dict(scaler.state_dict() | {"scale": 3})
    assert scaler.scale(w).item() == -93


def test_the_scale_follows_overflows_and_their_steps_are_skipped():
    w = paddle.to_tensor([1.0, 1.0], stop_gradient=False)
    optimizer = paddle.optimizer.SGD(1.0, [w])
    scaler, scales = paddle.amp.GradScaler(True, 8, 4, 0.5, 2, 2), []
    for factor in 1, math.inf, 1, 1, math.nan, math.inf, 1:
        scaler.scale((w * paddle.to_tensor([factor, 2.0])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad(False)
        scales.append(scaler.scale(paddle.ones([])).item())
    assert scales == [8, 8, 8, 32, 32, 16, 16] and w.tolist() == [-3, -7]


@pytest.mark.mpi
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    layer = nn.Linear(2, 5, nn.initializer.Constant(1), False)
    layer.weight = cut(layer.weight, 1)
    layer, optimizer = paddle.amp.decorate(layer, paddle.optimizer.SGD(1.0, layer.parameters()), "O2")
    scaler, moved = dist.shard_scaler(paddle.amp.GradScaler(init_loss_scaling=2**14)), []
    for _ in range(2):
        with paddle.amp.auto_cast(level="O2"):
            y = layer(paddle.ones([1, 2]))
        scaler.scale((y.astype("float32") * paddle.to_tensor([1.0, 1, 1, 1, 4])).sum()).backward()
        scaler.minimize(optimizer)
        optimizer.clear_grad()
        moved.append(layer.weight[0].tolist())
    assert y.dtype == paddle.float16 and moved == [[1] * 5, [0, 0, 0, 0, -3]]
    with paddle.amp.auto_cast(dtype="bfloat16"), paddle.amp.auto_cast(False):
        assert layer(paddle.ones([1, 2])).dtype == paddle.float32


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hook_sees_each_new_gradient_and_not_their_sum(compiled):
    w = paddle.to_tensor([1.0, 2.0], stop_gradient=False)

    def backward():
        (w * w).sum().backward()

    run = mp.jit(backward) if compiled else backward
    run()
    run()
    first, _ = w.register_hook(lambda g: g.square()), w.register_hook(lambda g: None)
    last = w.register_hook(lambda g: g + 1)
    run()
    assert w.grad.tolist() == [4 + 5, 8 + 17] and first.remove() and not first.remove()
    run()
    assert w.grad.tolist() == [9 + 3, 25 + 5] and last.remove()


class Pairs(io.Dataset):
    def __init__(self, convert=np.array):
        self.read, self.convert = [], convert

    def __getitem__(self, index):
        self.read.append(index)
        return [X[index], self.convert(Y[index])]

    def __len__(self):
        return len(X)


@pytest.mark.mpi
def test_each_rank_reads_only_its_rows_of_a_global_batch():
    dataset = Pairs()
    loader = dist.shard_dataloader(io.DataLoader(dataset, batch_size=7, num_workers=2), line(), shard_dims="x")
    next(iter(loader))
    dataset.read.clear()
    (x, y), (rest, _) = loader()
    assert dataset.read == [*range(7)[x.local_slices[0]], *range(7, 11)[rest.local_slices[0]]] and len(loader) == 2
    assert type(x) is paddle.Tensor and x.placements == y.placements == [dist.Shard(0)]
    close(paddle.concat([x, rest]), X)
    close(y, Y[:7])
    loader = dist.shard_dataloader(io.DataLoader(Pairs(paddle.to_tensor), batch_size=10), line(), shard_dims=0)
    close(paddle.concat([y for _, y in loader]), Y)


def test_shuffling_dropping_and_collating():
    paddle.seed(1)
    loader = io.DataLoader(io.TensorDataset([paddle.arange(11)]), batch_size=3, shuffle=True, drop_last=True)
    first, second = ([at for (batch,) in loader for at in batch.tolist()] for _ in range(2))
    assert len(loader) == 3 and len(set(first)) == len(second) == 9 and first != second and first != sorted(first)
    sampler = io.BatchSampler(sampler=[4, 1, 0], batch_size=2)
    collated = io.DataLoader(range(5), batch_sampler=sampler, collate_fn=lambda items: {"sum": np.array([sum(items)])})
    assert [batch["sum"].item() for batch in collated] == [5, 0]


class Net(nn.Layer):
    def __init__(self, last=None):
        super().__init__()
        self.up, self.down, self.last = nn.Linear(5, 4, Assign(UP), False), nn.Linear(4, 2, Assign(DOWN), False), last

    def forward(self, x):
        hidden = dist.fleet.utils.recompute(lambda x, scale: self.up(x).tanh() * scale, x, scale=2, use_reentrant=False)
        return self.down(hidden if self.last is None else dist.reshard(hidden, self.last, [dist.Replicate()]))


def momentum_losses(batches):
    weights, velocities, losses = [UP, DOWN], [0, 0], []
    for x, y in batches:
        hidden = np.tanh(x @ weights[0])
        error = 2 * hidden @ weights[1] - y
        losses.append(np.mean(error**2))
        error = 4 * error / error.size
        gradients = shrunk([x.T @ (error @ weights[1].T * (1 - hidden**2)), hidden.T @ error], 0.5)
        velocities = [0.9 * v + g for v, g in zip(velocities, gradients)]
        weights = [w - 0.1 * v for w, v in zip(weights, velocities)]
    return losses


LOSSES = momentum_losses([(X[:7], Y[:7]), (X[7:], Y[7:])] * 2)


def optimizer_of(net, rate=0.1):
    return paddle.optimizer.Momentum(rate, parameters=net.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))


def epoch(net, optimizer, loader):
    for x, y in loader:
        loss = nn.MSELoss()(net(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield loss.item()


@pytest.mark.mpi
@pytest.mark.parametrize("stage", [dist.ShardingStage1, dist.ShardingStage3])
def test_zero_keeps_the_state_so_far_and_splits_it(stage):
    net, loader = Net(), dist.shard_dataloader(io.DataLoader(Pairs(), batch_size=7), line(), shard_dims=0)
    optimizer = dist.shard_optimizer(optimizer_of(net))
    losses = [*epoch(net, optimizer, loader)]
    optimizer = dist.shard_optimizer(optimizer, stage(line()))
    close([*losses, *epoch(net, optimizer, loader)], LOSSES, 1e-5)
    assert isinstance(optimizer.state_dict()["state.0.momentum"].placements[0], mp.Shard)
    assert net.up.weight.placements[0].is_shard() == (stage is dist.ShardingStage3)


@pytest.mark.mpi
def test_a_compiled_pipeline_resumes_from_a_checkpoint_under_tensor_parallelism(tmp_path):
    def by_stage(name, layer, mesh):
        if name == "down":
            layer.weight = dist.shard_tensor(layer.weight, last, [dist.Replicate()])

    first, last, folder = line()[:2], line()[-1:], session().world.share(tmp_path, "a folder")[0] / "saved"
    net = dist.shard_layer(Net(last), first, by_stage)
    loader = dist.shard_dataloader(io.DataLoader(Pairs(), batch_size=7), [first, last], shard_dims=["x", None])
    optimizer = optimizer_of(net, schedule := lr.PiecewiseDecay([1], [9, 0.1]))
    schedule.step()
    model = dist.to_static(net, loader, nn.MSELoss(), optimizer)
    losses = [model(x, y) for x, y in loader]
    assert (net.up.weight.process_mesh, net.down.weight.process_mesh) == (first, last)
    dist.save_state_dict({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, folder)
    model.eval()
    close([model(X[:7], Y[:7]), model(X[:7], Y[:7])], [LOSSES[2]] * 2, 1e-5)
    model.predict()
    close(np.mean((model(X[:7])[0] - Y[:7]) ** 2), LOSSES[2])

    net = Net()
    net.up.weight = cut(net.up.weight, 1)
    optimizer = optimizer_of(dist.shard_layer(net, line()), schedule := lr.PiecewiseDecay([1], [9, 0.1]))
    dist.load_state_dict(state := {"net": net.state_dict(), "optimizer": optimizer.state_dict()}, folder)
    optimizer.set_state_dict(state["optimizer"])
    close([*losses, *epoch(net, optimizer, io.DataLoader(Pairs(), batch_size=7))], LOSSES, 1e-5)
    assert net.up.weight.placements == [dist.Shard(1)] and net.down.weight.is_dist() and schedule.last_epoch == 1


def test_recompute_runs_the_collectives_of_its_function_again():
    def gathers(call):
        with mp.dry_run(2), mp.record_collectives() as log:
            x = cut(paddle.to_tensor(X, stop_gradient=False))
            call(lambda x: dist.unshard_dtensor(x.exp()).sin().sin(), x).sum().backward()
        return kinds(log).count("all_gather")

    assert gathers(dist.fleet.utils.recompute) == 2 * gathers(lambda function, x: function(x)) == 2


def test_shard_layer_replaces_inputs_and_outputs():
    layer = dist.shard_layer(nn.ReLU(), line(), None, lambda xs, mesh: cut(-xs[0]), lambda y, mesh: y + mesh.ndim)
    y = layer(paddle.to_tensor(X))
    assert y.is_dist() and not paddle.to_tensor(X).is_dist()
    close(y, np.maximum(-X, 0) + 1)


@pytest.mark.mpi
def test_local_values_and_the_blocks_of_experts():
    api, mesh, x = dist.auto_parallel.api, line(), cut(paddle.to_tensor(X[:4], stop_gradient=False))
    close(x._local_value().numpy(), X[:4][x.local_slices])
    close(api.dtensor_from_local(x._local_value(), mesh, [dist.Shard(0)]), X[:4])
    blocks = api.local_tensor_list_from_dtensor(x, mesh, 0, [dist.Shard(0)])
    assert [block.process_mesh.process_ids for block in blocks] == [[rank] for rank in mesh.process_ids]
    y = api.dtensor_from_local_list([block * (at + 2) for at, block in enumerate(blocks)], mesh, [dist.Shard(0)], 0)
    y.backward()
    factors = np.arange(4)[:, None] // math.ceil(4 / mesh.size()) + np.full((4, 5), 2)
    close(y, X[:4] * factors)
    close(x.grad, factors)


def test_meshes_and_the_spellings_of_a_layout():
    to_placements = importlib.import_module(
        "mpipar.compat.paddle.distributed.auto_parallel.placement_type"
    ).to_placements
    with mp.dry_run(6):
        mesh = dist.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["pp", "mp"])
        assert mesh.get_mesh_with_dim("mp") == dist.ProcessMesh([[0, 3], [1, 4], [2, 5]], ["mp", "pp"])
        assert mesh.get_mesh_with_dim("pp", 1) == mesh[1] == dist.ProcessMesh([3, 4, 5], ["mp"])
        attr = dist.DistAttr(mesh, [None, None, "mp"])
        placements = to_placements(attr.dims_mapping, mesh, [0])
        x = dist.shard_tensor(paddle.ones([2, 2, 6]), mesh, placements)
        (pending, split), found = x.placements, x.dist_attr
        with pytest.raises(mp.ShardingError, match="no axis 'dp'"):
            dist.DistAttr(mesh, ["dp"])
        with pytest.raises(mp.ShardingError, match="distinct"):
            to_placements([1, 1], mesh)
    assert attr.dims_mapping == found.dims_mapping == [-1, -1, 1]
    assert {*placements} == {mp.Partial(), mp.Shard(2)} and split != mp.Shard(1)
    assert pending.is_partial() and not pending.is_replicated() and split.get_dim() == 2 and not split.is_shard(1)
