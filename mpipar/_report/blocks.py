"""Which ranks hold which block of a tensor, as a grid of cells and as a drawing for the terminal."""

import itertools
from typing import NamedTuple

from mpipar._report.text import rank_list
from mpipar._sharding.layout import TensorType, all_boxes

_MAX_ROWS, _MAX_COLUMNS = 16, 8


class Cell(NamedTuple):
    """One block."""

    number: int
    """Its place among the blocks, row-major."""
    extent: str
    """Its index in the tensor, such as `0:4, 8:16`."""
    ranks: list[int]


def cells_of(type: TensorType) -> list[list[Cell | None]]:
    """The blocks in rows: the last dim runs across, and the others down. None stands for those that are left out."""
    layout, grid = type.layout, type.layout.grid
    starts, stops = (bounds.tolist() for bounds in all_boxes(type.shape, layout))
    down, across = (layout.dims, ()) if type.ndim < 1 else (layout.dims[:-1], layout.dims[-1])
    numbers = grid.index_along(tuple(itertools.chain(*down, across))).tolist()
    cells: dict[int, Cell] = {}
    for number, rank, start, stop in zip(numbers, grid.ranks, starts, stops):
        extent = ", ".join(f"{a}:{b}" for a, b in zip(start, stop)) or "scalar"
        cells.setdefault(number, Cell(number, extent, [])).ranks.append(rank)
    width = grid.count(across)
    rows, columns = _some(len(cells) // width, _MAX_ROWS), _some(width, _MAX_COLUMNS)
    return [[None if r is None or c is None else cells[r * width + c] for c in columns] for r in rows]


def _some(count: int, most: int) -> list[int | None]:
    return list(range(count)) if count <= most else [*range(most - 2), None, count - 1]


def holders(ranks: list[int]) -> str:
    """`rank 3`, or `ranks 0-3`."""
    return f"rank{'s' * (len(ranks) > 1)} {rank_list(ranks)}"


def drawing(type: TensorType) -> str:
    """The type, its mesh, and a box for each block."""
    rows = [[(holders(c.ranks), f"[{c.extent}]") if c else ("...", "") for c in row] for row in cells_of(type)]
    widths = [max(len(text) for cell in column for text in cell) + 2 for column in zip(*rows)]
    rule = "+" + "+".join("-" * width for width in widths) + "+"
    lines = [f"{type} on {type.layout.grid}", rule]
    for row in rows:
        lines += ["|" + "|".join(text.center(width) for text, width in zip(line, widths)) + "|" for line in zip(*row)]
        lines.append(rule)
    if type.layout.real_pending:
        axes = ", ".join(type.layout.grid.names[axis] for axis in type.layout.real_pending)
        lines.append(f"Each block is the {type.layout.reduction} of what its ranks along {axes} hold.")
    return "\n".join(lines)
