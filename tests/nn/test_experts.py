"""A mixture of experts gives one process's numbers, and sends tokens by all-to-all."""

import math

import numpy as np
import pytest
from oracles import close, distinct, eager, eagerly_and_compiled, kinds, square_mesh

import mpipar as mp
from mpipar import Shard, nn

pytestmark = pytest.mark.meshes

BY_EXPERT = {"up": {"y": Shard(0)}, "down": {"y": Shard(0)}}
BY_TOKEN = {"x": Shard(0), "y": Shard(0)}


def token_by_token(x, router, up, down, k, capacity):
    """The result and the load-balancing loss."""
    tokens, experts = x.reshape(-1, x.shape[-1]), len(up)
    chances = np.exp(tokens @ router) / np.exp(tokens @ router).sum(1, keepdims=True)
    choices, result = np.argsort(-chances, 1)[:, :k], np.zeros_like(tokens)
    room = [math.ceil((capacity or experts) * len(tokens) * k / experts)] * experts
    for turn, token in np.ndindex(k, len(tokens)):
        expert = choices[token, turn]
        room[expert] -= 1
        h = tokens[token] @ up[expert]
        h = h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2
        gate = chances[token, expert] / (chances[token, choices[token]].sum() if k > 1 else 1)
        result[token] += (room[expert] >= 0) * gate * (h @ down[expert])
    shares = np.bincount(choices.ravel(), minlength=experts) / choices.size
    return result.reshape(x.shape), experts * shares @ chances.mean(0)


def skewed(shape, experts, k, capacity, plan=BY_EXPERT, dtype=np.float64):
    """A layer and its arrays. Most tokens choose the first experts, and so need further rounds."""
    rng, width = np.random.default_rng(0), shape[-1]
    arrays = [rng.normal(size=s) for s in (shape, (width, experts), (experts, width, 5), (experts, 5, width))]
    arrays[0][..., 0] += 1.5
    arrays[1][0, :2] += 2
    layer = nn.MoE(width, 5, experts, k, capacity, dtype=dtype)
    layer.load_state_dict(dict(zip(["router", "up", "down"], arrays[1:])))
    return mp.parallelize(layer, square_mesh(), plan), arrays


@pytest.mark.mpi
@pytest.mark.parametrize(
    "run, shape, experts, k, capacity, plan, cuts",
    [
        (eager, (7, 11, 4), 7, 2, None, BY_EXPERT, BY_TOKEN),
        (mp.jit, (7, 11, 4), 7, 2, None, BY_EXPERT, BY_TOKEN),
        (mp.jit, (77, 4), 7, 2, 0.8, BY_EXPERT, BY_TOKEN),
        (eager, (41, 4), 5, 1, 1.5, BY_EXPERT, {}),
        (eager, (41, 4), 5, 3, 0.5, {"up": {"y": Shard(2)}, "down": {"y": Shard(1)}}, {"x": Shard(0)}),
        (eager, (41, 4), 5, 2, 0.5, {}, BY_TOKEN),
        (eager, (2, 4), 2, 2, None, BY_EXPERT, BY_TOKEN),
    ],
)
def test_values_and_gradients(run, shape, experts, k, capacity, plan, cuts):
    layer, arrays = skewed(shape, experts, k, capacity, plan)
    x, scale = mp.shard_tensor(arrays[0], square_mesh(), cuts), nn.Parameter(np.ones(shape))

    def step(x):
        y, loss = layer(x * scale, with_loss=True)
        (mp.sin(y).sum() + loss).backward()
        return y, loss

    def objective(at, change):
        y, loss = token_by_token(*arrays[:at], arrays[at] + change, *arrays[at + 1 :], k, capacity)
        return np.sin(y).sum() + loss

    y, loss = run(step)(x)
    expected = token_by_token(*arrays, k, capacity)
    close(y, expected[0])
    close(loss, expected[1])
    assert y.placements == x.placements
    assert np.allclose(expected[0], token_by_token(*arrays, k, None)[0]) == (capacity is None)
    for at, gradient in enumerate([scale.grad / arrays[0], *(p.grad for p in layer.parameters())]):
        direction = distinct(*gradient.shape)
        slope = (objective(at, 1e-6 * direction) - objective(at, -1e-6 * direction)) / 2e-6
        close((gradient.numpy() * direction).sum(), slope, 1e-6)


@pytest.mark.mpi
@eagerly_and_compiled
def test_gradients_of_gradients(run):
    layer, (x, *_) = skewed((77, 4), 7, 2, None)
    gradient, direction = mp.grad(lambda x: mp.sin(layer(x)).sum()), distinct(*x.shape)
    found = run(mp.grad(lambda x: (gradient(x) * direction).sum()))(mp.shard_tensor(x, square_mesh(), BY_TOKEN))
    ahead, behind = (gradient(mp.tensor(x + step * direction)).numpy() for step in (1e-7, -1e-7))
    close(found, (ahead - behind) / 2e-7, 1e-5)


@pytest.mark.mpi
def test_autocast_rounds_the_experts_and_not_the_router():
    found = []
    for run, is_cast in (eager, False), (mp.jit, True):
        layer, (x, *_) = skewed((77, 4), 7, 2, None, dtype=np.float32)

        def step(x, layer=layer, is_cast=is_cast):
            with mp.autocast(enabled=is_cast):
                y, loss = layer(x, with_loss=True)
            (y * distinct(*y.shape, dtype=np.float32)).sum().backward()
            return y, loss

        y, loss = run(step)(mp.shard_tensor(x.astype(np.float32), square_mesh(), BY_TOKEN))
        found.append([loss, y, *(p.grad for p in layer.parameters())])
    assert [x.dtype for x in found[1]] == [mp.float32, mp.bfloat16, *[mp.float32] * 3]
    for at, (exact, rounded) in enumerate(zip(*found)):
        close(rounded, exact.numpy(), 3e-2 if at else 1e-6)


def planned(ranks, experts):
    with mp.dry_run(ranks):
        mesh = mp.make_mesh(y=ranks)
        layer = mp.parallelize(nn.MoE(64, 256, experts, 2), mesh, BY_EXPERT)
        return mp.jit(layer).plan(mp.zeros((1024 * ranks, 64), mesh=mesh, placements=[Shard(0)]))


def test_a_rank_receives_and_holds_only_its_share():
    share, small, large = 4 * 1024 * 2 * 64, planned(4, 4), planned(64, 64)
    for plan in small, large:
        heavy = [entry for entry in plan.collectives if entry.bytes_received > share / 10]
        assert kinds(heavy) == ["all_to_all"] * 2
        assert all(entry.bytes_received <= 1.5 * share for entry in heavy)
    assert large.peak_bytes < 1.2 * small.peak_bytes


def test_the_arithmetic_does_not_grow_with_the_experts():
    flops = planned(1, 64).simulate(lambda work: work.flops).duration
    assert flops == 2 * 1024 * 64 * (64 + 2 * 2 * 256)


@pytest.mark.mpi
def test_only_uneven_routing_takes_further_rounds():
    ranks = mp.world_size()
    mesh, rounds = mp.make_mesh(y=ranks), []
    layer = mp.parallelize(nn.MoE(ranks, 3, ranks, 1), mesh, BY_EXPERT)
    mp.assign(layer.router, np.eye(ranks, dtype=np.float32))
    for choices in np.arange(12 * ranks**2) % ranks, np.zeros(12 * ranks**2, int):
        x = mp.shard_tensor(np.eye(ranks, dtype=np.float32)[choices], mesh, [Shard(0)])
        with mp.record_collectives() as log:
            layer(x)
        rounds.append(sum(entry.why == "tokens go to their experts" for entry in log))
    assert rounds == {1: [0, 0], 2: [1, 1]}.get(ranks, [1, math.ceil(ranks / 1.5)])


def test_no_tokens_give_none():
    y, loss = nn.MoE(4, 5, 3, 2, 1.0)(mp.zeros((0, 3, 4)), with_loss=True)
    assert (y.shape, loss.item()) == ((0, 3, 4), 0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nn.MoE(4, 5, 3, 4), "top_k of at most 3"),
        (lambda: nn.MoE(4, 5, 0, 1), "experts must be a whole number of at least 1"),
        (lambda: nn.MoE(4, 5, 3, 1, 0), "factor above 0"),
        (lambda: nn.MoE(4, 5, 3, 1, math.nan), "factor above 0"),
        (lambda: nn.MoE(4, 5, 3, 1)(mp.zeros((4, 2))), r"tokens of shape \[..., 4\]"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(mp.Error, match=message):
        call()
