"""PyTorch's dtypes and tensor types, as ours."""

from typing import Any, NamedTuple

import numpy as np
import torch

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError

_THEIRS = {dtype: getattr(torch, dtype.name) for dtype in dtypes.SUPPORTED - dtypes.COMPLEX}
"""The rules are written for real numbers."""
_OURS = {theirs: ours for ours, theirs in _THEIRS.items()}


class Spec(NamedTuple):
    """The shape and dtype of a tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype


def our_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype of the same name."""
    if dtype not in _OURS:
        raise DTypeError(f"an imported module cannot use {dtype}; convert the module with .float()")
    return _OURS[dtype]


def spec_of(x: torch.Tensor) -> Spec:
    """The type of a PyTorch tensor."""
    return Spec(tuple(map(int, x.shape)), our_dtype(x.dtype))


def obstacle(x: Any) -> str | None:
    """Why a traced tensor has no Spec, if it has none."""
    if not isinstance(x, torch.Tensor):
        return None
    if not all(isinstance(size, int) for size in x.shape):
        return "its shape depends on data"
    return None if x.dtype in _OURS and x.layout == torch.strided else f"it gives a {x.layout} tensor of {x.dtype}"


def empty(spec: Spec) -> torch.Tensor:
    """A PyTorch tensor of this type. Under a fake mode it has no memory."""
    return torch.empty(spec.shape, dtype=_THEIRS[spec.dtype], device="cpu")


def their_dtype(dtype: np.dtype) -> torch.dtype:
    """The inverse of `our_dtype`."""
    return _THEIRS[dtype]
