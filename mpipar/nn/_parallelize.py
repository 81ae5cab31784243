"""Lays a module's parameters out on a mesh."""

from collections.abc import Mapping

from mpipar._base.errors import ShardingError
from mpipar._ir.context import now
from mpipar._partition.zero import split_over
from mpipar._sharding.layout import Layout
from mpipar._sharding.placements import Placements
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.state import relayout
from mpipar._tensor.tensor import Tensor
from mpipar.nn._lora import adapters_of, follow_weight
from mpipar.nn._module import Module, SomeModule, as_module, members
from mpipar.nn._patterns import advice, matching


def parallelize(module: SomeModule, mesh: ProcessMesh, plan: Mapping[str, Placements] | None = None) -> SomeModule:
    """Lay the parameters and buffers of `module` out on `mesh`, in place, and return the module.

    `plan` gives placements by dotted path, in which `*` stands for one component and `**` for any number. The rest is
    replicated, but for the adapters of `nn.lora`, which follow their weights. A pattern that matches nothing, or two
    that conflict, is an error, and nothing changes.

    On a sub-mesh such as `mesh.select(pp=i)` the module is a pipeline stage: it runs there, and its inputs are sent
    there. A weight that is tied across stages lies on the stage that was laid out last.
    """
    tensors = {path: item for path, item in members(as_module(module, "parallelize")) if isinstance(item, Tensor)}
    chosen: dict[int, tuple[str, Layout]] = {}
    for pattern, placements in (plan or {}).items():
        if not (paths := matching(pattern, tensors)):
            raise ShardingError(f"the pattern {pattern!r} matches no parameter; {advice(pattern, tensors)}")
        for path in paths:
            try:
                layout = layout_from(mesh, placements, tensors[path].ndim)
            except ShardingError as error:
                raise ShardingError(f"{path}: {error}") from None
            if layout.pending:
                raise ShardingError(f"{path} cannot be stored as Partial(); use Shard(dim) or Replicate()")
            earlier, other = chosen.setdefault(id(tensors[path]), (pattern, layout))
            if other is not layout:
                raise ShardingError(
                    f"the patterns {earlier!r} and {pattern!r} place {path} differently; make them agree"
                )
    for tensor in tensors.values():
        relayout(tensor, chosen[id(tensor)][1] if id(tensor) in chosen else layout_from(mesh, None, tensor.ndim))
    grid = layout_from(mesh, None, 0).grid
    for inner in module.modules():
        inner._stage = grid if grid.size < now.engine.grid.size else None
        for adapter in adapters_of(inner):
            if id(adapter) not in chosen:
                follow_weight(inner, adapter)
    return module


def shard_parameters(module: Module, axis: str) -> None:
    """Split every parameter over the data axis too (ZeRO-3). Call it after `parallelize`.

    A matrix is gathered just before each use and freed after it, and its gradient is reduce-scattered at once.
    """
    parameters = as_module(module, "shard_parameters").parameters()
    layouts = [(parameter, split_over(parameter._value.type, axis)) for parameter in parameters]
    for parameter, layout in layouts:
        relayout(parameter, layout)
