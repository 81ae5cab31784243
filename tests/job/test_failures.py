"""Each way in which a job can go wrong ends it, with a code, one message, and nothing left behind."""

import signal
import subprocess
import sys

import pytest
from jobs import MPIRUN, job_environment
from watched import PRELUDE, assert_nothing_is_left, assert_one_message, line, run_watched


def test_one_rank_raises_while_one_waits_and_one_computes(tmp_path):
    source = """
        print("said before")
        if r == 1: raise OSError("disk on fire")
        if r == 0: time.sleep(600)
        x.numpy()
    """
    job = run_watched(3, tmp_path, source, PYTHONUNBUFFERED="")
    assert_one_message(job, "rank 1 of 3 failed", "OSError: disk on fire", "rank 2: waiting", line(tmp_path, "x.numpy"))
    assert job.stdout.count("said before") >= 2


def test_one_rank_raises_under_the_programs_own_excepthook(tmp_path):
    job = run_watched(2, tmp_path, "sys.excepthook = lambda *_: None\nassert r == 0, 'hidden'\ntime.sleep(600)")
    assert_one_message(job, "rank 1 of 2 failed", line(tmp_path, "hidden").replace(":", '", line '), "hidden")


def test_one_rank_exits_with_a_code_while_the_other_computes(tmp_path):
    job = run_watched(2, tmp_path, "if r == 1: sys.exit(3)\ntime.sleep(600)")
    assert_one_message(job, "rank 1 of 2 exited", "sys.exit(3)", line(tmp_path, "sys.exit"), code=3)


@pytest.mark.parametrize(
    ("leave", "what"),
    [("return", "ended"), ("sys.exit()", "called sys.exit()"), ("return MPI.Finalize()", "called MPI.Finalize")],
)
def test_one_rank_leaves_early(tmp_path, leave, what):
    source = f"""
        from mpi4py import MPI
        def main():
            if r == 0: {leave}
            x.sum().item()
        main()
    """
    job = run_watched(2, tmp_path, source)
    assert_one_message(job, f"rank 0: {what}", "script.py:", "rank 1: all_reduce", line(tmp_path, "x.sum()"))


@pytest.mark.quick
def test_one_rank_is_killed(tmp_path):
    job = run_watched(2, tmp_path, "mp.barrier()\nif r == 1: os.kill(os.getpid(), 9)\nx.numpy()")
    assert job.returncode and "signal 9" in job.stdout + job.stderr


def test_all_ranks_exit_together_quietly(tmp_path):
    job = run_watched(3, tmp_path, "x.numpy()\nsys.exit(2)")
    assert job.returncode == 2
    assert "mpipar" not in job.stderr and "abort" not in job.stderr.lower()


def test_an_error_of_all_ranks_is_printed_once_and_names_the_sides(tmp_path):
    job = run_watched(3, tmp_path, "mp.tensor([r // 2])")
    assert_one_message(job, "all 3 ranks failed", "MismatchError", "ranks 0, 1: version 1", "rank 2: version 2")
    assert job.stderr.count("Traceback") == 1 and "abort" not in job.stderr.lower()


@pytest.mark.quick
def test_one_rank_communicates_alone(tmp_path):
    job = run_watched(3, tmp_path, "if r == 0: x.numpy()\nmp.barrier()")
    where = line(tmp_path, "x.numpy"), line(tmp_path, "barrier")
    assert_one_message(job, "rank 0: all_gather f64[7@x]", where[0], "ranks 1, 2: barrier", where[1], "every call")


def test_collectives_of_one_size_do_not_pair_up(tmp_path):
    job = run_watched(2, tmp_path, "if r: print('got', x.numpy())\nelse: print('got', y.numpy())")
    assert_one_message(job, "rank 0:", line(tmp_path, "y.numpy"), "rank 1:", line(tmp_path, "x.numpy"), "look alike")
    assert "got" not in job.stdout


def test_a_number_that_depends_on_the_rank(tmp_path):
    job = run_watched(2, tmp_path, "(x * r).sum().item()")
    assert_one_message(job, "rank 0: all_reduce", "rank 1: all_reduce", line(tmp_path, "x * r"), "numbers that differ")


def test_different_shapes_and_meshes(tmp_path):
    source = "mp.ones(4 + r, mesh=mp.ProcessMesh([r, 1 - r], 'x'), placements=[mp.Shard(0)]).numpy()"
    job = run_watched(2, tmp_path, source)
    assert_one_message(job, "rank 0:", "f32[4@x]", "rank 1:", "f32[5@x]", "on ranks [1, 0]", "Shapes, dtypes, meshes")


def test_different_compiled_plans(tmp_path):
    source = """
        @mp.jit
        def total(x): return x.sum()
        @mp.jit
        def average(x): return x.mean()
        total(x), average(x)
        (average if r else total)(x)
    """
    job = run_watched(2, tmp_path, source)
    assert_one_message(job, "rank 0:", "total", line(tmp_path, "average if r"), "rank 1:", "average")


def test_the_sender_has_run_far_ahead(tmp_path):
    source = """
        if r: x.numpy(dst=0)
        else: y.numpy(dst=0)
        for _ in range(5000): (x + 1).numpy(dst=0)
    """
    job = run_watched(2, tmp_path, source)
    assert_one_message(job, "rank 0:", line(tmp_path, "y.numpy"), "rank 1:", line(tmp_path, "if r:"))


def test_a_disagreement_that_shows_only_at_exit(tmp_path):
    job = run_watched(2, tmp_path, "if r: x.numpy(dst=0)\npass")
    assert_one_message(job, "rank 0: ended", "rank 1:", line(tmp_path, "x.numpy"))


def test_one_rank_asks_for_a_communicator(tmp_path):
    job = run_watched(2, tmp_path, "if r == 0: mesh.comm('x')\nx.numpy()")
    assert_one_message(job, "rank 0: mesh.comm()", line(tmp_path, "mesh.comm"), "rank 1:", line(tmp_path, "x.numpy"))


def test_an_error_inside_a_plan_that_one_rank_catches(tmp_path):
    source = """
        def fussy(block):
            if r == 1: raise KeyError("only here")
            return block
        step = mp.jit(lambda x: mp.local_map(fussy, [mp.Shard(0)], [mp.Shard(0)], (7,))(x).sum())
        try: step(x)
        except KeyError: pass
        x.numpy()
    """
    job = run_watched(2, tmp_path, source)
    assert_one_message(job, "rank 1 of 2 failed in the middle of a call", "only here", "rank 0: waiting")


def test_a_time_out_follows_the_chain_to_the_stalled_rank(tmp_path):
    source = """
        on = [mp.ProcessMesh([k]) for k in range(3)]
        last = mp.reshard(x, on[2], [mp.Replicate()])
        mp.barrier()
        if r == 2: time.sleep(600)
        middle = mp.reshard(last, on[1], [mp.Replicate()])
        first = mp.reshard(middle, on[0], [mp.Replicate()])
    """
    job = run_watched(3, tmp_path, source, MPIPAR_TIMEOUT=2)
    first, middle = line(tmp_path, "first ="), line(tmp_path, "middle =")
    waits = "rank 0: waiting for rank 1", first, "rank 1: waiting for rank 2", middle
    assert_one_message(job, "timed out after", *waits, "No answer from rank 2:", "MPIPAR_TIMEOUT")


def test_slow_ranks_and_caught_errors_are_left_alone(tmp_path):
    source = """
        for slow in 0, 1:
            if r == slow: time.sleep(1)
            assert x.sum().item() == 21
        def fussy(block): raise KeyError("everywhere")
        both = mp.jit(lambda x, y: y.sum() + mp.local_map(fussy, [mp.Shard(0)], [mp.Shard(0)], (7,))(x).sum())
        try: both(x, y)
        except KeyError: assert mp.jit(mp.sum)(y).item() == 28
        try: sys.exit(r)
        except SystemExit: pass
        if r == 0: time.sleep(1)
        print("done")
    """
    job = run_watched(2, tmp_path, source)
    assert (job.returncode, job.stdout.count("done"), job.stderr) == (0, 2, "")


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    source = "import numpy as np, mpipar as mp" + PRELUDE + "mp.barrier()\nmp.print('ready')\n"
    (tmp_path / "script.py").write_text(source + "time.sleep(50 * r)\nx.numpy()\n")
    command, environment = [MPIRUN, "-n", "2", sys.executable, "script.py"], job_environment(JOB_FOLDER=tmp_path)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes) as job:
        assert job.stdout.readline().startswith("ready")
        job.send_signal(signal.SIGINT)
        assert job.communicate(timeout=30)[1].count("Traceback") <= 1
    assert job.returncode
    assert_nothing_is_left(tmp_path)
