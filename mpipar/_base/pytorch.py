"""The error for a PyTorch object where one of mpipar's is expected. It never imports PyTorch."""

import sys
import types
from typing import Any

from mpipar._base.errors import DTypeError

_CURES = {
    "Module": "convert it with mp.from_torch(module)",
    "Parameter": "convert its model with mp.from_torch(module), and use the parameters of the result",
    "Tensor": "convert it with mp.tensor, or its whole model with mp.from_torch(module)",
    "Optimizer": "convert its model with mp.from_torch(module), and give those parameters to one of mp.optim",
}


def refuse_pytorch(item: Any, taker: str) -> None:
    """Raise if `item`, or the object whose method it is, is a module, a tensor or an optimizer of PyTorch's."""
    if "torch" not in sys.modules:
        return
    cls = type(item.__self__ if isinstance(item, types.MethodType) else item)
    for base in cls.__mro__:
        if base.__name__ in _CURES and str(base.__module__).partition(".")[0] == "torch":
            raise DTypeError(f"{taker} cannot take a PyTorch {base.__name__} ({cls.__name__}); {_CURES[base.__name__]}")
