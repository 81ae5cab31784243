import numpy as np
import pytest
from oracles import close, distinct, kinds, square_mesh

import mpipar as mp
from mpipar import Shard

pytestmark = [pytest.mark.mpi, pytest.mark.quick]
ARRAYS = [distinct(5, 7), distinct(7, seed=1), distinct(seed=2)]
PLACEMENTS = [{"x": Shard(1)}, {"x": Shard(0)}, {}]


def sgd(p, g, state, step, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    g = g + weight_decay * p
    if momentum:
        state["v"] = g if step == 1 else momentum * state["v"] + (1 - dampening) * g
        g = g + momentum * state["v"] if nesterov else state["v"]
    return p - lr * g


def adamw(p, g, state, step, lr, weight_decay=0.01, betas=(0.9, 0.999), eps=1e-8, amsgrad=False):
    state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g**2
    state["top"] = np.maximum(state.get("top", 0), state["v"]) if amsgrad else state["v"]
    mean, square = state["m"] / (1 - betas[0] ** step), state["top"] / (1 - betas[1] ** step)
    return p * (1 - lr * weight_decay) - lr * mean / (np.sqrt(square) + eps)


@pytest.mark.parametrize(
    "ours, formula, settings, shard_over, compiled",
    [
        (mp.optim.SGD, sgd, {}, None, False),
        (mp.optim.SGD, sgd, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, "y", False),
        (mp.optim.SGD, sgd, {"momentum": 0.8, "nesterov": True}, None, True),
        (mp.optim.AdamW, adamw, {}, None, False),
        (mp.optim.AdamW, adamw, {}, "y", True),
        (mp.optim.AdamW, adamw, {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True}, "y", False),
    ],
)
def test_updates_follow_the_formulas_with_clipping(ours, formula, settings, shard_over, compiled):
    mesh, scales = square_mesh(), distinct(9, low=0.1, high=0.4)
    params = [mp.nn.Parameter(mp.shard_tensor(a, mesh, p)) for a, p in zip(ARRAYS, PLACEMENTS)]
    optimizer = ours(
        [{"params": params[:2]}, {"params": params[2], "lr": 0.05}], 0.1, shard_over=shard_over, **settings
    )
    batch = mp.shard_tensor(scales[:, None, None], mesh, {"y": Shard(0)})

    def step():
        sum((mp.sin(p) * batch).sum() for p in params).backward()
        norm = mp.optim.clip_grad_norm(params, 9.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    run, arrays, states = mp.jit(step) if compiled else step, ARRAYS, [{}, {}, {}]
    for number in range(1, 5):
        optimizer.lr = lr = 0.1 * number
        gradients = [np.cos(a) * scales.sum() for a in arrays]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        clipped = [g * min(1, 9 / (norm + 1e-6)) for g in gradients]
        arrays = [formula(*x, number, r, **settings) for *x, r in zip(arrays, clipped, states, (lr, lr, lr / 2))]
        close(run(), norm)
    for parameter, array in zip(params, arrays):
        close(parameter, array)
    assert optimizer.lr == pytest.approx(0.4)


def test_shard_over_scatters_gradients_and_gathers_parameters():
    mesh, ranks = mp.make_mesh(dp=-1), mp.world_size()
    model = mp.parallelize(mp.nn.Sequential(mp.nn.Linear(24, 48), mp.relu, mp.nn.Linear(48, 24)), mesh)
    optimizer = mp.optim.AdamW(model.parameters(), shard_over="dp")

    @mp.jit
    def step(x):
        model(x).sum().backward()
        optimizer.step()

    with mp.record_collectives() as log:
        step(mp.random.normal((24, 24), mesh=mesh, placements=[Shard(0)]))
    assert kinds(log) == ["reduce_scatter", "all_gather"] * (ranks > 1)
    moments = [x for name, x in optimizer.state_dict().items() if "exp_avg" in name]
    assert sum(x.local.size for x in moments) * ranks == 2 * sum(p.size for p in model.parameters())
    assert all(p.grad.placements == [Shard(0)] and p.placements == [mp.Replicate()] for p in model.parameters())


def test_a_parameter_without_a_gradient_is_left_alone_and_keeps_its_own_step_count():
    used, late = mp.nn.Parameter(np.ones(2)), mp.nn.Parameter(np.ones(2))
    optimizer = mp.optim.AdamW([used, late], 0.1, weight_decay=0)
    for params in [used], [used], [used, late]:
        sum(p.sum() for p in params).backward()
        optimizer.step()
        optimizer.zero_grad()
    close(used, [0.7, 0.7], 1e-6)
    close(late, [0.9, 0.9], 1e-6)


def test_a_changed_setting_reaches_a_compiled_step():
    w = mp.nn.Parameter(np.ones(1))
    optimizer = mp.optim.SGD([w], 0.5)
    step = mp.jit(lambda: ((0 * w).sum().backward(), optimizer.step(), optimizer.zero_grad()))
    step()
    optimizer.param_groups[0]["weight_decay"] = 1.0
    step()
    assert w.item() == 0.5


def test_warmup_cosine():
    rate = mp.optim.warmup_cosine(2.0, 14, warmup=4, floor=1.0)
    assert [rate(step) for step in (0, 3, 4, 9, 14, 99)] == pytest.approx([0.5, 2, 2, 1.5, 1, 1])


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda p: mp.optim.SGD([], 0.1), "no parameters"),
        (lambda p: mp.optim.SGD([p, p], 0.1), "twice"),
        (lambda p: mp.optim.SGD([p * 2], 0.1), "leaf tensors"),
        (lambda p: mp.optim.SGD([p], -1), "learning rate"),
        (lambda p: mp.optim.AdamW([p], betas=(0.9, 1.0)), "betas"),
        (lambda p: mp.optim.AdamW([p], shard_over="dp"), "mp.parallelize"),
    ],
)
def test_bad_arguments_are_refused(make, words):
    with pytest.raises(mp.Error, match=words):
        make(mp.nn.Parameter(np.ones(2)))


def test_planning_for_another_world_leaves_the_optimizer_as_it_was():
    w = mp.nn.Parameter(np.ones(4))
    optimizer = mp.optim.AdamW([w], 0.1, weight_decay=0)
    step = mp.jit(lambda: (w.sum().backward(), optimizer.step(), optimizer.zero_grad()))
    with mp.dry_run(64):
        step.plan()
    step()
    close(w, np.full(4, 0.9), 1e-6)


def test_state_follows_parameters_that_are_laid_out_after_the_optimizer_was_made():
    layer = mp.nn.Linear(4, 24)
    optimizer = mp.optim.AdamW(layer.parameters())
    mp.parallelize(layer, square_mesh(), {"weight": {"y": Shard(1)}})
    step = mp.jit(lambda: (layer(mp.ones((2, 4))).sum().backward(), optimizer.step(), optimizer.zero_grad()))
    step()
    moment = optimizer.state_dict()["state.0.exp_avg"]
    assert moment.placements == layer.weight.placements
    close(moment, np.full((4, 24), 0.2))
