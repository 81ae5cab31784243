"""Makes the mirrors and twins of a PyTorch module."""

import contextlib
import copy
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mpipar._base.digest import array_digest, text_digest
from mpipar._base.errors import ArgumentError, DTypeError
from mpipar._base.location import is_library_file
from mpipar._ir.context import now
from mpipar._ir.graph import LazyValue, Value
from mpipar._runtime.consensus import agree, from_all_ranks
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.distribute import shard_tensor
from mpipar._tensor.host import as_array, from_whole
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._torch.kinds import our_dtype
from mpipar._torch.mirror import Code, Mirror, is_mirrored
from mpipar._torch.module import class_for
from mpipar._transforms import objects, trees
from mpipar.nn._module import Parameter

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def imported(module: Any) -> Mirror:
    """The mirror of a module and of all inside it."""
    if not isinstance(module, torch.nn.Module):
        raise DTypeError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}; for data, use mp.tensor")
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    found = dict(_contents("", module, set()))
    originals = {path: item for path, item in found.items() if isinstance(item, torch.nn.Module)}
    tensors = {path: item for path, item in found.items() if isinstance(item, torch.Tensor)}
    for path, item in found.items():
        _check(path or type(module).__name__, item)
    _check_ties(module)
    values = _values({path: _initialized(path, x, originals) if x.is_meta else x for path, x in tensors.items()})
    trained = set(map(id, module.parameters()))
    memo: dict[int, Any] = {
        id(x): Parameter(values[path], x.requires_grad) if id(x) in trained else values[path]
        for path, x in tensors.items()
    }
    try:
        copy.deepcopy(module, memo)
    except TypeError as error:
        raise DTypeError(f"from_torch copies the module, but {error}; take that attribute out first") from error
    twins = [memo[id(original)] for original in originals.values()]
    mirrors = {id(twin): class_for(twin.__class__)() for twin in twins}
    of_leaves: dict[Any, Any] = {}
    for twin in twins:
        _rebind_closures(twin, memo)
        _move_state(twin, mirrors, {} if twin._modules else of_leaves)
    return mirrors[id(twins[0])]


def _state(module: torch.nn.Module) -> dict[str, Any]:
    """In the order of PyTorch's `state_dict`, and then the plain attributes."""
    plain = {name: x for name, x in vars(module).items() if is_mirrored(name)}
    return {**module._parameters, **module._buffers, **module._modules, **plain}


def _contents(path: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The modules and tensors under `item`, also those in plain attributes and in their containers."""
    if objects.is_plain(item) or id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, torch.nn.Module | torch.Tensor):
        yield path, item
    fields = trees.attributes(item) if trees.is_record(item) else {}
    for key, child in (_state(item) if isinstance(item, torch.nn.Module) else fields | trees.items(item)).items():
        yield from _contents(f"{path}.{key}" if path else str(key), child, seen)


def _check(path: str, item: Any) -> None:
    if isinstance(item, torch.jit.ScriptModule):
        raise DTypeError(f"{path} is a TorchScript module; give from_torch the Python module that it was made from")
    if isinstance(item, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        raise DTypeError(f"{path} is a {type(item).__name__}; give from_torch its .module, and cut the batch instead")
    if isinstance(item, torch.nn.parameter.UninitializedTensorMixin):
        raise ArgumentError(f"{path} has no shape yet; call the lazy module once before from_torch")
    if item._backward_hooks or getattr(item, "_backward_pre_hooks", None):
        raise ArgumentError(f"{path} has a backward hook, which mpipar would not run; use mp.custom_vjp instead")
    taken = [name for name in _state(item) if not is_mirrored(name)] if isinstance(item, torch.nn.Module) else []
    if taken:
        raise ArgumentError(f"{path} registers {taken[0]!r}, a name that mp.nn.Module uses itself; rename it")


def _check_ties(module: torch.nn.Module) -> None:
    """Two parameters with the same memory train as one in PyTorch, and their copies would not."""
    by_storage: dict[int, list[tuple[str, torch.Tensor]]] = {}
    for path, x in module.named_parameters():
        if x.requires_grad and not x.is_meta:
            by_storage.setdefault(x.untyped_storage().data_ptr(), []).append((path, x))
    for group in by_storage.values():
        arrays = [(path, x.detach().view(_BITS[x.element_size()]).numpy()) for path, x in group if x.is_cpu]
        for (first, a), (second, b) in itertools.combinations(arrays, 2):
            if np.shares_memory(a, b):
                raise ArgumentError(
                    f"{first} and {second} are two parameters with the same memory; use one Parameter in both places, "
                    "and transpose it in forward if need be"
                )


def _initialized(path: str, x: torch.Tensor, modules: dict[str, torch.nn.Module]) -> torch.Tensor:
    """A tensor of the meta device or, if no file will have it, what its module initialises it to."""
    owner, _, name = path.rpartition(".")
    module = modules.get(owner)
    if module is None or name not in module._non_persistent_buffers_set:
        return x
    above = [outer for at, outer in modules.items() if not at or path.startswith(f"{at}.")]
    holders = [outer for outer in above if hasattr(outer, "_init_weights")]
    if all(other.is_meta for other in (*module.parameters(), *module.buffers())):  # so nothing else is overwritten
        scratch, filled = copy.copy(module), torch.empty_like(x, device="cpu")
        scratch._buffers = module._buffers | {name: filled}
        with torch.device("cpu"), torch.no_grad():
            holders[-1]._init_weights(scratch) if holders else getattr(scratch, "reset_parameters", bool)()
        if filled._version or scratch._buffers[name] is not filled:
            return scratch._buffers[name]
    return x


def _values(tensors: dict[str, torch.Tensor]) -> dict[str, Tensor]:
    """Replicated copies. Ranks that did not seed PyTorch alike have drawn other weights, and get those of rank 0."""
    shapes = repr([(path, x.shape, x.dtype, x.is_meta) for path, x in tensors.items()])
    agree(text_digest(shapes), "the tensors of the module given to from_torch", "build one model on all ranks")
    arrays = {path: as_array(x) for path, x in tensors.items() if not x.is_meta}
    digests = [array_digest(array) for array in arrays.values()] if now.engine.grid.size > 1 else [0] * len(arrays)
    values = {path: _unfilled(path, x) for path, x in tensors.items() if x.is_meta}
    for (path, array), each in zip(arrays.items(), zip(*from_all_ranks(digests, "from_torch"))):
        values[path] = copied = wrap(from_whole(array, check=False))
        if len(set(each)) > 1:
            values[path] = shard_tensor(array, copied.mesh, copied.placements, src=0)
    return values


def _unfilled(path: str, x: torch.Tensor) -> Tensor:
    def refuse(_: TensorType) -> Value:
        raise ArgumentError(f"{path} was on the meta device and has no values; fill it with mp.load or mp.assign")

    return wrap(LazyValue(TensorType(tuple(x.shape), our_dtype(x.dtype), replicated(now.engine.grid, x.ndim)), refuse))


def _rebind_closures(twin: torch.nn.Module, memo: dict[int, Any]) -> None:
    """`deepcopy` shares functions, so `lambda x: self.layer(x)` would still reach the original module."""

    def cell_for(cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):  # an empty cell
            if isinstance(copied := memo.get(id(cell.cell_contents)), torch.nn.Module):
                return types.CellType(copied)
        return cell

    for holder in vars(twin), twin._forward_pre_hooks, twin._forward_hooks:
        for key, old in holder.items():
            if isinstance(old, types.FunctionType) and old.__closure__:
                closure = tuple(map(cell_for, old.__closure__))
                new = holder[key] = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, closure)
                new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, vars(old)


def _move_state(twin: torch.nn.Module, mirrors: dict[int, Mirror], traces: dict[Any, Any]) -> None:
    def mirrored(item: Any) -> Any:
        holds_modules = any(id(x) in mirrors for x in objects.reachable(item, lambda x: id(x) in mirrors))
        return trees.tree_map(lambda x: mirrors.get(id(x), x), item) if holds_modules else item

    mirror, state = mirrors[id(twin)], _state(twin)
    vars(mirror).update({name: mirrored(x) for name, x in state.items()})
    mirror._code = Code(twin, traces, frozenset(twin._buffers) - twin._non_persistent_buffers_set)
    mirror._training, mirror._methods = twin.training, _users_functions(twin)
    for holder in vars(twin), twin._parameters, twin._buffers, twin._modules:
        for name in state:
            holder.pop(name, None)


def _users_functions(twin: torch.nn.Module) -> tuple[types.FunctionType, ...]:
    names = dict.fromkeys(name for base in type(twin).__mro__ for name in vars(base) if name != "__init__")
    declared = [x for name in names for x in objects.methods(type(twin), name)]
    found = [*declared, *twin._forward_pre_hooks.values(), *twin._forward_hooks.values()]
    return tuple(x for x in found if isinstance(x, types.FunctionType) and not is_library_file(x.__code__.co_filename))
