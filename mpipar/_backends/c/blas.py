"""Finds CBLAS products with 64-bit sizes, and chooses between them and mpipar's own kernel."""

import ctypes
from functools import cache
from importlib import metadata
from typing import NamedTuple

import threadpoolctl

from mpipar._backends.c import processor


class Blas(NamedTuple):
    """A library, and the addresses of its products."""

    name: str
    sgemm: int
    dgemm: int


@cache
def library_for_large_products(threads: int) -> Blas | None:
    """None for the built-in kernel. The choice is a rule and not a timing, so that every replica makes the same.

    OpenBLAS has threads of its own, which would spin on the cores that the other kernels' threads need.
    """
    if processor.is_intel() and mkl():
        threadpoolctl.threadpool_limits(threads)  # MKL has only now been loaded
        return mkl()
    return None if threads > 1 or "avx2" in processor.features() else numpy_blas()


@cache
def mkl() -> Blas | None:
    """MKL, from the `mkl` extra."""
    try:
        files = metadata.files("mkl") or []
    except metadata.PackageNotFoundError:
        return None
    paths = [str(file.locate()) for file in files if file.name.startswith("libmkl_rt.so")]
    return _first("MKL", paths, "cblas_{}gemm_64")


@cache
def numpy_blas() -> Blas | None:
    """The OpenBLAS of NumPy's wheels."""
    paths = [library["filepath"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]
    return _first("OpenBLAS", paths, "scipy_cblas_{}gemm64_") or _first("OpenBLAS", paths, "cblas_{}gemm64_")


def _first(name: str, paths: list[str], symbol: str) -> Blas | None:
    for path in paths:
        try:
            functions = [getattr(ctypes.CDLL(path), symbol.format(letter)) for letter in "sd"]
        except (OSError, AttributeError):
            continue
        return Blas(name, *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return None
