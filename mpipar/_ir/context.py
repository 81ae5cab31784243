"""The engine and the settings under which a thread calls primitives."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mpipar._base.dtypes import get_default_dtype
from mpipar._machine.cost import NOMINAL, CostModel
from mpipar._sharding.grid import Grid
from mpipar._sharding.network import Network


class Scope(NamedTuple):
    """The micro-batch that a node belongs to, which is all that a schedule knows about it."""

    call: int
    """A serial number taken when `microbatch` was called."""
    piece: int
    pieces: int
    schedule: str
    phase: str = "forward"
    """`forward`, `backward` for gradients of activations, or `weights` for those of parameters."""


class Origin(NamedTuple):
    """Where a node comes from. Only `scope` and `salt` affect a plan; the rest is for people."""

    where: str = ""
    """The user's file and line."""
    why: str = ""
    """What a reshard is for."""
    scope: Scope | None = None
    salt: int = 0
    """Equal calls under different salts are not merged, so that a recomputation is really done again."""
    operator: str | None = None
    """The public operator, if the engine asked for it."""


class Engine:
    """The world that primitives are called in, and what a call does there: compute now, or record."""

    records = False
    """Whether results are nodes without data."""
    names_operators = False
    """Whether public operators note their name in `now.operator`."""
    ignores_layouts = False
    """Whether every result is taken to be whole, as in the example that `vmap` traces."""
    differentiated = False
    """Whether `backward` has been called under it."""
    invents_data = False
    """Whether a tensor without data gives `invent_whole` and `invent_block` where it would raise."""
    checkpoints: dict[str, Any] | None = None
    """If given, `save` writes no file, and keeps its JSON values here for `load`, by absolute path."""
    grid: Grid
    """All the ranks."""
    rank: int
    threads = 1
    """How many each rank computes with."""
    network = Network()
    """Of a root: where its ranks are."""
    machine: CostModel = NOMINAL
    """Of a root: the rates at which its plans are simulated."""

    @property
    def root(self) -> "Engine":
        """The engine outside all traces: the real world, or a dry run."""
        return self

    def apply(self, primitive: Any, operands: Any, params: Any, hint: Any) -> Any:
        """Choose the layouts of a call, reshard its operands, and `run` it."""
        raise NotImplementedError

    def run(self, op: Any, operands: Any, results: Any, why: str) -> None:
        """Give `results` their values, from operands that have the types that `op` needs."""
        raise NotImplementedError

    def adopt(self, holder: Any) -> Any:
        """The value to use for a tensor whose own cannot be an operand here."""
        raise NotImplementedError

    def read_scalar(self, value: Any) -> Any:
        """The number in a scalar that this rank holds. Only an engine that does not record has it."""
        raise NotImplementedError

    def call_jitted(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a jitted function without compiling it. Every engine is asked to but the ordinary eager one."""
        return jitted._inline(args, kwargs)

    def invent_whole(self, tensor: Any, dst: int | None) -> Any:
        """What `tensor.numpy(dst)` gives, if the engine `invents_data`."""
        raise NotImplementedError

    def invent_block(self, tensor: Any) -> Any:
        """What `tensor.local` gives, if the engine `invents_data`."""
        raise NotImplementedError

    def touch(self, holder: Any, attribute: str) -> None:
        """Told before an attribute that a plan may depend on is read or written."""

    def assigning(self, holder: Any) -> None:
        """Told before a tensor's value is replaced."""


class Context(threading.local):
    """Each thread has its own settings, which start as these defaults."""

    engine: Engine
    transcript: Any = None
    """Collects the one-process graph while tracing. It is None inside the partitioner."""
    taping = True
    """Whether calls on tracked values are recorded for differentiation."""
    autocast: Any = None
    """The dtype to which operators round the operands of their products."""
    recomputing: int | None = None
    """Inside `recompute`, a serial number taken on entry. All calls are then recorded, to be done again."""
    defers = False
    """Whether cotangents of weights are being made, whose sums stay pending even where that enlarges them."""
    scope: Scope | None = None
    stage: Grid | None = None
    """The ranks of the pipeline stage that is running."""
    where: str | None = None
    """The line to blame instead of the caller's: in the backward pass, that of the forward call."""
    bucket: int | None = None
    """Reshards made under one serial number are independent of each other, and may travel together."""
    optimizer_state: Any = None
    """Inside an optimizer's update, the dict of the tensors that `+=` and its kin write to."""
    warns = True
    """Whether the layouts are those that will be used, so that waste is worth a warning."""
    differentiates = False
    """Whether `grad` or one of its kin is calling the user's function."""
    linearizes = False
    """Whether a backward pass is made only to be transposed, so that its values do not matter."""
    salt = 0
    operator: str | None = None
    forward: Any = None
    """In the backward pass, the node whose gradient is being made."""


now = Context()


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change fields of `now` for the length of a block."""
    before = {name: getattr(now, name) for name in values}
    vars(now).update(values)
    try:
        yield
    finally:
        vars(now).update(before)


def call_mode() -> tuple[Any, ...]:
    """The settings that a trace is valid for."""
    return now.taping, now.stage, now.autocast, get_default_dtype()


def home_grid() -> Grid:
    """Where a tensor lives that nobody has placed."""
    return now.stage or now.engine.grid
