"""Times a few small plans on all ranks at once, and finds the rates at which the cost model predicts those times."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._machine.cost import NOMINAL, Workload, unit_seconds
from mpipar._ops.activations import gelu
from mpipar._ops.attention import attention
from mpipar._ops.convolution import conv2d
from mpipar._ops.pointwise import tanh
from mpipar._ops.products import matmul
from mpipar._runtime.consensus import from_all_ranks
from mpipar._sharding.placements import Partial, Shard
from mpipar._tensor.creation import full
from mpipar._tensor.distribute import from_local, reshard
from mpipar._tensor.mesh import ProcessMesh
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor
from mpipar._tensor.world import barrier
from mpipar._transforms.gradients import vjp
from mpipar._transforms.jit import jit
from mpipar.nn._module import Parameter
from mpipar.optim._algorithms import AdamW

Probe = Callable[[], Any]
_ROUNDS = 9
_PRIOR_WEIGHT = 0.05
"""How firmly a rate keeps to its nominal value, beside a probe's time. Both count by their logarithms."""


def measured_seconds() -> Workload:
    """The `unit_seconds` of this job. Probes take turns, and each counts on the slowest rank.

    A short probe that is disturbed loses far more than a whole step would, so the lower quartile of its times counts.
    """
    from scipy.optimize import least_squares

    with setting(stage=None, taping=True, autocast=None):
        probes = [jit(probe) for probe in (*_computing(), *_communicating())]
        amounts = np.array([_workload(probe) for probe in probes])
        mine = [[*map(_seconds, probes)] for _ in range(1 + _ROUNDS)][1:]
    times = np.quantile(np.max(from_all_ranks(mine, "Machine.measure"), 0), 0.25, 0)
    nominal = np.array(unit_seconds(NOMINAL))
    shares = amounts * nominal / times[:, None]
    fit = least_squares(lambda x: [*np.log(shares @ np.exp(x)), *_PRIOR_WEIGHT * x], np.zeros(len(nominal)))
    return Workload(*(np.exp(fit.x) * nominal).tolist())


def _seconds(probe: Probe) -> float:
    barrier()
    start = time.perf_counter()
    probe()
    return time.perf_counter() - start


def _workload(probe: Any) -> Workload:
    total, compilation = Workload(), probe.plan()._compilation
    for action, step in compilation.events:
        total = total.plus(step.workload(compilation.network), action != "wait")
    return total


def _updating(function: Callable[..., Tensor], *tensors: Tensor, times: int = 1) -> Probe:
    """Writes a function's result over its first argument, so that a run allocates nothing."""

    def probe() -> None:
        x = tensors[0]
        for _ in range(times):
            x = function(x, *tensors[1:])
        assign(tensors[0], x)

    return probe


def _filled(*shapes: tuple[int, ...], dtype: np.dtype = dtypes.float32) -> list[Tensor]:
    """Products with these keep the size of their numbers, which so never become denormal or infinite."""
    return [full(shape, 1 / shape[0], dtype) for shape in shapes]


def _trained(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A function with the forward and the backward pass of a layer."""

    def passes(*tensors: Tensor) -> Tensor:
        first, *others = vjp(layer, *tensors)[1](tensors[0])
        for tensor, gradient in zip(tensors[1:], others):
            assign(tensor, tensor + 1e-9 * tanh(gradient))
        return tensors[0] + 1e-9 * tanh(first)

    return passes


def _optimizing(start: Tensor, gradient: Tensor) -> Probe:
    optimizer = AdamW([weight := Parameter(start)], 1e-9)

    def probe() -> None:
        weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    return probe


def _computing() -> Iterator[Probe]:
    square, wide = ((768, 512), (512, 512)), ((32, 1024), (1024, 3072), (3072, 1024))
    yield _updating(_trained(matmul), *_filled(*square))
    yield _updating(_trained(matmul), *_filled((512, 1024), (1024, 1024)))
    yield _updating(matmul, *_filled(*square, dtype=dtypes.bfloat16), times=2)
    yield _updating(_trained(lambda x, up, down: x @ up @ down), *_filled(*wide))
    yield _updating(_trained(lambda x, up, down: gelu(x @ up) @ down), *_filled((8192, 64), (64, 256), (256, 64)))
    yield _updating(matmul, *_filled((8, 8), (8, 8)), times=64)
    yield _updating(_trained(lambda x, w: conv2d(x, w, padding=1)), *_filled((4, 48, 48, 48), (48, 48, 3, 3)))
    yield _updating(_trained(lambda q, k, v: attention(q, k, v, causal=True)), *_filled(*[(2, 8, 256, 64)] * 3))
    yield _updating(lambda x, y: 0.5 * (x + y), *_filled((1 << 23,), (1 << 23,)))
    yield _optimizing(*_filled((1 << 22,), (1 << 22,)))
    yield _updating(lambda x: x - x.mean(0) + 1, *_filled((256, 1024)), times=12)
    yield _updating(lambda x: gelu(x + 1) / 2, *_filled((1 << 19,)))


def _communicating() -> Iterator[Probe]:
    """Collectives among all ranks and, if there are several hosts, inside them."""
    engine = now.engine
    hosts = engine.network.hosts_of(np.arange(engine.grid.size))
    per_host = math.gcd(*np.unique(hosts, return_counts=True)[1].tolist())
    for size in {len(hosts), per_host} - {1}:
        mesh = ProcessMesh(np.argsort(hosts, kind="stable").reshape(-1, size), ["groups", "group"])
        for elements, times in (1 << 22, 1), (max(size, 256), 8):
            start = full((elements,), 1.0, mesh=mesh, placements={"group": Shard(0)})
            pending = from_local(np.full(elements, 1 / size, np.float32), mesh, {"group": Partial()})
            yield _updating(partial(_gathered_and_summed, mesh), start, pending, times=times)


def _gathered_and_summed(mesh: ProcessMesh, x: Tensor, pending: Tensor) -> Tensor:
    return reshard(reshard(x, mesh, {}) * pending, mesh, {"group": Shard(0)})
