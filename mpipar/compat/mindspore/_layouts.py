"""Lays cells and batches out as the parallel context says: in stages, by a search, and with split parameters."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import retyped
from mpipar.compat.mindspore._settings import ParallelMode, Settings, device_num, is_parallel
from mpipar.compat.mindspore._tensor import Tensor


class Held(mp.nn.Module):
    """Loose tensors and modules, as the one Module that mpipar's functions take."""

    def __init__(self, *items: Any) -> None:
        self.items = items


class _Differentiated(BaseException):
    """Ends a search's trace at the first gradient, and carries what that is taken of."""


class Layouts:
    """What has been laid out for the calls of one function, whose parameters `owner` holds."""

    is_searching = False

    def __init__(self, function: Callable[..., Any], owner: mp.nn.Module) -> None:
        self._function, self._owner = function, owner
        self._choices: dict[Any, Any] = {}

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """`args` as the function should get them. The first call of their kind also lays the parameters out."""
        if not is_parallel():
            return args
        batch = {i: x for i, x in enumerate(args) if isinstance(x, mp.Tensor) and not isinstance(x, mp.nn.Parameter)}

        def with_batch(tensors: Sequence[mp.Tensor]) -> list[Any]:
            replaced = dict(zip(batch, retyped(Tensor, tuple(tensors))))
            return [replaced.get(index, x) for index, x in enumerate(args)]

        key = Settings.parallel, tuple(x.ndim for x in batch.values())
        if key not in self._choices:
            _place_stages(self._owner)
            choice = self._search(lambda *tensors: self._function(*with_batch(tensors), **kwargs), [*batch.values()])
            if Settings.parallel.enable_parallel_optimizer:
                _split_parameters(self._owner)
            self._choices[key] = choice
        choice = self._choices[key]
        return args if choice is None else with_batch(choice.shard(*batch.values()))

    def _search(self, call: Callable[..., Any], batch: list[mp.Tensor]) -> Any:
        """The choice of `mp.autoshard` for what `call` differentiates or, if that is nothing, for its results."""
        if Settings.parallel.parallel_mode != ParallelMode.AUTO_PARALLEL or mp.world_size() == 1 or not batch:
            return None

        def forward(*tensors: mp.Tensor) -> Any:
            Layouts.is_searching = True
            try:
                return detached(call(*tensors))
            except _Differentiated as found:
                return found.args[0]
            finally:
                Layouts.is_searching = False

        capacity = Settings.cost_model.device_memory_capacity
        memory = None if capacity is None else int(capacity)
        return mp.autoshard(self._owner, forward, *batch, memory=memory, optimizer=_unsplit_adam)


def _unsplit_adam(parameters: Any, shard_over: str | None = None) -> mp.optim.Optimizer:
    """What the search prices. A program's optimizer exists before it, and keeps its state as the parameters lie."""
    return mp.optim.AdamW(parameters)


def stop_search_at(fn: Callable[..., Any], args: Sequence[Any]) -> None:
    """Called before `fn` is differentiated. A search plans that gradient itself, and must not reach an optimizer."""
    if Layouts.is_searching:
        raise _Differentiated(fn(*args))


def detached(result: Any) -> Any:
    """A tensor, or nested tuples of them, without gradients."""
    if isinstance(result, tuple | list):
        return tuple(map(detached, result))
    return result.detach() if isinstance(result, mp.Tensor) else result


def _mesh(**sizes: int) -> mp.ProcessMesh:
    """A mesh of all ranks, in which each pipeline stage has these axes."""
    stages = Settings.parallel.pipeline_stages
    return mp.make_mesh(pp=stages, **sizes) if stages > 1 else mp.make_mesh(**sizes)


def _place_stages(owner: mp.nn.Module) -> None:
    """Outer cells come first, so a cell inside one may name another stage."""
    stages = Settings.parallel.pipeline_stages
    for path, cell in owner.named_modules() if stages > 1 else ():
        if (stage := getattr(cell, "pipeline_stage", None)) is not None:
            if stage not in range(stages):
                name = path or type(cell).__name__
                raise mp.ShardingError(f"{name} has pipeline_stage={stage!r}, but pipeline_stages is {stages}")
            mp.parallelize(cell, _mesh(dp=-1).select(pp=stage))


def _split_parameters(owner: mp.nn.Module) -> None:
    """Store each large parameter that is whole, and so its optimizer's state, in pieces on the ranks that held it."""
    context = Settings.parallel
    for parameter in owner.parameters():
        is_large = parameter.size * parameter.dtype.itemsize >= 1024 * context.parallel_optimizer_threshold
        is_whole = all(placement == mp.Replicate() for placement in parameter.placements)
        if is_large and is_whole and parameter.requires_grad and getattr(parameter, "parallel_optimizer", True):
            ranks = parameter.mesh.ranks.ravel()
            pieces = context.optimizer_weight_shard_size
            if 0 < pieces < len(ranks) and not len(ranks) % pieces:
                mesh = mp.ProcessMesh(ranks.reshape(-1, pieces), ["repeat", "dp"])
            else:
                mesh = parameter.mesh if "dp" in parameter.mesh.dim_names else mp.ProcessMesh(ranks, ["dp"])
            mp.shard_parameters(mp.parallelize(Held(parameter), mesh), "dp")


def cut_by_rows(x: Any) -> Any:
    """In `auto_parallel` mode, a tensor with its rows spread over all ranks. Anything else stays as it is."""
    if Settings.parallel.parallel_mode != ParallelMode.AUTO_PARALLEL or not isinstance(x, mp.Tensor) or not x.ndim:
        return x
    return retyped(Tensor, mp.reshard(x, _mesh(dp=-1), {"dp": mp.Shard(0)}))


def global_batch(columns: Sequence[Any], is_planned: bool) -> list[Tensor]:
    """The tensors of which this rank has read its `columns`, as `dataset_strategy` says."""
    strategy = Settings.parallel.dataset_strategy
    if not is_parallel() or strategy == "full_batch":
        return [x if isinstance(x, Tensor) else Tensor(x) for x in columns]
    if strategy == "data_parallel":
        ranks = _mesh(dp=-1).size("dp")
        strategy = [(ranks, *[1] * (np.ndim(x) - 1)) for x in columns]
    if [len(cuts) for cuts in strategy] != [np.ndim(x) for x in columns]:
        shapes = [np.shape(x) for x in columns]
        raise mp.ShardingError(f"dataset_strategy {strategy} needs a cut for each dim of the columns {shapes}")
    return [retyped(Tensor, _joined(x, cuts, is_planned)) for x, cuts in zip(columns, strategy)]


def _joined(block: Any, cuts: Sequence[int], is_planned: bool) -> mp.Tensor:
    """Ranks fill the cuts row-major, and then again if there are more."""
    cut = {f"dim{dim}" if dim else "dp": dim for dim, count in enumerate(cuts) if count > 1 or not dim}
    sizes = {name: cuts[dim] for name, dim in cut.items()}
    is_repeated = math.prod(cuts) != _mesh(dp=-1).size("dp")
    mesh = _mesh(repeat=-1, **sizes) if is_repeated else _mesh(**sizes)
    placements = {name: mp.Shard(dim) for name, dim in cut.items()}
    if is_planned:
        shape = [size * count for size, count in zip(block.shape, cuts)]
        return mp.zeros(shape, block.dtype, mesh=mesh, placements=placements)
    return mp.from_local(np.asarray(block), mesh, placements)


@contextmanager
def planning(owner: mp.nn.Module) -> Iterator[None]:
    """Be rank `global_rank` of `device_num` in a dry run. Cells that become stages in it do not stay so."""
    before = [(module, dict(vars(module))) for module in owner.modules()]
    try:
        with mp.dry_run(device_num(), Settings.parallel.global_rank):
            yield
    finally:
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)
