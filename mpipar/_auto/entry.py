"""`autoshard`."""

import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from mpipar._auto.blocks import set_recomputed
from mpipar._auto.candidates import Candidate
from mpipar._auto.choice import Choice
from mpipar._auto.loss import Batch
from mpipar._auto.machine import Machine
from mpipar._auto.problem import Problem
from mpipar._auto.scoring import Scorer
from mpipar._auto.search import Search
from mpipar._base.digest import text_digest
from mpipar._base.errors import ArgumentError, TraceError
from mpipar._ir.context import now, setting
from mpipar._machine.cost import CostModel, checked
from mpipar._machine.networks import network_on
from mpipar._report.text import byte_size
from mpipar._runtime.consensus import agree
from mpipar._tensor.state import relayout
from mpipar.nn._module import Module, as_module
from mpipar.optim._algorithms import AdamW
from mpipar.optim._optimizer import Optimizer

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i?)(B?)|B?)\s*", re.IGNORECASE)


def autoshard(
    model: Module,
    loss_fn: Callable[..., Any],
    *batch: Any,
    memory: int | str | None = None,
    machine: Machine | None = None,
    combine: str | None = None,
    optimizer: Callable[..., Optimizer] = AdamW,
    clips: bool = False,
    keep: bool = True,
) -> Choice:
    """Choose the mesh and the layouts for a training step, and lay the model out in place. All ranks must call it.

    Args:
        model: Any Module. Tensors that have been laid out stay so. Its blocks may be made to recompute.
        loss_fn: Computes the loss of a batch. It is only traced. Of several results, or a tensor, the sum is
            differentiated. If none has a gradient, as under `no_grad`, only the forward pass is planned.
        batch: The arguments of `loss_fn`. Of arrays and tensors, only the shapes and dtypes count.
        memory: The most that a rank's plan may take: bytes, or a size such as `"2GiB"`. By default the machine's.
        machine: By default that of the `dry_run`, or else `Machine.measure()`.
        combine: `"mean"` or `"sum"` says that the loss is that over the rows of the batch, so that micro-batches may
            be tried. The step must then call `choice.loss_fn`.
        optimizer: Makes the step's optimizer from parameters and `shard_over=`.
        clips: Whether the step calls `clip_grad_norm`, which keeps all gradients until its end.
        keep: With False, only pipeline stages stay as they are, as suits a model that was cut just to be loaded.

    Raises:
        ArgumentError: Nothing fits the memory. The message has the least that does, and the model is unchanged.
    """
    model, engine = as_module(model, "autoshard"), now.engine
    if engine.root is not engine:
        raise TraceError("autoshard cannot be called under jit; call it before the first step")
    if not callable(loss_fn):
        raise ArgumentError(
            f"write autoshard(model, loss_fn, *batch), with a function and not {type(loss_fn).__name__}"
        )
    if combine not in (None, "mean", "sum"):
        raise ArgumentError(f"combine must be 'mean', 'sum' or None, not {combine!r}")
    given, ranks = _bytes(memory), engine.grid.size
    network = network_on(checked(machine), engine.network, ranks)
    rates: CostModel = machine or (engine.machine if engine.records else Machine.measure())
    bound = given or rates.memory_bytes or math.inf
    scorer = Scorer(ranks, network, rates, optimizer, clips)
    with setting(warns=False):
        problem = Problem(model, loss_fn, Batch(batch), combine, keep, network.hosts_of(np.arange(ranks)), scorer)
        settings = repr((bound, rates, combine, bool(clips), list(problem.tensors), problem.space.pinned))
        cure = "every rank must give it the same model, loss, shapes and settings"
        agree(hash((problem.digest, text_digest(settings))), "the arguments of autoshard", cure)
        search = Search(problem, bound)
        if (chosen := search.fastest()) is None:
            raise _too_little(search.peak_bytes(search.leanest()), bound, memory is None, combine)
    choice = Choice(problem, search, chosen, combine, bound)
    _lay_out(problem, chosen)
    return choice


def _lay_out(problem: Problem, chosen: Candidate) -> None:
    for tensor, layout, is_pinned in zip(problem.tensors.values(), problem.space.layouts(chosen), problem.space.pinned):
        if not is_pinned:
            relayout(tensor, layout)
            tensor._automatic_layout = layout
    set_recomputed(problem.blocks, chosen.recomputed)


def _bytes(memory: object) -> int | None:
    """A size. As in Slurm, `2G` is `2GiB`; `2GB` is decimal."""
    if memory is None:
        return None
    count = float(memory) if isinstance(memory, Real) and not isinstance(memory, bool) else 0
    if isinstance(memory, str) and (found := _SIZE.fullmatch(memory)):
        number, prefix, binary, unit = found.groups()
        count = float(number) * (1000 if unit and not binary else 1024) ** " KMGT".index((prefix or " ").upper())
    if not 1 <= count < math.inf:
        raise ArgumentError(f"memory must be a number of bytes or a size such as '2GiB' or '500MB', not {memory!r}")
    return int(count)


def _too_little(least: float, bound: float, is_machines: bool, combine: str | None) -> ArgumentError:
    unit = 1024 ** min(int(math.log(least, 1024)), 4)
    enough = byte_size(math.ceil(10 * (least + 1) / unit) / 10 * unit + (unit == 1)).replace(" ", "")
    cures = "use more ranks or a smaller batch" + ", or allow micro-batches with combine=" * (combine is None)
    return ArgumentError(
        f"no layout fits {byte_size(bound)} on a rank{', which is what the machine has' * is_machines}; the least that "
        f"does is {enough}. Pass memory='{enough}', {cures}"
    )
