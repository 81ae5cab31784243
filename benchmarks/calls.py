"""Microseconds for eager calls on two ranks and for the GELU gradient: `calls.py mpipar` or `calls.py torch`."""

import json
import statistics
import sys
import time
from types import SimpleNamespace

import numpy as np


def with_mpipar() -> SimpleNamespace:
    import mpipar as mp

    mesh, gradient = mp.make_mesh(x=2), mp.jit(lambda x, g: mp.vjp(mp.gelu, x)[1](g))
    return SimpleNamespace(
        kinds=mp,
        rank=mp.rank(),
        barrier=mp.barrier,
        plain=mp.tensor,
        make=lambda block, placement, shape: mp.from_local(block, mesh, [placement], shape),
        move=lambda x, placement: mp.reshard(x, mesh, [placement]).local,
        gelu_gradient=gradient,
    )


def with_torch() -> SimpleNamespace:
    import torch
    from torch.distributed import tensor

    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    return SimpleNamespace(
        kinds=tensor,
        rank=mesh.get_rank(),
        barrier=torch.distributed.barrier,
        plain=torch.tensor,
        make=lambda block, placement, shape: tensor.DTensor.from_local(torch.tensor(block), mesh, [placement]),
        move=lambda x, placement: x.redistribute(mesh, [placement]).to_local(),
        gelu_gradient=lambda x, g: torch.ops.aten.gelu_backward(g, x, approximate="tanh"),
    )


system = with_mpipar() if sys.argv[1] == "mpipar" else with_torch()


def median(call, make, repeats: int) -> float:
    """Each call gets a new operand, so that no remembered result can stand in for its work."""
    times = []
    for _ in range(repeats):
        operand = make()
        system.barrier()
        before = time.perf_counter()
        call(operand)
        times.append(time.perf_counter() - before)
    return 1e6 * statistics.median(times)


rows, columns, whole, pending = (
    system.kinds.Shard(0),
    system.kinds.Shard(1),
    system.kinds.Replicate(),
    system.kinds.Partial(),
)
moves = {
    "all-gather": (rows, whole),
    "all-to-all": (rows, columns),
    "all-reduce": (pending, whole),
    "reduce-scatter": (pending, rows),
}
found = {}
for label, side, repeats in ("4 KiB", 32, 300), ("16 MiB", 2048, 15):
    for name, (source, target) in moves.items():
        block = np.ones((side // 2 if source is rows else side, side), np.float32)
        found[f"{name}, {label}"] = median(
            lambda x, target=target: system.move(x, target),
            lambda block=block, source=source, side=side: system.make(block, source, (side, side)),
            repeats,
        )
small = system.make(np.ones((16, 32), np.float32), rows, (32, 32))
found["add, 4 KiB"] = median(lambda x: [x + x for _ in range(50)], lambda: small, 40) / 50
x, g = map(system.plain, np.random.default_rng(0).standard_normal((2, 1_000_000), np.float32))
found["GELU gradient, a million floats"] = median(lambda x: system.gelu_gradient(x, g), lambda: x, 60)
if not system.rank:
    print(json.dumps(found))
