"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from mpipar._base.errors import Error
from mpipar._ir.context import now
from mpipar.io._atomic import replace_file
from mpipar.io._errors import FormatError, MissingFileError
from mpipar.io._together import PathLike, by_rank_zero, common_path, revalidate, together

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


def optional_package(name: str, extra: str = "hub") -> ModuleType:
    """A package that an extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingExtraError(f"this needs the package {name}; run: pip install 'mpipar[{extra}]'") from None


def model_folder(name_or_folder: PathLike, patterns: Sequence[str]) -> Path:
    """The folder itself or, for a name, that of the Hub's cache into which rank 0 has downloaded these files."""
    path = common_path(name_or_folder)
    folder = by_rank_zero(
        lambda: path if path.is_dir() else _download(os.fspath(name_or_folder), patterns), f"get {path}"
    )
    revalidate(folder)
    return folder


def weight_files(name_or_folder: PathLike, candidates: Sequence[str] = (WEIGHTS, INDEX)) -> tuple[Path, list[Path]]:
    """The folder, and the first of `candidates` that it has or, if that is an index, the files that it lists."""
    folder = model_folder(name_or_folder, candidates)
    with together(f"read {folder}"):
        first = next((folder / name for name in candidates if (folder / name).exists()), None)
        if first is None:
            raise MissingFileError(
                f"there is no {candidates[0]} in {folder}; convert pickled weights, which are never opened"
            )
        if first.suffix != ".json":
            return folder, [first]
        weight_map = read_json(first).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise FormatError(f"{first} is damaged: it has no weight_map")
    names = sorted({Path(str(name)).name for name in weight_map.values()})
    folder = model_folder(name_or_folder, names)
    return folder, [folder / name for name in names]


def _download(name: str, patterns: Sequence[str]) -> Path:
    if name.startswith((".", "/", "~")) or os.path.exists(name):
        raise MissingFileError(f"there is no folder {name}; name a model's folder, or a model on the Hugging Face Hub")
    hub, display = optional_package("huggingface_hub"), optional_package("huggingface_hub.utils")
    quiet = not os.isatty(2) and not display.are_progress_bars_disabled()
    if quiet:
        display.disable_progress_bars()
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # its HTTP client, and so the kinds of error, differ between versions
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise MissingFileError(
            f"{name} is no folder and cannot be downloaded from the Hugging Face Hub; check the name and the network "
            f"({reason})"
        ) from error
    finally:
        if quiet:
            display.enable_progress_bars()


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file of a model's folder."""
    if not path.exists():
        raise MissingFileError(f"there is no {path.name} in {path.parent}; every rank must see the model's folder")
    try:
        return dict(json.loads(path.read_bytes()).items())
    except (ValueError, AttributeError) as error:
        raise FormatError(f"{path} does not hold a JSON object: {error}") from None


def read_texts(name_or_folder: PathLike, names: Sequence[str]) -> dict[str, str]:
    """Those of these small files that a model has."""
    folder = model_folder(name_or_folder, names)
    with together(f"read {folder}"):
        try:
            return {name: (folder / name).read_text("utf-8") for name in names if (folder / name).exists()}
        except UnicodeError as error:
            raise FormatError(f"one of {', '.join(names)} in {folder} is damaged: {error}") from None


def write_into(folder: PathLike, name: str, text: str) -> Path:
    """Write a small file of a model's folder, which is made if need be, and return the folder."""
    path = common_path(folder)
    by_rank_zero(lambda: path.mkdir(parents=True, exist_ok=True), f"make the folder {path}")
    replace_file(path / name, [] if now.engine.rank else [(0, text.encode())])
    return path
