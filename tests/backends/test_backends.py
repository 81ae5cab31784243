"""The back-end interface: whole training runs on a strict back end, and what adding a kernel takes."""

import json

import numpy as np
import pytest
from jobs import HELPERS, run_script
from oracles import check_operator, close, distinct

import mpipar as mp
from mpipar._backends.c.backend import CBackend
from mpipar._backends.c.launch import KernelPattern, Launch
from mpipar._backends.numpy.backend import NumpyBackend
from mpipar._backends.selection import selected
from mpipar._primitives import elementwise as e

TRAINING = """
    import json, os
    from mpipar._backends.selection import selected
    from strict_backend import StrictBackend

    if os.environ["BACKEND"] == "strict":
        selected.backend = StrictBackend()
    mesh = mp.make_mesh(dp=-1, tp=2 - mp.world_size() % 2)
    model = mp.models.GPT(11, 4, 8, 2, 2, 0.1, mesh)
    optimizer = mp.optim.AdamW(model.parameters(), 0.02, shard_over="dp")
    rows = mp.shard_tensor(np.arange(25).reshape(5, 5) * 7 % 11, mesh, {"dp": mp.Shard(0)})
    loss_of = mp.microbatch(lambda rows: mp.cross_entropy(model(rows[:, :-1]), rows[:, 1:]), 2, combine="mean")

    def step(rows):
        (loss := loss_of(rows)).backward()
        mp.optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    compiled, state = mp.jit(step), {"model": model, "optimizer": optimizer}
    found = [run(rows).item() for run in (step, compiled, compiled)]
    held = model.parameters()[0].detach()
    before = held.numpy()
    mp.save("state.safetensors", state)
    found += [run(rows).item() for run in (compiled, step, compiled)]
    assert np.array_equal(held.numpy(), before)
    mp.load("state.safetensors", state)
    found.append(compiled(rows).item())
    halve = lambda x: mp.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)
    decay = mp.grad(lambda x: mp.scan(lambda h, row: (mp.sin(h + row), h), x[0], x)[1].sum())
    found.append(mp.jit(lambda x: (halve(x) * decay(x)).sum())(rows * 0.3).item())
    assert isinstance(held.local, np.ndarray) and getattr(selected.backend, "copies", 1)
    mp.print(json.dumps(found))
"""


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.slow
def test_training_on_a_back_end_whose_memory_is_opaque(ranks, tmp_path):
    jobs = [run_script(ranks, tmp_path, TRAINING, BACKEND=name, PYTHONPATH=HELPERS) for name in ("c", "strict")]
    assert not any(job.returncode for job in jobs), [job.stderr for job in jobs]
    usual, strict = (json.loads(job.stdout) for job in jobs)
    np.testing.assert_allclose(strict, usual, rtol=1e-4)
    assert strict[6] == strict[3] > strict[5]


@pytest.mark.mpi
def test_the_numpy_back_end_runs_plans_without_fusing(monkeypatch):
    monkeypatch.setattr(selected, "backend", NumpyBackend())
    check_operator(lambda x, w: mp.tanh(x @ w) + 1, lambda x, w: np.tanh(x @ w) + 1, distinct(5, 3), distinct(3, 2))
    assert [kernel.source for kernel in mp.jit(lambda x: mp.tanh(x) + 1).plan(np.ones(2)).kernels] == [None, None]


class Hyperbolic(KernelPattern):
    """`exp(-x)` of a contiguous float64 block, written in a way that shows which kernel ran."""

    def match(self, node, uses):
        inner = node.inputs[0].node if node.op.primitive is e.exp else None
        return [inner, node] if inner and inner.op.primitive is e.negative and uses[node.inputs[0]] == 1 else None

    def memory_orders(self, nodes, inputs, outputs):
        return {0: tuple(range(len(inputs[0].shape)))}

    def lower(self, call, rank, threads):
        body = "for (i64 j = 0; j < n[0]; j++) ((double *)p[2])[j] = 100 + __builtin_exp(-((double *)p[1])[j]);"
        return Launch(body, call.inputs + call.outputs, [call.outputs[0].size])


@pytest.mark.mpi
def test_a_kernel_pattern_needs_only_its_back_end(monkeypatch):
    monkeypatch.setattr(CBackend, "patterns", (Hyperbolic(), *CBackend.patterns))
    array = distinct(5, 3)
    x = mp.shard_tensor(array, mp.make_mesh(x=-1), [mp.Shard(0)])
    close(mp.jit(lambda x: 2 * mp.exp(-(x + 1).T) + mp.exp(x.T))(x), (2 * (100 + np.exp(-array - 1)) + np.exp(array)).T)
