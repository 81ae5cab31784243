"""Remembers attributes before they are changed, so that all changes can be undone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Cell:
    """An attribute that a function used: a tensor's `_value` or `_grad`, or a setting of an optimizer."""

    holder: Any
    attribute: str
    original: Any
    seen: Any
    """What the function was shown: while tracing, a placeholder for a Value."""
    final: Any = None
    """What it held last."""


class Journal:
    """The cells of one call, in the order of their first use."""

    def __init__(self) -> None:
        self.cells: dict[tuple[int, str], Cell] = {}

    def has(self, holder: Any, attribute: str) -> bool:
        """Whether an attribute has been noted."""
        return (id(holder), attribute) in self.cells

    def note(self, holder: Any, attribute: str, shown: Callable[[Any], Any] = lambda original: original) -> None:
        """Keep an attribute's value, and replace it by `shown(value)`, unless that has been done."""
        if not self.has(holder, attribute):
            original = getattr(holder, attribute)
            cell = self.cells[id(holder), attribute] = Cell(holder, attribute, original, shown(original))
            setattr(holder, attribute, cell.seen)

    def restore(self) -> None:
        """Give every attribute its original back."""
        for cell in self.cells.values():
            cell.final = getattr(cell.holder, cell.attribute)
            setattr(cell.holder, cell.attribute, cell.original)
            cell.original = None
