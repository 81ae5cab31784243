"""How ranks come to one decision: they share small objects, check that they agree, and raise errors together.

All ranks must make each of these calls. `what` names the call in reports, and must be the same on all of them up to
its first colon. A dry run takes the other ranks to be like this one; under `jit` there is nobody to ask.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mpipar._base.errors import Error, MismatchError, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._job.status import Call
from mpipar._job.verdict import sides
from mpipar._runtime.session import session

Item = TypeVar("Item")


def from_all_ranks(item: Any, what: str) -> list[Any]:
    """Every rank's small Python `item`."""
    return [item] * now.engine.grid.size if _is_dry_run(what) else session().world.share(item, what)


def from_one_rank(rank: int, work: Callable[[], Item], what: str) -> Item:
    """Call `work` on `rank` alone, and give every rank its small result or its Error."""
    with raising_together(what):
        result = work() if now.engine.rank == rank or now.engine.records else None
    return from_all_ranks(result, what)[rank]


def agree(digest: int, what: str, cure: str) -> None:
    """Raise a MismatchError on every rank unless all have the same `digest`. Here, `what` may differ between them."""
    if _is_dry_run(what):
        return
    world = session().world
    least, greatest = world.extremes([digest], f"a check that ranks agree: {what}")
    if least != greatest:
        views = world.share(Call(digest, what, user_line()), "the report of a disagreement")
        versions = {digest: f"version {n}" for n, digest in enumerate(dict.fromkeys(v.history for v in views), 1)}
        shown = sides(enumerate(v._replace(what=f"{versions[v.history]} of {v.what}") for v in views))
        raise MismatchError(f"ranks disagree on {views[0].what}; {cure}\n{shown}")


def problems_by_rank(problem: Item | None, what: str) -> dict[int, Item]:
    """The `problem` of each rank that has one, in order. If none has, this costs one small all-reduce."""
    if _is_dry_run(what):
        return {} if problem is None else {now.engine.rank: problem}
    world = session().world
    if not world.extremes([problem is not None], what)[1][0]:
        return {}
    problems = world.share(problem, what)
    problems[world.rank] = problem  # the copy of an exception has no traceback
    return {rank: found for rank, found in enumerate(problems) if found is not None}


def first_error(error: Item | None, what: str) -> Item | None:
    """The `error` of the first rank that has one, for all ranks to raise."""
    errors = problems_by_rank(error, what)
    return errors[min(errors)] if errors else None


@contextmanager
def raising_together(what: str) -> Iterator[None]:
    """Run a block that does not communicate. If it raises an Error on any rank, all raise that of the first."""
    own: Error | None = None
    try:
        yield
    except Error as error:
        own = error
    if first := first_error(own, what):
        raise first from (own and own.__cause__)


def _is_dry_run(what: str) -> bool:
    engine = now.engine
    if engine.records and engine.root is not engine:
        raise TraceError(f"{what} asks other ranks, which cannot be done under jit; make the tensor outside")
    return engine.records
