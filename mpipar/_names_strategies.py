"""Public names."""

from mpipar._tensor.operator import Operator
