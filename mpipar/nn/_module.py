"""Parameter and Module."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, ShapeError
from mpipar._base.pytorch import refuse_pytorch
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Role
from mpipar._sharding.grid import Grid
from mpipar._tensor.distribute import tensor
from mpipar._tensor.operands import Operand
from mpipar._tensor.state import assign_all, change_dtype
from mpipar._tensor.tensor import Tensor, as_leaf
from mpipar._transforms.interception import Stateful
from mpipar._transforms.stages import lent_to
from mpipar._transforms.wrappers import unwrapped
from mpipar.nn._hooks import Hook, HookHandle, forward_with_hooks, register
from mpipar.nn._printing import tree_text

SomeModule = TypeVar("SomeModule", bound="Module")


class Parameter(Tensor):
    """A Tensor that a Module trains. It keeps the layout of `value`."""

    _is_parameter = True
    _trainable_before_lora: bool | None = None

    def __init__(self, value: Operand, requires_grad: bool = True) -> None:
        self._value = as_leaf(value if isinstance(value, Tensor) else tensor(value), role=Role.PARAMETER)
        self.requires_grad = requires_grad


class Module(Stateful):
    """Base class of layers and models: set attributes in `__init__`, and define `forward`.

    Attributes that are Parameters are trained, and other Tensors are buffers. Both, and Modules, may sit in lists,
    tuples and dicts.
    """

    _training = True
    _stage: Grid | None = None
    _hooks: tuple[Any, ...] = ()
    _input_dim: int | None = None
    """Of a linear layer, the dim of its `weight` that meets the input."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` and the hooks. A pipeline stage runs them on its own ranks, and its inputs are sent there."""
        stage = self._stage
        if stage is None or stage is now.stage:
            return forward_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)
        with lent_to(stage, (args, kwargs)), setting(stage=stage):
            return forward_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after each `forward`. Unless it returns None, that is the new output.

        Args:
            hook: Under `jit` it is traced with the rest, and adding or removing it traces again.
            prepend: Run it before the hooks that are there already.
            with_kwargs: Call `hook(module, args, kwargs, output)` instead.

        Returns:
            A handle, whose `remove()` takes the hook off. So does the end of a `with` block on it.
        """
        return register(self, Hook(hook, False, bool(with_kwargs)), prepend)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before each `forward`. It may return new `args`, or one argument.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and may return a new `(args, kwargs)`. The rest is as for
        `register_forward_hook`.
        """
        return register(self, Hook(hook, True, bool(with_kwargs)), prepend)

    @property
    def training(self) -> bool:
        """Whether the module is in train mode."""
        return self._training

    def train(self: SomeModule, mode: bool = True) -> SomeModule:
        """Put this module and all inside it in train mode, or in eval mode with False."""
        for module in self.modules():
            module._training = bool(mode)
        return self

    def eval(self: SomeModule) -> SomeModule:
        """Switch dropout off, and make batch norm use its running statistics."""
        return self.train(False)

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module, as "", and each one inside it with its dotted path."""
        return _distinct(self, Module)

    def modules(self) -> list["Module"]:
        """This module and all inside it."""
        return [module for _, module in self.named_modules()]

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """Each module directly inside this one, once, with its path: `"head"`, or `"blocks.0"` for one in a list."""
        return _children(self)

    def children(self) -> list["Module"]:
        """The modules directly inside this one."""
        return [child for _, child in _children(self)]

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each Parameter with its dotted path. A tied one comes once, under its first."""
        return _distinct(self, Parameter)

    def parameters(self) -> list[Parameter]:
        """Each Parameter once."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Each Tensor that is no Parameter, with its dotted path. A tied one comes once."""
        return ((path, x) for path, x in _distinct(self, Tensor) if not isinstance(x, Parameter))

    def buffers(self) -> list[Tensor]:
        """Each buffer once."""
        return [buffer for _, buffer in Module.named_buffers(self)]

    def requires_grad_(self: SomeModule, requires_grad: bool = True) -> SomeModule:
        """Make all float parameters trainable or, with False, freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad = bool(requires_grad) and parameter.dtype in dtypes.INEXACT
        return self

    def astype(self: SomeModule, dtype: Any) -> SomeModule:
        """Convert the float parameters, gradients and buffers in place. Do it before making an optimizer.

        Layouts and ties stay. A first value that has not been drawn yet takes no memory until it is needed.
        """
        if (dtype := dtypes.as_dtype(dtype)) not in dtypes.FLOATS:
            raise DTypeError(f"a module is converted to a float dtype, such as mp.bfloat16, not to {dtype}")
        for _, x in _distinct(self, Tensor):
            if x.dtype in dtypes.FLOATS:
                change_dtype(x, dtype)
            elif x.dtype in dtypes.COMPLEX:
                change_dtype(x, dtypes.complex_of(dtype))
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers by dotted path: the tensors themselves, not copies. A tied one comes once."""
        return dict(_distinct(self, Tensor))

    def load_state_dict(self, state: Mapping[str, Operand]) -> None:
        """Assign arrays or tensors by the keys of `state_dict`. Nothing changes unless all keys and shapes fit."""
        own = self.state_dict()
        if set(state) != set(own):
            missing, surplus = sorted(set(own) - set(state)), sorted(set(state) - set(own))
            raise ArgumentError(f"the state does not fit this module: missing {missing}, surplus {surplus}")
        wrong = [key for key, x in own.items() if tuple(state[key].shape) != x._value.shape]
        if wrong:
            raise ShapeError(f"the state has other shapes than this module for {wrong}")
        assign_all(list(own.values()), [state[key] for key in own], "load_state_dict")

    def zero_grad(self) -> None:
        """Drop the parameters' gradients."""
        for parameter in self.parameters():
            parameter.grad = None

    def __repr__(self) -> str:
        return tree_text(members(self))


def members(root: Module) -> Iterator[tuple[str, Any]]:
    """Every Module and Tensor under `root`, under every path that leads to it, in the order in which they were set.

    A Module inside `jit`, `recompute` or `microbatch` counts as itself, unless it is also there without them.
    """

    def visit(path: str, item: Any, above: tuple[int, ...], plain: set[int] | None) -> Iterator[tuple[str, Any]]:
        if (inner := unwrapped(item)) is not item:
            wrapped.append(inner)
            if plain is None or id(inner) in plain:
                return
            item = inner
        if id(item) in above or isinstance(item, Hook):
            return
        if isinstance(item, Module | Tensor):
            yield path, item
        inside = vars(item) if isinstance(item, Module) else item
        pairs = (
            inside.items() if isinstance(inside, dict) else enumerate(item) if isinstance(item, list | tuple) else ()
        )
        for key, child in list(pairs):
            yield from visit(f"{path}.{key}" if path else str(key), child, (*above, id(item)), plain)

    wrapped: list[Module] = []
    found = list(visit("", unwrapped(root), (), None))
    return visit("", unwrapped(root), (), {id(item) for _, item in found}) if wrapped else iter(found)


def _children(root: Module) -> Iterator[tuple[str, Module]]:
    first: dict[int, tuple[str, Module]] = {}
    latest = None
    for path, item in members(root):
        if path and isinstance(item, Module) and not (latest and path.startswith(latest)):
            latest = f"{path}."
            first.setdefault(id(item), (path, item))
    return iter(first.values())


def as_module(item: Any, caller: str) -> Module:
    """The Module that `item` is or wraps."""
    module = unwrapped(item)
    if not isinstance(module, Module):
        refuse_pytorch(item, caller)
        kind = f"{type(item).__module__}.{type(item).__qualname__}"
        raise DTypeError(f"{caller} takes an mp.nn.Module, not a {kind}; keep the tensors in a subclass of that")
    return module


def _distinct(root: Module, kind: type) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for path, item in members(root):
        if isinstance(item, kind):
            first.setdefault(id(item), (path, item))
    return iter(first.values())
