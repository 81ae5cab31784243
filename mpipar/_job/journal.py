"""A rank's recent communicating calls, kept to show where ranks parted."""

import traceback
from types import CodeType

from mpipar._job.status import Call
from mpipar._sharding.leg import Leg


class Journal:
    """The calls since ranks last compared their histories, and the one at which they did. Calls count from 1."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, object, CodeType | None, int]] = [(0, "the start", None, 0)]
        """History, description, and the user's code and offset in it. Nothing is formatted unless there is trouble."""
        self._first = 0

    @property
    def count(self) -> int:
        """The number of the latest call."""
        return self._first + len(self.entries) - 1

    def forget(self) -> None:
        """All ranks agree up to the latest call."""
        self._first = self.count
        del self.entries[:-1]

    def history_at(self, number: int) -> int | None:
        """The history at a call, or None if that is forgotten or yet to come."""
        return self.entries[number - self._first][0] if self._first <= number <= self.count else None

    def latest(self) -> Call:
        """The call that was begun last."""
        return _call(*self.entries[-1])

    def calls(self) -> dict[int, Call]:
        """All that it holds, by number."""
        return {number: _call(*entry) for number, entry in enumerate(self.entries, self._first)}


def blame(error: BaseException) -> str:
    """The line of the script that was running when `error` was raised."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in frames if not frame.f_globals.get("__name__", "").startswith("mpipar.")]
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in reversed(own)), "")


def _call(history: int, what: object, code: CodeType | None, offset: int) -> Call:
    if isinstance(what, Leg) and what.source.layout.grid is what.target.layout.grid:
        what = f"{what} on {what.source.layout.grid}"
    if code is None:
        return Call(history, str(what), "")
    line = next((line for start, stop, line in code.co_lines() if start <= offset < stop), code.co_firstlineno)
    return Call(history, str(what), f"{code.co_filename}:{line}")
