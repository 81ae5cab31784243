"""Puts tensors and layers on meshes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mpipar as mp
from mpipar import Placement
from mpipar.compat._foreign import refuse, retyped
from mpipar.compat.paddle._mesh import ProcessMesh, Replicate, axis_name
from mpipar.compat.paddle._tensor import Parameter, Tensor, is_placed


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
    result = data._with_value(placed) if isinstance(data, Parameter) else Tensor(placed)
    result.stop_gradient = not tracked
    return result


def reshard(dist_tensor: mp.Tensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> Tensor:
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


def dtensor_from_local(local_tensor: Any, mesh: ProcessMesh, placements: Sequence[Placement]) -> Tensor:
    """The tensor made of each rank's own block: an array, or a `_local_value()`."""
    if getattr(local_tensor, "requires_grad", False):
        refuse("a gradient through dtensor_from_local, only through reshard")
    return retyped(Tensor, mp.from_local(local_tensor, mesh, _fitted(mesh, placements)))


def module_of(tensors: Iterable[mp.Tensor]) -> mp.nn.Module:
    """A module of just these tensors, through which they can be laid out in place."""
    module = mp.nn.Module()
    vars(module)["tensors"] = list(tensors)
    return module


def shard_layer(
    layer: Any,
    process_mesh: ProcessMesh,
    shard_fn: Callable[..., None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> Any:
    """Let `shard_fn(name, sublayer, mesh)` place parameters, and replicate on the mesh those that are not placed.

    `input_fn(inputs, mesh)` and `output_fn(outputs, mesh)` replace what goes into each call and what comes out. A layer
    that lies wholly on a part of the world is a pipeline stage: its inputs are sent there.
    """
    if shard_fn is not None:
        for name, sublayer in list(layer.named_modules()):
            shard_fn(name, sublayer, process_mesh)
    tensors = layer.state_dict()
    placed = {path: x for path, x in tensors.items() if is_placed(x)}
    if all(x.mesh == process_mesh for x in placed.values()):
        mp.parallelize(layer, process_mesh, {path: x.placements for path, x in placed.items()})
    else:
        mp.parallelize(module_of(x for path, x in tensors.items() if path not in placed), process_mesh)
    if input_fn is not None:
        layer.register_forward_pre_hook(lambda _, inputs: input_fn(inputs, process_mesh))
    if output_fn is not None:
        layer.register_forward_hook(lambda _, inputs, outputs: output_fn(outputs, process_mesh))
    return layer


def local_tensor_list_from_dtensor(
    dist_tensor: Tensor, global_mesh: ProcessMesh, local_mesh_dim: int, global_placements: Sequence[Placement]
) -> list[Tensor]:
    """For each index along a mesh axis, the block there as a tensor on that sub-mesh, such as an expert's tokens."""
    axis, others = axis_name(global_mesh, local_mesh_dim), _fitted(global_mesh, global_placements)
    along, count = others.pop(local_mesh_dim), global_mesh.size(axis)
    if not isinstance(along, mp.Shard):
        refuse(f"{along} along local_mesh_dim, only Shard")
    size = -(-dist_tensor.shape[along.dim] // count)
    pieces = mp.split(dist_tensor, [size * index for index in range(1, count)], along.dim)
    return [reshard(x, global_mesh.get_mesh_with_dim(axis, index), others) for index, x in enumerate(pieces)]


def dtensor_from_local_list(
    local_tensor_list: Sequence[Tensor], mesh: ProcessMesh, placements: Sequence[Placement], local_mesh_dim: int = -1
) -> Tensor:
    """The tensor whose blocks along a mesh axis are these, which lie on the sub-meshes."""
    spread = _fitted(mesh, placements)
    along, spread[local_mesh_dim] = spread[local_mesh_dim], Replicate()
    if not isinstance(along, mp.Shard):
        refuse(f"{along} along local_mesh_dim, only Shard")
    joined = mp.concatenate([reshard(x, mesh, spread) for x in local_tensor_list], along.dim)
    return reshard(joined, mesh, placements)
