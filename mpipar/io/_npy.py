"""NumPy's .npy files, by blocks."""

import io
import os
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

from numpy.lib import format as npy

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError
from mpipar._runtime.consensus import agree
from mpipar._sharding.layout import TensorType
from mpipar._sharding.placements import Placements
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.operands import Operand, as_shape, as_tensor
from mpipar._tensor.tensor import Tensor, wrap
from mpipar.io._blocks import Stored, read_value, values_to_write, write_values
from mpipar.io._errors import FormatError
from mpipar.io._together import PathLike, common_path, together


def load_npy(path: PathLike, mesh: ProcessMesh | None = None, placements: Placements | None = None) -> Tensor:
    """The array of a .npy file, in C or Fortran order and either byte order. Each rank reads only its block."""
    path = common_path(path)
    with together(f"read {path}"), open(path, "rb") as file:
        stored = _read_header(file, path)
        layout = layout_from(mesh, placements, len(stored.shape))
        value = read_value(file, stored, TensorType(as_shape(stored.shape), dtypes.as_dtype(stored.dtype), layout))
    agree(value.digest, f"the array in {path} or its layout", "use one file and the same placements on every rank")
    return wrap(value)


def _read_header(file: BinaryIO, path: Path) -> Stored:
    try:
        reader = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = reader(file)
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise FormatError(f"{path} is damaged or not a .npy file; write one with np.save, and unzip a .npz") from None
    if dtype.hasobject:
        raise FormatError(f"{path} holds pickled objects, which mpipar never opens; save an array of numbers")
    stored, size = Stored(file.tell(), dtype, shape, fortran), os.fstat(file.fileno()).st_size
    if min(shape, default=0) < 0 or stored.offset + stored.nbytes > size:
        raise FormatError(f"{path} is truncated or damaged: {size:,} bytes cannot hold {dtype} of shape {list(shape)}")
    return stored


def save_npy(path: PathLike, x: Operand, *, order: str = "C", byteorder: str = "=") -> None:
    """Write `x` as a .npy file, atomically. No rank gathers it.

    Args:
        path: The file. No suffix is added.
        x: A tensor under any layout.
        order: `"C"`, or `"F"` for Fortran's.
        byteorder: `"<"` for little-endian, `">"` for big-endian, or `"="` for this machine's.
    """
    path, x = common_path(path), as_tensor(x)
    if order not in ("C", "F") or byteorder not in ("<", ">", "="):
        raise ArgumentError(f"order is 'C' or 'F' and byteorder '<', '>' or '=', not {order!r} and {byteorder!r}")
    if x.dtype == dtypes.bfloat16:
        raise DTypeError("a .npy file cannot hold bfloat16; convert with .astype(mp.float32), or use mp.save")
    stored, head = Stored(0, x.dtype.newbyteorder(byteorder), tuple(x.shape), order == "F"), io.BytesIO()
    fields = {"descr": stored.dtype.str, "fortran_order": stored.fortran, "shape": stored.shape}
    npy.write_array_header_1_0(head, fields)
    write_values(path, head.getvalue(), values_to_write(path, [(stored, x)]))
