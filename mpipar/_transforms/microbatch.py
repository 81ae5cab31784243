"""Cuts a batch into pieces. The scheduler orders their work; here it is only labelled."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._compiler.priorities import SCHEDULES
from mpipar._ir.context import Scope, now, setting
from mpipar._ir.graph import next_serial
from mpipar._partition.decompositions import rows_of
from mpipar._partition.layouts import laid_out_like
from mpipar._tensor.operands import as_tensor, as_value
from mpipar._tensor.registry import OPERATORS
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.objects import reachable
from mpipar._transforms.trees import flatten, unflatten
from mpipar._transforms.wrappers import Wrapper


def microbatch(
    fn: Callable[..., Any], n: int, *, combine: str, schedule: str = "interleave", split: str = "contiguous"
) -> Callable[..., Any]:
    """`fn`, called on `n` pieces of its positional tensors, which are cut along dim 0. Keywords are passed whole.

    Args:
        fn: A function or Module.
        n: The number of pieces. They differ by one row at most. A batch of fewer rows has one piece for each row.
        combine: How the results, or each member of a tuple of them, become one: `"sum"`, `"mean"` (weighted by
            rows) or `"concat"`.
        schedule: The order of the pieces' forward and backward passes under `jit`: `"sequential"`, `"interleave"`,
            `"gpipe"`, `"1f1b"` or `"zero_bubble"`. It never changes the numbers.
        split: `"contiguous"` runs of rows, or `"strided"`: piece i has rows i, i + n, ..., which moves nothing
            between data-parallel ranks whose blocks are multiples of `n` rows.
    """
    options = {"combine": ("sum", "mean", "concat"), "schedule": tuple(SCHEDULES), "split": ("contiguous", "strided")}
    for (name, allowed), given in zip(options.items(), (combine, schedule, split)):
        if given not in allowed:
            raise ArgumentError(f"there is no {name} {given!r}; use one of {', '.join(map(repr, allowed))}")
    if not isinstance(n, int | np.integer) or n < 1:
        raise ArgumentError(f"the number of micro-batches must be a whole number of at least 1, not {n!r}")

    def in_pieces(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        structure = flatten(args, leaves, _holds_no_batch)
        batches = {i: as_tensor(x) for i, x in enumerate(leaves) if isinstance(x, Tensor | np.ndarray)}
        pieces = _count(list(batches.values()), n)
        call = next_serial()
        results: list[list[Any]] = []
        for piece in range(pieces):
            with setting(scope=now.scope or Scope(call, piece, pieces, schedule)):
                cut = [
                    wrap(rows_of(read(batches[i]), _rows(len(batches[i]), piece, pieces, split))) if i in batches else x
                    for i, x in enumerate(leaves)
                ]
                results.append([])
                shape = flatten(fn(*unflatten(structure, cut), **kwargs), results[-1])
        rows = [_rows(len(next(iter(batches.values()))), piece, pieces, split) for piece in range(pieces)]
        return unflatten(shape, [_combined(members, rows, combine) for members in zip(*results, strict=True)])

    return Wrapper(fn, "microbatch", in_pieces)


def _holds_no_batch(node: Any) -> bool:
    """Such a container is passed as itself, so that what the function writes to it reaches its owner."""
    return not any(isinstance(x, Tensor | np.ndarray) for x in reachable(node))


def _count(batches: Sequence[Tensor], n: int) -> int:
    """How many pieces there are: `n`, unless some would be empty."""
    if not batches:
        raise ArgumentError("microbatch found no positional tensor to cut; keywords are passed whole")
    for batch in batches:
        if not batch.ndim:
            raise ShapeError("a scalar cannot be cut into micro-batches; pass it as a keyword")
    return max(1, min(n, *map(len, batches)))


def _rows(total: int, piece: int, n: int, split: str) -> range:
    if split == "strided":
        return range(piece, total, n)
    start, stop = (index * (total // n) + min(index, total % n) for index in (piece, piece + 1))
    return range(start, stop)


def _summed(members: Sequence[Any], rows: Sequence[range], is_mean: bool) -> Any:
    """The sum of the pieces' results, or their mean weighted by rows. Half precision is rounded once, at the end."""
    dtype, total = getattr(members[0], "dtype", None), sum(map(len, rows))
    if dtype in dtypes.HALVES:
        return _summed([member.astype(dtypes.float32) for member in members], rows, is_mean).astype(dtype)
    if is_mean and total:
        members = [member * (len(taken) / total) for member, taken in zip(members, rows)]
    return reduce(lambda a, b: a + b, members)


def _combined(members: Sequence[Any], rows: Sequence[range], combine: str) -> Any:
    if members[0] is None:
        return None
    if combine != "concat":
        return _summed(members, rows, combine == "mean")
    joined = OPERATORS["concatenate"](members)
    if rows[0].step > 1:
        if [len(member) for member in members] != list(map(len, rows)):
            raise ShapeError("strided results can be concatenated only if each has a row for each row of its piece")
        joined = Tensor.take(joined, np.argsort(np.concatenate(rows)), 0)
    return wrap(laid_out_like(read(joined), as_value(members[0]), "concatenated micro-batches keep their layout"))
