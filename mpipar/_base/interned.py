"""Immutable objects of which equal ones are the same object, so that they hash and compare by identity."""

from typing import Any
from weakref import WeakValueDictionary


class Interned(type):
    """Metaclass: calling the class with equal positional arguments returns the same instance."""

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        cls._instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()

    def __call__(cls, *args: Any) -> Any:
        instance = cls._instances.get(args)
        if instance is None:
            instance = cls._instances[args] = super().__call__(*args)
        return instance
