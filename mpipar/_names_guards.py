"""Public names."""

from mpipar import debug, testing
