"""Notices how the program ends, so that a rank which goes alone does not leave the others waiting."""

import atexit
import builtins
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import FrameType, TracebackType
from typing import Any

from mpipar._base.errors import ArgumentError, CommunicationError
from mpipar._base.location import user_line
from mpipar._job.abort import abort
from mpipar._job.launcher import can_ask_for_abort, is_asked_to_be_alone, launch, running_mpi
from mpipar._job.member import Member

_INTERRUPTED = 130


class Exits:
    """Hooks uncaught exceptions, `sys.exit`, the end of the interpreter and `MPI.Finalize`."""

    def __init__(self, member: Member) -> None:
        self._member, self._has_left = member, False
        self._main = _main_frame()
        self._exit: tuple[Any, str] | None = None
        self._excepthook, sys.excepthook = sys.excepthook, self._on_exception
        for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
            if hasattr(module, name):
                setattr(module, name, self._watched(getattr(module, name)))
        atexit.register(self._on_exit)
        # The attributes of COMM_SELF are deleted first in MPI_Finalize, while MPI still works.
        key = member.MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave("called MPI.Finalize", user_line()))
        member.MPI.COMM_SELF.Set_attr(key, None)

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if self._has_left or self._member.is_forked:
            self._excepthook(kind, error, trace)
        else:
            self._has_left = True
            self._member.fail(error, _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)

    def _watched(self, exit: Callable[..., Any]) -> Callable[..., Any]:
        """Python tells no hook the exit code, so the SystemExit carries something that does."""

        @wraps(exit)
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                return exit(*args, **kwargs)
            except SystemExit as error:
                vars(error)["_witness"] = _Witness(self, error.code, _caller())
                raise

        return watched

    def _on_exit(self) -> None:
        if (error := _uncaught()) and not self._has_left and not self._member.is_forked:  # under another excepthook
            self._on_exception(type(error), error, error.__traceback__)
        elif self._exit is None:
            main = self._main
            self._leave("ended", f"{main.f_code.co_filename}:{main.f_lineno}" if main else "")
        else:
            code, where = self._exit
            number = 0 if code is None else code % 256 if isinstance(code, int) else 1
            self._leave(f"called sys.exit({'' if code is None else repr(code)})", where, number)

    def _leave(self, what: str, where: str, code: int = 0) -> None:
        if not self._has_left and not self._member.is_forked:
            self._has_left = True
            try:
                self._member.leave(what, where, code)
            except KeyboardInterrupt as error:
                self._member.fail(error, _INTERRUPTED)


class _Witness:
    """Dies with its SystemExit. If no frame is running then, nobody caught it, and it ends the program."""

    def __init__(self, exits: Exits, code: Any, where: str) -> None:
        self._exits, self._exit = exits, (code, where)

    def __del__(self, frame: Callable[[], FrameType] = sys._getframe) -> None:
        if frame().f_back is None:
            self._exits._exit = self._exit

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """It stays behind when its SystemExit is sent to another process."""
        return object, ()


def _uncaught() -> BaseException | None:
    """The exception that has ended the program. pytest too sets `last_value`, but to one that it has caught."""
    error = getattr(sys, "last_value", None)
    return error if error and error.__traceback__ and error.__traceback__.tb_frame.f_back is None else None


def _caller() -> str:
    frame = sys._getframe(2)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _main_frame() -> FrameType | None:
    """The frame of the script, which keeps its last line after it has ended."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame


@atexit.register
def _abort_if_failed_early(process: int = os.getpid()) -> None:
    """A rank that raises before its first call of mpipar would leave the others waiting for it to start."""
    error, MPI = _uncaught(), running_mpi()
    is_refusal = isinstance(error, CommunicationError)  # of all ranks, which have their own way to end
    if error is None or is_refusal or Member.started or os.getpid() != process:
        return
    with suppress(ArgumentError):  # a bad MPIPAR_ALONE, which stops all ranks
        has_peers = MPI.COMM_WORLD.size > 1 if MPI else launch().may_have_peers and can_ask_for_abort()
        if has_peers and not is_asked_to_be_alone():
            abort(1)
