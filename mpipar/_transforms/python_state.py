"""Follows the Python objects that a traced function reads and writes, and undoes the writes.

It starts from the arguments and from the variables that the function names. Containers are followed into at once,
other objects attribute by attribute as they are read. Modules are followed however the function reaches them.
"""

import copy
import dataclasses
import enum
import functools
import inspect
import operator
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from mpipar._base.errors import DTypeError
from mpipar._base.location import is_library_file
from mpipar._tensor.tensor import Tensor
from mpipar._tensor.varying import with_values
from mpipar._transforms import guards as g
from mpipar._transforms import objects, trees, variables
from mpipar._transforms.guards import ABSENT, Guard
from mpipar._transforms.interception import Stateful, intercepted, listening

_FLOATS = float, np.float32, np.float64
_LONG = 64
"""A longer container of plain values is compared as a whole."""
_LARGE = 4096
"""A container that is no argument, with more objects inside and no tensor, is known by its identity and length."""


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
        varying: From the name and the position of a float argument and its value, what the function gets instead.
    """

    def __init__(
        self,
        stand_in: Callable[[Any, Access], Any] = lambda tensor, access: tensor,
        varying: Callable[[str, int, Any], Any] = lambda name, position, number: number,
    ) -> None:
        self.found: list[Any] = [None] * (g.FUNCTION + 1)
        self.stand_ins: dict[int, Tensor] = {}
        """By the position of what they stand for."""
        self.aliases: list[tuple[int, int]] = []
        """Pairs of positions that held one object."""
        self.writes: list[Write] = []
        self.asks_for_types = False
        """Whether a function of the user's names the built-in `type`."""
        self._stand_in, self._varying, self._has_varying = stand_in, varying, False
        self._guards: dict[int, Guard] = {}
        self._names = ["the positional arguments", "the keyword arguments", "the function"]
        self._positions: dict[int, int] = {}
        self._followed: dict[int, tuple[int, Access, dict[str, Any]]] = {}
        self._made: dict[int, Any] = {}
        self._places: dict[tuple[int, Any], _Place] = {}
        self._assigned: set[tuple[int, Any]] = set()
        self._reads: Counter[tuple[int, Any]] = Counter()
        """For each attribute, how many more times it was read than set. A counter that is only counted has 0."""
        self._uses: dict[tuple[int, Any], variables.Use] = {}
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
        self._package = objects.package_of(function)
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
        by_contents = g.has_keys, g.has_typed_keys, g.has_length, g.has_type, g.has_entries, g.has_contents
        return [at for at in set(self._positions.values()) if self._guards[at].test in by_contents]

    def created(self, holder: Any) -> None:
        """A Module that is made during the trace is no state of it."""
        self._made[id(holder)] = holder

    def reading(self, holder: Any, name: str) -> None:
        """Guard an attribute on its first use."""
        if name == "__class__" or not self._follows(holder):
            return
        self._reads[id(holder), name] += 1
        if (id(holder), name) in self._places:
            return
        position, access, before = self._followed[id(holder)]
        label, declared = f"{self._names[position]}.{name}", inspect.getattr_static(type(holder), name, None)
        if name == "__dict__":
            if position not in self._sizes:
                self._sizes.append(position)
                for key in [key for key, value in before.items() if value is None or not objects.is_plain(value)]:
                    self.reading(holder, key)
        elif isinstance(declared, property):
            self._follow_methods(holder, name, position)
        elif objects.is_stored(holder, name):
            self._watch(position, name, g.attribute, objects.put_attribute, label, access)
        elif not inspect.isdatadescriptor(declared):
            if type(holder).__dictoffset__:
                self._watch(position, name, g.own_attribute, objects.put_attribute, label, access)
            self._follow_methods(holder, name, position)

    def writing(self, holder: Any, name: str) -> None:
        """Keep the old value of an attribute. One that is set before it is read needs no guard."""
        if self._follows(holder) and not isinstance(inspect.getattr_static(type(holder), name, None), property):
            position, access, _ = self._followed[id(holder)]
            self._assigned.add((id(holder), name))
            self._reads[id(holder), name] -= 1
            old = objects.own(holder, name)
            place = _Place(holder, position, name, objects.own, objects.put_attribute, old, old, None, access)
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
        if isinstance(item, objects.CONTAINERS):
            return self._visit_container(item, guard, access, replaceable)
        if type(item) in _FLOATS and access is Access.ARGUMENT and replaceable:
            shown = self._varying(name, len(self.found), item)
            self._has_varying |= shown is not item
            guard(*((g.is_equal, item) if shown is item else (g.has_type, type(item))))
            return shown
        if objects.is_plain(item) or item is ABSENT:
            guard(g.is_equal, item)
        elif isinstance(item, np.ndarray) and item.nbytes > g.COMPARED_BYTES:
            guard(*_identity(item))
        elif isinstance(item, objects.FLAT):
            before = objects.contents(item)
            position = guard(g.has_contents if isinstance(item, np.ndarray) else g.is_equal, before)
            self._positions[id(item)] = position
            self._keep_contents(item, position, before, before, access)
        elif isinstance(item, types.MappingProxyType):
            self._visit(_copied, guard(g.has_type, type(item)), None, name, access, replaceable=False)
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
        is_long = len(entries) > _LONG
        if is_long and access is not Access.ARGUMENT and _is_large_data(item):
            position, shown = guard(g.is_same_and_as_long, (item, len(item))), entries
        elif is_long and type(item) in (dict, list, tuple) and all(map(objects.is_plain, entries.values())):
            position, shown = guard(g.has_entries, copy.copy(item)), entries
        else:
            position, shown = guard(*_shape(item)), {}
        if not isinstance(item, tuple):
            self._positions[id(item)] = position
        fetch = g.entry if access is Access.VARIABLE and isinstance(item, dict) else operator.getitem
        for key in entries if shown is not entries else ():
            label = f"{self._names[position]}[{key!r}]"
            shown[key] = self._visit(fetch, position, key, label, access, replaceable)
        if isinstance(item, tuple):
            return item if objects.are_same_contents(shown, entries) else trees.with_items(item, shown.values())
        for key in entries:
            if shown[key] is not entries[key]:
                trees.put_item(item, key, shown[key])
        self._keep_contents(item, position, entries, shown, access)
        if objects.is_open(type(item)) and type(item).__dictoffset__ and vars(item) is not item:
            self._follow_attributes(item, position, access)
        return item

    def _keep_contents(self, item: Any, position: int, original: Any, shown: Any, access: Access) -> None:
        get, put = objects.contents, objects.put_contents
        self._places[id(item), None] = _Place(item, position, None, get, put, original, shown, position, access)

    def _visit_object(self, item: Any, guard: Callable[..., int], access: Access) -> None:
        """Dataclasses and other objects without a hash are known by their class and the attributes that are read."""
        cls = type(item)
        is_open = isinstance(item, Stateful) or objects.is_open(cls)
        if isinstance(item, Stateful):
            position, access = guard(*_identity(item)), Access.STATE
        elif is_open and (trees.is_record(item) or cls.__hash__ is None):
            position = guard(g.has_type, cls)
        elif cls.__hash__ is None and access is Access.ARGUMENT:
            raise DTypeError(f"arguments of a jitted function must be tensors, arrays or hashable, not {cls.__name__}")
        else:
            has_equality = cls.__eq__ is not object.__eq__
            position = guard(*((g.is_equal, item) if has_equality else _identity(item)))
            access = Access.STATE if access is Access.ARGUMENT else access
        if is_open or isinstance(item, types.FunctionType):
            self._positions[id(item)] = position
        if is_open and id(item) not in self._made:
            self._follow_attributes(item, position, access)
            self._follow_methods(item, "__call__", position)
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

    def _follow_methods(self, item: Any, name: str, position: int) -> None:
        for function in objects.methods(type(item), name):
            if id(function) not in self._positions and self._is_users(function):
                self._visit(g.given, position, function, function.__name__, Access.VARIABLE)

    def _is_users(self, function: Any) -> bool:
        """Whether the variables of `function` are followed: it is no library's, but for that of the traced function."""
        if not isinstance(function, types.FunctionType) or self._package is None:
            return False
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        is_beside_it = package == self._package != objects.package_of(Tensor)
        return is_beside_it or not is_library_file(function.__code__.co_filename)

    def _follow_variables(self, function: Any, position: int) -> None:
        code = function.__code__
        for (name, is_global), use in variables.uses(code).items():
            key: Any = name if is_global else code.co_freevars.index(name)
            get: g.Fetch = g.global_variable if is_global else g.closure_variable
            value = get(function, key)
            is_builtin = value is ABSENT and name in function.__builtins__
            self.asks_for_types |= is_builtin and name == "type"
            if not is_builtin and not isinstance(value, types.ModuleType | type):
                entry = id(function.__globals__ if is_global else function.__closure__[key]), name
                self._uses[entry] = self._uses.get(entry, use) | use
                put = objects.put_global if is_global else objects.put_closure
                self._watch(position, key, get, put, name, Access.VARIABLE, entry)
        for name, defaults in ("__defaults__", function.__defaults__), ("__kwdefaults__", function.__kwdefaults__):
            if not all(map(objects.is_plain, trees.items(defaults).values())):
                self._visit(getattr, position, name, f"{function.__name__}.{name}", Access.VARIABLE, replaceable=False)

    def _watch(
        self, position: int, key: Any, get: g.Fetch, put: Any, name: str, access: Access, entry: Any = None
    ) -> None:
        """Guard an attribute or a variable, and show the function a stand-in there."""
        holder, guard = self.found[position], len(self.found)
        entry = entry or (id(holder), key)
        if entry not in self._places:
            stored = objects.own if put is objects.put_attribute else get
            original = stored(holder, key)
            place = self._places[entry] = _Place(holder, position, key, stored, put, original, original, guard, access)
            shown = self._visit(get, position, key, name, access)
            if shown is not self.found[guard]:
                put(holder, key, shown)
                self._places[entry] = place._replace(shown=shown)

    def _undo(self, is_used: Callable[[Tensor], bool]) -> None:
        self._note_direct_writes()
        needed = self._ancestors([at for at, x in self.stand_ins.items() if is_used(x)] + self._followed_modules())
        side_effects = []
        for entry, place in reversed(self._places.items()):
            final, is_contents = place.get(place.holder, place.key), place.get is objects.contents
            is_changed = not objects.are_same_contents(final, place.shown) if is_contents else final is not place.shown
            if not is_changed and entry not in self._assigned:
                if place.shown is not place.original:
                    place.put(place.holder, place.key, place.original)
            elif self._is_side_effect(entry, place, final, needed):
                final = with_values(final) if self._has_varying else final  # a log is to hold real numbers
                side_effects.append((place, final))
                if is_contents and isinstance(final, dict):
                    originals = {id(x): self.found[at] for at, x in self.stand_ins.items()}
                    trees.refill(place.holder, {key: originals.get(id(x), x) for key, x in final.items()})
                elif self._has_varying and not is_contents:
                    place.put(place.holder, place.key, final)
            else:
                if is_contents and (guard := self._guards[place.position]).test is g.is_same_and_as_long:
                    before = copy.copy(place.holder)  # the write replaces all entries, so it depends on them all
                    trees.refill(before, place.original)
                    self._guards[place.position] = guard._replace(test=g.has_entries, expected=before)
                self.writes.append(Write(place.put, place.position, place.key, final))
                place.put(place.holder, place.key, place.original)
        self.writes.reverse()
        for position in self._sizes:
            own, name = vars(self.found[position]), f"the attributes of {self._names[position]}"
            self._add(getattr, position, "__dict__", g.has_length, (type(own), len(own)), own, name)
        needed |= self._ancestors([write.holder for write in self.writes])
        self._unguard({*self._unread_entries(), *(at for x in side_effects for at in self._outdated(*x))} - needed)

    def _note_direct_writes(self) -> None:
        """Find what was written to `vars(holder)` itself."""
        for identity, (position, access, before) in self._followed.items():
            holder = self.found[position]
            for name in [*before, *vars(holder)] if position in self._sizes else ():
                old = before.get(name, ABSENT)
                place = _Place(holder, position, name, objects.own, objects.put_attribute, old, old, None, access)
                self._places.setdefault((identity, name), place)

    def _is_side_effect(self, entry: tuple[int, Any], place: _Place, final: Any, needed: set[int]) -> bool:
        """Whether a change is a counter, a log or a cache of the function, which is made only while tracing."""
        declared = inspect.getattr_static(type(place.holder), str(place.key), None)
        is_cache = isinstance(declared, functools.cached_property) and entry not in self._assigned
        if place.access is not Access.VARIABLE and not is_cache:
            return False
        if isinstance(place.holder, objects.FLAT):
            return True
        if place.get is objects.contents:
            if self._are_changed_entries_read(place, final, needed):
                return False
            final = [x for key, x in final.items() if x is not place.shown.get(key, ABSENT)]
        elif place.guard in needed or (not is_cache and self._is_read(entry, place)):
            return False
        return not any(isinstance(x, Tensor) for x in objects.reachable(final))

    def _are_changed_entries_read(self, place: _Place, final: dict[Any, Any], needed: set[int]) -> bool:
        """Whether the old value of a changed entry of a container is known to be used, or has been taken out."""
        changed = {key for key, old in place.shown.items() if final.get(key, ABSENT) is not old}
        if not changed <= final.keys() or (not isinstance(place.holder, dict) and place.guard in needed):
            return True
        uses = [use for entry, use in self._uses.items() if self._places[entry].original is place.holder]
        read = [key for at, key in self._entries(place.position) if at in needed]
        return not changed.isdisjoint([*read, *(key for use in uses for key in use.read_keys)])

    def _is_read(self, entry: tuple[int, Any], place: _Place) -> bool:
        """Whether the old value of a variable or an attribute may have been used for more than counting."""
        if entry in self._uses:
            return self._uses[entry].is_read
        return place.guard is not None and (self._reads[entry] > 0 or type(place.original) not in (int, float))

    def _entries(self, position: int) -> list[tuple[int, Any]]:
        """The position and key of each guarded entry of a container."""
        return [(at, x.key) for at, x in self._guards.items() if x.parent == position and x.fetch is g.entry]

    def _outdated(self, place: _Place, final: Any) -> list[int]:
        """The guards that a side effect breaks. The other entries of a dict may be settings, and stay guarded."""
        if place.get is not objects.contents or not isinstance(place.holder, dict):
            return [] if place.guard is None else [place.guard]
        self._allow_any_keys(place.position)
        return [at for at, key in self._entries(place.position) if final.get(key, ABSENT) is not place.shown[key]]

    def _unread_entries(self) -> list[int]:
        """The other entries of each dict that is only in a variable, and only used as in `state["w"]`."""
        unread, whole = [], {*(write.holder for write in self.writes), *(at for pair in self.aliases for at in pair)}
        for entry, use in self._uses.items():
            at = self._places[entry].guard
            if at is None or at in whole or use.escapes:
                continue
            if self._guards[at].test is g.has_keys and type(self.found[at]) is dict:
                self._allow_any_keys(at)
                unread += [position for position, key in self._entries(at) if key not in use.keys]
        return unread

    def _allow_any_keys(self, position: int) -> None:
        self._guards[position] = self._guards[position]._replace(test=g.has_type, expected=type(self.found[position]))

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

    def _unguard(self, dropped: set[int]) -> None:
        """Drop the guards at some positions, and those that start from them."""
        for position, guard in self._guards.items():
            if position in dropped or guard.parent in dropped:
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


def _is_large_data(container: Any) -> bool:
    inside = list(objects.reachable(container))
    return len(inside) > _LARGE and not any(isinstance(x, Tensor | Stateful) for x in inside)


def _shape(container: Any) -> tuple[g.Test, Any]:
    if not isinstance(container, dict):
        return g.has_length, (type(container), len(container))
    test = g.has_keys if all(type(key) is str for key in container) else g.has_typed_keys
    return test, (type(container), [*container])


def _copied(mapping: Any, _: Any) -> dict[Any, Any]:
    return dict(mapping)


def _identity(item: Any) -> tuple[g.Test, Any]:
    return (g.is_same, weakref.ref(item)) if type(item).__weakrefoffset__ else (operator.is_, item)


def _likeness(item: Any) -> tuple[g.Test, Any]:
    if isinstance(item, Tensor):
        return g.is_tensor_like, g.tensor_signature(item)
    return g.is_array_like, (type(item), item.shape, item.dtype)


def _itself(item: Any, _: Any) -> Any:
    return item
