"""The Fourier transform of cut dims: what is whole is transformed, and then takes over the cut of what is not."""

from mpipar._ir.graph import Value
from mpipar._partition.calls import move
from mpipar._partition.layouts import settled, with_cut_moved
from mpipar._partition.requests import macro
from mpipar._primitives.fourier import fourier
from mpipar._sharding.layout import Axes

_WHY = "a Fourier transform along a cut dim"


@macro
def transformed(value: Value, axes: Axes, inverse: bool, length: int | None, norm: str) -> Value:
    """The primitive `fourier`. Cuts stay where the last all-to-all put them, and the inverse takes them back."""
    value = settled(value, _WHY)
    left, real, first = list(axes), None if length is None else axes[-1], value.type.layout
    while left:
        cuts = value.type.layout.real_dims
        whole = [axis for axis in left if not cuts[axis]]
        if real in left and not inverse:  # a real signal's last axis comes first
            waiting = [real] if cuts[real] else []
        elif real in whole and len(whole) < len(left):  # and last on the way back
            whole.remove(real)
            waiting = [] if whole else [axis for axis in left if axis != real]
        else:
            waiting = [] if whole else [axis for axis in left if axis != real] or left
        if waiting:
            value = _with_one_whole(value, waiting, left)
            continue
        value = fourier(value, axes=tuple(whole), inverse=inverse, length=length if real in whole else None, norm=norm)
        left = [axis for axis in left if axis not in whole]
    was_gathered = value.type.layout.cut_axes < first.cut_axes
    return move(value, first, _WHY) if was_gathered else value


def _with_one_whole(value: Value, waiting: list[int], left: list[int]) -> Value:
    """Move the cut of the `waiting` dim that is nearest to a dim which is done with, and has no cut."""
    dims, cuts = range(value.type.ndim), value.type.layout.real_dims
    done = [dim for dim in dims if dim not in left and value.shape[dim] > 1]
    freed = min(waiting, key=lambda axis: min([abs(axis - dim) for dim in done if not cuts[dim]], default=0))
    is_roomy = any(value.shape[dim] >= value.type.layout.grid.count(cuts[freed]) for dim in done)
    may_wait = [dim for dim in dims if dim != freed and (dim in done or len(left) > 1)]
    return with_cut_moved(value, freed, done if is_roomy else may_wait, _WHY)
