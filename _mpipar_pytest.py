"""The pytest plugin that installing mpipar registers. It hands reports to `mpipar._runtime.pytest_reports`.

pytest loads this module into every project of the environment, before their conftest.py. So it lies outside the
package, imports neither that nor NumPy until the tests do, and uses only what old versions of pytest and pluggy have.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

before_last_words: list[Callable[[], object]] = []
"""Stops pytest's capturing. mpipar, which may be imported in the middle of a test, runs it before it ends a job."""


def pytest_sessionstart(session: pytest.Session) -> None:
    """Begin to watch the reports."""
    manager = session.config.pluginmanager
    if capture := manager.getplugin("capturemanager"):
        before_last_words.extend([capture.stop_global_capturing, capture.suspend_fixture])
    manager.register(_Relay(session.config))


class _Relay:
    """Passes reports on once the run is known to use mpipar, beginning with a failure from before then."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._uses_mpipar = config, "mpipar" in config.getoption("plugins")
        self._first_failure: Any = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._relay(item, (yield))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        self._relay(collector, (yield))

    def _relay(self, node: Any, outcome: Any) -> None:
        if outcome.excinfo:
            return
        report = outcome.get_result()
        if report.failed and self._first_failure is None:
            self._first_failure = report
            # The test may have failed on this rank before an import that the other ranks have reached.
            self._uses_mpipar |= _imports_mpipar(getattr(node, "path", None) or node.fspath)
        if self._config.pluginmanager.has_plugin("mpipar._tools.pytest_plugin"):  # which passes them on itself
            return
        if self._uses_mpipar or sys.modules.get("mpipar"):
            with suppress(ImportError):  # a test that needs it has failed of that already
                from mpipar._runtime.pytest_reports import handle_report

                handle_report(self._first_failure or report)


def _imports_mpipar(file: Any) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(Path(file).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return False
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return any(name.partition(".")[0] == "mpipar" for name in names)
