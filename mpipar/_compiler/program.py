"""One rank's program: calls on views of buffers."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpipar._compiler.schedule import Event
from mpipar._compiler.steps import Step
from mpipar._sharding.layout import Shape, TensorType, row_major
from mpipar._sharding.messages import Bucket
from mpipar._sharding.network import Network

ALIGNMENT = 64
ARENA = 0
"""The slot of the memory that all temporaries share. Inputs, constants and large results each have a later one."""


@dataclass(eq=False)
class Buffer:
    """A run of memory: `offset` bytes into the array in `slot`."""

    nbytes: int
    slot: int | None = None
    offset: int = 0


class View(NamedTuple):
    """An array in a buffer. The offset and strides count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def broadcast_strides(self, ndim: int) -> Shape:
        """The strides with which it is read in a loop of `ndim` dims."""
        return (0,) * (ndim - len(self.shape)) + tuple(step * (n != 1) for n, step in zip(self.shape, self.strides))


def new_view(shape: Shape, dtype: np.dtype, order: Shape | None = None) -> View:
    """A view of a new buffer, whose dims lie in memory in `order`, outermost first."""
    order = order or tuple(range(len(shape)))
    steps = row_major(tuple(shape[dim] for dim in order))
    strides = tuple(steps[order.index(dim)] for dim in range(len(shape)))
    return View(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, strides)


@dataclass(eq=False)
class Call:
    """One thing that this rank does."""

    kind: str
    """`run` a step that computes, `start` or `wait` for one that communicates, or `copy`, `zero` or `pack` for one."""
    step: Step
    inputs: list[View]
    outputs: list[View]
    scratch: Buffer | None = None
    bucket: Bucket | None = None
    overwritable: Container[int] = ()
    """The positions of the inputs whose memory an output may take, if both have the same view."""
    bodies: Sequence["Program"] = ()
    """What control flow runs."""
    reader: "Call | None" = None
    """Of a `pack`: the first call whose kernel reads the result, as its scratch, in place of the packed input."""

    @property
    def name(self) -> str:
        """What plans and profiles call it."""
        return self.kind if self.kind in ("copy", "zero", "pack") else self.step.name

    def buffers(self) -> list[Buffer]:
        """All the memory that it uses."""
        return [view.buffer for view in self.inputs + self.outputs] + ([self.scratch] if self.scratch else [])


class Commit(NamedTuple):
    """Where a program has passed all that may fail, on any rank, and starts to write over state."""

    checked: int = 0
    """The number of calls up to the last step that may fail, on any rank."""
    at: int = 0
    """The number of calls before the commit."""
    is_voted_on: bool = False
    """Whether a call could fail on only some ranks, so that they must ask each other."""


@dataclass(eq=False)
class Program:
    """What one rank does for one call of a compiled function."""

    rank: int
    world_size: int
    network: Network
    events: list[Event]
    """The one order, for all ranks."""
    input_types: list[TensorType]
    donated: dict[int, int]
    """By output, the input whose memory it is written to."""
    calls: list[Call] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    constants: list[tuple[View, np.ndarray]] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    commit: Commit = Commit()
    prologue: int = 0
    """Of a loop's body: how many of the first calls run only before the first turn."""
    carried_in_place: set[int] = field(default_factory=set)
    """Of a loop's body: the carries whose input and output may be the same memory."""
    slots: int = 0
    arena_bytes: int = 0

    @property
    def held_bytes(self) -> int:
        """The arena, the inputs and state, and the results."""
        outside = {view.buffer.slot: view.buffer.nbytes for view in self.inputs + self.outputs if view.buffer.slot}
        return self._own_bytes() + sum(outside.values())

    def all_calls(self) -> Iterator[Call]:
        """Its calls, each followed by those of the bodies that it runs."""
        for call in self.calls:
            yield call
            for body in call.bodies:
                yield from body.all_calls()

    def _own_bytes(self) -> int:
        bodies = [body._own_bytes() for call in self.calls for body in call.bodies]
        return self.arena_bytes + sum(view.buffer.nbytes for view, _ in self.constants) + max(bodies, default=0)


def aligned(nbytes: int) -> int:
    """A size, rounded up to whole cache lines."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
