"""Binary search in a sorted vector, and the operators that are built on it."""

from collections.abc import Sequence

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.arguments import as_vector, is_known_to, unrounded
from mpipar._ops.assembly import flip
from mpipar._ops.indexing import checked, picked_along, take
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import astype, clip, minimum, where
from mpipar._ops.shapes import concatenate, in_one_dim, whole_along
from mpipar._ops.sorting import argsort, sort
from mpipar._tensor import creation
from mpipar._tensor.operands import Operand, as_tensor, common_dtype, promoted
from mpipar._tensor.tensor import Tensor, wrap


def _table(vector: Tensor, queries: Tensor) -> Tensor:
    """A vector to search, gathered if it is smaller than what the lookups in a cut one would send."""
    return whole_along(vector, 0) if vector.size <= queries.size * vector.size.bit_length() else vector


@operator
def searchsorted(x: Operand, v: Operand, side: str = "left", sorter: Operand = None) -> Tensor:
    """For each element of `v`, how many entries of the sorted vector `x` are smaller. NaN is the largest number.

    With `side="right"` equal entries count too. `sorter` holds the indices that sort `x`, if it is not sorted.
    """
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted's side is 'left' or 'right', not {side!r}")
    v = unrounded(v).detach()
    x = _table(as_vector(unrounded(x), "what searchsorted searches").detach(), v)
    if sorter is not None:
        sorter = _table(checked(sorter, x.size, wraps=False), v)
        if sorter.shape != x.shape:
            raise ShapeError(f"sorter needs an index for each of {x.size} entries, not the shape {sorter.shape}")
    found, is_nan = creation.zeros_like(v, dtypes.int64), v != v
    for bit in reversed(range(x.size.bit_length())):
        tried = minimum(found + 2**bit, x.size)
        entry = picked_along(x, tried - 1 if sorter is None else picked_along(sorter, tried - 1, 0), 0)
        comes_before = (entry <= v) | is_nan if side == "right" else (entry < v) | (is_nan & (entry == entry))
        found = where(comes_before, tried, found)
    return found


@operator
def digitize(x: Operand, bins: Operand, right: bool = False) -> Tensor:
    """The bin of each element, between edges that rise or fall. A bin includes its smaller edge, unless `right`."""
    edges, side = as_vector(unrounded(bins), "bins"), "left" if right else "right"
    if is_known_to(lambda e: (e[1:] < e[:-1]).any() & (e[1:] > e[:-1]).any(), bins):
        raise ArgumentError("bins must only rise or only fall; sort them")
    if not edges.size:
        return searchsorted(edges, x)
    falls = edges[-1] < edges[0]
    found = searchsorted(where(falls, flip(edges), edges), x, side)
    return where(falls, edges.size - found, found)


@operator
def isin(x: Operand, test_elements: Operand, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element of `x` is among `test_elements`, or with `invert` is not. `assume_unique` has no effect."""
    x, members = unrounded(x).detach(), in_one_dim(unrounded(test_elements).detach(), in_order=False)
    if not members.size:
        return creation.full_like(x, bool(invert), dtypes.bool_)
    members = _table(sort(members), x)
    found = picked_along(members, minimum(searchsorted(members, x), members.size - 1), 0) == x
    return ~found if invert else found


@operator
def interp(
    x: Operand, xp: Operand, fp: Operand, left: Operand = None, right: Operand = None, period: float | None = None
) -> Tensor:
    """The values at `x` of the straight lines through the points `(xp, fp)`, where `xp` rises.

    Outside them it is `left` and `right`, by default the values at the ends. With a `period`, the points repeat.
    """
    dtype = common_dtype((x, xp, fp), floating=True)[1]
    x, xp = astype(x, dtypes.float64), as_vector(astype(xp, dtypes.float64), "xp", least=1)
    fp = astype(fp, dtypes.promote([dtype, dtypes.float64]))
    if fp.shape != xp.shape:
        raise ShapeError(f"interp needs a value for each of {xp.size} points, not fp of shape {fp.shape}")
    if period is not None:
        x, xp, fp = _one_period(x, xp, fp, abs(period))
    xp, fp = _table(xp, x), _table(fp, x)
    after = searchsorted(xp, x, "right")
    ends = [clip(index, 0, xp.size - 1) for index in (after - 1, after)]
    (x0, x1), (f0, f1) = ([picked_along(table, end, 0) for end in ends] for table in (xp, fp))
    y = f0 + (f1 - f0) * ((clip(x, x0, x1) - x0) / where(x0 == x1, 1, x1 - x0))
    y = where((y != y) & (x == x) & ((x == x0) | (f0 == f1)), f0, y)  # beside infinities
    for is_outside, value in (x < x0, left), (x > x1, right):
        y = y if value is None else where(is_outside, value, y)
    return y.astype(dtypes.computing(dtype)).astype(dtype)


def _one_period(x: Tensor, xp: Tensor, fp: Tensor, period: float) -> tuple[Tensor, Tensor, Tensor]:
    """All three within one period, with a point of the period before and one of the next."""
    if not period:
        raise ArgumentError("interp's period cannot be 0; for points that do not repeat, leave it out")
    order = argsort(xp % period)
    xp, fp = take(xp % period, order), take(fp, order)
    return x % period, concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])


@operator
def select(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Tensor:
    """For each element, the choice of the first condition that holds there, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ArgumentError(f"select needs conditions and a choice for each, not {len(condlist)} and {len(choicelist)}")
    *choices, result = map(wrap, promoted(*choicelist, default))
    for condition, choice in reversed([*zip(map(as_tensor, condlist), choices)]):
        result = where(condition, choice, result)
    return result
