"""What a rank tells the others about itself, and when two such accounts cannot both belong to a healthy job."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

_PATIENCE_SECONDS = 2.0
"""Time for messages to arrive that a rank sent before it gave a call up."""


class State(Enum):
    """What a rank is doing."""

    WAITS = auto()
    """In its latest call."""
    GROUPS = auto()
    """It waits for the other members of a new communicator. That is no numbered call, since not all ranks make it."""
    GAVE_UP = auto()
    """An error ended its last call but one half way, and it waits to hear that the same happened to all."""
    LEFT = auto()
    FAILED = auto()


class Call(NamedTuple):
    """A communicating call, with the hash of all calls up to and including it."""

    history: int
    what: str
    where: str


class Status(NamedTuple):
    """Where a rank is."""

    rank: int
    state: State
    number: int
    """How many calls it has begun."""
    at: Call
    peers: Collection[int] = ()
    """The ranks that it waits for."""
    waited: float = 0.0
    is_overdue: bool = False
    code: int = 0
    """The exit code that it asks for."""
    trace: str = ""
    """For an error, which `at.what` sums up, the traceback."""
    journal: dict[int, Call] | None = None
    """Sent once the job is lost: by number, the calls that ranks have not compared yet."""


def conflict(mine: Status, other: Status, history_then: int | None) -> bool:
    """Whether the job cannot go on. `other` may be out of date; `history_then` is this rank's at the other's call."""
    if other.journal is not None or history_then not in (None, other.at.history):
        return True
    if mine.state is State.LEFT and other.number > mine.number:
        return True
    if other.state is State.LEFT:
        return other.number < mine.number or (mine.state is State.GROUPS and other.rank in mine.peers)
    if other.rank not in mine.peers:
        return False
    if mine.state is State.GROUPS:
        return other.number > mine.number and mine.rank in other.peers
    return other.state is State.GAVE_UP and other.number == mine.number + 1 and mine.waited > _PATIENCE_SECONDS
