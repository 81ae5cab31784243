"""Checksums that can be computed block by block, under any layout, and added up.

An array's checksum is the sum, modulo 2**64, of its 32-bit words, each times an odd weight that is hashed from its
position. The weight is a product with one factor for each dim, so a block's sum is a few matrix-vector products.
docs/checkpoints.md defines it, as a part of the file format.
"""

from collections.abc import Sequence

import numpy as np

from mpipar._runtime.consensus import agree, from_all_ranks
from mpipar._sharding.layout import Shape, TensorType

MODULUS = 1 << 64
_MAX_TEMPORARY = 1 << 14
"""Elements of a vector of weights or of a partial product, so that they stay in the cache."""


def block_checksum(block: np.ndarray, start: Shape) -> int:
    """The addend of a little-endian block whose first element has the index `start` in the whole array."""
    # Words of 64 bits would let two flipped signs cancel: 2**63 times an odd weight is 2**63.
    words = block[..., None].view(f"<u{min(block.itemsize, 4)}")
    return _weighted_sum(np.moveaxis(words, -1, 0), (0, *start)) if block.size else 0


def _weighted_sum(words: np.ndarray, start: Shape) -> int:
    if max(words.shape[-1], words.size // words.shape[-1]) > _MAX_TEMPORARY:
        dim = words.ndim - 1 if words.shape[-1] > _MAX_TEMPORARY else int(np.argmax(words.shape[:-1]))
        low, high = np.array_split(words, 2, dim)
        middle = (*start[:dim], start[dim] + low.shape[dim], *start[dim + 1 :])
        return (_weighted_sum(low, start) + _weighted_sum(high, middle)) % MODULUS
    for dim in reversed(range(words.ndim)):
        words = np.einsum("...i,i", words, _weights(dim, start[dim], words.shape[-1]))
    return int(words)


def _weights(dim: int, first: int, count: int) -> np.ndarray:
    """The first output of SplitMix64 for the seed `128 * index + dim`, made odd."""
    z = np.arange(128 * first + dim, 128 * (first + count), 128, dtype=np.uint64)
    z += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(factor)
    z ^= z >> np.uint64(31)
    z |= np.uint64(1)
    return z


def totals(addends: Sequence[int], types: Sequence[TensorType]) -> list[list[int]]:
    """For each tensor, the checksum of each of its replicas, from every rank's addend. Collective.

    Of a pending sum, only the first addend counts.
    """
    agree(len(addends), "the tensors to save or load", "pass the same state on every rank")
    table = np.array(from_all_ranks(np.array(addends, np.uint64), "checksums"))
    found = []
    for column, type in zip(table.T, types):
        layout = type.layout
        on_grid = column[layout.grid.array].reshape(layout.grid.shape)
        on_grid = on_grid[tuple(slice(1 if axis in layout.pending else None) for axis in range(on_grid.ndim))]
        found.append(np.ravel(on_grid.sum(axis=tuple(layout.cut_axes))).tolist())
    return found
