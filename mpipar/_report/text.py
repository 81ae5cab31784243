"""Sizes, times, sets of ranks and tables, as people read them."""

import itertools
from collections.abc import Iterable, Sequence


def byte_size(count: float) -> str:
    """`1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration(seconds: float) -> str:
    """`12.3 ms`."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def rank_list(ranks: Iterable[int]) -> str:
    """`0-3,8`, or `0,2,...,62` for many at equal steps."""
    ranks = sorted(ranks)
    steps = {b - a for a, b in itertools.pairwise(ranks)}
    if len(ranks) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ranks[0]},{ranks[1]},...,{ranks[-1]}"
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda x: x[1] - x[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    return ",".join(parts if len(parts) <= 8 else [*parts[:4], "...", parts[-1]])


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Columns, each aligned as its character of `align` says: `<` or `>`."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
