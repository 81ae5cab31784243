"""A mirror holds all the state of an imported module. Its twin, a PyTorch module without state, holds the code."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from mpipar._ops.operator import Operator
from mpipar._transforms.wrappers import Wrapper
from mpipar.nn._module import Module

_BOOKKEEPING = frozenset(
    {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "_output_capturing_hooks_installed"}
)
"""Attributes in which PyTorch and transformers keep track of a module's hooks and weights. They stay on the twin."""


class Code:
    """The twin of one mirror, and the calls of it that have been traced. `jit` does not look inside.

    Args:
        twin: The PyTorch module.
        traces: By signature. Modules without children share theirs, so that equal layers are traced once.
        saved: The names of the buffers that are in the state dict.
    """

    def __init__(self, twin: torch.nn.Module, traces: dict[Any, Any], saved: frozenset[str]) -> None:
        self.twin, self.traces, self.saved = twin, traces, saved
        self.registries = {
            name: registry for registry in ("_parameters", "_buffers", "_modules") for name in vars(twin)[registry]
        }
        """In which of the twin's dicts each name was registered."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Code":
        other = copy.copy(self)
        other.twin, other.traces = copy.deepcopy(self.twin, memo), memo.setdefault(id(self.traces), {})
        return other


class Mirror(Module):
    """A Module whose attributes are those of a PyTorch module."""

    _code: Code
    _methods: tuple[Callable[..., Any], ...]
    """The functions of the twin's class that the user wrote. The variables that they name are state too."""


def is_mirrored(name: str) -> bool:
    """Whether an attribute of this name is state that a mirror holds for its twin."""
    return name not in _BOOKKEEPING and name not in Mirror.__annotations__ and not hasattr(Mirror, name)


def attributes(mirror: Mirror) -> dict[str, Any]:
    """The state that the twin is shown. Each attribute is read by name, which is how `jit` learns to watch it."""
    return {name: getattr(mirror, name) for name in [*vars(mirror)] if is_mirrored(name)}


def is_layer(item: Any) -> bool:
    """Whether `item` is something that mpipar calls on its own tensors."""
    return isinstance(item, Module | Wrapper | Operator)
