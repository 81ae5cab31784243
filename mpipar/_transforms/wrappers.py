"""The base of what `jit`, `recompute` and `microbatch` return, which stands in for the function or Module it wraps."""

import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from mpipar._base.errors import DTypeError
from mpipar._base.pytorch import refuse_pytorch
from mpipar._transforms.interception import Stateful


class Wrapper:
    """Calls `call(wrapped, *args, **kwargs)`. Around a Module, its attributes and methods are the Module's."""

    __wrapped__: Any

    def __init__(self, wrapped: Callable[..., Any], name: str, call: Callable[..., Any] | None = None) -> None:
        refuse_pytorch(wrapped, name)
        if not callable(wrapped):
            raise DTypeError(f"{name} needs a function or a Module, not {type(wrapped).__name__}")
        described = {str(x): getattr(wrapped, x) for x in functools.WRAPPER_ASSIGNMENTS if hasattr(wrapped, x)}
        vars(self).update(described, __wrapped__=wrapped, _call=call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the wrapped function, transformed."""
        return self._call(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None or unwrapped(self) is not self else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        module = self if name.startswith("__") else unwrapped(self)
        if module is self:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(module, name)
        if not isinstance(found, types.MethodType):
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = found(*args, **kwargs)
            return self if result is module else result  # so that `jit(model).eval()` is still compiled

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if unwrapped(self) is self else setattr(unwrapped(self), name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if unwrapped(self) is self else delattr(unwrapped(self), name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(vars(self), __wrapped__=copy.deepcopy(self.__wrapped__, memo))
        return twin


def unwrapped(item: Any) -> Any:
    """The Module inside any number of wrappers, also where they wrap its `forward`; or else `item` itself."""
    inner = item
    while isinstance(inner, Wrapper):
        inner = vars(inner).get("__wrapped__")
    if inner is not item and isinstance(inner, types.MethodType) and inner.__name__ in ("forward", "__call__"):
        inner = inner.__self__
    return inner if isinstance(inner, Stateful) else item
