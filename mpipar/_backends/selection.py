"""The back end that this process uses."""

from mpipar._backends.c.backend import CBackend
from mpipar._backends.interface import Backend


class _Selection:
    backend: Backend = CBackend()
    """It may be replaced only before the first tensor is made."""


selected = _Selection()
