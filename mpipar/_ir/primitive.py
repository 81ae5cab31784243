"""The record that declares a primitive, and a primitive's call on operands of known types."""

import enum
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import text_digest
from mpipar._base.interned import Interned
from mpipar._ir.context import now
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Shape, TensorType
from mpipar._sharding.leg import LOCAL, Leg
from mpipar._sharding.rule import Rule

Params = tuple[tuple[str, Any], ...]
PRIMITIVES: dict[str, "Primitive"] = {}

ZEROS: Any = object()
"""What `Primitive.view` gives where this rank's block of the result is all zeros."""


class Kind(enum.Enum):
    """All that the compiler knows about what a primitive computes."""

    ELEMENTWISE = enum.auto()
    """Each element comes from the same element of each operand, with broadcasting."""
    REDUCTION = enum.auto()
    """Reduces the dims in `params["axes"]`, which stay with size 1."""
    CONTRACTION = enum.auto()
    """Sums products of its operands' elements."""
    PERMUTATION = enum.auto()
    """Has its operand's dims in the order `params["axes"]`."""
    RESHAPE = enum.auto()
    """Has its operand's elements in the same row-major order."""
    ASSEMBLY = enum.auto()
    """Is zeros, with the `params["pieces"]` of its operands. A back end's fused loops must be able to read those."""
    IDENTITY = enum.auto()
    """Each result is the operand at the same position. Further operands are only there for the gradient."""
    CONTROL = enum.auto()
    """Runs the graphs in `params["bodies"]`, on all the ranks of `params["grid"]`."""
    CALLBACK = enum.auto()
    """Runs the user's Python, which may do something else on each rank."""
    OTHER = enum.auto()


class Block(NamedTuple):
    """One rank's share of a call."""

    shape: Shape
    """Of the first result's block."""
    start: Shape
    """Where that block begins in the global result."""
    operand_starts: tuple[Shape, ...]
    op: "Op"
    rank: int


@dataclass(frozen=True, eq=False)
class Primitive:
    """Everything about one primitive. Calling it applies it to Values; Python numbers become constants."""

    name: str
    rule: Callable[..., Rule] | None
    """`(*operand types, **params)`: the results' shapes and dtypes, the sharding rule and the linear operands.

    None if the caller fixes all layouts, and hands the Op straight to `emit`.
    """
    evaluate: Callable[..., Any] | None
    """`(block, *arrays, **params)`: the result's block, computed with NumPy. None for control flow."""
    gradient: Callable[..., Any] | None
    """`(index, cotangent, result, *operands, **params)`: one operand's cotangent, in primitives.

    With several results it is `(cotangents, results, operands, **params)`, and gives the cotangents of all operands.
    The first two are dicts by index, of the results that the backward pass has reached.
    """
    kind: Kind = Kind.OTHER
    expression: Callable[["Op"], str | None] | None = None
    """For an element-wise primitive: one element in terms of `{0}`, `{1}`, ..., for back ends that generate loops."""
    view: Callable[..., Any] | None = None
    """`(block, shape, strides, **params)`: the result as an offset and strides into its operand, if it can be."""
    simplify: Callable[..., Any] | None = None
    """`(op, *operands)`: an existing value that equals the result, if there is one."""
    function: Callable[..., Any] | None = None
    """`evaluate` without its block, for a primitive that needs neither that nor parameters. It is quicker to call."""
    fill: Callable[..., None] | None = None
    """`(block, result, *arrays, **params)`: `evaluate` into a plan's own memory, which may be its first operand's."""
    prune: Callable[["Op", Container[int]], tuple["Op", list[int]]] | None = None
    """`(op, the indices of the results that are used)`: an Op with fewer results, and the indices that it keeps."""
    flops: Callable[["Op"], int] | None = None
    """The arithmetic of the largest block, where that matters beside the memory traffic."""
    arithmetic: str = "flops"
    """The amount of a `Workload` that those count towards, which says at what rate they go."""
    operations: int = 1
    """What one element costs in a fused loop, in additions."""
    is_expensive_to_recompute: bool = False
    """Whether an element costs more to compute than to load."""
    may_fail: bool = False
    """Whether it raises for some values. A plan runs it before any write, even if nothing uses it."""
    takes_complex: bool = True
    """Whether its operands may be complex. Their cotangents then follow PyTorch: conjugate derivatives multiply."""
    has_several_results: bool = False
    """Whether a call, and `evaluate`, give a tuple."""

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __call__(self, *operands: Any, hint: Any = None, **params: Any) -> Any:
        """Apply the primitive. Where the operands leave a choice, the result is cut as `hint`, a Layout or a Value."""
        return now.engine.apply(self, operands, tuple(params.items()), hint)


class Op(metaclass=Interned):
    """A primitive with its parameters, and the types of its operands and results."""

    def __init__(
        self, primitive: Primitive, params: Params, operands: tuple[TensorType, ...], *types: TensorType
    ) -> None:
        self.primitive, self.name, self.kind, self.params = primitive, primitive.name, primitive.kind, dict(params)
        self.operands, self.types, self.type = operands, types, types[0]
        self.grid: Grid = self.params["grid"] if self.kind is Kind.CONTROL else self.type.layout.grid
        """The ranks that run it."""
        self.bodies: tuple[Any, ...] = self.params["bodies"] if self.kind is Kind.CONTROL else ()
        self.may_fail = primitive.may_fail or any(body.may_fail for body in self.bodies)
        self.leg: Leg | None = self.params.get("leg")
        self.communicates = self.leg is not None and self.leg.kind != LOCAL
        self.is_identity = self.kind is Kind.IDENTITY
        self.is_view = primitive.view is not None and not self.communicates
        self.differentiable = primitive.gradient is not None and any(t.dtype in dtypes.INEXACT for t in types)
        self.has_half_operands = any(t.dtype in dtypes.HALVES for t in operands)
        plain = [(key, _canonical(value)) for key, value in params if not callable(value)]
        self.digest = hash((text_digest(f"{primitive.name}{plain}"), *(t.digest for t in types + operands)))
        self._blocks: dict[int, Block | None] = {}

    def block(self, rank: int) -> Block | None:
        """What `rank` computes, or None if it is outside the result's grid."""
        if rank not in self._blocks:
            self._blocks[rank] = self._block(rank)
        return self._blocks[rank]

    def _block(self, rank: int) -> Block | None:
        box, starts = self.type.box(rank), tuple((t.box(rank) or ((),))[0] for t in self.operands)
        return box and Block(box.shape, box.start, starts, self, rank)


def _canonical(param: Any) -> Any:
    """Equal parameters share one Op, and which spelling it keeps may differ between ranks. Its digest must not."""
    if isinstance(param, range):
        return [len(param), *param[:2]]
    if isinstance(param, tuple):
        return [_canonical(item) for item in param]
    return float(param) if isinstance(param, int | float | np.number | np.bool_) else getattr(param, "digest", param)
