"""Micro-batches, pipelines, ZeRO and recomputation give the one-process numbers."""

import functools
import math

import numpy as np
import pytest
from jobs import run_script
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar import Shard, nn

pytestmark = pytest.mark.meshes

SCHEDULES = ["sequential", "interleave", "gpipe", "1f1b", "zero_bubble"]


def three_axes():
    pp, dp = {8: (2, 2), 3: (3, 1), 2: (2, 1)}.get(mp.world_size(), (1, 1))
    return mp.make_mesh(pp=pp, dp=dp, tp=-1)


class Stage(nn.Module):
    def __init__(self):
        self.up, self.down = nn.Linear(6, 10, dtype="f8"), nn.Linear(10, 6, dtype="f8")
        self.dropout = nn.Dropout(0.2)

    def forward(self, x, skipped=0):
        hidden = self.dropout(mp.gelu(self.up(x + skipped)))
        return x + self.down(hidden), hidden.mean(-1, keepdims=True)


@functools.cache
def trained(schedule, parallel, zero=0, recomputed=False):
    """Losses and weights after two updates, each of two calls with different shapes."""
    mp.random.seed(0)
    stages = [Stage() for _ in range(3)]
    stages[2].up.weight = stages[0].up.weight
    model, mesh = nn.Sequential(*stages), three_axes() if parallel else None
    for number, stage in enumerate(stages if parallel else []):
        plan = {"up.weight": {"tp": Shard(1)}, "up.bias": {"tp": Shard(0)}, "down.weight": {"tp": Shard(0)}}
        mp.parallelize(stage, mesh.select(pp=number * mesh.size("pp") // 3), plan)
    if zero == 3:
        mp.shard_parameters(model, "dp")
    optimizer = mp.optim.AdamW(model.parameters(), 0.05, shard_over="dp" if zero else None)
    first, second, third = map(mp.recompute, stages) if recomputed else stages

    def loss_of(x, y):
        h, skipping = first(x)
        h, extra = second(h)
        return ((third(h, skipping)[0] - y) ** 2).mean() + extra.mean()

    def accumulate(x, y):
        loss = mp.microbatch(loss_of, 3, combine="mean", schedule=schedule or "gpipe")(x, y)
        loss.backward()
        return loss

    def update():
        norm = mp.optim.clip_grad_norm(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    accumulate, update = map(mp.jit, (accumulate, update)) if schedule else (accumulate, update)
    numbers = []
    for _ in range(2):
        for rows in 7, 4:
            batch = [distinct(rows, 6, seed=seed) for seed in (1, 2)]
            batch = [mp.shard_tensor(a, mesh, {"dp": Shard(0)}) for a in batch] if parallel else batch
            numbers.append(accumulate(*batch).item())
        numbers.append(update().item())
    return np.concatenate([numbers, *(p.numpy().ravel() for p in model.parameters())])


@pytest.mark.mpi
@pytest.mark.parametrize(
    "schedule, zero, recomputed",
    [
        (None, 3, True),
        ("sequential", 0, False),
        ("interleave", 3, False),
        ("gpipe", 0, True),
        ("1f1b", 1, False),
        ("zero_bubble", 3, True),
    ],
)
def test_everything_composes_on_three_axes(schedule, zero, recomputed):
    """With dropout, clipping, accumulation, unequal pieces, a tensor that skips a stage, and a tied weight."""
    close(trained(schedule, True, zero, recomputed), trained(None, False), 1e-7)


@pytest.mark.mpi
def test_mixed_precision_trains_through_stages():
    mesh, found = three_axes(), []
    for parallel in False, True:
        mp.random.seed(0)
        layers = [nn.Linear(8, 8) for _ in range(2)]
        for layer, stage in zip(layers, (0, -1) if parallel else ()):
            layer.forward = lambda x, layer=layer: x.astype(mp.bfloat16) @ layer.weight.astype(mp.bfloat16)
            mp.parallelize(layer, mesh.select(pp=stage), {"weight": {"tp": Shard(0)}})

        def loss_of(x, layers=layers, parallel=parallel):
            for layer in layers:
                x = mp.tanh(layer(x) if parallel else x @ layer.weight)
            return (x.astype(mp.float32) ** 2).mean()

        x = mp.shard_tensor(distinct(12, 8, dtype=np.float32), mesh, {"dp": Shard(0)})
        mp.jit(lambda x, f=loss_of: mp.microbatch(f, 2, combine="mean", schedule="1f1b")(x).backward())(x)
        assert layers[0].weight.grad.dtype == mp.float32
        found.append(layers[0].weight.grad.numpy())
    close(*found, 3e-2)


@pytest.mark.mpi
@pytest.mark.parametrize("split", ["contiguous", "strided"])
def test_results_are_combined_by_rows(split):
    x = distinct(7, 3)
    cut = mp.shard_tensor(x, mp.make_mesh(dp=-1), [Shard(0)])
    close(mp.microbatch(lambda x: x.mean(0), 3, combine="mean", split=split)(cut), x.mean(0))
    joined = mp.microbatch(lambda x, k: x * k, 3, combine="concat", split=split)(cut, k=np.arange(3))
    close(joined, x * np.arange(3))
    assert joined.placements == [Shard(0)]
    total, rows = mp.microbatch(lambda x: (x.sum(), len(x)), 7, combine="sum", split=split)(cut)
    assert (total.item(), rows) == (pytest.approx(x.sum()), 7)


@pytest.mark.mpi
def test_strided_pieces_move_nothing_and_gradients_are_reduced_once():
    w, x = nn.Parameter(distinct(3)), mp.shard_tensor(distinct(48, 3), mp.make_mesh(dp=-1), [Shard(0)])
    with mp.record_collectives() as log:
        mp.microbatch(lambda x: mp.tanh(x @ w).mean(), 2, combine="mean", split="strided")(x).backward()
    assert kinds(log) == ["all_reduce"] * (mp.world_size() > 1)


def test_bad_arguments_are_refused():
    with pytest.raises(mp.Error, match="no schedule 'fast'.*'1f1b'"):
        mp.microbatch(mp.sum, 2, combine="sum", schedule="fast")
    with pytest.raises(mp.Error, match="a scalar cannot be cut into micro-batches"):
        mp.microbatch(mp.sum, 4, combine="sum")(mp.ones(()))


@pytest.mark.slow
def test_a_model_too_large_for_any_rank_trains_under_a_memory_cap(tmp_path):
    """Each rank may grow by 120 MiB. Weights and moments take 192 MiB, and gradients 64 more."""
    source = """
        import resource
        mesh = mp.make_mesh(dp=-1)
        mp.jit(lambda x: (x @ x).sum())(mp.ones((300, 300), mesh=mesh, placements=[mp.Shard(0)]))
        mp.ones((300, 300)) @ mp.ones((300, 300))
        used = int(next(line for line in open("/proc/self/status") if "VmData" in line).split()[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (120 << 20), resource.RLIM_INFINITY))
        try:
            np.empty(192 << 20, np.uint8)
            raise SystemExit("the cap does not hold")
        except MemoryError:
            pass
        layers = [mp.nn.Linear(1024, 1024) for _ in range(16)]
        model = mp.parallelize(mp.nn.Sequential(*layers), mesh)
        mp.shard_parameters(model, "dp")
        optimizer = mp.optim.AdamW(model.parameters(), 1e-4)

        @mp.jit
        def step(x):
            h = x
            for layer in layers:
                h = h + mp.tanh(layer(h))
            loss = (h * h).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        x = mp.random.normal((16, 1024), mesh=mesh, placements=[mp.Shard(0)])
        mp.print(*[step(x).item() for _ in range(3)])
    """
    job = run_script(8, tmp_path, source)
    assert job.returncode == 0, job.stderr
    losses = list(map(float, job.stdout.split()))
    assert math.isfinite(losses[0]) and losses[0] > losses[1] > losses[2]


@pytest.mark.mpi
def test_contiguous_pieces_receive_only_the_rows_that_they_lack():
    x = mp.shard_tensor(np.arange(29.0), mp.make_mesh(dp=-1), [Shard(0)])
    pieces = []
    with mp.record_collectives() as log:
        mp.microbatch(lambda piece: pieces.append(piece.local), 3, combine="sum")(x)
    assert sum(entry.bytes_received for entry in log) == 8 * np.setdiff1d(np.concatenate(pieces), x.local).size
