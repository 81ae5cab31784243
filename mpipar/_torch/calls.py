"""Calls PyTorch code on Tensors: traces it if the signature is new, runs the translation, and repeats its writes."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mpipar._base.location import user_line
from mpipar._runtime.threads import turn
from mpipar._tensor.operands import as_tensor
from mpipar._torch.functions import with_backward
from mpipar._torch.signature import Signature
from mpipar._torch.tracing import trace
from mpipar._transforms import trees
from mpipar._transforms.interception import listening
from mpipar._transforms.wrappers import unwrapped

_KEPT = 256
"""How many traces a module keeps."""


def translated(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], traces: dict[Any, Any]
) -> Any:
    """`function(*args, **kwargs)`, where `function` is shown PyTorch tensors for Tensors, and twins for mirrors."""
    with trees.substituted((args, kwargs), _as_tensor_if_array) as (args, kwargs):
        signature = Signature(function, args, kwargs)
    found, is_reusable = traces.pop(signature.key, None), True
    if found is None:
        with turn, listening(None):
            found = trace(function, signature)
            # Only tracing changes objects other than modules, so a call that does so must be traced each time.
            is_reusable = Signature(function, *signature.arguments.filled(signature.found)).key == signature.key
        if len(traces) == _KEPT:
            del traces[next(iter(traces))]
            warnings.warn(
                f"the module called at {user_line()} has been traced {_KEPT} times; pad batches to a few shapes, and "
                "keep numbers that change in tensors",
                stacklevel=4,
            )
    traces[signature.key if is_reusable else object()] = found
    apply = functools.partial(with_backward, functools.partial(translated, traces=found.inner))
    values = [*signature.found, *found.program(*signature.found, apply)]
    for position, name, new in found.attributes:
        mirror = unwrapped(values[position])
        delattr(mirror, name) if new is None else setattr(mirror, name, new.filled(values))
    for key, new in found.containers.items():
        trees.refill(args[key] if isinstance(key, int) else kwargs[key], trees.items(new.filled(values)))
    return found.result.filled(values)


def _as_tensor_if_array(x: Any) -> Any:
    return as_tensor(x) if isinstance(x, np.ndarray | torch.Tensor) else x
