"""A random order of any length that is never stored, and is the same in every version of NumPy."""

import numpy as np

from mpipar._base.digest import text_digest

_ROUNDS = 8


def shuffled(positions: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """The items at `positions` of a permutation of `range(size)`. Checkpoints rely on it never changing.

    A Feistel network permutes the numbers of some even count of bits; one that lands outside goes through it again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = [np.uint64(text_digest(f"{seed} {epoch} {number}")) for number in range(_ROUNDS)]
    items, outside = positions.astype(np.uint64), np.ones(len(positions), bool)
    while outside.any():
        left, right = items[outside] >> half, items[outside] & mask
        for key in keys:
            left, right = right, (left + _mixed(right + key)) & mask
        items[outside] = left << half | right
        outside = items >= size
    return items.astype(np.int64)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The two multiplications of SplitMix64's finalizer, and the best half of the result."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB) >> np.uint64(32)
