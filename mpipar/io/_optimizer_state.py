"""Finds each parameter's optimizer state in a checkpoint, whatever the order of the parameters and their groups.

The keys of optimizer state count parameters, so `save` also records which parameter each belongs to.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mpipar._tensor.tensor import Tensor
from mpipar.io._blocks import Stored, checksums_of
from mpipar.io._contents import Contents
from mpipar.io._errors import FormatError, listed
from mpipar.optim._optimizer import Optimizer


class Parameter(NamedTuple):
    """What identifies a parameter of an optimizer, and where its state is."""

    keys: list[str]
    """Its own keys in the file: several if it is tied, and none if it is not among the tensors."""
    shape: list[int]
    checksum: int | None
    """Of its value. It identifies a parameter that has no key on one side."""
    group: int
    state: dict[str, str] | None
    """The key of each of its state tensors. None if it is frozen and has never been updated."""


class Record(NamedTuple):
    """An optimizer: the key of each group's learning rate, unless it was left out, and the parameters."""

    rates: list[str | None]
    parameters: list[Parameter]

    def all_keys(self) -> set[str]:
        """The keys of all its tensors."""
        return {key for key in self.rates if key} | {key for p in self.parameters for key in (p.state or {}).values()}


def parameter_checksums(contents: Contents, is_stored: Callable[[str], bool]) -> dict[int, int]:
    """By `id`, the checksums of the optimizers' parameters that are not in the file themselves. Collective."""
    parameters = [
        parameter
        for optimizer in contents.optimizers
        for _, parameter, _ in optimizer._all_state()
        if not any(map(is_stored, contents.keys_of(parameter)))
    ]
    computed = [p for p in parameters if p._value.snapshot().data is not None and not p._value.type.layout.pending]
    checksums = checksums_of([(Stored(0, p.dtype, p._value.shape), p._value.snapshot()) for p in computed])
    return dict(zip(map(id, computed), checksums))


def describe(optimizer: Optimizer, contents: Contents, checksums: Mapping[int, int]) -> Record:
    """The record of an optimizer of `contents`."""
    parameters = []
    for group, parameter, state in optimizer._all_state():
        keys = {name: found[0] for name, tensor in state.items() if (found := contents.keys_of(tensor))}
        identity = contents.keys_of(parameter), list(parameter.shape), checksums.get(id(parameter))
        parameters.append(Parameter(*identity, group, keys if optimizer._has_state(parameter) else None))
    return Record([next(iter(contents.keys_of(group._rate)), None) for group in optimizer.param_groups], parameters)


def unused_state(contents: Contents) -> set[int]:
    """The `id`s of the state tensors of parameters that are frozen and have never been updated."""
    return {id(x) for optimizer in contents.optimizers for x in optimizer._tensors(used=False).values()}


def parse_records(text: str, arrays: Mapping[str, Stored], path: Path) -> list[Record]:
    """The records of a file. A parameter that is itself in the file has the checksum that it was stored with."""

    def parameter(keys: list[str], shape: list[int], checksum: int | None, group: int, state: dict | None) -> Parameter:
        stored = next((arrays[key].checksum for key in keys if key in arrays), checksum and int(checksum))
        state = state and {name: str(key) for name, key in state.items()}
        return Parameter(list(map(str, keys)), list(map(int, shape)), stored, group, state)

    try:
        records = [
            Record([key and str(key) for key in rates], [parameter(*fields) for fields in parameters])
            for rates, parameters in json.loads(text)
        ]
        if all(type(p.group) is int and 0 <= p.group < len(r.rates) for r in records for p in r.parameters):
            return records
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise FormatError(f"{path} is damaged: the mpipar.optimizers entry of its metadata cannot be read")


class Matching:
    """Where the optimizers of a state find their tensors in open files, which are given by key.

    Attributes:
        keys: By `id` of a tensor, the key to read instead of its own, or None if there is nothing to read.
        cleared: State that goes back to zeros, since its parameter had none when the file was written.
        passed_over: Keys of the file that are accounted for without being read.
        guessed: Parameters that only their position tells from others.
    """

    def __init__(
        self, files: Mapping[str, BinaryIO], path: Path, arrays: Mapping[str, Stored], contents: Contents
    ) -> None:
        self._files, self._path, self._arrays, self._contents = files, path, arrays, contents
        self.keys: dict[int, str | None] = {}
        self.cleared: list[Tensor] = []
        self.passed_over: set[str] = set()
        self.guessed: list[str] = []

    def add(self, optimizer: Optimizer, records: list[Record], checksums: Mapping[int, int]) -> None:
        """Match one optimizer with the record that has its keys or, in a file of format 1, by position."""
        here, states = describe(optimizer, self._contents, checksums), list(optimizer._all_state())
        own = here.all_keys()
        saved = next((record for record in records if own & record.all_keys()), None)
        if saved is None:
            saved = here._replace(parameters=[self._by_position(state) for _, _, state in states])
            pairs = {index: index for index in range(len(states))}
            stateful = [index for index, p in enumerate(saved.parameters) if self._is_stored(p)]
            alike = _grouped(stateful, lambda index: tuple(here.parameters[index].shape)).values()
            guessed = [index for indices in alike if len(indices) > 1 for index in indices]
        else:
            pairs, guessed = _pair(here.parameters, saved.parameters)
            self._match_rates(optimizer, here, saved, pairs)
        for index, (_, parameter, state) in enumerate(states):
            found = saved.parameters[pairs[index]] if index in pairs else None
            name = repr(next(iter(here.parameters[index].keys), f"parameter {index}"))
            if index in guessed and found and self._is_stored(found):
                self.guessed.append(name)
            self._match_state(optimizer, parameter, state, found, name)

    def _is_stored(self, parameter: Parameter) -> bool:
        return any(key in self._arrays for key in (parameter.state or {}).values())

    def _by_position(self, state: dict[str, Tensor]) -> Parameter:
        keys = {name: self._contents.keys_of(tensor) for name, tensor in state.items()}
        found = {name: next((k for k in own if k in self._arrays), own[0]) for name, own in keys.items() if own}
        return Parameter([], [], None, 0, found)

    def _match_state(
        self, optimizer: Optimizer, parameter: Tensor, state: dict[str, Tensor], found: Parameter | None, name: str
    ) -> None:
        tensors = {field: tensor for field, tensor in state.items() if self._contents.keys_of(tensor)}
        stored = (found and found.state) or {}
        is_unused = not optimizer._has_state(parameter) and (
            not (found and self._is_stored(found)) or self._is_zero(stored.get("step", ""))
        )
        if is_unused or (found and found.state is None):
            self.keys |= dict.fromkeys(map(id, tensors.values()))
            self.cleared += tensors.values()
            self.passed_over.update(stored.values())
        else:
            for field, tensor in tensors.items():
                self.keys[id(tensor)] = stored.get(field, f"the optimizer's {field} of {name[1:-1]}")

    def _match_rates(self, optimizer: Optimizer, here: Record, saved: Record, pairs: Mapping[int, int]) -> None:
        """A group takes the rate that its parameters had. Empty groups pair up in order."""
        sources: dict[int, set[int]] = defaultdict(set)
        for index, other in pairs.items():
            sources[here.parameters[index].group].add(saved.parameters[other].group)
        for number, other in zip(_empty_groups(here), _empty_groups(saved)):
            sources[number].add(other)
        for number, group in enumerate(optimizer.param_groups):
            if here.rates[number] is None:
                continue
            keys = sorted(key for other in sources[number] if (key := saved.rates[other]))
            if len(set(map(self._scalar, keys))) > 1:
                raise FormatError(
                    f"{self._path} does not fit: the parameters of the optimizer's group {number} were saved with "
                    f"different learning rates, {listed(list(map(repr, keys)))}; group them as they were, or leave "
                    f"{here.rates[number]!r} out with rename and strict=False"
                )
            self.keys[id(group._rate)] = keys[0] if keys else f"the optimizer's lr of group {number}"
            self.passed_over.update(keys[1:])

    def _is_zero(self, key: str) -> bool:
        """Whether a scalar was saved as zero, whose checksum is 0 too. Format 1 has such steps for frozen weights."""
        return self._scalar(key) == 0 and not self._arrays[key].checksum

    def _scalar(self, key: str) -> float | None:
        stored = self._arrays.get(key)
        if stored is None or stored.shape:
            return None
        self._files[key].seek(stored.offset)
        return float(np.frombuffer(self._files[key].read(stored.nbytes), stored.dtype)[0])


def _empty_groups(record: Record) -> list[int]:
    return sorted(set(range(len(record.rates))) - {parameter.group for parameter in record.parameters})


def _grouped(indices: Iterable[int], key: Callable[[int], Hashable]) -> dict[Hashable, list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index in indices:
        groups.setdefault(key(index), []).append(index)
    return groups


def _pair(here: list[Parameter], saved: list[Parameter]) -> tuple[dict[int, int], list[int]]:
    """For each parameter the index of the saved one: by key, then by value, then by shape and order.

    Also the parameters for which the order decided.
    """
    by_key = {key: other for other, parameter in enumerate(saved) for key in parameter.keys}
    pairs = {index: by_key[key] for index, p in enumerate(here) for key in reversed(p.keys) if key in by_key}

    def unpaired(trait: Callable[[Parameter], Hashable]) -> Iterator[tuple[list[int], list[int]]]:
        taken = set(pairs.values())
        ours = _grouped((i for i in range(len(here)) if i not in pairs), lambda i: trait(here[i]))
        theirs = _grouped((i for i in range(len(saved)) if i not in taken), lambda i: trait(saved[i]))
        return ((indices, theirs.get(value, [])) for value, indices in ours.items())

    for indices, others in unpaired(lambda p: (p.checksum, *p.shape)):
        if len(indices) == len(others) == 1 and here[indices[0]].checksum is not None:
            pairs[indices[0]] = others[0]
    guessed = []
    for indices, others in unpaired(lambda p: tuple(p.shape)):
        is_ambiguous = max(len(indices), len(others)) > 1
        for index in indices:
            # Two that have keys, and none in common, are different parameters.
            other = next((other for other in others if not (here[index].keys and saved[other].keys)), None)
            if other is not None:
                others.remove(other)
                pairs[index] = other
                guessed += [index] * is_ambiguous
    return pairs, guessed
