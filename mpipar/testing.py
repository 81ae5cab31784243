"""Checks for your own tests."""

from mpipar._tools.serial import assert_matches_serial

__all__ = ["assert_matches_serial"]
