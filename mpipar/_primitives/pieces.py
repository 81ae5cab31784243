"""A tensor that is put together from pieces of others. A fused loop reads the pieces where they lie."""

from collections.abc import Iterator, Sequence

import numpy as np

from mpipar._ir.graph import Value
from mpipar._ir.primitive import Block, Kind, Primitive
from mpipar._primitives.movement import Fits
from mpipar._sharding.crossing import Copies, Piece
from mpipar._sharding.layout import Shape, TensorType
from mpipar._sharding.rule import Rule, all_but, never
from mpipar._sharding.spans import entries_within

Index = tuple[slice, ...]


def local_pieces(block: Block, shapes: Sequence[Shape]) -> Iterator[tuple[int, Index, Index]]:
    """What a rank with operands of these shapes copies: an operand, an index into it, and one into the result."""
    for operand, sources, targets in block.op.params["pieces"]:
        dims = [
            *map(_meeting, sources, block.operand_starts[operand], shapes[operand], targets, block.start, block.shape)
        ]
        if all(dims):
            yield operand, tuple(dim[0] for dim in dims), tuple(dim[1] for dim in dims)


def _meeting(source: range, held: int, size: int, target: range, origin: int, length: int) -> Index:
    """Along a dim, where what a rank both holds and needs of a piece lies in either block, if there is any."""
    firsts, stops = zip(entries_within(source, held, held + size), entries_within(target, origin, origin + length))
    both = slice(int(max(firsts)), int(min(stops)))
    return (_as_slice(source[both], held), _as_slice(target[both], origin)) if source[both] else ()


def _as_slice(taken: range, origin: int) -> slice:
    step = taken.step if len(taken) > 1 else 1
    stop = taken[-1] + step - origin
    return slice(taken.start - origin, stop if stop >= 0 else None, step)


def _rule(*types: TensorType, pieces: tuple[Piece, ...], shape: Shape) -> Rule:
    factors, linear = all_but(len(shape)), (tuple(range(len(types))),)
    moved: Fits = {
        dim: never
        for dim, size in enumerate(shape)
        if any(t.shape[dim] != size for t in types) or any(x.source[dim] != x.target[dim] for x in pieces)
    }
    return Rule(shape, types[0].dtype, (factors,) * len(types), factors, linear, fits=moved, crossing=Copies(pieces))


def _assemble(block: Block, *arrays: np.ndarray, **_: object) -> np.ndarray:
    result = np.zeros(block.shape, arrays[0].dtype)
    for operand, source, target in local_pieces(block, [x.shape for x in arrays]):
        result[target] = arrays[operand][source]
    return result


def _gradient(index: int, g: Value, out: Value, *operands: Value, pieces: tuple[Piece, ...], shape: Shape) -> Value:
    back = tuple(Piece(0, piece.target, piece.source) for piece in pieces if piece.operand == index)
    return assemble(g, pieces=back, shape=operands[index].shape, hint=operands[index].type.layout)


# Zeros of `shape`, with `pieces` that overlap neither there nor in an operand. A rank copies what it holds of each.
assemble = Primitive("assemble", _rule, _assemble, _gradient, Kind.ASSEMBLY)
