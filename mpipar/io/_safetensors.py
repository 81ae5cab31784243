"""safetensors files. The `safetensors` package neither tells where a tensor lies nor writes a part."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._sharding.layout import Shape
from mpipar._tensor.tensor import Tensor
from mpipar.io._blocks import Stored, checksums_of, values_to_write, write_values
from mpipar.io._checksums import MODULUS
from mpipar.io._errors import FormatError, listed
from mpipar.io._together import together

METADATA = "__metadata__"
CHECKSUMS = "mpipar.checksums"
COMPLEX = "mpipar.complex"
"""Lists the arrays whose last dim holds a real and an imaginary part: the format has no complex128."""
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_NAMES = {dtype: dtypes.short_name(dtype).upper() for dtype in dtypes.SUPPORTED}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


class Entry(NamedTuple):
    """A tensor, as the part from `column` on of the array `key`, which has `shape`."""

    tensor: Tensor
    key: str
    shape: Shape
    column: int = 0


def write_file(path: Path, entries: Sequence[Entry], metadata: Mapping[str, str]) -> None:
    """Replace `path` by the arrays that `entries` make up, with their checksums and rank 0's `metadata`."""
    places, end = {}, 0
    arrays = {entry.key: (entry.tensor.dtype, entry.shape) for entry in entries}
    for key, (dtype, shape) in sorted(arrays.items(), key=lambda item: (-item[1][0].itemsize, item[0])):
        places[key] = Stored(end, dtype, shape)  # the widest go first, so all are aligned
        end += places[key].nbytes
    parts = values_to_write(path, [(places[key]._replace(column=column), x) for x, key, _, column in entries])
    sums = dict.fromkeys(places, 0)
    for entry, addend in zip(entries, checksums_of(parts)):
        sums[entry.key] += addend
    checksums = json.dumps({key: f"{total % MODULUS:016x}" for key, total in sums.items()})
    with together(f"write {path}"):
        head = _header(places, {**metadata, CHECKSUMS: checksums})
    write_values(path, head, parts)


def _header(places: Mapping[str, Stored], metadata: dict[str, str]) -> bytes:
    paired = [key for key, at in places.items() if at.dtype in dtypes.COMPLEX]
    entries: dict[str, Any] = {METADATA: metadata | {COMPLEX: json.dumps(paired)} if paired else metadata}
    for key, at in places.items():
        entries[key] = {
            "dtype": _NAMES[dtypes.real_of(at.dtype)],
            "shape": (*at.shape, 2) if key in paired else at.shape,
            "data_offsets": [at.offset, at.offset + at.nbytes],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > _MAX_HEADER_BYTES:
        raise FormatError(f"a header may have {_MAX_HEADER_BYTES:,} bytes, not {len(text):,}; save big data as tensors")
    return len(text).to_bytes(8, "little") + text


def read_header(file: BinaryIO, path: Path, checksums: bool = True) -> tuple[dict[str, Stored], dict[str, str]]:
    """The arrays and the metadata of an open file. No size is believed before it is checked against the file's."""
    size, lead = os.fstat(file.fileno()).st_size, file.read(9)
    length = int.from_bytes(lead[:8], "little")
    if lead[8:] != b"{" or length < 2:
        pickled = " (it looks like a zip or a pickle, which mpipar never opens)" * lead.startswith((b"PK", b"\x80"))
        raise FormatError(f"{path} is {'not a safetensors file' if size else 'empty'}{pickled}; use one from mp.save")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise FormatError(f"{path} is truncated or damaged: it has {size:,} bytes and claims a header of {length:,}")
    try:
        entries = json.loads(b"{" + file.read(length - 1))
    except (ValueError, RecursionError):
        raise FormatError(f"{path} is damaged or not a safetensors file: its header is not JSON") from None
    metadata = entries.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
        raise FormatError(f"{path} is damaged: its {METADATA} must hold only strings")
    arrays = {key: _stored(entry, 8 + length, f"{path}: {key!r}") for key, entry in entries.items()}
    if cut := [repr(key) for key, stored in arrays.items() if stored.offset + stored.nbytes > size]:
        raise FormatError(f"{path} is truncated: it ends after {size:,} bytes, without all of {listed(cut)}")
    end = 8 + length
    for key, stored in sorted(arrays.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if stored.offset != end:
            raise FormatError(f"{path} is damaged: {key!r} does not start where the tensor before it ends")
        end += stored.nbytes
    if end != size:
        raise FormatError(f"{path} is damaged: {size - end:,} bytes follow its last tensor")
    arrays |= _complex_arrays(arrays, metadata, path)
    if checksums:
        arrays |= {key: arrays[key]._replace(checksum=n) for key, n in _checksums(metadata, path) if key in arrays}
    return arrays, metadata


def _complex_arrays(arrays: Mapping[str, Stored], metadata: Mapping[str, str], path: Path) -> dict[str, Stored]:
    try:
        pairs = {key: arrays[key] for key in json.loads(metadata.get(COMPLEX, "[]")) if key in arrays}
        if all(at.shape[-1:] == (2,) and at.dtype in (dtypes.float32, dtypes.float64) for at in pairs.values()):
            return {
                key: at._replace(dtype=dtypes.complex_of(at.dtype), shape=at.shape[:-1]) for key, at in pairs.items()
            }
    except (ValueError, TypeError, RecursionError):
        pass
    raise FormatError(f"{path} is damaged: the {COMPLEX} entry of its metadata does not list arrays of pairs")


def _checksums(metadata: Mapping[str, str], path: Path) -> list[tuple[str, int]]:
    try:
        return [(key, int(text, 16)) for key, text in json.loads(metadata.get(CHECKSUMS, "{}")).items()]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{path} is damaged: the {CHECKSUMS} entry of its metadata cannot be read") from None


def _stored(entry: Any, start: int, name: str) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
            all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)) and begin <= end
        ):
            if dtype not in _DTYPES:  # an error only once the tensor is wanted
                return Stored(start + begin, np.dtype(np.uint8), (end - begin,), unknown_dtype=dtype[:20])
            stored = Stored(start + begin, _DTYPES[dtype], tuple(shape))
            if len(shape) <= 64 and stored.nbytes == end - begin:
                return stored
            raise FormatError(f"{name} is damaged: {dtype} of shape {shape[:16]} does not take {end - begin:,} bytes")
    raise FormatError(f"{name} is damaged: it needs a dtype, a shape and two data_offsets of possible sizes")
