"""Under mpirun, a test that fails on one rank ends the job with one report, where the others would hang.

`_mpipar_pytest` calls `handle_report` in runs that use mpipar. This module is also a whole plugin by itself, for
`-p mpipar._tools.pytest_plugin`. It never starts MPI, and does nothing in a single process.
"""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import Any

import pytest

from mpipar._job.abort import abort, before_last_words, say
from mpipar._job.launcher import launch
from mpipar._runtime.session import running
from mpipar._transport.world import World

_TURN_SECONDS = 1.0
_skipped: set[str] = set()


def pytest_sessionstart(session: pytest.Session) -> None:
    """Stop capturing output before a report that ends the job."""
    if capture := session.config.pluginmanager.getplugin("capturemanager"):
        before_last_words.extend([capture.stop_global_capturing, capture.suspend_fixture])


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    """See each report after other plugins have turned expected failures into skips."""
    outcome = yield
    if not outcome.excinfo:
        handle_report(outcome.get_result())


def pytest_collectreport(report: pytest.CollectReport) -> None:
    """An error on importing a test module is a failure too."""
    handle_report(report)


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
