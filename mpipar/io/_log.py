"""A log of training steps that survives being stopped and resumed."""

import json
from pathlib import Path
from typing import Any

from mpipar._ir.context import now
from mpipar.io._contents import as_json
from mpipar.io._together import PathLike, together


class StepLog:
    """A file with one JSON line for each step, which rank 0 writes as the steps come.

    Args:
        path: The file, or None to write nothing.
        keep: The step that the run resumes after. Lines up to it stay, and later ones, which will come again, go.
    """

    def __init__(self, path: PathLike | None, keep: int = 0) -> None:
        self._path = None if path is None or now.engine.records else Path(path)
        if self._path is not None:
            with together(f"write {self._path}"):
                if now.engine.rank == 0:
                    _shorten(self._path, keep)

    def write(self, step: int, **values: Any) -> None:
        """Add the line `{"step": step, **values}`. Every rank must call it."""
        if self._path is not None:
            with together(f"write {self._path}"):
                if now.engine.rank == 0:
                    with open(self._path, "a") as file:
                        print(json.dumps(as_json({"step": step, **values}, "a line of the log")), file=file)


def _shorten(path: Path, keep: int) -> None:
    with open(path, "ab") as file:
        if not path.is_file():  # a terminal or a pipe
            return
        end = 0
        for line in path.read_bytes().splitlines(keepends=True) if keep else ():
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > keep:
                    break
            except (ValueError, LookupError, TypeError):
                break
            end += len(line)
        file.truncate(end)
