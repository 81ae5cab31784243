"""Mends, or refuses, what `torch.export` would drop without a word."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mpipar._base.errors import TraceError
from mpipar._base.location import is_library_file
from mpipar._torch.sources import noting_line

_GRADIENTS = torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward
_BELOW = torch.Tensor.lt, torch.Tensor.__lt__, torch.lt
_FREEZING = torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__
UNSHARES = "unshares"
"""Marks the node at which its operand leaves the memory that it has shared with its views."""


@contextmanager
def watching(state: Sequence[torch.Tensor], generators: Sequence[Any]) -> Iterator[None]:
    """Run the module's code in this block. `state` is what PyTorch is shown for its parameters and buffers."""
    before = [set(vars(x)) for x in state]
    reseeding = TraceError("the imported module seeds PyTorch, whose stream is not used; call mp.random.seed outside")
    refusing_seeds = mock.patch("torch.manual_seed", side_effect=reseeding)
    with _refusing_draws(generators), refusing_seeds, _inference_as_no_grad(), _Watch(state):
        yield
    for x, known in zip(state, before):
        if added := [name for name, held in vars(x).items() if name not in known and isinstance(held, torch.Tensor)]:
            raise TraceError(f"the imported module keeps a tensor in .{added[0]} of another; register it as a buffer")


class _Watch(TorchFunctionMode):
    """Sees each call of PyTorch before the tracer does."""

    def __init__(self, state: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._state = set(map(id, state))
        self._uniform: dict[int, torch.Tensor] = {}
        self._never: dict[int, torch.Tensor] = {}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, torch.Tensor) and not isinstance(x, FakeTensor) and x.requires_grad:
                raise TraceError(
                    f"the imported module uses a PyTorch tensor of shape {tuple(x.shape)} that requires a gradient "
                    "and is none of its parameters; register it in the module, or pass it as an argument"
                )
        if function in _GRADIENTS:
            raise TraceError("an imported module cannot take gradients itself; call mp.grad around it")
        if function is torch.Tensor.register_hook:
            raise TraceError("mpipar would not run the hook of a tensor; use a torch.autograd.Function instead")
        if args and id(args[0]) in self._state:
            _check_use_of_state(function, *args, **kwargs or {})
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            if (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
                raise TraceError("setting .data cannot change a shape or a dtype; rebind the attribute instead")
            new = args[1].detach()
            with torch.fx.traceback.annotate({UNSHARES: True}):
                target = args[0].detach()
            target.copy_(new)
            return None
        if function is torch.Tensor.__bool__ and id(args[0]) in self._never:
            return False
        with noting_line():
            result = function(*args, **kwargs or {})
        # Layer drop is written `if torch.rand([]) < p`, which needs no data when p is 0.
        if function is torch.rand:
            self._uniform[id(result)] = result
        elif function in _BELOW and len(args) == 2 and self._is_never_below(*args):
            self._never[id(result)] = result
        return result

    def _is_never_below(self, x: torch.Tensor, bound: Any) -> bool:
        return id(x) in self._uniform and not x._version and isinstance(bound, int | float) and bound <= 0


def _check_use_of_state(function: Callable[..., Any], x: torch.Tensor, /, *args: Any, **kwargs: Any) -> None:
    if function in _FREEZING and x.is_leaf and [*args, *kwargs.values(), True][0] != x.requires_grad:
        raise TraceError(
            "the imported module changes requires_grad of a parameter or a buffer; set that outside the module, or "
            "use .detach() or torch.no_grad()"
        )
    if function == torch.Tensor.grad.__get__ and not is_library_file(sys._getframe(2).f_code.co_filename):
        raise TraceError("the imported module reads the .grad of a parameter; pass that as an argument")


@contextmanager
def _inference_as_no_grad() -> Iterator[None]:
    """The tracer records `no_grad`, but not `inference_mode`."""

    def enter(mode: Any) -> None:
        mode.outer = torch.is_grad_enabled()
        torch.set_grad_enabled(not mode.mode)

    def leave(mode: Any, *_: Any) -> None:
        torch.set_grad_enabled(mode.outer)

    with mock.patch.multiple(torch.inference_mode, __enter__=enter, __exit__=leave):
        yield


@contextmanager
def _refusing_draws(generators: Sequence[Any]) -> Iterator[None]:
    """A number that Python or NumPy draws during a trace would be the same in every step, and differ between ranks."""

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), generators))

    before = states()
    yield
    if states() != before:
        raise TraceError(
            "the module draws from NumPy or Python's random, which is traced only once; draw with torch.rand, or turn "
            "that off, as config.apply_spec_augment = False does for speech models"
        )
