"""What can be wrong with a dataset. `mp.io` exports it."""

from mpipar._base.errors import Error


class DatasetError(Error, OSError):
    """A dataset cannot be read or written."""
