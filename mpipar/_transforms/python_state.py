"""Follows the Python objects that a traced function reads and writes, and undoes the writes.

It starts from the arguments and from the variables that the function names. Containers are followed into at once,
other objects attribute by attribute as they are read. Modules are followed however the function reaches them.
"""

import argparse
import copy
import dataclasses
import dis
import enum
import functools
import inspect
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from mpipar._base.errors import DTypeError
from mpipar._base.location import is_library_file
from mpipar._tensor.tensor import Tensor
from mpipar._transforms import guards as g
from mpipar._transforms import trees
from mpipar._transforms.guards import ABSENT, Guard
from mpipar._transforms.interception import Stateful, intercepted, listening

_PLAIN = (int, float, complex, str, bytes, np.generic, type(None), enum.Enum)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_LONG = 64
"""A longer container of plain values is compared as a whole."""


class Access(enum.Enum):
    """How the function reached an object."""

    ARGUMENT = enum.auto()
    """Through the arguments' containers alone. Arrays here become tensors."""
    STATE = enum.auto()
    """As an attribute of an argument or of a Module."""
    VARIABLE = enum.auto()
    """Through a global or closure variable. Counters and logs that the function keeps here are not state."""


class Write(NamedTuple):
    """`put(found[holder], key, value)`, which every call must repeat."""

    put: Callable[[Any, Any, Any], None]
    holder: int
    key: Any
    value: Any


class _Place(NamedTuple):
    """An attribute, a variable or the contents of a container, as it was before the function could change it."""

    holder: Any
    position: int
    key: Any
    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], None]
    original: Any
    shown: Any
    """What the function saw: `original`, with stand-ins for tensors."""
    guard: int | None
    access: Access


class PythonState:
    """The objects that one trace has found, by position, with a guard for each but the three roots.

    Args:
        stand_in: Gives the tensor that the function gets in place of a tensor or an array. That is the
            tensor itself if it is to be known by identity.
    """

    def __init__(self, stand_in: Callable[[Any, Access], Any] = lambda tensor, access: tensor) -> None:
        self.found: list[Any] = [None] * (g.FUNCTION + 1)
        self.stand_ins: dict[int, Tensor] = {}
        """By the position of what they stand for."""
        self.aliases: list[tuple[int, int]] = []
        """Pairs of positions that held one object."""
        self.writes: list[Write] = []
        self._stand_in = stand_in
        self._guards: dict[int, Guard] = {}
        self._names = ["the positional arguments", "the keyword arguments", "the function"]
        self._positions: dict[int, int] = {}
        self._followed: dict[int, tuple[int, Access, dict[str, Any]]] = {}
        self._made: dict[int, Any] = {}
        self._places: dict[tuple[int, Any], _Place] = {}
        self._assigned: set[tuple[int, Any]] = set()
        self._sizes: list[int] = []
        self._hooks = ExitStack()
        self._package: str | None = None

    @contextmanager
    def following(self, is_used: Callable[[Tensor], bool] = lambda tensor: True) -> Iterator[None]:
        """Follow accesses during a block. Then collect its `writes`, and put everything back as it was."""
        try:
            with self._hooks, intercepted(Stateful), listening(self):
                yield
        finally:
            with listening(None):
                self._undo(is_used)

    def enter(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Follow the roots of a call, and return the arguments to make it with."""
        self.found[: g.FUNCTION + 1] = args, kwargs, function
        self._package = _package_of(function)
        with listening(None):
            self._add(_itself, g.ARGS, None, g.has_length, (tuple, len(args)), args, "the number of arguments")
            self._add(_itself, g.KWARGS, None, g.has_keys, (dict, [*kwargs]), kwargs, "the keywords")
            shown = [
                {key: self._visit(operator.getitem, root, key, f"argument {key}", Access.ARGUMENT) for key in keys}
                for root, keys in ((g.ARGS, range(len(args))), (g.KWARGS, kwargs))
            ]
            self._visit(_itself, g.FUNCTION, None, "the function", Access.STATE)
        return tuple(shown[0].values()), shown[1]

    def position(self, item: Any) -> int | None:
        """Where a tensor, its stand-in or a mutable object was found."""
        return self._positions.get(id(item))

    def guards(self) -> g.Guards:
        """The guards, once the trace has ended."""
        return g.Guards(list(self._guards.values()), self._names)

    def containers(self) -> list[int]:
        """The positions of the mutable objects that are known by their contents, and not by identity."""
        by_contents = g.has_keys, g.has_length, g.has_type
        return [at for at in set(self._positions.values()) if self._guards[at].test in by_contents]

    def created(self, holder: Any) -> None:
        """A Module that is made during the trace is no state of it."""
        self._made[id(holder)] = holder

    def reading(self, holder: Any, name: str) -> None:
        """Guard an attribute on its first use."""
        if name == "__class__" or (id(holder), name) in self._places or not self._follows(holder):
            return
        position, access, before = self._followed[id(holder)]
        label, declared = f"{self._names[position]}.{name}", inspect.getattr_static(type(holder), name, None)
        if name == "__dict__":
            if position not in self._sizes:
                self._sizes.append(position)
                for key in [key for key, value in before.items() if value is None or not isinstance(value, _PLAIN)]:
                    self.reading(holder, key)
        elif isinstance(declared, property):
            self._follow_function(declared.fget, position)
        elif _is_stored(holder, name):
            self._watch(position, name, g.attribute, _put_attribute, label, access)
        elif type(holder).__dictoffset__ and not inspect.isdatadescriptor(declared):
            self._watch(position, name, g.own_attribute, _put_attribute, label, access)
            self._follow_function(declared, position)

    def writing(self, holder: Any, name: str) -> None:
        """Keep the old value of an attribute. One that is set before it is read needs no guard."""
        if self._follows(holder) and not isinstance(inspect.getattr_static(type(holder), name, None), property):
            position, access, _ = self._followed[id(holder)]
            self._assigned.add((id(holder), name))
            old = _own(holder, name)
            place = _Place(holder, position, name, _own, _put_attribute, old, old, None, access)
            self._places.setdefault((id(holder), name), place)

    def _follows(self, holder: Any) -> bool:
        if isinstance(holder, Stateful) and id(holder) not in self._followed and id(holder) not in self._made:
            self._visit(g.given, g.ARGS, holder, type(holder).__name__, Access.STATE)
        return id(holder) in self._followed

    def _add(self, fetch: g.Fetch, parent: int, key: Any, test: g.Test, expected: Any, item: Any, name: str) -> int:
        self._guards[len(self.found)] = Guard(fetch, parent, key, test, expected)
        self.found.append(item)
        self._names.append(name)
        return len(self.found) - 1

    def _visit(self, fetch: g.Fetch, parent: int, key: Any, name: str, access: Access, replaceable: bool = True) -> Any:
        """Guard the object at a path and what it holds, and return what the function is to see there."""
        item = fetch(self.found[parent], key)

        def guard(test: g.Test, expected: Any) -> int:
            return self._add(fetch, parent, key, test, expected, item, name)

        if id(item) in self._positions:
            first = self._positions[id(item)]
            self.aliases.append((first, guard(g.anything, None)))
            return self.stand_ins.get(first, item)
        if isinstance(item, Tensor) or (isinstance(item, np.ndarray) and access is Access.ARGUMENT):
            shown: Any = self._stand_in(item, access) if replaceable else item
            position = guard(*(_identity(item) if shown is item else _likeness(item)))
            self._positions[id(shown)] = position
            if isinstance(item, Tensor):
                self._positions[id(item)] = position
            if shown is not item:
                self.stand_ins[position] = shown
            return shown
        if isinstance(item, dict | list | tuple | deque):
            return self._visit_container(item, guard, access, replaceable)
        if isinstance(item, _PLAIN) or item is ABSENT:
            guard(g.is_equal, item)
        elif isinstance(item, np.ndarray):
            guard(*((g.has_contents, item.copy()) if item.nbytes <= g.COMPARED_BYTES else _identity(item)))
        elif isinstance(item, types.MethodType | functools.partial | types.SimpleNamespace):
            position = guard(g.has_type, type(item))
            for part in _PARTS[next(kind for kind in _PARTS if isinstance(item, kind))]:
                inner = Access.STATE if access is Access.ARGUMENT and part != "__dict__" else access
                self._visit(getattr, position, part, name, inner, replaceable=part in ("__dict__", "keywords"))
        else:
            self._visit_object(item, guard, access)
        return item

    def _visit_container(self, item: Any, guard: Callable[..., int], access: Access, replaceable: bool) -> Any:
        entries = trees.items(item)
        if len(entries) > _LONG and type(item) in (dict, list, tuple) and all(map(_is_plain, entries.values())):
            position, shown = guard(g.is_equal, copy.copy(item)), entries
        else:
            shape = (g.has_keys, [*item]) if isinstance(item, dict) else (g.has_length, len(item))
            position, shown = guard(shape[0], (type(item), shape[1])), {}
        if not isinstance(item, tuple):
            self._positions[id(item)] = position
        for key in entries if shown is not entries else ():
            label = f"{self._names[position]}[{key!r}]"
            shown[key] = self._visit(operator.getitem, position, key, label, access, replaceable)
        if isinstance(item, tuple):
            return item if _are_same(shown, entries) else trees.with_items(item, shown.values())
        for key in entries:
            if shown[key] is not entries[key]:
                trees.put_item(item, key, shown[key])
        self._places[id(item), None] = _Place(item, position, None, _items, _refill, entries, shown, position, access)
        if _is_open(type(item)) and type(item).__dictoffset__ and vars(item) is not item:
            self._follow_attributes(item, position, access)
        return item

    def _visit_object(self, item: Any, guard: Callable[..., int], access: Access) -> None:
        """Dataclasses and other objects without a hash are known by their class and the attributes that are read."""
        cls = type(item)
        is_open = isinstance(item, Stateful) or _is_open(cls)
        if isinstance(item, Stateful):
            position, access = guard(*_identity(item)), Access.STATE
        elif is_open and (trees.is_record(item) or cls.__hash__ is None):
            position = guard(g.has_type, cls)
        elif cls.__hash__ is None and access is Access.ARGUMENT:
            raise DTypeError(f"arguments of a jitted function must be tensors, arrays or hashable, not {cls.__name__}")
        else:
            has_equality = cls.__eq__ is not object.__eq__
            position = guard(*((g.is_equal, _snapshot(item)) if has_equality else _identity(item)))
            access = Access.STATE if access is Access.ARGUMENT else access
        if is_open or isinstance(item, types.FunctionType):
            self._positions[id(item)] = position
        if is_open and id(item) not in self._made:
            self._follow_attributes(item, position, access)
            self._follow_function(inspect.getattr_static(cls, "__call__", None), position)
        elif self._is_users(item):
            self._follow_variables(item, position)
        elif callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
            self._visit(getattr, position, "__wrapped__", self._names[position], access)

    def _follow_attributes(self, item: Any, position: int, access: Access) -> None:
        cls = type(item)
        self._followed[id(item)] = position, access, dict(vars(item)) if cls.__dictoffset__ else {}
        self._hooks.enter_context(intercepted(cls))
        if trees.is_record(item) and cls.__dataclass_params__.frozen:  # all of a frozen dataclass is its value
            for field in dataclasses.fields(item):
                self.reading(item, field.name)

    def _follow_function(self, function: Any, parent: int) -> None:
        """A method of an object's class."""
        if id(function) not in self._positions and self._is_users(function):
            self._visit(g.given, parent, function, function.__name__, Access.VARIABLE)

    def _is_users(self, function: Any) -> bool:
        """Whether the variables of `function` are followed: it is no library's, but for that of the traced function."""
        if not isinstance(function, types.FunctionType) or self._package is None:
            return False
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        return not is_library_file(function.__code__.co_filename) or package == self._package != _package_of(Tensor)

    def _follow_variables(self, function: Any, position: int) -> None:
        code = function.__code__
        variables: list[tuple[Any, Any, Any, str]]
        variables = [(g.closure_variable, _put_closure, index, name) for index, name in enumerate(code.co_freevars)]
        variables += [(g.global_variable, _put_global, name, name) for name in _global_names(code)]
        for get, put, key, name in variables:
            value = get(function, key)
            is_builtin = value is ABSENT and name in function.__builtins__
            if not is_builtin and not isinstance(value, types.ModuleType | type):
                owner = function.__globals__ if get is g.global_variable else function.__closure__[key]
                self._watch(position, key, get, put, name, Access.VARIABLE, (id(owner), name))

    def _watch(
        self, position: int, key: Any, get: g.Fetch, put: Any, name: str, access: Access, entry: Any = None
    ) -> None:
        """Guard an attribute or a variable, and show the function a stand-in there."""
        holder, guard = self.found[position], len(self.found)
        entry = entry or (id(holder), key)
        if entry not in self._places:
            stored = _own if put is _put_attribute else get
            original = stored(holder, key)
            place = self._places[entry] = _Place(holder, position, key, stored, put, original, original, guard, access)
            shown = self._visit(get, position, key, name, access)
            if shown is not self.found[guard]:
                put(holder, key, shown)
                self._places[entry] = place._replace(shown=shown)

    def _undo(self, is_used: Callable[[Tensor], bool]) -> None:
        self._note_direct_writes()
        needed = self._ancestors([at for at, x in self.stand_ins.items() if is_used(x)] + self._followed_modules())
        for entry, place in reversed(self._places.items()):
            final = place.get(place.holder, place.key)
            is_changed = not _are_same(final, place.shown) if place.get is _items else final is not place.shown
            if not is_changed and entry not in self._assigned:
                if place.shown is not place.original:
                    place.put(place.holder, place.key, place.original)
            elif place.guard not in needed and self._is_side_effect(entry, place, final):
                if place.get is _items:
                    originals = {id(x): self.found[at] for at, x in self.stand_ins.items()}
                    _refill(place.holder, None, {key: originals.get(id(x), x) for key, x in final.items()})
                self._unguard(place.guard)
            else:
                self.writes.append(Write(place.put, place.position, place.key, final))
                place.put(place.holder, place.key, place.original)
        self.writes.reverse()
        for position in self._sizes:
            own, name = vars(self.found[position]), f"the attributes of {self._names[position]}"
            self._add(getattr, position, "__dict__", g.has_length, (type(own), len(own)), own, name)

    def _note_direct_writes(self) -> None:
        """Find what was written to `vars(holder)` itself."""
        for identity, (position, access, before) in self._followed.items():
            holder = self.found[position]
            for name in [*before, *vars(holder)] if position in self._sizes else ():
                old = before.get(name, ABSENT)
                place = _Place(holder, position, name, _own, _put_attribute, old, old, None, access)
                self._places.setdefault((identity, name), place)

    def _is_side_effect(self, entry: tuple[int, Any], place: _Place, final: Any) -> bool:
        """Whether a change is a counter, a log or a cache of the function, which is made only while tracing."""
        declared = inspect.getattr_static(type(place.holder), str(place.key), None)
        is_cache = isinstance(declared, functools.cached_property) and entry not in self._assigned
        if place.access is not Access.VARIABLE and not is_cache:
            return False
        leaves: list[Any] = []
        trees.flatten(final, leaves)
        is_log = isinstance(place.holder, list | deque) and len(final) > len(place.original)
        return is_log or not any(isinstance(leaf, Tensor) for leaf in leaves)

    def _followed_modules(self) -> list[int]:
        modules = [at for at, _, _ in self._followed.values() if isinstance(self.found[at], Stateful)]
        return modules + [first for first, _ in self.aliases]

    def _ancestors(self, positions: list[int]) -> set[int]:
        found: set[int] = set()
        for position in positions:
            while position > g.FUNCTION and position not in found:
                found.add(position)
                position = self._guards[position].parent
        return found

    def _unguard(self, top: int | None) -> None:
        """Drop the guard at a position, and those that start from it."""
        dropped = {top}
        for position, guard in self._guards.items() if top is not None else ():
            if position == top or guard.parent in dropped:
                dropped.add(position)
                self._guards[position] = Guard(g.anything, g.ARGS, None, g.anything, None)
                self.stand_ins.pop(position, None)
        self._positions = {identity: at for identity, at in self._positions.items() if at not in dropped}
        self.aliases = [pair for pair in self.aliases if pair[1] not in dropped]


_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    types.SimpleNamespace: ("__dict__",),
}


def _package_of(item: Any) -> str:
    return str(getattr(item, "__module__", None)).partition(".")[0]


def _is_plain(item: Any) -> bool:
    return isinstance(item, _PLAIN)


def _is_open(cls: type) -> bool:
    """Whether instances are followed attribute by attribute: the class is the user's or a third party's."""
    package, is_mutable = _package_of(cls), cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    if not is_mutable or issubclass(cls, type):
        return False
    is_ours = package == _package_of(Tensor) or package in sys.stdlib_module_names
    return not is_ours or cls is argparse.Namespace or dataclasses.is_dataclass(cls) or package == "collections"


def _is_stored(holder: Any, name: str) -> bool:
    """Whether an attribute is data of the instance or its class, and not computed or a method."""
    declared = inspect.getattr_static(type(holder), name, ABSENT)
    if _own(holder, name) is not ABSENT or isinstance(declared, types.MemberDescriptorType):
        return True
    return declared is not ABSENT and not hasattr(type(declared), "__get__")


def _identity(item: Any) -> tuple[g.Test, Any]:
    return (g.is_same, weakref.ref(item)) if type(item).__weakrefoffset__ else (operator.is_, item)


def _likeness(item: Any) -> tuple[g.Test, Any]:
    if isinstance(item, Tensor):
        return g.is_tensor_like, g.tensor_signature(item)
    return g.is_array_like, (type(item), item.shape, item.dtype)


def _snapshot(item: Any) -> Any:
    return copy.copy(item) if isinstance(item, set | bytearray) else item


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that `code`, or a function inside it, reads or writes."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    names += [name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _global_names(inner)]
    return tuple(dict.fromkeys(names))


def _are_same(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


def _itself(item: Any, _: Any) -> Any:
    return item


def _own(holder: Any, name: str) -> Any:
    """What the instance itself stores under `name`, in its dict or a slot."""
    if isinstance(inspect.getattr_static(type(holder), name, None), types.MemberDescriptorType):
        return getattr(holder, name, ABSENT)
    return vars(holder).get(name, ABSENT) if type(holder).__dictoffset__ else ABSENT


def _put_attribute(holder: Any, name: str, value: Any) -> None:
    if value is not ABSENT:
        object.__setattr__(holder, name, value)
    elif _own(holder, name) is not ABSENT:
        object.__delattr__(holder, name)


def _put_global(function: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        function.__globals__.pop(name, None)
    else:
        function.__globals__[name] = value


def _put_closure(function: Any, index: int, value: Any) -> None:
    if value is ABSENT:
        del function.__closure__[index].cell_contents
    else:
        function.__closure__[index].cell_contents = value


def _items(container: Any, _: Any) -> dict[Any, Any]:
    return trees.items(container)


def _refill(container: Any, _: Any, entries: dict[Any, Any]) -> None:
    trees.refill(container, entries)
