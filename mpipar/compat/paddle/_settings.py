"""Devices and places, which are all the CPU here, and the default dtype."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import FLOATS, require, use_device


@dataclass(frozen=True)
class CPUPlace:
    """Where every tensor is."""


def CUDAPlace(device_id: int) -> CPUPlace:
    """The CPU, with one warning."""
    return set_device(f"gpu:{device_id}")


def set_device(device: str) -> CPUPlace:
    """Any device but `"cpu"` runs on the CPU too, with one warning."""
    kind = device.partition(":")[0]
    require("device", kind, "cpu", "gpu", "xpu", "npu")
    use_device(kind)
    return CPUPlace()


def get_device() -> str:
    """Always `"cpu"`."""
    return "cpu"


def is_compiled_with_cuda() -> bool:
    """Always False."""
    return False


def in_dynamic_mode() -> bool:
    """Always True: there is no static mode."""
    return True


def disable_static(place: Any = None) -> None:
    """Stay in dynamic mode."""


@dataclass(frozen=True)
class DeviceContext:
    """A place's streams and handles, of which the CPU has none."""

    place: CPUPlace

    @classmethod
    def create(cls, place: CPUPlace) -> "DeviceContext":
        """The context of `place`."""
        return cls(place)


class _Defaults(mp.nn.Module):
    """A Module, so that `jit` traces again when they change."""

    dtype = "float32"


_defaults = _Defaults()


def get_default_dtype() -> str:
    """The dtype of new parameters and float tensors."""
    return _defaults.dtype


def set_default_dtype(d: Any) -> None:
    """Choose the dtype of new parameters and float tensors."""
    if np.dtype(d) not in FLOATS:
        raise mp.DTypeError(f"the default dtype is a float such as 'float32', not {d!r}")
    _defaults.dtype = np.dtype(d).name


def or_default(dtype: Any) -> Any:
    """`dtype`, or the default if it is None."""
    return get_default_dtype() if dtype is None else dtype
