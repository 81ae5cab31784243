"""Under mpirun, a test that fails on one rank ends the job with one report, where the others would hang."""

import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from mpipar._runtime.session import session


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """Print the first failure and abort."""
    report = yield
    if report.failed and "mpi4py.MPI" in sys.modules and session().world.size > 1:
        world, capture = session().world, item.config.pluginmanager.getplugin("capturemanager")
        capture.stop_global_capturing()
        os.write(2, f"\nFAILED on rank {world.rank} of {world.size}: {item.nodeid}\n{report.longreprtext}\n".encode())
        world.comm.Abort(1)
    return report
