"""Public names."""

from mpipar import io
from mpipar.io._checkpoint import load, save
from mpipar.io._errors import FileError, FormatError
