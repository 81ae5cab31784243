"""Under mpirun, a test that fails on one rank ends the job with one report, where the others would hang.

The pytest plugins pass their reports here. Nothing here starts MPI, or has any effect in a single process.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from mpipar._job.abort import abort, say
from mpipar._job.launcher import launch
from mpipar._runtime.session import running
from mpipar._transport.world import World

if TYPE_CHECKING:
    import pytest

_TURN_SECONDS = 1.0
_skipped: set[str] = set()


def handle_report(report: pytest.TestReport | pytest.CollectReport) -> None:
    """End the job at the first failure. Ranks meet after each test, so that calls of two tests never pair up."""
    if report.failed:
        _fail(report)
    if report.skipped:
        _skipped.add(report.nodeid)
    if report.when == "teardown" and (world := _world()):
        world.extremes([], f"the end of a test: {report.nodeid}{', skipped here' * (report.nodeid in _skipped)}")


def _world() -> World | None:
    session = running()
    return session.world if session and session.world.size > 1 else None


def _fail(report: pytest.TestReport | pytest.CollectReport) -> None:
    captured = "".join(f"\n--- {title} ---\n{text}" for title, text in report.sections)
    details = f"FAILED {report.nodeid}\n{report.longreprtext}{captured}"
    if world := _world():
        world.end_job(f"failed in {report.nodeid}", details)
    elif not running() and (job := launch()).may_have_peers:
        time.sleep(_TURN_SECONDS * min(job.rank, 5))  # with no way to talk, the first rank that has failed goes first
        say(f"mpipar: rank {job.rank} of {job.size or 'the job'} failed:\n{details}")
        abort(1)
