"""Users' tests under mpirun."""

import subprocess
import sys
import textwrap

import pytest
from jobs import job_environment, run_job
from watched import assert_one_message


def run_tests(folder, source, *flags, header="import sys, pytest, mpipar as mp\n", **environment):
    total = "def total(): return mp.arange(5, mesh=mp.make_mesh(x=-1), placements=[mp.Shard(0)]).sum().item()\n"
    (folder / "test_it.py").write_text(header + total + textwrap.dedent(source))
    return run_job(2, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *flags, cwd=folder, **environment)


WITHOUT_MPIPAR = "import os, sys\nRANK = int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK'])\n"
NO_AUTOLOAD = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}


def test_a_failure_on_one_rank_is_one_report(tmp_path):
    source = """
        def test_first(capfd):
            assert mp.rank() != 1, "only here"
            total()
        def test_second(): total()
    """
    job = run_tests(tmp_path, source)
    assert_one_message(
        job, "rank 1 of 2 failed", "test_it.py::test_first", "only here", "rank 0: waiting in all_reduce"
    )


def test_a_failure_on_all_ranks_is_one_report(tmp_path):
    job = run_tests(tmp_path, "def test_it(): assert total() == 11")
    assert_one_message(job, "all 2 ranks failed", "assert 10 == 11")


def test_a_failure_before_mpi_starts(tmp_path):
    source = """
        import os
        def test_it():
            assert os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "0", "too early"
            total()
    """
    assert_one_message(run_tests(tmp_path, source), "rank 1 of 2 failed", "too early")


def test_a_skip_on_one_rank_never_pairs_two_tests(tmp_path):
    source = """
        def test_first():
            if mp.rank() == 1: pytest.skip()
            total()
        def test_second(): total()
    """
    job = run_tests(tmp_path, source)
    assert_one_message(job, "rank 0: all_reduce", "rank 1: the end of a test: test_it.py::test_first, skipped here")


def test_harmless_skips_pass_and_the_plugin_starts_no_mpi(tmp_path):
    source = """
        def test_first(): pass
        def test_second(): assert "mpi4py.MPI" not in sys.modules
        def test_third():
            if mp.rank() == 1: pytest.skip()
        @pytest.mark.xfail
        def test_fourth(): assert mp.rank()
        def test_fifth(): assert total() == 10
    """
    job = run_tests(tmp_path, source)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "4 passed, 1 xfailed" in job.stdout and "3 passed, 1 skipped, 1 xpassed" in job.stdout


def test_a_foreign_project_runs_all_its_tests_under_mpirun(tmp_path):
    source = """
        def test_first(): assert RANK == 0
        def test_second(): assert not {"mpipar", "numpy", "mpi4py"} & set(sys.modules)
    """
    job = run_tests(tmp_path, source, "-p", "no:pytest_mpi", header=WITHOUT_MPIPAR)
    assert job.returncode == 1 and "mpipar:" not in job.stderr, job.stderr
    assert "1 failed, 1 passed" in job.stdout and "2 passed" in job.stdout, job.stdout


def test_a_foreign_conftest_comes_before_numpy(tmp_path):
    (tmp_path / "conftest.py").write_text("import sys\nassert not {'mpipar', 'numpy'} & set(sys.modules)")
    (tmp_path / "test_it.py").write_text(
        "def test_it(pytestconfig): assert pytestconfig.pluginmanager.has_plugin('mpipar')"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error::pytest.PytestWarning"]
    done = subprocess.run(command, cwd=tmp_path, env=job_environment(), capture_output=True, text=True, timeout=180)
    assert done.returncode == 0 and "1 passed in" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        (["-p", "mpipar"], NO_AUTOLOAD),
        (["-p", "mpipar._tools.pytest_plugin"], NO_AUTOLOAD),
        ([], NO_AUTOLOAD | {"PYTEST_PLUGINS": "mpipar._tools.pytest_plugin"}),
    ],
)
def test_naming_the_plugin_switches_it_on_before_any_import(tmp_path, flags, environment):
    job = run_tests(tmp_path, "def test_it(): assert RANK == 0", *flags, header=WITHOUT_MPIPAR, **environment)
    assert_one_message(job, "rank 1 of 2 failed", "assert 1 == 0")


def test_naming_the_installed_plugin_again_does_not_run_it_twice(tmp_path):
    source = """
        from mpipar._runtime.session import session
        calls = []
        def test_first(): calls.append(session().world._journal.count)
        def test_second(): assert session().world._journal.count == calls[0] + 1
    """
    job = run_tests(tmp_path, source, "-p", "mpipar._tools.pytest_plugin")
    assert job.returncode == 0, job.stdout + job.stderr


def test_the_plugin_can_be_switched_off(tmp_path):
    job = run_tests(tmp_path, "def test_first(): assert total() == 11\ndef test_second(): pass", "-p", "no:mpipar")
    assert job.stdout.count("1 failed, 1 passed") == 2 and "mpipar:" not in job.stderr


@pytest.mark.parametrize(
    "source",
    [
        "def test_it():\n assert RANK == 0, 'too early'\n import mpipar\n mpipar.barrier()",
        "assert RANK == 0, 'too early'\nfrom mpipar import barrier\ndef test_it(): barrier()",
        "def test_first(): assert RANK == 0, 'too early'\ndef test_second(): __import__('mpipar').barrier()",
    ],
)
def test_a_failure_before_a_late_import(tmp_path, source):
    assert_one_message(run_tests(tmp_path, source, header=WITHOUT_MPIPAR), "rank 1 of 2 failed", "too early")


def test_a_message_escapes_the_capture_in_the_test_that_imports_mpipar(tmp_path):
    source = """
        def test_it(capfd):
            global mp
            import mpipar as mp
            total() if mp.rank() else mp.barrier()
    """
    assert_one_message(run_tests(tmp_path, source, header=""), "ranks disagree", "rank 0: barrier")
