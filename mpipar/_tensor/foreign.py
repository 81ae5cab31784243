"""Arrays of other libraries. PyTorch is never imported for this: if it has not been, there are no tensors of it."""

import sys
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError


def is_torch_tensor(data: Any) -> bool:
    """Whether `data` is a `torch.Tensor`."""
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_values(x: Any) -> np.ndarray:
    """The values of a PyTorch tensor, not copied if they need not be. Floats of one byte become float32."""
    torch = sys.modules["torch"]
    if x.is_meta:
        raise DTypeError("a PyTorch tensor on the meta device has no values; load it first")
    x = x.detach().cpu().to_dense().dequantize() if x.is_quantized else x.detach().cpu().to_dense()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy(force=True).view(dtypes.bfloat16)
    return (x.float() if x.is_floating_point() and x.itemsize == 1 else x).numpy(force=True)


def as_torch(array: np.ndarray) -> Any:
    """A PyTorch tensor on the memory of `array`."""
    torch = sys.modules["torch"]
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dlpack_capsule(array: np.ndarray, **options: Any) -> Any:
    """`array.__dlpack__(**options)`. NumPy cannot export bfloat16, so PyTorch does that."""
    if array.dtype != dtypes.bfloat16:
        return array.__dlpack__(**options)
    if "torch" not in sys.modules:
        raise DTypeError("only PyTorch can take bfloat16 through DLPack; convert with .astype(mp.float32)")
    return as_torch(array).__dlpack__(**options)
