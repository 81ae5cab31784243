"""Users' tests under mpirun."""

import textwrap

from jobs import run_job
from watched import assert_one_message


def run_tests(folder, source):
    header = "import sys, pytest, mpipar as mp\n"
    total = "def total(): return mp.arange(5, mesh=mp.make_mesh(x=-1), placements=[mp.Shard(0)]).sum().item()\n"
    (folder / "test_it.py").write_text(header + total + textwrap.dedent(source))
    plugin = "-p", "mpipar._tools.pytest_plugin"
    return run_job(2, "-m", "pytest", "-q", *plugin, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)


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
