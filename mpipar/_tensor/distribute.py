"""Puts tensors on meshes, and moves them between layouts."""

import itertools
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import array_digest
from mpipar._base.errors import ArgumentError, MismatchError, ShapeError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._partition.calls import move
from mpipar._runtime.consensus import from_all_ranks, from_one_rank
from mpipar._sharding.grid import WORLD_AXIS, Grid
from mpipar._sharding.layout import TensorType, replicated
from mpipar._sharding.placements import Placements
from mpipar._sharding.ragged import tiled
from mpipar._tensor.datasets import is_dataset, read_blocks
from mpipar._tensor.host import as_array, from_whole, holding
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.operands import Operand, as_shape, as_value
from mpipar._tensor.registry import METHODS
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._tensor.varying import Varying

_made = itertools.count(1)


def tensor(array: Operand, dtype: Any = None, requires_grad: bool = False) -> Tensor:
    """A copy of `array`, replicated on all ranks. Ranks that pass different values get a MismatchError."""
    if isinstance(array, Tensor | Varying):
        return _leaf(wrap(as_value(array, None if dtype is None else dtypes.as_dtype(dtype))).detach(), requires_grad)
    return _leaf(wrap(from_whole(as_array(array, dtype), dtype=dtype)), requires_grad)


METHODS["tensor"] = tensor


def shard_tensor(
    value: Operand,
    mesh: ProcessMesh,
    placements: Placements,
    requires_grad: bool = False,
    src: int | None = None,
    check: bool = True,
) -> Tensor:
    """Lay a full value out on a mesh. Each rank keeps only its block.

    Args:
        value: An array that all ranks have, or a Tensor. Of a memory map, or a dataset of HDF5, Zarr or netCDF, each
            rank reads only its block.
        mesh: The ranks that hold the result.
        placements: One for each axis of the mesh, or a dict by axis name.
        requires_grad: Make the result a leaf that gets a gradient.
        src: Read only this rank's `value`, and send the others their blocks. They may pass None.
        check: Compare a hash of the array between ranks. Memory maps are compared by shape and dtype only, and
            the blocks of a dataset between the ranks that hold the same one.
    """
    if isinstance(value, Tensor):
        moved = reshard(value, mesh, placements)
        return _leaf(moved.detach(), True) if requires_grad else moved
    if src is not None:
        return _leaf(reshard(_on_one_rank(value, src), mesh, placements), requires_grad)
    if is_dataset(value) and now.engine.root is now.engine:  # a constant of a trace is hashed whole
        return _leaf(wrap(read_blocks(value, mesh, placements, check)), requires_grad)
    array = as_array(value)
    layout = layout_from(mesh, placements, array.ndim)
    return _leaf(wrap(from_whole(array, layout, check=check and not isinstance(value, np.memmap))), requires_grad)


def _on_one_rank(value: Operand, src: int) -> Tensor:
    engine = now.engine
    if src not in engine.grid.members:
        raise ArgumentError(f"src must be a rank from 0 to {engine.grid.size - 1}, not {src!r}")
    array = np.empty(0)

    def convert() -> tuple[tuple[int, ...], str]:
        nonlocal array
        array = as_array(value)
        return array.shape, dtypes.as_dtype(array.dtype).name

    shape, dtype = from_one_rank(src, convert, "shard_tensor(src=)")
    type = TensorType(shape, np.dtype(dtype), replicated(Grid((src,), (1,), (WORLD_AXIS,)), len(shape)))
    return wrap(holding(type, array if engine.rank == src else np.empty(type.local_shape(engine.rank)), _new_digest()))


def from_local(block: Any, mesh: ProcessMesh, placements: Placements, shape: Any = None) -> Tensor:
    """The tensor made of each rank's own `block`. Ranks outside the mesh pass anything, such as None.

    Without `shape`, ranks tell each other their blocks' shapes, and blocks of any size are moved into the standard
    split. With the global `shape` nothing is communicated, and each block must be of its standard size already.
    Ranks along a replicated axis must pass equal blocks.
    """
    if shape is None:
        return _from_blocks(block, mesh, placements)
    shape = as_shape(shape)
    layout, rank = layout_from(mesh, placements, len(shape)), now.engine.rank
    if block is None and rank not in layout.grid.members:
        raise ArgumentError("with shape=, ranks outside the mesh must pass an array too: it gives them the dtype")
    array = as_array(block)
    type = TensorType(shape, dtypes.as_dtype(array.dtype), layout)
    if rank not in layout.grid.members:
        array = np.empty(type.local_shape(rank))
    elif array.shape != type.local_shape(rank):
        raise ShapeError(
            f"rank {rank} holds a block of shape {type.local_shape(rank)} of {type}, but passed {array.shape} at "
            f"{user_line()}; leave shape= out to have blocks of other sizes moved"
        )
    return wrap(holding(type, array, _new_digest()))


def _from_blocks(block: Any, mesh: ProcessMesh, placements: Placements) -> Tensor:
    engine = now.engine
    inside = engine.rank in layout_from(mesh, None, 0).grid.members
    array = as_array(block) if inside else np.empty(0)
    digest = 0 if engine.records else array_digest(array)
    told = from_all_ranks((array.shape, array.dtype.name, digest), "from_local without shape=")
    shapes, names, digests = zip(*(told[rank] for rank in mesh._grid.ranks))
    if len({(len(shape), name) for shape, name in zip(shapes, names)}) > 1:
        found = ", ".join(
            f"rank {r} {name}{list(shape)}" for r, shape, name in zip(mesh._grid.ranks[:8], shapes, names)
        )
        raise ShapeError(f"blocks must have one dtype and one number of dims, but from_local got: {found}")
    layout = layout_from(mesh, placements, len(shapes[0]))
    owner = layout.grid.index_along(tuple(sorted(layout.cut_axes.union(layout.pending)))).tolist()
    if len(set(zip(owner, digests))) != len(set(owner)):
        raise MismatchError(
            f"ranks along a replicated axis passed different blocks to from_local at {user_line()}; "
            "place that axis as Shard(dim) or Partial(), or pass equal blocks"
        )
    source = tiled(np.array(shapes, np.int64).reshape(len(shapes), -1), dtypes.as_dtype(names[0]), layout)
    value = holding(source, array if inside else np.empty(source.local_shape(engine.rank)), hash(digests))
    if source.layout is layout:
        return wrap(value)
    return wrap(move(value, layout, "from_local, to the standard block sizes"))


def reshard(x: Operand, mesh: ProcessMesh, placements: Placements) -> Tensor:
    """`x` under another layout, on any mesh. No rank receives an element that it holds or does not need."""
    value = as_value(x)
    return wrap(move(value, layout_from(mesh, placements, value.type.ndim), "reshard", remembers=False))


def _leaf(result: Tensor, requires_grad: bool) -> Tensor:
    result.requires_grad = requires_grad
    return result


def _new_digest() -> int:
    """For data that differs between ranks, its place in the program stands in for a hash of it."""
    return 0 if now.engine.records else next(_made)
