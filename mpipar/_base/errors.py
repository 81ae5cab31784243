"""Every error that mpipar raises derives from Error and from the built-in that fits."""

import numpy as np


class Error(Exception):
    """Base class of mpipar's errors."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the call cannot take."""


class ShapeError(Error, ValueError):
    """Shapes or axes do not fit together."""


class AxisError(ShapeError, IndexError):
    """The ShapeError that `except IndexError` catches too, as it does NumPy's for an axis out of range."""


class ShardingError(Error, ValueError):
    """A mesh, placement or strategy is not valid."""


class DTypeError(Error, TypeError):
    """An operand has a type or dtype that the call cannot take."""


class IndexingError(Error, IndexError):
    """An index is out of range or of the wrong kind."""


class TraceError(Error, TypeError):
    """Data was needed where there is none: under `jit` or `dry_run`."""


class GradientError(Error, RuntimeError):
    """A gradient was asked for that does not exist."""


class FileError(Error, OSError):
    """A file or a dataset cannot be found, read or written."""


class LinAlgError(Error, np.linalg.LinAlgError):
    """A matrix is singular, is not positive definite, or keeps LAPACK from converging."""


class MismatchError(Error, RuntimeError):
    """Ranks disagree on a value or on what to do next."""


class CommunicationError(Error, RuntimeError):
    """MPI is not usable, or a collective is not allowed here."""
