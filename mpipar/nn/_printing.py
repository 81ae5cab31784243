"""A module as text: its tree, with shapes and layouts. No value is read, so nothing communicates."""

import itertools
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mpipar._sharding.grid import WORLD_AXIS, Grid
from mpipar._tensor.tensor import Tensor


@dataclass
class _Node:
    path: str
    item: Any
    first_path: str
    """Where the same object came first."""
    inside: dict[str, "_Node"] = field(default_factory=dict)
    grids: set[Grid] = field(default_factory=set)
    """Of all the tensors at and under it."""


def tree_text(members: Iterable[tuple[str, Any]]) -> str:
    """The text of a module, from its `members`."""
    above: list[_Node] = []
    first: dict[int, tuple[str, Any]] = {}
    for path, item in members:
        while len(above) > 1 and not path.startswith(f"{above[-1].path}."):
            above.pop()
        node = _Node(path, item, first.setdefault(id(item), (path, item))[0])
        if above:
            above[-1].inside[path.removeprefix(f"{above[-1].path}.")] = node
        if isinstance(item, Tensor):
            for holder in *above, node:
                holder.grids.add(item._value.type.layout.grid)
        else:
            above.append(node)
    parameters = [x for _, x in first.values() if isinstance(x, Tensor) and x._is_parameter]
    count = sum(x._value.type.size for x in parameters)
    trainable = sum(x._value.type.size for x in parameters if x.requires_grad)
    total = f"{count:,} parameters" + f", {trainable:,} trainable" * (trainable != count)
    return _text(above[0], None) + f" with {total}" * bool(count)


def _text(node: _Node, known: Grid | None) -> str:
    """A mesh is named at the outermost module all of whose tensors lie on it."""
    if node.first_path != node.path:
        return f"same as {node.first_path}"
    grid = next(iter(node.grids)) if len(node.grids) == 1 else None
    place = f" on {grid}" if grid is not None and grid is not known and grid.names != (WORLD_AXIS,) else ""
    item = node.item
    if isinstance(item, Tensor):
        kind = " buffer" if not item._is_parameter else "" if item.requires_grad else " frozen"
        return f"{item._value.type}{kind}{place}"
    own = {name: x for name, x in vars(item).items() if not name.startswith("_")}
    settings = [f"{name}={x!r}" for name, x in own.items() if _is_setting(x)]
    entries = {name: _text(inner, grid) for name, inner in node.inside.items()}
    functions = {name: x for name, x in own.items() if name.isdecimal() and name not in entries}  # of a Sequential
    if not functions and all(isinstance(inner.item, Tensor) for inner in node.inside.values()):
        tensors = [f"{name}: {text}" for name, text in entries.items()]
        return f"{type(item).__name__}({', '.join(tensors + settings)}){place}"
    entries |= {name: getattr(x, "__name__", type(x).__name__) for name, x in functions.items()}
    order = {name: index for index, name in enumerate(vars(item))}
    lines = _folded(sorted(entries.items(), key=lambda entry: order.get(entry[0].partition(".")[0], len(order))))
    body = "\n".join(lines)  # without settings, since a layer's own number would keep equal layers from being folded
    return f"{type(item).__name__}(\n{textwrap.indent(body, '  ')}\n){place}"


def _is_setting(value: Any) -> bool:
    parts = value if type(value) is tuple and 0 < len(value) <= 4 else (value,)
    return all(isinstance(x, int | float) or (isinstance(x, str) and len(x) <= 40) for x in parts)


def _folded(entries: list[tuple[str, str]]) -> list[str]:
    """A line for each entry, and one for a run of equal entries with consecutive numbers."""

    def run_of(numbered: tuple[int, tuple[str, str]]) -> Any:
        position, (name, text) = numbered
        stem, _, last = name.rpartition(".")
        return (stem, int(last) - position, text) if last.isdecimal() else name

    lines = []
    for _, members in itertools.groupby(enumerate(entries), run_of):
        (name, text), *rest = (entry for _, entry in members)
        if rest:
            name, text = f"{name}-{rest[-1][0].rpartition('.')[2]}", f"{len(rest) + 1} x {text}"
        lines.append(f"({name}): {text}")
    return lines
