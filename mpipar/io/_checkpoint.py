"""`save` and `load`."""

import json
import os
import warnings
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import text_digest
from mpipar._base.errors import ArgumentError
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._ops import draws
from mpipar._runtime.consensus import agree
from mpipar._runtime.state import host_block
from mpipar._tensor.host import holding
from mpipar._tensor.state import replace
from mpipar._tensor.tensor import Tensor
from mpipar.io._blocks import CheckedReader, Stored, read_value
from mpipar.io._contents import Contents, Rename, as_json
from mpipar.io._errors import FormatError, MissingFileError, listed
from mpipar.io._hub import weight_files
from mpipar.io._optimizer_state import Matching, describe, parameter_checksums, parse_records, unused_state
from mpipar.io._safetensors import Entry, read_header, write_file
from mpipar.io._together import PathLike, by_rank_zero, common_path, together
from mpipar.optim._optimizer import lazy_state

FORMAT_VERSION = 2
_PREFIX = "mpipar."
_SECTIONS = ("random", "loaders", "values")
_OPTIMIZERS, _METADATA_CHECKSUM = f"{_PREFIX}optimizers", f"{_PREFIX}metadata_checksum"


def save(path: PathLike, state: Any, metadata: Mapping[str, Any] | None = None, rename: Rename = None) -> None:
    """Write `state` and the random stream to one safetensors file, which loads on any mesh and rank count.

    Each rank writes a part of the file, so all must see the same file system. Whatever happens during the call, `path`
    holds the previous file or the new one, whole.

    Args:
        path: The file. Its folder must exist.
        state: A Module, or a dict of Modules, optimizers, loaders, Tensors and JSON values, which may be nested.
            Tensors are keyed by dotted path, a tied one once. The JSON values are rank 0's.
        metadata: Entries for the file's `__metadata__`, which other tools show. All but strings are stored as JSON.
        rename: A dict or a function that gives the key in the file for a tensor's path, or None to leave it out.
    """
    if (kept := now.engine.checkpoints) is not None:
        kept[os.path.abspath(path)] = Contents(state, None).values
        return
    path = common_path(path)
    with together(f"write {path}"):
        contents = Contents(state, rename)
        notes = _as_strings(metadata or {}) | {f"{_PREFIX}format_version": str(FORMAT_VERSION)}
        random = {} if now.engine.records else {name: x.item() for name, x in draws.stream().items()}
        positions = {key: loader.state_dict() for key, loader in contents.loaders.items()}
        notes |= {_PREFIX + name: json.dumps(x) for name, x in zip(_SECTIONS, (random, positions, contents.values))}
    checksums, unused = parameter_checksums(contents, lambda key: True), unused_state(contents)
    notes[_OPTIMIZERS] = json.dumps([describe(optimizer, contents, checksums) for optimizer in contents.optimizers])
    entries = [Entry(x, keys[0], tuple(x.shape)) for keys, x in contents.tensors if id(x) not in unused]
    write_file(path, entries, notes | {_METADATA_CHECKSUM: _metadata_checksum(notes)})


def _metadata_checksum(metadata: Mapping[str, str]) -> str:
    text = "".join(metadata.get(key, "") for key in (*(_PREFIX + name for name in _SECTIONS), _OPTIMIZERS))
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _as_strings(metadata: Mapping[str, Any]) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or any(not isinstance(k, str) or k.startswith(_PREFIX) for k in metadata):
        raise ArgumentError(f"metadata is a dict whose keys are strings that do not start with {_PREFIX!r}")
    return {key: x if isinstance(x, str) else json.dumps(as_json(x, key)) for key, x in metadata.items()}


def load(
    path: PathLike, state: Any, strict: bool = True, rename: Rename = None, *, verify: bool = True, random: bool = True
) -> dict[str, Any]:
    """Fill the objects of `state` in place, under their present layouts, and return the saved JSON values.

    Each rank reads only its blocks. If anything is damaged or does not fit, every rank raises and nothing has changed.

    Args:
        path: A file from `save`, any safetensors file, or a Hugging Face model's folder.
        state: As for `save`. Its JSON values are ignored.
        strict: Make it an error if a tensor or a loader is only in the file or only in `state`. With False, a
            warning names what was not filled.
        rename: As for `save`: the key in the file for a tensor's path.
        verify: Compare what is read with the file's checksums. Pass False to salvage a damaged or an edited file.
        random: Let the random stream go on from where it was saved. With False it is left alone.
    """
    if (kept := now.engine.checkpoints) and os.path.abspath(path) in kept:
        return kept[os.path.abspath(path)]
    path, reader = common_path(path), CheckedReader()
    paths = weight_files(path)[1] if by_rank_zero(path.is_dir, f"read {path}") else [path]
    with ExitStack() as stack:
        with together(f"read {path}"):
            files, arrays, metadata = _opened(paths, stack, verify)
            drawn, positions, values = _sections(metadata, path)
            records = parse_records(metadata.get(_OPTIMIZERS, "[]"), arrays, path)
            contents = Contents(state, rename)
        described = repr((arrays, metadata, [(keys, x._value.type.digest) for keys, x in contents.tensors]))
        agree(text_digest(described), f"what to load from {path}", "use one file and state")
        checksums = parameter_checksums(contents, arrays.__contains__) if records else {}
        with together(f"read {path}"):
            matching = Matching(files, path, arrays, contents)
            for optimizer in contents.optimizers:
                matching.add(optimizer, records, checksums)
            tensors = _wanted(contents, arrays, matching)
            copies = _tied_copies(tensors, contents, arrays) if strict else []
            wanted = {key: (x.dtype, tuple(x.shape)) for key, x in tensors + copies}
            check_fit(
                path, wanted, {k: a for k, a in arrays.items() if k in wanted or k not in matching.passed_over}, strict
            )
            _check_loaders(path, contents, positions, strict)
            if verify and metadata.get(_METADATA_CHECKSUM) not in (None, _metadata_checksum(metadata)):
                raise FormatError(
                    f"{path} is damaged: wrong checksum of the {_PREFIX}* entries of its metadata; nothing has been "
                    "loaded. Use another copy or, to take the data as it is, pass verify=False"
                )
            found = {id(x): key for key, x in tensors if key in arrays}
            new = [(x, reader.read(files[key], key, arrays[key], x._value.type)) for key, x in tensors if key in arrays]
            for key, x in copies:
                value = next(value for filled, value in new if filled is x)
                _check_copy(path, found[id(x)], value, key, read_value(files[key], arrays[key], value.type))
    reader.verify(path, "pass verify=False")
    unfilled = [key for key, _ in tensors if key not in arrays] + sorted(contents.loaders.keys() - positions.keys())
    if unfilled and now.engine.rank == 0:
        warnings.warn(f"{path} has nothing for {listed([*map(repr, unfilled)])}, so that is not filled", stacklevel=2)
    if matching.guessed and now.engine.rank == 0:
        warnings.warn(
            f"{path} does not say which optimizer state belongs to which of {listed(matching.guessed)}, so it goes by "
            "position, which is right only if they are in the same order as when it was saved. Save the model in the "
            "same call as its optimizer to have state matched by name",
            stacklevel=2,
        )
    new += [(x, lazy_state(x._value.type)) for x in matching.cleared]
    if random:
        stream = draws.stream()
        new += [(stream[name], holding(stream[name]._value.type, np.array(n), n)) for name, n in drawn.items()]
    install(new)
    for key in positions.keys() & contents.loaders.keys():
        contents.loaders[key].load_state_dict(positions[key])
    return values


def _opened(
    paths: list[Path], stack: ExitStack, verify: bool
) -> tuple[dict[str, BinaryIO], dict[str, Stored], dict[str, str]]:
    """For each key its open file and its array, and the metadata of the first file."""
    files: dict[str, BinaryIO] = {}
    arrays: dict[str, Stored] = {}
    metadata = []
    for path in paths:
        if len(paths) > 1 and not path.exists():
            raise MissingFileError(f"there is no {path}, which the folder's index lists; fetch the whole model")
        file = stack.enter_context(path.open("rb"))
        own, notes = read_header(file, path, verify)
        if twice := sorted(own.keys() & arrays.keys()):
            raise FormatError(f"{twice[0]!r} is stored twice, in {files[twice[0]].name} and {path}; remove one")
        files |= dict.fromkeys(own, file)
        arrays |= own
        metadata.append(notes)
    return files, arrays, metadata[0]


def _tied_copies(
    tensors: list[tuple[str, Tensor]], contents: Contents, arrays: Mapping[str, Stored]
) -> list[tuple[str, Tensor]]:
    """The further keys under which the file has a module's tied tensors."""
    keys = [(key, dict.fromkeys(contents.keys_of(x)), x) for key, x in tensors]
    return [(other, x) for key, own, x in keys if key in own for other in own if other != key and other in arrays]


def _check_copy(path: Path, key: str, value: Value, other_key: str, other: Value) -> None:
    if value.data is not None and host_block(value).tobytes() != host_block(other).tobytes():
        raise FormatError(
            f"{path} does not fit: {key!r} and {other_key!r} differ in the file, but are one tensor here; untie them, "
            "or leave one out with rename and strict=False. Nothing has been loaded"
        )


def _wanted(contents: Contents, arrays: Mapping[str, Stored], matching: Matching) -> list[tuple[str, Tensor]]:
    """Each tensor to fill, with its key: for a tied one, the first that the file has."""
    own = [(next((key for key in keys if key in arrays), keys[0]), x) for keys, x in contents.tensors]
    return [(found, x) for key, x in own if (found := matching.keys.get(id(x), key)) is not None]


def install(new: list[tuple[Tensor, Value]]) -> None:
    """Give tensors the values that were read for them. A first value that was put off is never drawn."""
    for tensor, value in new:
        now.engine.assigning(tensor)
        replace(tensor, value)


def _sections(metadata: dict[str, str], path: Path) -> list[dict[str, Any]]:
    """The random stream, the loaders and the JSON values. Files of other tools have none."""
    version = metadata.get(f"{_PREFIX}format_version", str(FORMAT_VERSION))
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise FormatError(
            f"{path} has format version {version[:20]}, and this mpipar reads up to {FORMAT_VERSION}; upgrade mpipar"
        )
    try:
        sections = [dict(json.loads(metadata.get(_PREFIX + name, "{}")).items()) for name in _SECTIONS]
        if all(name in draws.stream() and type(n) is int and 0 <= n < 2**64 for name, n in sections[0].items()):
            return sections
    except (ValueError, AttributeError, RecursionError):
        pass
    raise FormatError(f"{path} is damaged: the {_PREFIX}* entries of its metadata cannot be read")


def check_fit(
    path: Path, wanted: Mapping[str, tuple[np.dtype, tuple[int, ...]]], arrays: Mapping[str, Stored], strict: bool
) -> None:
    """Raise one error that names all the keys that keep `arrays` from filling tensors of these dtypes and shapes."""
    common = {key: (*wanted[key], arrays[key]) for key in wanted if key in arrays}
    for key, (_, _, stored) in common.items():
        if stored.unknown_dtype is not None:
            raise FormatError(
                f"{path}: {key!r} has the dtype {stored.unknown_dtype!r}, which mpipar lacks; convert it to F32"
            )
    problems = {
        "wrong shape of": [
            f"{key!r} ({list(stored.shape)} in the file, {list(shape)} here)"
            for key, (_, shape, stored) in common.items()
            if stored.shape != shape
        ],
        "wrong dtype of": [
            f"{key!r} ({stored.dtype} in the file, {dtype} here)"
            for key, (dtype, _, stored) in common.items()
            if not any({dtype, stored.dtype} <= kind for kind in (dtypes.FLOATS, dtypes.COMPLEX))
            and not np.can_cast(stored.dtype, dtype)
        ],
    }
    if strict or (wanted and not common):
        problems["missing in the file:"] = [repr(key) for key in wanted if key not in arrays]
        problems["surplus in the file:"] = [repr(key) for key in arrays if key not in wanted]
    if found := [f"{kind} {listed(keys)}" for kind, keys in problems.items() if keys]:
        raise FormatError(f"{path} does not fit: {'; '.join(found)}. Build what was saved; nothing has been loaded")


def _check_loaders(path: Path, contents: Contents, positions: dict[str, Any], strict: bool) -> None:
    for key in sorted(positions.keys() | contents.loaders.keys()):
        if key in positions and key in contents.loaders:
            if problem := contents.loaders[key]._misfit(positions[key]):
                raise FormatError(f"{path} does not fit the loader {key!r}: {problem}")
        elif strict:
            kind = "surplus" if key in positions else "missing"
            raise FormatError(f"{path} does not fit: the loader {key!r} is {kind} in the file; pass strict=False")
