"""Expands a call that reads across a cut into local calls, and legs that carry only what each rank lacks.

There is a leg for each side and each corner of a block, from the edges that ranks give to those that they get. The rest
of a block stays where it lies. A gradient is a call of the same sort, whose legs run the other way.
"""

from collections.abc import Collection, Sequence

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.primitive import Op, Primitive
from mpipar._ir.structural import reshard
from mpipar._partition.route import route
from mpipar._primitives.movement import slice_
from mpipar._primitives.pieces import assemble
from mpipar._sharding.crossing import Copies, Halos, Piece, Regrouping, Totals
from mpipar._sharding.layout import Boxes, Shape, TensorType, all_boxes, edges, make_layout
from mpipar._sharding.leg import HALO, Leg
from mpipar._sharding.rule import Factor, Rule
from mpipar._sharding.spans import boxes_to_give, boxes_within, missing_boxes, spans

Expansion = tuple[tuple[Op, tuple[int, ...]], ...]
"""Calls with the numbers of their operands. The results are numbered on from the operands, and the last is the one."""


def expansion(op: Op, rule: Rule, misfits: Collection[Factor]) -> Expansion:
    """The calls that compute `op`, whose blocks do not line up along the factors in `misfits`."""
    builder = _Builder(op)
    match rule.crossing:
        case Copies(pieces):
            builder.assembled(range(len(op.operands)), pieces, op.type)
        case Halos() as halos:
            operands = [_with_halo(builder, at, halos, rule, misfits) for at in range(len(op.operands))]
            builder.call(op.primitive, op.params, operands, op.type)
        case Regrouping() as regrouping:
            _regroup(builder, regrouping)
        case Totals() as totals:
            _carry_totals(builder, totals)
    return tuple(builder.calls)


class _Builder:
    """The calls so far, and the type of each value."""

    def __init__(self, op: Op) -> None:
        self.op, self.types = op, list(op.operands)
        self.calls: list[tuple[Op, tuple[int, ...]]] = []

    def call(self, primitive: Primitive, params: dict[str, object], operands: Sequence[int], result: TensorType) -> int:
        op = Op(primitive, tuple(params.items()), tuple(self.types[at] for at in operands), result)
        self.calls.append((op, tuple(operands)))
        self.types.append(result)
        return len(self.types) - 1

    def assembled(self, given: Sequence[int], pieces: Sequence[Piece], result: TensorType) -> int:
        """A value of the type `result`, from pieces of the `given` values and the edges that ranks lack of each."""
        operands, placed = list(given), [piece for piece in pieces if all(piece.source)]
        for operand, source, target in list(placed):
            needed = boxes_within(target, all_boxes(result.shape, result.layout))
            for edge in self._fetched(given[operand], source, needed):
                placed.append(Piece(len(operands), _all(self.types[edge].shape), target))
                operands.append(edge)
        return self.call(assemble, {"pieces": tuple(placed), "shape": result.shape}, operands, result)

    def recut(self, value: int, result: TensorType) -> int:
        """A value under the boxes of `result`."""
        everything, held = _all(result.shape), self.types[value]
        if any(held.layout.real_dims):
            return self.assembled([value], [Piece(0, everything, everything)], result)
        return self.call(slice_, {"ranges": everything}, [value], result)

    def _fetched(self, value: int, ranges: tuple[range, ...], needed: Boxes) -> list[int]:
        """Values that are all the slice `ranges` of `value`, and together hold what ranks need of it and lack."""
        whole, fetched = self.types[value], list[int]()
        if not any(whole.layout.real_dims):
            return fetched
        held, shape = boxes_within(ranges, all_boxes(whole.shape, whole.layout)), tuple(map(len, ranges))
        for wanted in missing_boxes(held, needed):
            given = TensorType(shape, whole.dtype, spans(whole.layout, boxes_to_give(whole.layout, held, wanted)))
            taken = given.laid_out(spans(whole.layout, wanted))
            edge = self.call(slice_, {"ranges": ranges}, [value], given)
            fetched.append(self.call(reshard, {"leg": Leg(HALO, (given, taken))}, [edge], taken))
        return fetched


def _all(shape: Shape) -> tuple[range, ...]:
    return tuple(map(range, shape))


def _with_halo(builder: _Builder, at: int, halos: Halos, rule: Rule, misfits: Collection[Factor]) -> int:
    """An operand, of which each rank has what the call reaches."""
    op, held, factors = builder.op, builder.types[at], rule.operands[at]
    reached = [dim for dim, factor in enumerate(factors) if factor in misfits and (at, dim) in halos.reaches]
    if not reached:
        return at
    sides = zip((*rule.operands, rule.result), (*op.operands, op.type))
    cuts = {factor: axes for names, type in sides for factor, axes in zip(names, type.layout.dims) if axes}
    layout = make_layout(op.grid, tuple(cuts.get(factor, ()) for factor in factors), held.layout.pending)
    start, stop = map(np.copy, all_boxes(held.shape, layout))
    for dim in reached:
        axes = layout.dims[dim]
        first, last = halos.reaches[at, dim](tuple(op.grid.shape[axis] for axis in axes))
        start[:, dim], stop[:, dim] = first[op.grid.index_along(axes)], last[op.grid.index_along(axes)]
    return builder.recut(at, held.laid_out(spans(layout, (start, stop))))


def _regroup(builder: _Builder, regrouping: Regrouping) -> None:
    """A reshape, by way of the shape in which the blocks of both its sides are boxes."""
    op, shape = builder.op, regrouping.shape

    def merged(type: TensorType, dims: Shape) -> TensorType:
        scale = np.array(shape) // [type.shape[dim] for dim in dims]
        start, stop = (bound[:, list(dims)] * scale for bound in all_boxes(type.shape, type.layout))
        like = make_layout(op.grid, tuple(type.layout.dims[dim] for dim in dims), type.layout.pending)
        return TensorType(shape, type.dtype, spans(like, (start, stop)))

    flat = builder.call(op.primitive, {"shape": shape}, [0], merged(op.operands[0], regrouping.operand_dims))
    builder.call(op.primitive, op.params, [builder.recut(flat, merged(op.type, regrouping.result_dims))], op.type)


def _carry_totals(builder: _Builder, totals: Totals) -> None:
    op, dim = builder.op, totals.dim
    (x,), layout = op.operands, op.operands[0].layout
    ends = tuple(edges(x.shape[dim], tuple(op.grid.shape[axis] for axis in layout.dims[dim])).tolist())
    each = TensorType((*x.shape[:dim], len(ends) - 1, *x.shape[dim + 1 :]), dtypes.computing(x.dtype), layout)
    value = builder.call(totals.primitive, {"axis": dim, "ends": ends}, [0], each)
    for leg in route(each, make_layout(op.grid, (*layout.dims[:dim], (), *layout.dims[dim + 1 :]), layout.pending)):
        value = builder.call(reshard, {"leg": leg}, [value], leg.target)
    builder.call(op.primitive, op.params | {"ends": ends}, [0, value], op.type)
