"""Finds the line of a PyTorch model that an operator or an error comes from."""

import os
import sys
import traceback
from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from mpipar._base.location import user_line

_OURS, _PYTORCH = (os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))


def _model_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """`file:line` of the first of these frames that belongs to neither PyTorch nor mpipar."""
    lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames)
    return next((x for x in lines if not x.startswith((_OURS, _PYTORCH, "<")) and "contextlib.py" not in x), None)


def noting_line() -> AbstractContextManager[Any]:
    """Give the nodes that are traced in a block the line that is running."""
    return torch.fx.traceback.annotate({"line": _model_line(traceback.walk_stack(sys._getframe()))})


def node_line(node: torch.fx.Node) -> str | None:
    """Where a traced operator was called."""
    return node.meta.get("custom", {}).get("line")


def blamed_line(error: Exception) -> str:
    """Where an error was raised."""
    return _model_line(reversed([*traceback.walk_tb(error.__traceback__)])) or user_line()
