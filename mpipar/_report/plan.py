"""The public face of a compiled program."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mpipar._backends.selection import selected
from mpipar._base.errors import ArgumentError
from mpipar._compiler.compile import Compilation
from mpipar._compiler.simulate import Simulation, Work, simulate
from mpipar._machine.cost import NOMINAL, CostModel, checked
from mpipar._machine.networks import network_on
from mpipar._report.overview import Overview
from mpipar._report.page import page
from mpipar._report.text import byte_size
from mpipar._sharding.collective import Collective, describe


@dataclass(frozen=True)
class Kernel:
    """One computation of a plan: a fused loop, a matrix product, a copy or another primitive."""

    name: str
    where: str
    source: str | None = field(repr=False)
    """The generated C, or None if a fixed kernel or NumPy does the work."""


class Plan:
    """What one rank does in one call of a jitted function. `str(plan)` lists it in order."""

    def __init__(self, compilation: Compilation, rank: int, machine: CostModel = NOMINAL) -> None:
        self._compilation, self._program = compilation, compilation.program(rank)
        self._backend, self._machine = selected.backend, machine
        self.rank, self.world_size = rank, compilation.world_size

    @cached_property
    def collectives(self) -> list[Collective]:
        """The collectives in which this rank has a part, in order. Those of a loop's body are listed once."""
        steps = (call.step for call in self._program.all_calls() if call.kind == "start")
        return [describe(step.legs, self.rank, self._program.network, *step.origin[:2]) for step in steps]

    @cached_property
    def kernels(self) -> list[Kernel]:
        """What this rank computes, in order."""
        calls = [call for call in self._program.all_calls() if call.bucket is None and not call.bodies]
        sources = (self._backend.source(call, self.rank, f"k{index}") for index, call in enumerate(calls))
        return [Kernel(call.name, call.step.origin.where, source) for call, source in zip(calls, sources)]

    @cached_property
    def peak_bytes(self) -> int:
        """The most memory that this rank takes in the call: inputs, state, temporaries, results and scratch."""
        return self._compilation.peak_bytes(self._program)

    def for_rank(self, rank: int) -> "Plan":
        """The same call as another rank sees it."""
        if not isinstance(rank, int) or not 0 <= rank < self.world_size:
            raise ArgumentError(f"the plan has ranks 0 to {self.world_size - 1}, not {rank!r}")
        return Plan(self._compilation, rank, self._machine)

    def simulate(
        self, cost: Callable[[Work], float] | CostModel | None = None, machine: CostModel | None = None
    ) -> Simulation:
        """Play the schedule out on all ranks, without MPI or data.

        Args:
            cost: Gives the time of a step from its `name`, `communicates`, `phase`, `micro_batch`, `flops` and
                `seconds` on the machine. Transfers then slow neither each other nor the computing.
            machine: An `mp.Machine`, which may also stand first. By default it is that of the `dry_run`, or else the
                one that had been measured when the plan was traced, or else `Machine()`.

        Returns:
            The `duration` and, in `ranks`, each rank's `spans`, `busy` time, `idle_share`, `peak_bytes` and
            `activation_bytes`.
        """
        if isinstance(cost, CostModel):
            cost, machine = None, cost
        network = network_on(checked(machine), self._compilation.network, self.world_size)
        return simulate(self._compilation, machine or self._machine, network, cost)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page: the schedule, meshes, blocks, memory and collectives of all ranks.

        It communicates nothing, and every rank writes the same page, so one rank is enough.
        """
        text = page(self._overview, self._program.input_types)
        try:
            Path(path).write_text(text, "utf-8", "replace")
        except (OSError, TypeError) as error:
            problem = getattr(error, "strerror", error)
            raise ArgumentError(f"cannot write the plan to {path}: {problem}; give a path such as plan.html") from None

    @cached_property
    def _overview(self) -> Overview:
        return Overview(self._compilation, self._machine)

    def __repr__(self) -> str:
        return f"<Plan for {self._headline()}>"

    def __str__(self) -> str:
        return "\n".join([f"Plan for {self._headline()}", *self._lines()])

    def _headline(self) -> str:
        kernels = sum(call.bucket is None and not call.bodies for call in self._program.all_calls())
        received = byte_size(sum(entry.bytes_received for entry in self.collectives))
        return (
            f"rank {self.rank} of {self.world_size}: {kernels} kernels, {len(self.collectives)} collectives "
            f"({received} received), {byte_size(self.peak_bytes)} at the peak"
        )

    def _lines(self) -> Iterator[str]:
        entries = iter(self.collectives)
        started: dict[object, int] = {}
        for number, call in enumerate(self._program.all_calls(), 1):
            step, scope = call.step, call.step.scope
            if call.kind == "start":
                started[step] = number
                entry = next(entries)
                stages = ", then ".join(map(str, entry.stages)) or "nothing for this rank"
                text = f"start {entry.what}, {byte_size(entry.bytes_received)} in, by {stages}: {entry.why}"
            elif call.kind == "wait":
                text = f"wait  for {started[step]}"
            elif call.kind != "run":
                text = f"{call.kind}  {list((call.inputs or call.outputs)[0].shape)}"
            elif call.bodies:
                inside = sum(1 for body in call.bodies for _ in body.all_calls())
                text = f"{step.name:5} over the next {inside} lines -> {', '.join(str(x.type) for x in step.outputs)}"
            else:
                text = f"run   {call.name} -> {', '.join(str(node.type) for node in step.outputs)}"
            piece = f"{scope.phase[0].upper()}{scope.piece}" if scope else ""
            yield f"{number:5} {piece:4}{text}  # {os.path.basename(step.origin.where)}"
