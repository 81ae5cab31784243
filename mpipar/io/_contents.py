"""Sorts what `save` and `load` are given into tensors, loaders and JSON values, by dotted path."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError, DTypeError
from mpipar._base.pytorch import refuse_pytorch
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.wrappers import unwrapped
from mpipar.io._errors import listed
from mpipar.io._loader import DataLoader
from mpipar.io._safetensors import METADATA
from mpipar.nn._module import Module, members
from mpipar.optim._optimizer import Optimizer, StateDict

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
_FILLED_IN_PLACE = Tensor | Module | Optimizer | DataLoader


class Contents:
    """The parts of a state."""

    def __init__(self, state: Any, rename: Rename) -> None:
        state = unwrapped(state)
        refuse_pytorch(state, "a checkpoint")
        if not isinstance(state, Module | Optimizer | DataLoader | Mapping):
            raise DTypeError(f"state is a Module or a dict, such as {{'x': x}}, not a {type(state).__name__}")
        self.loaders: dict[str, DataLoader] = {}
        self.optimizers: list[Optimizer] = []
        self.values: dict[str, Any] = {}
        """The JSON values, nested as they were."""
        self._paths: dict[str, Tensor] = {}
        self._visit(state, (), self.values)
        self._by_id = _by_tensor(self._paths, rename)
        self.tensors = list(self._by_id.values())
        """Each tensor once, with its keys in the file: a tied one has several."""

    def keys_of(self, tensor: Tensor) -> list[str]:
        """A tensor's keys in the file. It has none if it is not in the state, or if `rename` leaves it out."""
        return self._by_id[id(tensor)][0] if id(tensor) in self._by_id else []

    def _visit(self, item: Any, path: tuple[str, ...], values: dict[str, Any]) -> None:
        dotted = ".".join(path)
        if isinstance(item, StateDict):
            item = item.unedited_source() or item
        if isinstance(item, DataLoader):
            self.loaders[dotted] = item
        elif isinstance(item, Tensor):
            if self._paths.setdefault(dotted, item) is not item:
                raise ArgumentError(f"two tensors of the state have the path {dotted!r}; give one another name")
        elif isinstance(item, Optimizer):
            if not any(item is other for other in self.optimizers):
                self.optimizers.append(item)
            self._visit(item._tensors(used=False) | dict(item.state_dict()), path, values)
        elif isinstance(item, Module):
            own = item.state_dict()
            self._visit(own, path, values)
            saved = set(map(id, own.values()))
            self._visit({key: x for key, x in members(item) if id(x) in saved}, path, values)
        else:
            for key, child in _children(item):
                name = str(key)
                if not _has_objects(child):
                    values[name] = as_json(child, ".".join((*path, name)))
                    continue
                inner: dict[str, Any] = {}
                self._visit(child, (*path, name), inner)
                if inner:
                    values[name] = inner


def _children(item: Any) -> list[tuple[Any, Any]]:
    pairs = item.items() if isinstance(item, Mapping) else enumerate(item) if isinstance(item, list | tuple) else ()
    return [(key, unwrapped(child)) for key, child in pairs]


def _has_objects(item: Any) -> bool:
    return isinstance(item, _FILLED_IN_PLACE) or any(_has_objects(child) for _, child in _children(item))


def as_json(item: Any, path: str) -> Any:
    """`item` as it will come back from JSON. NumPy's scalars become Python's."""

    def scalar(other: Any) -> Any:
        if isinstance(other, np.generic):
            return other.item()
        refuse_pytorch(other, f"{path!r} of a checkpoint")
        raise TypeError(f"it holds a {type(other).__name__}")

    try:
        return json.loads(json.dumps(item, default=scalar))
    except DTypeError:
        raise
    except (TypeError, ValueError) as error:
        raise DTypeError(
            f"{path!r} is no JSON value: {error}; wrap arrays in mp.tensor, and convert the rest"
        ) from None


def _by_tensor(paths: dict[str, Tensor], rename: Rename) -> dict[int, tuple[list[str], Tensor]]:
    if isinstance(rename, Mapping):
        if unknown := [repr(path) for path in rename if path not in paths]:
            raise ArgumentError(f"rename maps paths of the state to keys of the file, and {listed(unknown)} is no path")
    elif rename is not None and not callable(rename):
        raise DTypeError(f"rename is a dict or a function, not a {type(rename).__name__}")
    found: dict[int, tuple[list[str], Tensor]] = {}
    owners: dict[str, Tensor] = {}
    for path, tensor in paths.items():
        key = rename(path) if callable(rename) else (rename or {}).get(path, path)
        if key is None:
            continue
        if not isinstance(key, str) or key == METADATA or owners.setdefault(key, tensor) is not tensor:
            raise ArgumentError(f"{path!r} cannot have the key {key!r}; each tensor needs a string of its own")
        found.setdefault(id(tensor), ([], tensor))[0].append(key)
    return found
