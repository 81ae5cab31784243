"""Reads a dot product's operands as batches of strided matrices, so that no transpose needs a copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpipar._compiler.program import View
from mpipar._ir.primitive import Op
from mpipar._primitives.contraction import Labels, roles


class Extent(NamedTuple):
    """A loop, and how far one turn of it moves in each of the left, right, result and addend arrays."""

    size: int
    strides: tuple[int, ...]


class Matrices(NamedTuple):
    """For each index of `batch`: result[rows, columns] = left[rows, inner] @ right[inner, columns] + addend."""

    batch: list[Extent]
    rows: Extent
    columns: Extent
    inner: Extent


def merge(extents: Sequence[Extent]) -> list[Extent]:
    """Join neighbouring loops that walk every array as one loop would, and drop those of one turn."""
    merged: list[Extent] = []
    for extent in extents:
        if merged and merged[-1].strides == tuple(extent.size * step for step in extent.strides):
            merged[-1] = Extent(merged[-1].size * extent.size, extent.strides)
        elif extent.size != 1:
            merged.append(extent)
    return merged


def as_matrices(op: Op, inputs: Sequence[View], result: View) -> Matrices | None:
    """None if the summed dims are not one run in both operands. Other dims that do not merge become batch loops."""
    left, right, out = (op.params[name] for name in ("left", "right", "out"))
    arrays = [(left, inputs[0]), (right, inputs[1]), (out, result), (out, inputs[2] if inputs[2:] else result)]
    strides = [dict(zip(labels, view.broadcast_strides(len(labels)))) for labels, view in arrays]
    sizes = dict(zip(left + right, inputs[0].shape + inputs[1].shape))

    def loops(labels: Labels, by: int) -> list[Extent]:
        extents = [Extent(sizes[label], tuple(steps.get(label, 0) for steps in strides)) for label in labels]
        return merge(sorted(extents, key=lambda extent: -abs(extent.strides[by]))) or [Extent(1, (0, 0, 0, 0))]

    found = roles(left, right, out)
    batch, rows, columns, inner = (
        loops(found.batch, 2),
        loops(found.rows, 2),
        loops(found.columns, 2),
        loops(found.inner, 0),
    )
    if len(inner) > 1:
        return None
    return Matrices(merge(batch + rows[:-1] + columns[:-1]), rows[-1], columns[-1], inner[0])


def is_well_formed(matrices: Matrices | None, op: Op, inputs: Sequence[View]) -> bool:
    """Whether the product is better done in place than on packed copies: its matrices are not needlessly small."""
    if matrices is None:
        return False
    left, right, out = (op.params[name] for name in ("left", "right", "out"))
    sizes = dict(zip(left + right, inputs[0].shape + inputs[1].shape))
    found = roles(left, right, out)
    sides = (matrices.rows, found.rows), (matrices.columns, found.columns)
    return all(extent.size >= min(64, math.prod(sizes[label] for label in labels)) for extent, labels in sides)
