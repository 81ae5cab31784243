"""Guards: the conditions on Python objects under which a trace is valid, checked before every call.

Each guard fetches one object from an earlier one, starting at the call's arguments and the function, and tests it.
The list of all fetched objects is also how a call finds its tensors, and the objects that it must write to.
"""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpipar._tensor.tensor import Tensor

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
"""The value of an attribute or variable that is not set."""

ARGS, KWARGS, FUNCTION = range(3)
"""The positions of the objects that guards start from."""

COMPARED_BYTES = 1 << 16
"""An array attribute up to this size is compared with a copy. A larger one is only checked to be the same object."""

Fetch = Callable[[Any, Any], Any]
Test = Callable[[Any, Any], Any]


class Guard(NamedTuple):
    """`test(fetch(found[parent], key), expected)` must hold."""

    fetch: Fetch
    parent: int
    key: Any
    test: Test
    expected: Any


class Guards:
    """The guards of one trace, with a name for each."""

    def __init__(self, guards: Sequence[Guard], names: Sequence[str]) -> None:
        self._guards: list[Any] = [tuple(guard) for guard in guards]  # plain tuples unpack faster
        self._names = names

    def match(self, found: list[Any]) -> bool:
        """Whether all hold. `found` has the three roots, and gets each object that passes its test."""
        for fetch, parent, key, test, expected in self._guards:
            value = fetch(found[parent], key)
            if not test(value, expected):
                return False
            found.append(value)
        return True

    def failure(self, found: list[Any]) -> str:
        """What has changed, given the objects that a failed `match` left."""
        fetch, parent, key, test, expected = self._guards[len(found) - FUNCTION - 1]
        name, value = self._names[len(found)], fetch(found[parent], key)
        if test is is_equal:
            return f"{name}, from {expected!r} to {value!r}"
        if test is is_tensor_like and isinstance(value, Tensor) and value._value.type is not expected[1]:
            return f"{name}, from {expected[1]} to {value._value.type}"
        if test is is_array_like and isinstance(value, np.ndarray):
            return f"{name}, from {expected[2]}{list(expected[1])} to {value.dtype}{list(value.shape)}"
        return name

    def watched(self) -> list[Any]:
        """The objects that are known by identity. When one of them dies, the guards can never hold again."""
        return [expected() for _, _, _, test, expected in self._guards if test is is_same and expected() is not None]


def attribute(holder: Any, name: str) -> Any:
    """An attribute that is stored data."""
    return getattr(holder, name, ABSENT)


def own_attribute(holder: Any, name: str) -> Any:
    """An attribute in the instance's dict, which would hide a method."""
    return vars(holder).get(name, ABSENT)


def global_variable(function: Any, name: str) -> Any:
    """A global of a function's module."""
    return function.__globals__.get(name, ABSENT)


def closure_variable(function: Any, index: int) -> Any:
    """A variable that a function closes over."""
    try:
        return function.__closure__[index].cell_contents
    except ValueError:
        return ABSENT


def entry(mapping: Any, key: Any) -> Any:
    """An entry of a dict whose keys may not have been checked."""
    return dict.get(mapping, key, ABSENT)


def given(_: Any, value: Any) -> Any:
    """An object that the guard itself holds, since no path to it is known."""
    return value


def tensor_signature(tensor: Tensor) -> tuple[Any, ...]:
    """All that a trace may assume about a tensor that can be replaced by another."""
    value = tensor._value
    return type(tensor), value.type, value.tracked, value.owner and value.owner() is tensor, tensor._shard_over


def is_tensor_like(value: Any, signature: tuple[Any, ...]) -> bool:
    """Whether `value` is a tensor with this signature, and no parameter's gradient."""
    return type(value) is signature[0] and tensor_signature(value) == signature and value._grad_of is None


def is_array_like(value: Any, expected: tuple[Any, ...]) -> bool:
    """Whether `value` is an array of this class, shape and dtype."""
    return type(value) is expected[0] and value.shape == expected[1] and value.dtype == expected[2]


def has_contents(value: Any, copy: np.ndarray) -> bool:
    """Whether `value` is an array with the bits of `copy`."""
    return is_array_like(value, (type(copy), copy.shape, copy.dtype)) and value.tobytes() == copy.tobytes()


def has_keys(value: Any, expected: tuple[Any, list[Any]]) -> bool:
    """Whether `value` is a dict of this class with these keys, in order."""
    return type(value) is expected[0] and list(value) == expected[1]


def has_typed_keys(value: Any, expected: tuple[Any, list[Any]]) -> bool:
    """The same for keys that may be equal and yet differ, as 1 and 1.0 do."""
    return type(value) is expected[0] and _are_equal(value, expected[1])


def has_entries(value: Any, copy: Any) -> bool:
    """Whether `value` is a container of this class with the same objects, or equal values, in the same order."""
    is_equal_so_far = type(value) is type(copy) and _are_equal(value, copy)
    return is_equal_so_far and (not isinstance(copy, dict) or _are_equal(value.values(), copy.values()))


def _are_equal(values: Any, expected: Any) -> bool:
    if len(values) != len(expected):
        return False
    return all(map(operator.is_, values, expected)) or all(map(_is_equal_value, values, expected))


def _is_equal_value(value: Any, expected: Any) -> bool:
    is_value = isinstance(expected, Hashable) and not isinstance(expected, Tensor)
    if type(value) is type(expected) is tuple:
        return _are_equal(value, expected)
    return is_equal(value, expected) if is_value else value is expected


def is_same_and_as_long(value: Any, expected: tuple[Any, int]) -> bool:
    """Whether `value` is this very container, and still of this length."""
    return value is expected[0] and len(value) == expected[1]


def has_length(value: Any, expected: tuple[Any, int]) -> bool:
    """Whether `value` is a sequence of this class and length."""
    return type(value) is expected[0] and len(value) == expected[1]


def has_type(value: Any, expected: type) -> bool:
    """Whether `value` is of just this class."""
    return type(value) is expected


def is_equal(value: Any, expected: Any) -> bool:
    """1, 1.0 and True are equal, and so are 0.0 and -0.0, but they do not compute the same."""
    if value is expected or type(value) is not type(expected):
        return value is expected
    return repr(value) == repr(expected) if isinstance(value, float | np.floating) else bool(value == expected)


def is_same(value: Any, reference: "weakref.ref[Any]") -> bool:
    """Whether `value` is the object that `reference` refers to."""
    return reference() is value is not None


def anything(*_: Any) -> bool:
    """Fetches and tests nothing."""
    return True
