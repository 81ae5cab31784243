"""Whatever is chosen trains as one process does."""

import numpy as np
import pytest
from autosharding import Residual, cuts, training_step
from oracles import close, distinct

import mpipar as mp
from mpipar._runtime.session import session

pytestmark = pytest.mark.mpi

FREE_MESSAGES = {"host_latency": 1e-12, "message_seconds": 1e-12, "host_bytes_per_second": 1e13}
MACHINE = mp.Machine(**FREE_MESSAGES, link_latency=1e-12, link_bytes_per_second=1e13, kernel_seconds=1e-12)
"""On this, even a tiny model is worth cutting."""


def gelu(z):
    return z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))


def numpy_losses(model, x, steps):
    """Of `Residual` under SGD, with the gradients written out."""
    blocks = [[p.numpy().astype(float) for p in block.parameters()] for block in model.blocks]
    for _ in range(steps):
        h, kept = x.astype(float), []
        for w, b, v, c in blocks:
            kept.append((h, z := h @ w + b))
            h = h + gelu(z) @ v + c
        yield np.mean(h**2)
        g = 2 * h / h.size
        for block, (h, z) in zip(blocks[::-1], kept[::-1]):
            inner = g @ block[2].T * gelu(z + 1e-20j).imag / 1e-20
            gradients, g = (h.T @ inner, inner.sum(0), gelu(z).T @ g, g.sum(0)), g + inner @ block[0].T
            for p, gradient in zip(block, gradients):
                p -= 1e-2 * gradient


@pytest.mark.parametrize(
    ("rows", "hidden", "share", "is_expected"),
    [
        pytest.param(1, 101, 1, lambda c: c.plan, id="weights", marks=pytest.mark.quick),
        pytest.param(203, 5, 1, lambda c: mp.Shard(0) in c.placements, id="rows"),
        pytest.param(1001, 61, 0.5, lambda c: c.micro_batches > 1 or c.recomputed, id="memory"),
    ],
)
def test_the_losses_are_numpys(rows, hidden, share, is_expected):
    mp.random.seed(0)
    model, x = Residual(7, hidden), distinct(rows, 7, dtype=np.float32)
    expected, options = list(numpy_losses(model, x, 3)), {"machine": MACHINE, "optimizer": mp.optim.SGD}
    choice = mp.autoshard(model, model, x, **options)
    if share < 1:
        choice = mp.autoshard(model, model, x, memory=share * choice.peak_bytes, combine="mean", **options)
    step = training_step(model, choice.loss_fn, choice.shard_over, mp.optim.SGD)
    close(np.float32([step(*choice.shard(x)).item() for _ in range(3)]), expected, 1e-5)
    assert is_expected(choice) or mp.world_size() == 1
    assert len(set(session().world.share((str(choice), choice.script), "the choice"))) == 1


def test_the_search_draws_no_random_numbers_and_leaves_statistics_alone():
    def losses(is_automatic):
        mp.random.seed(0)
        layers = mp.nn.Conv2d(2, 3, 3, padding=1), mp.nn.BatchNorm2d(3), mp.nn.Dropout(0.3), mp.nn.Conv2d(3, 2, 1)
        model, shard_over = mp.nn.Sequential(*layers), None
        batch = distinct(1, 2, 19, 17, dtype=np.float32), np.float32([0.5])

        def loss_fn(x, scale):
            return mp.mse_loss(model(x), x) * scale.sum()

        if is_automatic:
            choice = mp.autoshard(model, loss_fn, *batch, machine=MACHINE, combine="mean")
            assert mp.world_size() == 1 or any(isinstance(p, mp.Shard) for p in choice.placements)
            batch, shard_over = choice.shard(*batch), choice.shard_over
        step = training_step(model, loss_fn, shard_over, mp.optim.SGD)
        return [*(step(*batch).item() for _ in range(3)), *layers[1].running_var.numpy()]

    close(losses(True), losses(False), 1e-5)


def test_a_job_that_chooses_otherwise_goes_on_from_the_checkpoint(tmp_path):
    path, x = session().world.share(tmp_path, "a folder")[0] / "run", distinct(5, 7, dtype=np.float32)

    def start(seed, rows):
        mp.random.seed(seed)
        model = Residual(7, 67)
        choice = mp.autoshard(model, model, np.zeros((rows, 7), np.float32), machine=MACHINE)
        optimizer = mp.optim.AdamW(model.parameters(), 1e-2, shard_over=choice.shard_over)

        def step():
            (loss := model(*choice.shard(x))).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return {"model": model, "optimizer": optimizer}, step

    (state, step), (other, resumed) = start(0, 1), start(1, 8192)
    step()
    mp.save(path, state)
    mp.load(path, other)
    assert cuts(state["model"]) != cuts(other["model"]) or mp.world_size() == 1
    close([resumed(), resumed()], [step(), step()], 1e-5)
