"""Mends, or refuses, what `torch.export` would drop without a word."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mpipar._base.errors import TraceError
from mpipar._torch.sources import noting_line

_GRADIENTS = torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward
_BELOW = torch.Tensor.lt, torch.Tensor.__lt__, torch.lt


class Watch(TorchFunctionMode):
    """Sees each call of PyTorch before the tracer does."""

    def __init__(self) -> None:
        super().__init__()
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
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            if (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
                raise TraceError("setting .data cannot change a shape or a dtype; rebind the attribute instead")
            args[0].detach().copy_(args[1].detach())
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


@contextmanager
def refusing_draws(generators: Sequence[Any]) -> Iterator[None]:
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
