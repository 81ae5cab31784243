"""`paddle.distributed`: the semi-automatic API."""

from collections.abc import Callable, Sequence
from typing import Any

import mpipar as mp
from mpipar import Partial, Placement, Replicate, Shard, barrier
from mpipar.compat._foreign import retyped, uncovered
from mpipar.compat.paddle._tensor import Parameter, ProcessMesh, Tensor

__all__ = [
    "Partial",
    "Placement",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "barrier",
    "dtensor_from_fn",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
    "reshard",
    "shard_layer",
    "shard_tensor",
    "unshard_dtensor",
]
__getattr__ = uncovered("paddle.distributed")

get_rank, get_world_size, init_parallel_env = mp.rank, mp.world_size, mp.barrier


def _fitted(mesh: ProcessMesh, placements: Sequence[Placement]) -> list[Placement]:
    """One for each axis: missing ones are `Replicate()`, and surplus ones are dropped if they are."""
    fitted = [*placements, *[Replicate()] * mesh.ndim]
    while len(fitted) > mesh.ndim and fitted[-1] == Replicate():
        fitted.pop()
    return fitted


def shard_tensor(
    data: Any,
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool | None = None,
) -> Tensor:
    """A new leaf with the value of `data`, laid out on `mesh`. That of a Parameter is a Parameter."""
    tracked = getattr(data, "requires_grad", False) if stop_gradient is None else not stop_gradient
    placed = mp.shard_tensor(data if dtype is None else mp.tensor(data, dtype), mesh, _fitted(mesh, placements))
    return Parameter(placed, tracked) if isinstance(data, Parameter) else Tensor(placed, None, tracked)


def reshard(dist_tensor: Tensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> Tensor:
    """The tensor under another layout. Gradients flow through it."""
    return retyped(Tensor, mp.reshard(dist_tensor, mesh, _fitted(mesh, placements)))


def unshard_dtensor(dist_tensor: Tensor) -> Tensor:
    """The whole tensor, on each rank of its mesh."""
    return reshard(dist_tensor, dist_tensor.process_mesh, [])


def dtensor_from_fn(
    fn: Callable[..., Any], mesh: ProcessMesh, placements: Sequence[Placement], *args: Any, **kwargs: Any
) -> Tensor:
    """`fn(*args, **kwargs)`, laid out on `mesh`."""
    return shard_tensor(fn(*args, **kwargs), mesh, placements)


def shard_layer(layer: Any, process_mesh: ProcessMesh, shard_fn: Callable[..., None] | None = None) -> Any:
    """Replicate the parameters on the mesh, then let `shard_fn(name, sublayer, mesh)` replace those that it cuts."""
    mp.parallelize(layer, process_mesh)
    if shard_fn is not None:
        for name, sublayer in list(layer.named_modules()):
            shard_fn(name, sublayer, process_mesh)
    return layer
