"""A fixed sparse matrix applied along one dim. Its entries lie near its diagonal, so a cut dim costs a halo."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import array_digest
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Block, Primitive
from mpipar._sharding.crossing import Halos
from mpipar._sharding.layout import Shape, TensorType, edges
from mpipar._sharding.rule import Rule, all_but

_ENTRY = np.dtype([("row", np.int64), ("column", np.int64), ("weight", np.float64)])


@dataclass(frozen=True, repr=False)
class Band:
    """A matrix that is compared by value, as a parameter of a primitive must be."""

    height: int
    width: int
    packed: bytes

    @classmethod
    def of(cls, height: int, width: int, rows: Any, columns: Any, weights: Any) -> "Band":
        """From three arrays that broadcast. Weights in one place add up, and those of 0 are left out."""
        rows, columns, weights = (x.ravel() for x in np.broadcast_arrays(rows, columns, weights))
        places, inverse = np.unique(rows * width + columns, return_inverse=True)
        entries = np.empty(len(places), _ENTRY)
        entries["row"], entries["column"] = np.divmod(places, width)
        entries["weight"] = np.bincount(inverse, weights)
        return cls(height, width, entries[entries["weight"] != 0].tobytes())

    def entries(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, the column and the weight of each entry in these rows, in row-major order."""
        entries = np.frombuffer(self.packed, _ENTRY)
        found = entries[slice(*np.searchsorted(entries["row"], (start, stop)))]
        return found["row"], found["column"], found["weight"]

    def reach(self, counts: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The columns that each block of rows reads."""
        own = edges(self.height, counts)
        read = [self.entries(start, stop)[1] for start, stop in zip(own, own[1:])]
        start, stop = np.array([(x.min(), x.max() + 1) if len(x) else (0, 0) for x in read]).T
        return start, stop

    def needs_no_halo(self, counts: Shape) -> bool:
        """Whether each block of rows reads only the same rank's block of columns."""
        (start, stop), held = self.reach(counts), edges(self.width, counts)
        return bool(((start == stop) | ((held[:-1] <= start) & (stop <= held[1:]))).all())

    @cached_property
    def transposed(self) -> "Band":
        """With rows and columns exchanged."""
        rows, columns, weights = self.entries(0, self.height)
        return Band.of(self.width, self.height, columns, rows, weights)

    @property
    def digest(self) -> int:
        """A hash that is the same in every process."""
        return hash((self.height, self.width, array_digest(np.frombuffer(self.packed, np.uint8))))

    def __repr__(self) -> str:
        return f"Band({self.height}x{self.width})"


def _rule(x: TensorType, band: Band, axis: int) -> Rule:
    shape, dims = (*x.shape[:axis], band.height, *x.shape[axis + 1 :]), all_but(x.ndim)
    halos = Halos({(0, axis): band.reach})
    return Rule(shape, x.dtype, (dims,), dims, ((0,),), fits={axis: band.needs_no_halo}, crossing=halos)


def _evaluate(block: Block, x: np.ndarray, band: Band, axis: int) -> np.ndarray:
    """The first entry of every row, then the second, and so on."""
    first, height, wide = block.start[axis], block.shape[axis], x.astype(dtypes.computing(x.dtype), copy=False)
    rows, columns, weights = band.entries(first, first + height)
    rows, columns = rows - first, columns - block.operand_starts[0][axis]
    weights = weights.astype(wide.dtype).reshape(-1, *(1,) * (x.ndim - axis - 1))
    turns, total = np.arange(len(rows)) - np.searchsorted(rows, rows), np.zeros(block.shape, wide.dtype)
    for turn in range(turns.max(initial=-1) + 1):
        (chosen,) = np.nonzero(turns == turn)
        term = wide.take(columns[chosen], axis)
        term *= weights[chosen]
        if len(chosen) == height:
            total += term
        else:
            total[(*(slice(None),) * axis, rows[chosen])] += term
    return total.astype(x.dtype, copy=False)


def _gradient(index: int, g: Value, out: Value, x: Value, band: Band, axis: int) -> Value:
    return banded_dot(g, band=band.transposed, axis=axis, hint=x.type.layout)


# Entry i of the result's dim `axis` is the sum over j of band[i, j] times entry j of the operand's.
banded_dot = Primitive("banded_dot", _rule, _evaluate, _gradient)
