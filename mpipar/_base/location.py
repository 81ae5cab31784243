"""Finds the user's line, for errors, plans and logs."""

import os
import sys
import sysconfig
from traceback import walk_stack
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The bundled models and trainer are written as a user would write them, so their lines are the ones to show.
_USER_LIKE = (_PACKAGE + "models", _PACKAGE + "train")
_LIBRARIES = (_PACKAGE, "<frozen", *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib")))
_is_internal: dict[str, bool] = {}


def user_line() -> str:
    """`file:line` of the innermost caller outside mpipar."""
    frame = user_frame()
    return "<unknown>:0" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_outside_libraries() -> str:
    """`user_line`, but also outside Python's own modules and other installed packages, if any caller is."""
    outside = (
        (frame, line) for frame, line in walk_stack(user_frame()) if not is_library_file(frame.f_code.co_filename)
    )
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in outside), user_line())


def is_library_file(name: str) -> bool:
    """Whether a source file belongs to mpipar, to Python or to an installed package."""
    return name.startswith(_LIBRARIES)


def user_frame(ours: int = 1) -> FrameType | None:
    """The innermost caller outside mpipar. That many callers are known to be `ours`, and skipping them is quicker."""
    frame: FrameType | None = sys._getframe(ours + 1)
    while frame is not None:
        name = frame.f_code.co_filename
        internal = _is_internal.get(name)
        if internal is None:
            ours = name.startswith(_PACKAGE) and not name.startswith(_USER_LIKE)
            internal = _is_internal[name] = ours or name.endswith((os.sep + "contextlib.py", os.sep + "functools.py"))
        if not internal:
            return frame
        frame = frame.f_back
    return None
