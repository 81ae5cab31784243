"""Finds where a computation goes wrong."""

from mpipar._tools.nans import NanError, check_nans

__all__ = ["NanError", "check_nans"]
