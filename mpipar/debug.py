"""Finds where a computation goes wrong."""

from mpipar._runtime.nans import NanError, check_nans

__all__ = ["NanError", "check_nans"]
