"""The plugin that `-p mpipar._tools.pytest_plugin` names. It does what `-p mpipar` does."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from mpipar._job.abort import before_last_words
from mpipar._runtime.pytest_reports import handle_report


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
