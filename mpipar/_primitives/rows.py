"""Copies blocks, for the partitioner to pad them, trim them, or hold them back."""

import numpy as np

from mpipar._ir.primitive import Block, Primitive


def _copy_rows(block: Block, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
    missing = block.shape[-2] - x.shape[-2]
    return np.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, missing), (0, 0)]) if missing > 0 else x[..., : block.shape[-2], :]


# Each rank's block, cut short or filled with zeros along dim -2 to fit the result's. Further operands are not read:
# they keep what uses the result from being scheduled before they exist.
copy_rows = Primitive("copy_rows", None, _copy_rows, None)
