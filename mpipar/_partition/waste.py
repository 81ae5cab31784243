"""Warns of a gather that the user did not ask for, which wastes work or loses a gradient."""

import warnings
from collections.abc import Iterable

from mpipar._base.location import line_outside_libraries, user_line
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._sharding.layout import TensorType, largest_block

_HEAVY_BYTES = 1 << 24
"""What a rank holds after the gather, and each of the others goes over too."""
_warned_lines: set[str] = set()


def wasted_gather(held: TensorType, gathered: TensorType, others: Iterable[TensorType], cause: str) -> str:
    """What to say if `held` is large and loses a cut that none of the `others` in its call has. Else nothing."""
    grid, layout = held.layout.grid, gathered.layout
    if layout.grid is not grid or gathered.block_bytes < _HEAVY_BYTES:
        return ""
    used = layout.cut_axes.union(*(type.layout.cut_axes for type in others if type.layout.grid is grid))
    idle = tuple(axis for axes in held.layout.real_dims for axis in axes if axis not in used)
    if not idle or largest_block(held.shape, held.layout) == largest_block(gathered.shape, layout):
        return ""
    return (
        f"{held} is gathered to {gathered} for {cause}, so {grid.count(idle)} ranks each hold "
        f"{gathered.block_bytes >> 20} MiB and repeat the same work; cut another dim, "
        "or gather it yourself with mp.reshard"
    )


def warn_of_conversion(value: Value) -> None:
    """SciPy and its kin call `np.asarray` on what they are given, and so does NumPy on a list of tensors."""
    held = value.type
    if value.tracked and now.differentiates and now.taping:
        warn_once(
            f"{held} is converted to a NumPy array in a function that is differentiated, so no gradient flows through "
            "it; use mpipar's own function, mp.stack for a list of tensors, or .numpy() if that is meant",
            line_outside_libraries(),
        )
    elif any(held.layout.real_dims) and (nbytes := held.size * held.dtype.itemsize) >= _HEAVY_BYTES:
        warn_once(
            f"{held} is converted to a NumPy array, so every rank gathers all its {nbytes >> 20} MiB and repeats the "
            "work, with no gradient; use mpipar's own function or mp.local_map, or call .numpy() if that is meant",
            line_outside_libraries(),
        )


def warn_once(message: str, where: str = "") -> None:
    """On the first rank, and once for each of the user's lines."""
    where = where or now.where or user_line()
    if not now.engine.rank and now.warns and where not in _warned_lines:
        _warned_lines.add(where)
        file, _, line = where.rpartition(":")
        warnings.warn_explicit(message, RuntimeWarning, file, int(line))
