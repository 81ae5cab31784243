"""The record that declares a primitive, and the one path by which every primitive is called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._base.dtypes import float16, float32
from mpipar._base.errors import DTypeError
from mpipar._base.interned import Interned
from mpipar._base.location import user_line
from mpipar._graph.context import now
from mpipar._graph.value import Value
from mpipar._sharding.grid import Grid, contains
from mpipar._sharding.layout import Layout, Shape, TensorType, replicated
from mpipar._sharding.propagate import partition
from mpipar._sharding.route import LOCAL, Leg, added_pending, route
from mpipar._sharding.rule import Rule

Params = tuple[tuple[str, Any], ...]
PRIMITIVES: dict[str, "Primitive"] = {}


class Block(NamedTuple):
    """One rank's share of a call."""

    shape: Shape
    """Of the result's block."""
    start: Shape
    """Where that block begins in the global result."""
    operand_starts: tuple[Shape, ...]
    op: "Op"
    rank: int


@dataclass(frozen=True, eq=False)
class Primitive:
    """Everything about one primitive. Calling it applies it to Values; Python numbers become constants."""

    name: str
    rule: Callable[..., Rule]
    """`(*operand types, **params)`: the result's shape and dtype, the sharding rule and the linear operands."""
    evaluate: Callable[..., Any]
    """`(block, *arrays, **params)`: the result's block, computed with NumPy."""
    gradient: Callable[..., Any] | None
    """`(index, cotangent, result, *operands, **params)`: one operand's cotangent, in primitives; or None."""
    c: Callable[[Any], str | None] | None = None
    """`(op)`: a C expression in `{0}`, `{1}`, ... for one element, if it fuses with its neighbours."""
    view: Callable[..., tuple[int, Shape] | None] | None = None
    """`(block, shape, strides, **params)`: the result as an offset and strides into its operand, if it can be."""
    joint: bool = False
    """Whether `gradient` takes no index and gives the cotangents of all the operands at once."""
    may_fail: bool = False
    """Whether evaluating it can raise for some values. A plan runs it before any write, even if nothing uses it."""

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __call__(self, *operands: Value | float, hint: Layout | None = None, **params: Any) -> Value:
        """Apply the primitive. A number takes the dtype of the last Value among the operands."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        if len(values) < len(operands):
            values = [x if isinstance(x, Value) else constant(x, values[-1].dtype) for x in operands]
        return apply(self, values, tuple(params.items()), hint)


class Op(metaclass=Interned):
    """A primitive with its parameters, on operands of given types."""

    def __init__(
        self, primitive: Primitive, params: Params, operands: tuple[TensorType, ...], type: TensorType
    ) -> None:
        self.primitive, self.params, self.operands, self.type = primitive, dict(params), operands, type
        self.leg: Leg | None = self.params.get("leg")
        self.communicates = self.leg is not None and self.leg.kind != LOCAL
        self.differentiable = primitive.gradient is not None and type.dtype.kind not in "biu"
        # A rank's part of a float16 sum can overflow where the whole does not, so such a sum is made in float32.
        inherited = {axis for t in operands for axis in t.layout.pending}
        starts_sum = type.layout.reduction == "sum" and not inherited.issuperset(type.layout.real_pending)
        self.overflows_apart = starts_sum and type.dtype == float16
        plain = [(key, _canonical(value)) for key, value in params if not callable(value) and key != "leg"]
        self.digest = hash((text_digest(f"{primitive.name}{plain}"), type.digest, *(t.digest for t in operands)))
        self._blocks: dict[int, Block | None] = {}

    def block(self, rank: int) -> Block | None:
        """What `rank` computes, or None if it is outside the result's grid."""
        if rank not in self._blocks:
            box = self.type.box(rank)
            starts = tuple((t.box(rank) or ((),))[0] for t in self.operands)
            self._blocks[rank] = box and Block(box.shape, box.start, starts, self, rank)
        return self._blocks[rank]


def _canonical(param: Any) -> Any:
    """Equal parameters share one Op, and which spelling it keeps may differ between ranks. Its digest must not."""
    if isinstance(param, range):
        return [len(param), *param[:2]]
    if isinstance(param, tuple):
        return [_canonical(item) for item in param]
    return float(param) if isinstance(param, int | float | np.number | np.bool_) else param


def constant(number: Any, dtype: np.dtype) -> Value:
    """A scalar that every rank knows. Compiled kernels get it as a literal."""
    is_plain = type(number) in (int, float)  # NumPy 1 would wrap these around, and NumPy 2 refuses them
    if is_plain and dtype.kind in "iu" and not np.iinfo(dtype).min - 1 < number < np.iinfo(dtype).max + 1:
        raise DTypeError(f"{dtype} cannot hold {number}; convert the tensor with .astype")
    with np.errstate(over="ignore"):
        data = np.array(number, dtype)
    value = Value(_scalar_type(now.engine.grid, dtype), data)
    value.is_constant = True
    value.digest = hash((int.from_bytes(data.tobytes(), "little"), dtype.itemsize))
    return value


@lru_cache(maxsize=256)
def _scalar_type(grid: Grid, dtype: np.dtype) -> TensorType:
    return TensorType((), dtype, replicated(grid, 0))


def apply(primitive: Primitive, operands: Sequence[Value], params: Params = (), hint: Layout | None = None) -> Value:
    """Partition one call, reshard the operands that need it, and run or record the call."""
    known = []
    for x in operands:
        if x.settled is not None:
            operands = [y if y.settled is None else move(y, y.type.layout.settled, "") for y in operands]
            return apply(primitive, operands, params, hint)
        known.append((x.type, x.is_weight))
    op, moves = _decide(primitive, params, tuple(known), hint, now.stage, now.defers)
    if moves:
        meets_data = not all(x.is_weight or x.is_constant for x in operands)
        operands = [
            x if x.type is t else move(x, t.layout, f"operand {index} of {primitive.name}", meets_data and t.ndim > 1)
            for index, (x, t) in enumerate(zip(operands, op.operands))
        ]
    if op.overflows_apart:
        cast = PRIMITIVES["cast"]
        wide = [cast(x, dtype=float32) if x.dtype == float16 else x for x in operands]
        return cast(apply(primitive, wide, params, hint), dtype=float16)
    out = emit(op, tuple(operands))
    if moves and out.tracked and not now.engine.records:
        for x in operands:
            if x.transient:
                x.data = None  # only the tape holds it, and the backward pass gathers it again
    return out


@lru_cache(maxsize=8192)
def _decide(
    primitive: Primitive,
    params: Params,
    operands: tuple[tuple[TensorType, bool], ...],
    hint: Layout | None,
    stage: Grid | None,
    defers: bool,
) -> tuple[Op, bool]:
    types = tuple(t for t, _ in operands)
    rule = primitive.rule(*types, **dict(params))
    chosen = partition(rule, types, [weight for _, weight in operands], hint, stage, defers)
    wanted = tuple(t if _serves(t.layout, layout) else t.laid_out(layout) for t, layout in zip(types, chosen.operands))
    return Op(primitive, params, wanted, TensorType(rule.shape, rule.dtype, chosen.result)), wanted != types


def _serves(held: Layout, wanted: Layout) -> bool:
    return held.is_replicated and wanted.is_replicated and contains(held.grid, wanted.grid)


def emit(op: Op, operands: tuple[Value, ...], why: str = "") -> Value:
    """Run or record a call whose operands have the types that it needs."""
    out, engine = Value(op.type), now.engine
    tracked = weights = data = False
    for x in operands:
        if x.tracked:
            tracked = True
        if x.is_weight:
            weights = True
        elif not x.is_constant:
            data = True
    if weights and not data:
        out.is_weight = True
    if tracked and op.differentiable and now.taping:
        out.tracked = True
    if out.tracked or engine.records or now.recomputing:
        out.op, out.inputs, out.why = op, operands, why
        out.scope, out.salt, out.where = now.scope, now.salt, now.where or user_line()
    engine.run(out, op, operands, why)
    return out


def move(value: Value, layout: Layout, why: str, for_use: bool = False, remembers: bool = True) -> Value:
    """`value` under another layout. Unless told otherwise, a pending sum `remembers` its result for later users.

    A matrix of parameters that is gathered `for_use` by one call is not kept: the backward pass gathers it again.
    """
    source = value.type.layout
    for position, op in enumerate(_reshards(value.type, layout)):
        moved = emit(op, (value,), why)
        if now.bucket is not None:
            moved.bucket = now.bucket, position
        if remembers and op.type.layout is value.type.layout.settled and value.settled is None:
            value.settled = True if moved.data is None else moved.data
        if (
            for_use
            and moved.is_weight
            and op.communicates
            and not source.pending
            and op.type.layout.grid is source.grid
        ):
            moved.transient, moved.op, moved.inputs = True, op, (value,)
        value = moved
    return value


@lru_cache(maxsize=4096)
def _reshards(source: TensorType, layout: Layout) -> tuple[Op, ...]:
    return tuple(Op(reshard, (("leg", leg),), (leg.source,), leg.target) for leg in route(source, layout))


def _own_part(block: Block, array: np.ndarray, leg: Leg) -> np.ndarray:
    if leg.keeps_blocks:
        return array
    if 0 in block.shape or _adds_nothing(block, leg):
        return np.zeros(block.shape, array.dtype)
    offsets = [new - old for new, old in zip(block.start, block.operand_starts[0])]
    return array[tuple(slice(offset, offset + size) for offset, size in zip(offsets, block.shape))].copy()


def _own_view(block: Block, shape: Shape, strides: Shape, leg: Leg) -> tuple[int, Shape] | None:
    if _adds_nothing(block, leg):
        return None
    return sum((new - old) * step for new, old, step in zip(block.start, block.operand_starts[0], strides)), strides


def _adds_nothing(block: Block, leg: Leg) -> bool:
    coordinate = leg.target.layout.grid.coordinate(block.rank) or ()
    return any(coordinate[axis] for axis in added_pending(leg.source.layout, leg.target.layout))


def unpartitioned(*types: TensorType, **params: Any) -> Rule:
    """The rule of a primitive whose caller fixes the layouts, and hands it straight to `emit`."""
    raise AssertionError("this primitive is emitted, not applied")


# `evaluate` and `view` serve the legs that are local; engines hand the others to the transport.
# The cotangent passes unchanged, and takes the operand's layout when the backward pass reaches the operand.
reshard = Primitive("reshard", unpartitioned, _own_part, lambda index, g, out, x, leg: g, view=_own_view)
