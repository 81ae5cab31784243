"""Functions that run before or after a Module's `forward`."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from mpipar._base.errors import DTypeError


class Hook(NamedTuple):
    """An entry of `Module._hooks`. That tuple is replaced and never changed, which is how `jit` notices."""

    function: Callable[..., Any]
    is_before: bool
    with_kwargs: bool
    is_part_of_forward: bool = False
    """Whether it runs before all others, even those that are prepended later, so that they see its result."""


class HookHandle:
    """Removes a hook: with `remove()`, or at the end of a `with` block."""

    def __init__(self, module: Any, hook: Hook) -> None:
        self._module, self._hook = weakref.ref(module), hook

    def remove(self) -> None:
        """Take the hook off its module, if it is still there."""
        if (module := self._module()) is not None:
            module._hooks = tuple(hook for hook in module._hooks if hook is not self._hook)

    def __enter__(self) -> "HookHandle":
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()


def register(module: Any, hook: Hook, prepend: bool) -> HookHandle:
    """Add a hook to a module, as its first or its last."""
    if not callable(hook.function):
        raise DTypeError(f"a hook is a function, not {type(hook.function).__name__}")
    module._hooks = (hook, *module._hooks) if prepend else (*module._hooks, hook)
    return HookHandle(module, hook)


def forward_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`module.forward(*args, **kwargs)`, between the module's hooks."""
    for hook in _hooks_of(module, is_before=True):
        new = hook.function(module, args, kwargs) if hook.with_kwargs else hook.function(module, args)
        if new is None:
            continue
        if not hook.with_kwargs:
            args = new if isinstance(new, tuple) else (new,)
        elif isinstance(new, tuple) and len(new) == 2 and isinstance(new[1], dict):
            args, kwargs = new
        else:
            raise DTypeError(f"a pre-hook with_kwargs returns None or (args, kwargs), not {type(new).__name__}")
    output = module.forward(*args, **kwargs)
    for hook in _hooks_of(module, is_before=False):
        new = hook.function(module, args, kwargs, output) if hook.with_kwargs else hook.function(module, args, output)
        output = output if new is None else new
    return output


def _hooks_of(module: Any, is_before: bool) -> list[Hook]:
    """A subclass may keep things of its own under the name `_hooks`."""
    hooks = [hook for hook in module._hooks if isinstance(hook, Hook) and hook.is_before is is_before]
    return sorted(hooks, key=lambda hook: not hook.is_part_of_forward)
