"""Hashes that are the same in every process, which `hash` of a string is not."""

import hashlib
import zlib

import numpy as np

_SLAB_BYTES = 1 << 24


def text_digest(text: str) -> int:
    """A 56-bit hash of a string."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest(), "little")


def array_digest(array: np.ndarray) -> int:
    """A hash of an array's shape, dtype and values, whatever its memory order. Copies a slab at most."""
    array = np.atleast_1d(array)
    rows = max(1, _SLAB_BYTES * len(array) // max(array.nbytes, 1))
    checksum = 0
    for start in range(0, len(array), rows):
        slab = np.ascontiguousarray(array[start : start + rows])
        checksum = zlib.crc32(slab.reshape(-1).view(np.uint8).data, checksum)
    return hash((checksum, array.shape, array.dtype.itemsize, ord(array.dtype.kind)))
