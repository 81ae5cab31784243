"""Finds the tensors and modules that a call reaches, and a key for all else that a trace of it depends on."""

import functools
import random
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mpipar._base.digest import array_digest
from mpipar._base.location import is_library_file
from mpipar._ir.context import now
from mpipar._tensor.tensor import Tensor
from mpipar._torch.mirror import Mirror, attributes, is_layer, is_mirrored
from mpipar._transforms import objects, trees, variables
from mpipar._transforms.wrappers import unwrapped
from mpipar.nn._module import Module

_LARGE = 4096
"""A longer container inside a setting is known by its identity and its length."""
GENERATORS = random.Random, np.random.Generator, np.random.RandomState


class At:
    """Stands for an entry of a list of tensors and modules. It is no tuple or dataclass, and so a leaf of trees."""

    __slots__ = ("position",)

    def __init__(self, position: int) -> None:
        self.position = position

    def __repr__(self) -> str:
        return f"At({self.position})"


class Template(NamedTuple):
    """A tree with an `At` for each tensor and module."""

    structure: trees.Structure
    leaves: tuple[Any, ...]

    def filled(self, found: Sequence[Any]) -> Any:
        """A new tree, with the entries of `found`."""
        return self.structure.unflatten([found[x.position] if type(x) is At else x for x in self.leaves])


def is_dynamic(item: Any) -> bool:
    """Whether `item` is a tensor or a module, ours or PyTorch's."""
    return isinstance(item, Tensor | torch.Tensor | torch.nn.Module) or is_layer(item)


def template_of(tree: Any, place: Callable[[Any], Any] = lambda leaf: leaf) -> Template:
    """`tree` with `place` applied to its leaves. A dataclass of settings, such as a config, is one leaf."""

    def is_whole(node: Any) -> bool:
        if trees.is_record(node) and not isinstance(node, dict):
            return not any(map(is_dynamic, objects.reachable(node, is_dynamic)))
        return isinstance(node, torch.Size)

    leaves: list[Any] = []
    structure = trees.flatten(tree, leaves, is_whole)
    return Template(structure, tuple(map(place, leaves)))


class _Same:
    """Equal only for one object, which it keeps alive."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item


class Signature:
    """What one call can see.

    Attributes:
        found: Its tensors and modules, each once. Arguments come first.
        arguments: The positional ones and the keywords.
        passed: How many of `found` are among those.
        state: For the position of each mirror, its attributes.
        generators: The random generators of Python and NumPy among the settings.
        key: Equal for calls that can share a trace.
    """

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.found: list[Any] = []
        self.generators: list[Any] = []
        self._positions: dict[int, At] = {}
        self._settings: dict[int, tuple[int, Any]] = {}
        self._parts: list[Any] = [function, now.taping, now.autocast, torch.get_default_dtype()]
        self.arguments = self._template((args, kwargs))
        self.passed = len(self.found)
        self.state: dict[int, dict[str, Template]] = {}
        for position, item in enumerate(self.found):  # which grows meanwhile
            if isinstance(item, Tensor):
                self._parts.append((item.shape, item.dtype, item._is_parameter and item.requires_grad))
            elif isinstance(module := unwrapped(item), Mirror):
                self._add_mirror(position, item, module)
            else:
                held = module.state_dict().values() if isinstance(module, Module) else ()
                self._parts += [_Same(item), *((x.shape, x.dtype) for x in held)]
        self.key = tuple(self._parts)

    def _add_mirror(self, position: int, item: Any, mirror: Mirror) -> None:
        twin = mirror._code.twin
        is_alike = not (twin._forward_hooks or twin._forward_pre_hooks or "forward" in vars(twin))
        self._parts += [type(twin) if is_alike else _Same(twin), mirror.training, is_called_out(item)]
        first = self._positions.setdefault(id(twin), At(position))  # it may be held both with a wrapper and without
        self._parts += [first.position, self._frozen(mirror._methods), self._frozen(type(twin))]
        if first.position == position:
            self.state[position] = {name: self._template(x) for name, x in attributes(mirror).items()}
            self._parts.append(tuple(self.state[position]))

    def _template(self, tree: Any) -> Template:
        is_leaf = objects.is_plain(tree) or is_dynamic(tree) or (trees.is_record(tree) and id(tree) in self._settings)
        template = Template(_LEAF, (self._placed(tree),)) if is_leaf else template_of(tree, self._placed)
        self._parts += [
            template.structure,
            *(x.position if type(x) is At else self._frozen(x) for x in template.leaves),
        ]
        return template

    def _placed(self, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) or is_layer(leaf)):
            return leaf
        if id(leaf) not in self._positions:
            self._positions[id(leaf)] = At(len(self.found))
            self.found.append(leaf)
        return self._positions[id(leaf)]

    def _frozen(self, item: Any) -> Any:
        """A hashable value that changes whenever a setting does. One that was met before is only referred to."""
        if objects.is_plain(item):
            return type(item), repr(item) if isinstance(item, float | np.floating) else item
        if id(item) in self._settings:
            return "met", self._settings[id(item)][0]
        self._settings[id(item)] = len(self._settings), item
        if isinstance(item, GENERATORS):
            self.generators.append(item)
        if isinstance(item, np.ndarray):
            return np.ndarray, array_digest(item) if item.dtype != object else _Same(item)
        if isinstance(item, torch.Tensor):
            is_small = type(item) is torch.Tensor and item.numel() <= _LARGE and not (item.is_meta or item.is_sparse)
            return _Same(item), item._version, is_small and repr(item.tolist())  # `.data` has no version
        if isinstance(item, torch.nn.Module):  # one that was not imported, whose tensors are constants of the trace
            plain = [x for name, x in vars(item).items() if is_mirrored(name)]
            held = *item.parameters(False), *item.buffers(False), *item.children(), *plain, type(item)
            return _Same(item), item.training, *map(self._frozen, held)
        if isinstance(item, set | frozenset):
            return frozenset(item)
        if isinstance(item, objects.CONTAINERS) and len(item) > _LARGE:
            return _Same(item), len(item)
        parts = {} if is_dynamic(item) else _parts_of(item)
        is_value = type(item) in (*objects.CONTAINERS, types.MethodType) or trees.is_record(item)
        return type(item) if is_value else _Same(item), *((key, self._frozen(x)) for key, x in parts.items())


def is_called_out(item: Any) -> bool:
    """Whether more happens in a call of this module than its twin's code says, so that mpipar must make the call."""
    if not isinstance(item, Mirror):
        return True
    return bool(item._hooks) or item._stage not in (None, now.stage) or "forward" in vars(item)


def _parts_of(item: Any) -> dict[Any, Any]:
    """The values inside a setting, or those of the variables that a function of the user's names."""
    if isinstance(item, objects.CONTAINERS):
        return trees.items(item)
    if isinstance(item, functools.partial):
        return {"function": item.func, "args": item.args, "keywords": item.keywords}
    if isinstance(item, types.MethodType):
        return {"function": item.__func__, "object": item.__self__}
    if isinstance(item, type):
        bases = [base for base in item.__mro__ if _is_users(sys.modules.get(base.__module__))]
        names = [name for base in bases for name in vars(base) if name == "__call__" or not name.startswith("__")]
        return {(name, at): x for name in names for at, x in enumerate(objects.methods(item, name))}
    if not isinstance(item, types.FunctionType):
        return {name: getattr(item, name) for name in objects.fields(item)} | {"__class__": type(item)}
    if is_library_file(item.__code__.co_filename):
        return {}
    named = [name for name, is_global in variables.uses(item.__code__) if is_global and name in item.__globals__]
    cells = {at: cell.cell_contents for at, cell in enumerate(item.__closure__ or ()) if cell != _EMPTY_CELL}
    parts: dict[Any, Any] = {name: item.__globals__[name] for name in named} | cells
    for module in (modules := [x for x in parts.values() if _is_users(x)]):  # as in `settings.SCALE`
        for name in _names(item.__code__):
            if name in vars(module) and (module, name) not in parts:
                parts[module, name] = x = vars(module)[name]
                modules += [x] if _is_users(x) else []
    return parts


def _is_users(item: Any) -> bool:
    """Whether `item` is a Python module that is not installed."""
    if not isinstance(item, types.ModuleType):
        return False
    file = vars(item).get("__file__")
    return not is_library_file(file) if file else item.__name__ == "__main__"


def _names(code: types.CodeType) -> list[str]:
    """The attributes and globals that a function, or one inside it, names."""
    return [*code.co_names, *(name for x in code.co_consts if isinstance(x, types.CodeType) for name in _names(x))]


_LEAF = template_of(0).structure
_EMPTY_CELL = types.CellType()
