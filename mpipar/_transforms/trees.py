"""Trees of tuples, lists, dicts, their subclasses and dataclasses. They are rebuilt with their types."""

import dataclasses
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import optree

from mpipar._tensor.tensor import Tensor
from mpipar._transforms.interception import Stateful

Structure = optree.PyTreeSpec

_NAMESPACE = "mpipar"
_known: set[type] = {tuple, list, dict, OrderedDict, defaultdict, deque}
_registering = threading.Lock()
_for_good = ExitStack()
_for_good.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))


def flatten(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None = None) -> Structure:
    """Append the leaves of `tree` to `leaves`, and return its structure. None is a leaf."""

    def visit(node: Any) -> bool:
        if type(node) not in _known:
            _register(type(node))
        return is_leaf is not None and is_leaf(node)

    found, structure = optree.tree_flatten(tree, visit, none_is_leaf=True, namespace=_NAMESPACE)
    leaves += found
    return structure


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree of this structure with these leaves."""
    return structure.unflatten(leaves)


def nested_like(structure: Structure, tree: Any) -> Any:
    """`tree`, with the keys of its dicts in the order that `structure` has; unchanged if it is nested otherwise."""
    flatten(tree, [])  # registers its classes
    try:
        return unflatten(structure, structure.flatten_up_to(tree))
    except ValueError:
        return tree


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to each leaf."""
    leaves: list[Any] = []
    return flatten(tree, leaves).unflatten(map(function, leaves))


def plain_mappings(batch: Any) -> Any:
    """Tokenizers return mappings that are no dicts, which `jit` could not take."""
    if isinstance(batch, Mapping) and not isinstance(batch, dict):
        batch = dict(batch)
    if type(batch) is dict:
        return {key: plain_mappings(field) for key, field in batch.items()}
    return type(batch)(map(plain_mappings, batch)) if type(batch) in (tuple, list) else batch


def is_record(node: Any) -> bool:
    """Whether `node` is a dataclass instance that is plain data, and not a Module."""
    return dataclasses.is_dataclass(type(node)) and not isinstance(node, Stateful | Tensor)


def attributes(node: Any) -> dict[str, Any]:
    """The fields of a dataclass and the instance attributes of any container."""
    fields = dataclasses.fields(node) if is_record(node) else ()
    own = vars(node) if type(node).__dictoffset__ and vars(node) is not node else {}
    return {field.name: getattr(node, field.name) for field in fields if hasattr(node, field.name)} | own


def items(node: Any) -> dict[Any, Any]:
    """The entries of a dict or a sequence, by key or index; none for anything else."""
    if isinstance(node, dict):
        return dict(node.items())
    return dict(enumerate(node)) if isinstance(node, list | tuple | deque) else {}


def put_item(container: Any, key: Any, value: Any) -> None:
    """Replace an entry without running a subclass's code, which may forbid it or do more."""
    _builtin_base(type(container)).__setitem__(container, key, value)


def refill(container: Any, entries: dict[Any, Any]) -> None:
    """Make `entries`, as `items` gives them, the contents of a dict, list or deque."""
    base = _builtin_base(type(container))
    base.clear(container)
    for key, value in entries.items():
        if isinstance(container, dict):
            base.__setitem__(container, key, value)
        else:
            base.append(container, value)


def with_items(node: tuple[Any, ...], values: Iterable[Any]) -> Any:
    """A tuple of the same type with other entries."""
    return tuple.__new__(type(node), values)


@contextmanager
def substituted(tree: Any, function: Callable[[Any], Any]) -> Iterator[Any]:
    """`tree` with `function` applied to its leaves, for the length of a block.

    Mutable containers are changed in place and put back, so that what the block writes to them reaches their owner.
    """

    def visit(node: Any) -> Any:
        if not isinstance(node, dict | list | tuple | deque) and not is_record(node):
            return function(node)
        if id(node) in seen:
            return node
        if not isinstance(node, tuple):
            seen.add(id(node))
        changed = {key: (old, new) for key, old in items(node).items() if (new := visit(old)) is not old}
        if changed and isinstance(node, tuple):
            return with_items(node, [changed[at][1] if at in changed else old for at, old in enumerate(node)])
        for key, (old, new) in changed.items():
            put_item(node, key, new)
            undo.callback(_put_back, items, put_item, node, key, old, new)
        for name, old in attributes(node).items():
            if (new := visit(old)) is not old:
                object.__setattr__(node, name, new)
                undo.callback(_put_back, attributes, object.__setattr__, node, name, old, new)
        return node

    seen: set[int] = set()
    with ExitStack() as undo:
        yield visit(tree)


def _put_back(entries: Callable[[Any], dict[Any, Any]], put: Any, node: Any, key: Any, old: Any, new: Any) -> None:
    if entries(node).get(key) is new:
        put(node, key, old)


def _builtin_base(cls: type) -> Any:
    return next((base for base in (OrderedDict, dict, list, tuple, deque) if issubclass(cls, base)), object)


def _register(cls: Any) -> None:
    """Make a container subclass or a dataclass a node of trees. optree knows named tuples itself."""
    is_container = issubclass(cls, dict | list | tuple) or dataclasses.is_dataclass(cls)
    is_builtin = optree.is_namedtuple_class(cls) or optree.is_structseq_class(cls)
    with _registering:
        if cls not in _known and is_container and not is_builtin and not issubclass(cls, Stateful | Tensor):
            optree.register_pytree_node(cls, _take_apart, _put_together, namespace=_NAMESPACE)
        _known.add(cls)


def _take_apart(node: Any) -> tuple[list[Any], Any]:
    entries, fields = items(node), attributes(node)
    is_own_namespace = bool(type(node).__dictoffset__) and vars(node) is node
    factory = node.default_factory if isinstance(node, defaultdict) else None
    return [*entries.values(), *fields.values()], (type(node), tuple(entries), tuple(fields), is_own_namespace, factory)


def _put_together(description: Any, children: Iterable[Any]) -> Any:
    """Constructors are not called: they may take other arguments, or check and convert them."""
    cls, keys, names, is_own_namespace, factory = description
    base, children = _builtin_base(cls), list(children)
    node = base.__new__(cls, children[: len(keys)]) if base is tuple else base.__new__(cls)
    if base not in (tuple, object):
        refill(node, dict(zip(keys, children)))
    if factory is not None:
        object.__setattr__(node, "default_factory", factory)
    if is_own_namespace:
        object.__setattr__(node, "__dict__", node)
    for name, value in zip(names, children[len(keys) :]):
        object.__setattr__(node, name, value)
    return node
