"""Paddle's spellings: `from mpipar.compat import paddle`."""

from typing import Any

from mpipar import bfloat16, float16, float32, float64, int8, int16, int32, int64, no_grad, uint8
from mpipar import random as _random
from mpipar.compat._foreign import refuse, require, use_device
from mpipar.compat.paddle import distributed, nn, optimizer
from mpipar.compat.paddle._functions import FUNCTIONS
from mpipar.compat.paddle._tensor import Tensor

__all__ = ["Tensor", "distributed", "get_device", "nn", "no_grad", "optimizer", "seed", "set_device"]
__all__ += ["bfloat16", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
__all__ += list(FUNCTIONS)

seed = _random.seed


def set_device(device: str) -> None:
    """Any device but `"cpu"` runs on the CPU too, with one warning."""
    kind = device.partition(":")[0]
    require("device", kind, "cpu", "gpu", "xpu", "npu")
    use_device(kind)


def get_device() -> str:
    """Always `"cpu"`."""
    return "cpu"


def __getattr__(name: str) -> Any:
    return FUNCTIONS.get(name) or refuse(f"paddle.{name}")


def __dir__() -> list[str]:
    return __all__
