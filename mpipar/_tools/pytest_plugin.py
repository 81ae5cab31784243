"""Under mpirun, a test that fails on one rank ends the job with one report, where the others would hang.

The plugin never starts MPI, and does nothing in a single process.
"""

import time
from collections.abc import Generator

import pytest

from mpipar._comm.abort import abort, before_last_words, say
from mpipar._comm.launcher import launched
from mpipar._comm.world import World
from mpipar._runtime.session import running

_TURN_SECONDS = 1.0
_SKIPPED = pytest.StashKey[bool]()


def pytest_sessionstart(session: pytest.Session) -> None:
    """Stop capturing output before a report that ends the job."""
    capture = session.config.pluginmanager.getplugin("capturemanager")
    if capture is not None:
        before_last_words.extend([capture.stop_global_capturing, capture.suspend_fixture])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """End the job at the first failure. Ranks meet after each test, so that calls of two tests never pair up."""
    report = yield
    if report.failed:
        _fail(item.nodeid, report)
    if report.skipped:
        item.stash[_SKIPPED] = True
    if report.when == "teardown" and (world := _world()):
        world.extremes([], f"the end of a test: {item.nodeid}{', skipped here' * (_SKIPPED in item.stash)}")
    return report


def pytest_collectreport(report: pytest.CollectReport) -> None:
    """An error on importing a test module is a failure too."""
    if report.failed:
        _fail(report.nodeid, report)


def _world() -> World | None:
    session = running()
    return session.world if session and session.world.size > 1 else None


def _fail(name: str, report: pytest.TestReport | pytest.CollectReport) -> None:
    captured = "".join(f"\n--- {title} ---\n{text}" for title, text in report.sections)
    details = f"FAILED {name}\n{report.longreprtext}{captured}"
    rank, size = launched()
    if world := _world():
        world.end_job(f"failed in {name}", details)
    elif size > 1 and not running():
        time.sleep(_TURN_SECONDS * min(rank, 5))  # with no way to talk, the first rank that has failed goes first
        say(f"mpipar: rank {rank} of {size} failed:\n{details}")
        abort(1)
