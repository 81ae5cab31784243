"""Reads and writes what Python objects store, past their classes' own code."""

import argparse
import copy
import dataclasses
import enum
import inspect
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpipar._tensor.tensor import Tensor
from mpipar._transforms import trees
from mpipar._transforms.guards import ABSENT
from mpipar._transforms.interception import Stateful

_PLAIN = (int, float, complex, str, bytes, np.generic, type(None), enum.Enum)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

CONTAINERS = dict, list, tuple, deque
FLAT = set, bytearray, np.ndarray
"""Mutable objects whose contents are values, and not objects to follow."""


def package_of(item: Any) -> str:
    """The top-level package that defines a function or a class."""
    return str(getattr(item, "__module__", None)).partition(".")[0]


def is_plain(item: Any) -> bool:
    """Whether `item` is an immutable value with nothing inside to follow."""
    return isinstance(item, _PLAIN)


def is_open(cls: type) -> bool:
    """Whether instances are followed attribute by attribute: the class is the user's or a third party's."""
    package, is_mutable = package_of(cls), cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    if not is_mutable or issubclass(cls, type):
        return False
    is_ours = package == package_of(Tensor) or package in sys.stdlib_module_names
    return not is_ours or cls is argparse.Namespace or dataclasses.is_dataclass(cls) or package == "collections"


def is_stored(holder: Any, name: str) -> bool:
    """Whether an attribute is data of the instance or its class, and not computed or a method."""
    declared = inspect.getattr_static(type(holder), name, ABSENT)
    if own(holder, name) is not ABSENT or isinstance(declared, types.MemberDescriptorType):
        return True
    return declared is not ABSENT and not hasattr(type(declared), "__get__")


def own(holder: Any, name: str) -> Any:
    """What the instance itself stores under `name`, in its dict or a slot."""
    if isinstance(inspect.getattr_static(type(holder), name, None), types.MemberDescriptorType):
        return getattr(holder, name, ABSENT)
    return vars(holder).get(name, ABSENT) if type(holder).__dictoffset__ else ABSENT


def put_attribute(holder: Any, name: str, value: Any) -> None:
    """Set or delete an attribute, without running the class's code."""
    if value is not ABSENT:
        object.__setattr__(holder, name, value)
    elif own(holder, name) is not ABSENT:
        object.__delattr__(holder, name)


def put_global(function: Any, name: str, value: Any) -> None:
    """Set or delete a global of a function's module."""
    if value is ABSENT:
        function.__globals__.pop(name, None)
    else:
        function.__globals__[name] = value


def put_closure(function: Any, index: int, value: Any) -> None:
    """Set or delete a variable that a function closes over."""
    if value is ABSENT:
        del function.__closure__[index].cell_contents
    else:
        function.__closure__[index].cell_contents = value


def contents(container: Any, _: Any = None) -> Any:
    """A copy of a flat object, or a container's entries."""
    return copy.copy(container) if isinstance(container, FLAT) else trees.items(container)


def put_contents(container: Any, _: Any, new: Any) -> None:
    """Overwrite an object in place with what `contents` gave."""
    if isinstance(container, set):
        container.clear()
        container.update(new)
    elif isinstance(container, FLAT):
        container[... if isinstance(container, np.ndarray) else slice(None)] = new  # type: ignore[index]
    else:
        trees.refill(container, new)


def are_same_contents(a: Any, b: Any) -> bool:
    """Whether two results of `contents` have the same bits, or the very same entries."""
    if isinstance(a, FLAT):
        return a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


def builtin_base(cls: type) -> Any:
    """The nearest base class that is not defined in Python."""
    return next(base for base in cls.__mro__ if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE)


def fields(item: Any) -> dict[str, Any]:
    """The instance attributes and slots of an object that consists of nothing else; none for any other."""
    cls = type(item)
    is_followed = isinstance(item, Stateful | types.SimpleNamespace) or (is_open(cls) and not isinstance(item, Tensor))
    if is_plain(item) or not is_followed or builtin_base(cls) not in (object, types.SimpleNamespace):
        return {}
    declared = [pair for base in cls.__mro__ if "__slots__" in vars(base) for pair in vars(base).items()]
    slots = {name: own(item, name) for name, x in declared if isinstance(x, types.MemberDescriptorType)}
    return {name: x for name, x in slots.items() if x is not ABSENT} | (vars(item) if cls.__dictoffset__ else {})


def reachable(root: Any, stop: Callable[[Any], bool] = lambda item: False) -> Iterator[Any]:
    """`root`, and all in its entries and fields and in theirs, but for what is behind an object where `stop` holds."""
    pending, seen = [root], set()
    while pending:
        yield (item := pending.pop())
        if not is_plain(item) and id(item) not in seen and not stop(item):
            seen.add(id(item))
            pending += (trees.items(item) if isinstance(item, CONTAINERS) else fields(item)).values()


def methods(cls: type, name: str) -> list[Any]:
    """The functions behind a method or property, in a class and in the bases that `super()` may reach."""
    declared = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    inner = {property: "fget", staticmethod: "__func__", classmethod: "__func__"}
    return [getattr(x, inner[type(x)]) if type(x) in inner else x for x in declared]
