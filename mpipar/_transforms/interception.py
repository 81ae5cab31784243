"""Tells a listener which attributes of Python objects are read and written while a function is traced.

The hooks are put on classes for the length of a trace and taken off again, so other code pays nothing for them.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

_HOOKS = "__getattribute__", "__setattr__", "__delattr__"


class Listener(Protocol):
    """Is told about an access before it happens."""

    def reading(self, holder: Any, name: str) -> None:
        """An attribute is about to be read."""

    def writing(self, holder: Any, name: str) -> None:
        """An attribute is about to be set or deleted."""

    def created(self, holder: Any) -> None:
        """A Stateful object has been made."""


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()
_users: Counter[type] = Counter()
_replaced: dict[type, dict[str, Any]] = {}
_installing = threading.RLock()


class Stateful:
    """Base class of objects whose attributes a trace follows however it reaches them: Modules."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        if _current.listener is not None:
            _current.listener.created(made)
        return made


def current_listener() -> Listener | None:
    """Who is told about this thread's accesses."""
    return _current.listener


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send this thread's accesses to `listener`, or to nobody."""
    outer, _current.listener = _current.listener, listener
    try:
        yield
    finally:
        _current.listener = outer


@contextmanager
def intercepted(cls: type) -> Iterator[None]:
    """Report the accesses to instances of `cls`, which must be defined in Python."""
    with _installing:
        if not _users[cls]:
            _replaced[cls] = {hook: vars(cls).get(hook) for hook in _HOOKS}
            for hook, own in _replaced[cls].items():
                type.__setattr__(cls, hook, _reporting(cls, hook, own))
        _users[cls] += 1
    try:
        yield
    finally:
        with _installing:
            _users[cls] -= 1
            if not _users[cls]:
                del _users[cls]
                for hook, own in _replaced.pop(cls).items():
                    type.__delattr__(cls, hook) if own is None else type.__setattr__(cls, hook, own)


def _reporting(cls: type, hook: str, own: Any) -> Any:
    def method(self: Any, name: str, *value: Any) -> Any:
        if (listener := _current.listener) is not None:
            _current.listener = None  # the listener looks at attributes too
            try:
                listener.reading(self, name) if hook == "__getattribute__" else listener.writing(self, name)
            finally:
                _current.listener = listener
        return own(self, name, *value) if own else getattr(super(cls, self), hook)(name, *value)

    return method
