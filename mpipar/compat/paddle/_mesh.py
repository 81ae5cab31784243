"""Paddle's meshes and its two spellings of a layout: placements, and a mesh axis for each dim."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import refuse, require


class ProcessMesh(mp.ProcessMesh):
    """`mp.ProcessMesh` with Paddle's names."""

    def __init__(self, mesh: Any, dim_names: Any = None) -> None:
        super().__init__(mesh, dim_names)

    @property
    def shape(self) -> Any:
        """The size of each axis, as a list."""
        return list(super().shape)

    @property
    def dim_names(self) -> Any:
        """The name of each axis, as a list."""
        return list(super().dim_names)

    @property
    def mesh(self) -> np.ndarray:
        """The ranks, in the mesh's shape."""
        return self.ranks

    @property
    def process_ids(self) -> list[int]:
        """The ranks, flattened."""
        return self.ranks.ravel().tolist()

    def get_dim_size(self, dim: str | int) -> int:
        """The size of the axis with this name or index."""
        return self.size(axis_name(self, dim))

    def select(self, **indices: int) -> "ProcessMesh":
        """The sub-mesh at these indices."""
        return as_mesh(mp.ProcessMesh(self.ranks, self.dim_names).select(**indices))

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> "ProcessMesh":
        """The mesh with this axis first or, with `index`, the sub-mesh at that index along it."""
        if index is not None:
            return self.select(**{dim_name: index})
        ranks = np.stack([self.select(**{dim_name: at}).ranks for at in range(self.size(dim_name))])
        names = [dim_name, *(name for name in self.dim_names if name != dim_name)]
        return ProcessMesh(ranks.reshape([self.size(name) for name in names]), names)

    def __getitem__(self, index: Any) -> "ProcessMesh":
        """Indexed as an array of ranks. An integer drops its axis."""
        entries = index if isinstance(index, tuple) else (index,)
        dropped = [name for name, entry in zip(self.dim_names, entries) if not isinstance(entry, slice)]
        names = [name for name in self.dim_names if name not in dropped]
        return ProcessMesh(np.atleast_1d(self.ranks[index]), names or None)

    def __getattr__(self, name: str) -> Any:
        refuse(f"paddle.distributed.ProcessMesh.{name}")


def as_mesh(mesh: mp.ProcessMesh) -> ProcessMesh:
    """The same mesh, with Paddle's names."""
    return ProcessMesh(mesh.ranks, mesh.dim_names)


def axis_name(mesh: mp.ProcessMesh, axis: str | int) -> str:
    """The name of an axis that is given by name or by index."""
    return axis if isinstance(axis, str) else mesh.dim_names[axis]


ReduceType = Enum("ReduceType", "kRedSum kRedMax kRedMin kRedProd kRedAvg kRedAny kRedAll")


class _Queries:
    """Paddle's methods of a placement, which equals the native one that it extends."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, mp.Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        return isinstance(self, mp.Replicate)

    def is_partial(self) -> bool:
        return isinstance(self, mp.Partial)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, mp.Placement) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class Shard(_Queries, mp.Shard):
    """Dim `dim` is split along the axis."""

    def get_dim(self) -> int:
        """The dim that is split."""
        return self.dim


class Replicate(_Queries, mp.Replicate):
    """Every rank along the axis holds the same values."""


class Partial(_Queries, mp.Partial):
    """The tensor is the sum of what the ranks along the axis hold."""

    def __init__(self, reduce_type: ReduceType = ReduceType.kRedSum) -> None:
        require("reduce_type", reduce_type, ReduceType.kRedSum)


def as_placement(placement: mp.Placement) -> mp.Placement:
    """The same placement, with Paddle's methods."""
    if isinstance(placement, mp.Shard):
        return Shard(placement.dim)
    return Partial() if isinstance(placement, mp.Partial) else Replicate()


class DistAttr:
    """For each dim, the axis that cuts it: its name or None in `sharding_specs`, its index or -1 in `dims_mapping`."""

    def __init__(self, mesh: ProcessMesh, sharding_specs: Sequence[str | None]) -> None:
        if unknown := [name for name in sharding_specs if name is not None and name not in mesh.dim_names]:
            raise mp.ShardingError(f"{mesh} has no axis {unknown[0]!r}; give each dim one of its axes, or None")
        self.process_mesh, self.sharding_specs = mesh, list(sharding_specs)
        self.dims_mapping = [-1 if name is None else mesh.dim_names.index(name) for name in sharding_specs]


def attr_of(x: mp.Tensor) -> DistAttr:
    """The layout of `x` by dim."""
    cuts = [(p.dim, name) for name, p in zip(x.mesh.dim_names, x.placements) if isinstance(p, mp.Shard)]
    if len(axes := dict(cuts)) < len(cuts):
        refuse("the dist_attr of a tensor with two axes on one dim, only its placements")
    return DistAttr(as_mesh(x.mesh), [axes.get(dim) for dim in range(x.ndim)])


def to_placements(dim_map: Sequence[int], mesh: ProcessMesh, partial_idx: Sequence[int] = ()) -> list[mp.Placement]:
    """The placements for a `dims_mapping`, with sums pending over the axes `partial_idx`."""
    axes = [*(axis for axis in dim_map if axis >= 0), *partial_idx]
    if len(set(axes)) < len(axes) or not set(axes) <= set(range(mesh.ndim)):
        raise mp.ShardingError(f"the axes {axes} must be distinct indices of the axes of {mesh}")
    return [
        Shard(list(dim_map).index(axis)) if axis in dim_map else Partial() if axis in partial_idx else Replicate()
        for axis in range(mesh.ndim)
    ]
