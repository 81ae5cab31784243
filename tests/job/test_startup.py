"""Starting MPI in unfriendly surroundings."""

import shlex
import subprocess
import sys

import pytest
from jobs import MPIRUN, job_environment, run_job, run_script
from watched import assert_one_message, line, run_watched

import mpipar as mp
from mpipar._runtime.session import Session

SUM = (
    "import mpipar as mp; mp.print(mp.arange(100_000, mesh=mp.make_mesh(x=-1), placements=[mp.Shard(0)]).numpy().sum())"
)


def alone(source, **environment):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=job_environment(**environment), capture_output=True, text=True, timeout=180)


def is_open_mpi():
    return "Open MPI" in subprocess.run([MPIRUN, "--version"], capture_output=True, text=True).stdout


def test_the_launcher_of_another_mpi():
    """Processes are started as the other MPI's launcher starts them."""
    names = ("PMI_RANK", "PMI_SIZE") if is_open_mpi() else ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    first, second = (alone(SUM, **dict(zip(names, (rank, 2)))) for rank in (0, 1))
    assert_one_message(first, "another MPI", "started 2 processes", "MPI4PY_LIBMPI")
    assert (first.stdout, second.stdout, second.stderr, second.returncode) == ("", "", "", 1)


def test_no_mpi_library(tmp_path):
    job = run_script(2, tmp_path, "mp.rank()", MPI4PY_LIBMPI=tmp_path / "libmpi.so")
    assert_one_message(job, "no MPI library", "pip install mpich")
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": "5"}, {"timeout": float("nan")}, {"comm": 3}])
def test_bad_settings_are_refused(options):
    with pytest.raises(mp.ArgumentError, match=f"{next(iter(options))} must be"):
        Session(**options)


def test_a_bad_time_out_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("MPIPAR_TIMEOUT", "soon")
    with pytest.raises(mp.ArgumentError, match="MPIPAR_TIMEOUT must be a number of seconds"):
        Session()


@pytest.mark.parametrize("first", ["from mpi4py import MPI", "pass"])
def test_a_rank_raises_before_its_first_call(tmp_path, first):
    source = f"""
        import os; {first}
        assert os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "0", "too early"
        mp.barrier()
    """
    job = run_script(2, tmp_path, source)
    assert job.returncode == 1 and "too early" in job.stderr


def test_inside_a_larger_program(tmp_path):
    source = """
        import sys
        from mpi4py import MPI
        world, hooks = MPI.COMM_WORLD, (sys.excepthook, sys.exit)
        part = world.Split(world.rank == 0)
        mine = part.irecv()
        mp.init(part)
        total = mp.arange(5 + part.size, mesh=mp.make_mesh(x=-1), placements=[mp.Shard(0)]).sum().item()
        assert (mp.rank(), mp.world_size(), sys.excepthook, sys.exit) == (part.rank, part.size, *hooks)
        part.send("mine", part.rank)
        assert mine.wait() == "mine"
        part.Free()
        mp.barrier()
        totals = world.gather(total)
        if totals: print(totals)
        MPI.Finalize()
    """
    job = run_script(3, tmp_path, source)
    assert (job.returncode, job.stdout, job.stderr) == (0, "[15, 21, 21]\n", "")


def test_the_time_out_of_init_holds_on_a_given_communicator(tmp_path):
    source = """
        import time
        from mpi4py import MPI
        mp.init(MPI.COMM_WORLD, timeout=1)
        time.sleep(600 * mp.rank())
        mp.barrier()
    """
    job = run_script(2, tmp_path, source, MPIPAR_TIMEOUT=500)
    assert_one_message(job, "timed out", "rank 0: waiting for rank 1 in barrier", line(tmp_path, "barrier"))


def test_children_of_a_rank(tmp_path):
    source = """
        import multiprocessing, subprocess
        def forked():
            try: x.numpy()
            except mp.CommunicationError as error: print(error)
        if r == 1:
            subprocess.run([sys.executable, "-c", "import mpipar as mp; print('of', mp.world_size())"], check=True)
            child = multiprocessing.get_context("fork").Process(target=forked)
            child.start(), child.join()
        assert x.sum().item() == 21
    """
    job = run_watched(2, tmp_path, source)
    assert job.returncode == 0, job.stderr
    assert "of 1" in job.stdout and "forked child of rank 1" in job.stdout


def with_shared_memory(kibibytes, ranks):
    """Run a job that sees a /dev/shm of its own, with this much free. One rank starts after others took theirs."""
    prepare = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    unshare = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    if subprocess.run([*unshare, prepare], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    late = "import os, time, mpipar; time.sleep(0.5 * (os.environ.get('PMI_RANK') == '1')); "
    job = shlex.join(["timeout", "180", MPIRUN, "-n", str(ranks), sys.executable, "-c", late + SUM])
    command = f"{prepare} && head -c {65536 - kibibytes}K /dev/zero > /dev/shm/ballast && {job}"
    return subprocess.run([*unshare, command], env=job_environment(), capture_output=True, text=True)


@pytest.mark.parametrize("kibibytes", [144, 5000, 64000])
def test_little_shared_memory(kibibytes):
    job = with_shared_memory(kibibytes, 3)
    assert (job.returncode, job.stdout, job.stderr) == (0, "4999950000\n", "")


def test_no_shared_memory():
    job = with_shared_memory(0, 2)
    if is_open_mpi():
        assert (job.returncode, job.stdout, job.stderr) == (0, "4999950000\n", "")
    else:
        assert_one_message(job, "/dev/shm has 0 KiB free", "--shm-size")


def with_pmi_port(*arguments, **environment):
    if is_open_mpi():
        pytest.skip("-pmi-port is MPICH's")
    command = ["timeout", "-k", "5", "90", MPIRUN, "-pmi-port", "-n", "2", sys.executable, *arguments]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(command, env=job_environment(**environment), **options)


def test_pmi_port_starts_a_world_whose_children_are_alone():
    child = "import mpipar as mp; print(mp.world_size())"
    source = f"{SUM}; import subprocess, sys; mp.rank() or subprocess.run([sys.executable, '-c', {child!r}])"
    job = with_pmi_port("-u", "-c", source)
    assert (job.returncode, job.stdout, job.stderr) == (0, "4999950000\n1\n", "")


def test_pmi_port_with_a_library_that_does_not_hear_it():
    deaf = "import os; port = os.environ.pop('PMI_PORT'); from mpi4py import MPI; os.environ['PMI_PORT'] = port; "
    job = with_pmi_port("-c", deaf + SUM)
    assert_one_message(job, "another MPI", "mpirun -pmi-port", "MPIPAR_ALONE=1")
    assert job.stdout == ""


def test_pmi_port_is_refused_by_open_mpi_on_a_host_with_one_rank():
    if not is_open_mpi():
        pytest.skip("needs Open MPI")
    job = alone(SUM, PMI_PORT="localhost:0", PMI_ID=0, MPI_LOCALNRANKS=1)
    assert_one_message(job, "another MPI", "mpirun -pmi-port")


def test_pmi_port_ends_the_job_when_a_rank_raises_before_its_first_call():
    job = with_pmi_port("-c", "import os, mpipar as mp; assert os.environ['PMI_ID'] == '0', 'too early'; mp.barrier()")
    assert job.returncode == 1 and "too early" in job.stderr


@pytest.mark.parametrize("first", ["pass", "from mpi4py import MPI"])
def test_ranks_run_alone_when_asked(first):
    source = f"{first}; import os, mpipar as mp; os.write(1, f'{{mp.rank()}} of {{mp.world_size()}};'.encode())"
    job = run_job(2, "-c", source, MPIPAR_ALONE=1)
    assert (job.returncode, job.stdout, job.stderr) == (0, "0 of 1;0 of 1;", "")


def test_a_bad_request_to_run_alone_is_refused(monkeypatch):
    monkeypatch.setenv("MPIPAR_ALONE", "maybe")
    with pytest.raises(mp.ArgumentError, match="MPIPAR_ALONE must be 1"):
        Session()


@pytest.mark.parametrize(
    ("settings", "environment"),
    [
        ("rc.thread_level = 'funneled'", {}),
        ("rc.threads = False; rc.errors = 'fatal'", {}),
        ("rc.thread_level = 'single'", {"MPI4PY_RC_THREAD_LEVEL": "serialized", "MPI4PY_RC_INITIALIZE": "1"}),
    ],
)
def test_mpi_starts_as_mpi4py_would_start_it(settings, environment):
    source = f"""from mpi4py import rc; {settings}; %s
from mpi4py import MPI
print(MPI.Query_thread(), MPI.COMM_WORLD.Get_errhandler() == MPI.ERRORS_RETURN)"""
    ours, theirs = (alone(source % start, **environment) for start in ("import mpipar; mpipar.init()", "pass"))
    assert (ours.returncode, ours.stdout, ours.stderr) == (0, theirs.stdout, "")


@pytest.mark.parametrize(
    ("settings", "said"),
    [("rc.initialize = False; from mpi4py import MPI", "finalized\n"), ("rc.finalize = 'no'", "")],
)
def test_mpi_is_finalized_unless_the_program_says_not_to(settings, said):
    source = f"""from mpi4py import rc; {settings}
import atexit, mpipar
atexit.register(lambda: MPI.Is_finalized() and print("finalized"))
mpipar.init()
from mpi4py import MPI
assert rc.finalize is not True"""
    job = alone(source)
    assert (job.returncode, job.stdout) == (0, said), job.stderr


def test_a_stop_signal_while_a_rank_waits_for_mpi_to_start(tmp_path):
    source = """
        import os, signal, sys
        def when_mpi_loads(event, arguments):
            if event == "import" and arguments[0] == "mpi4py": os.kill(os.getpid(), signal.SIGUSR1)
        sys.addaudithook(when_mpi_loads)
        mp.print(mp.io.StopSignal().received())
    """
    job = run_script(2, tmp_path, source)
    assert (job.returncode, job.stdout) == (0, "True\n"), job.stderr
