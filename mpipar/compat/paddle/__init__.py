"""Paddle's spellings: `from mpipar.compat import paddle`."""

from typing import Any

from mpipar import bfloat16, float16, float32, float64, int8, int16, int32, int64, no_grad, uint8
from mpipar import bool_ as bool
from mpipar import random as _random
from mpipar.compat._foreign import refuse
from mpipar.compat.paddle import _settings, amp, distributed, io, nn, optimizer, regularizer
from mpipar.compat.paddle._functions import FUNCTIONS, translated
from mpipar.compat.paddle._paths import module as _module
from mpipar.compat.paddle._rotary import fused_rotary_position_embedding as _rotary
from mpipar.compat.paddle._settings import (
    CPUPlace,
    CUDAPlace,
    disable_static,
    get_default_dtype,
    get_device,
    in_dynamic_mode,
    is_compiled_with_cuda,
    set_default_dtype,
    set_device,
)
from mpipar.compat.paddle._tensor import Tensor
from mpipar.compat.paddle.nn._parameters import ParamAttr, create_parameter

seed = _random.seed

_places = {"CPUPlace": CPUPlace, "CUDAPlace": CUDAPlace}
_core = _module("base.core", DeviceContext=_settings.DeviceContext, **_places)
base = _module("base", core=_core, ParamAttr=ParamAttr, **_places)
framework = _module("framework", core=_core, ParamAttr=ParamAttr, in_dynamic_mode=in_dynamic_mode, **_places)
device = _module("device", get_device=get_device, set_device=set_device, is_compiled_with_cuda=is_compiled_with_cuda)
_fused = _module("incubate.nn.functional", fused_rotary_position_embedding=translated(_rotary))
incubate = _module("incubate", nn=_module("incubate.nn", functional=_fused))

__all__ = ["amp", "base", "device", "distributed", "framework", "incubate", "io", "nn", "optimizer", "regularizer"]
__all__ += ["ParamAttr", "Tensor", "create_parameter", "get_default_dtype", "no_grad", "seed", "set_default_dtype"]
__all__ += ["CPUPlace", "CUDAPlace", "disable_static", "get_device", "in_dynamic_mode", "is_compiled_with_cuda"]
__all__ += ["set_device"]
__all__ += ["bfloat16", "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
__all__ += list(FUNCTIONS)


def __getattr__(name: str) -> Any:
    return FUNCTIONS.get(name) or refuse(f"paddle.{name}")


def __dir__() -> list[str]:
    return __all__
