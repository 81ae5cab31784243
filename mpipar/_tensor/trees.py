"""Nested tuples, lists and dicts."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Structure = tuple[type, tuple[Any, ...] | None, tuple[Any, ...]] | None
"""None for a leaf; else the container's type, its keys and its children. Hashable."""


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the leaves of `tree` to `leaves`, and return its structure."""
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(child, leaves) for child in tree.values()])
    if isinstance(tree, list | tuple):
        return type(tree), None, tuple([flatten(child, leaves) for child in tree])
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree of this structure with these leaves."""
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    built = [_build(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, built))
    return kind(*built) if hasattr(kind, "_fields") else kind(built)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf."""
    leaves: list[Any] = []
    structure = flatten(tree, leaves)
    return unflatten(structure, [function(leaf) for leaf in leaves])
