"""The user's NumPy code on local blocks, as a step of a plan."""

from collections.abc import Callable, Sequence

import numpy as np

from mpipar._ir.primitive import Block, Kind, Primitive

BlockFunction = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def _run(block: Block, *arrays: np.ndarray, function: BlockFunction) -> tuple[np.ndarray, ...]:
    return tuple(function([array.copy() for array in arrays]))  # a plan reuses its memory


# It runs on all the ranks of its results, with empty blocks too.
map_blocks = Primitive("local_map", None, _run, None, Kind.CALLBACK, may_fail=True, has_several_results=True)
