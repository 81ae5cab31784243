"""Finds a `cblas_sgemm` with 64-bit sizes: MKL's if it is installed, else the one inside NumPy."""

import ctypes
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import threadpoolctl


class Blas(NamedTuple):
    """A library, and the address of its `cblas_sgemm`."""

    name: str
    address: int


@cache
def is_intel() -> bool:
    """Whether the processor is one that MKL is tuned for. On AMD's it runs at under half of their speed."""
    try:
        with Path("/proc/cpuinfo").open() as info:
            return "GenuineIntel" in info.read(4096)
    except OSError:
        return False


@cache
def mkl() -> Blas | None:
    """MKL, from the `mkl` extra."""
    try:
        files = metadata.files("mkl") or []
    except metadata.PackageNotFoundError:
        return None
    return _first(
        "MKL", [str(file.locate()) for file in files if file.name.startswith("libmkl_rt.so")], "cblas_sgemm_64"
    )


@cache
def numpy_blas() -> Blas | None:
    """The OpenBLAS of NumPy's wheels."""
    paths = [library["filepath"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]
    return _first("OpenBLAS", paths, "scipy_cblas_sgemm64_") or _first("OpenBLAS", paths, "cblas_sgemm64_")


def _first(name: str, paths: list[str], symbol: str) -> Blas | None:
    for path in paths:
        try:
            return Blas(name, ctypes.cast(getattr(ctypes.CDLL(path), symbol), ctypes.c_void_p).value or 0)
        except (OSError, AttributeError):
            continue
    return None
