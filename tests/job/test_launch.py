"""The scripts in launch/, on one machine, on two hosts and under Slurm."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import remote_shell, slurm_on, two_hosts, wait_until
from jobs import ROOT, job_environment, run_job

SMALL = "--layers=1", "--width=16", "--heads=2", "--sequence=8", "--batch=6", "--micro-batches=1"


def environment(**more):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return job_environment(**{"MPIPAR_VENV": "none", "PATH": path} | more)


def launch(name, *arguments, on=(), cwd=None, **more):
    command = [*on, "timeout", "-k", "5", "180", ROOT / "launch" / name, *arguments]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
    return subprocess.run(list(map(str, command)), env=environment(**more), cwd=cwd, **options)


def entries(log):
    """The complete lines of a log that may still be growing."""
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def losses(log):
    return [entry["loss"] for entry in entries(log)]


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as made:
        yield made


@pytest.fixture(scope="module")
def slurm(hosts):
    with slurm_on(hosts[0], environment(TQDM_MININTERVAL=5)) as run:
        yield run


@pytest.fixture(scope="module")
def one_rank_losses(tmp_path_factory):
    log = tmp_path_factory.mktemp("one") / "log"
    job = run_job(1, ROOT / "train.py", *SMALL, "--steps", 12, "--log", log)
    assert len(losses(log)) == 12, job.stderr
    return losses(log)


def submit(slurm, folder, *flags, options=("--ntasks=2",)):
    options = "--parsable", "--output=out", *options
    return slurm("sbatch", *options, ROOT / "launch/slurm.sbatch", *SMALL, "--log", "log", *flags, cwd=folder)


def state(slurm, job):
    return slurm("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job)


def test_run_starts_any_script_from_any_folder_with_its_flags(tmp_path):
    (tmp_path / "my job.py").write_text("import sys, mpipar as mp\nmp.print(mp.world_size(), sys.argv[1:])")
    job = launch("run.sh", "--name", "two words", cwd=tmp_path, RANKS=3, SCRIPT="my job.py")
    assert job.stdout == "3 ['--name', 'two words']\n", job.stderr


@pytest.mark.parametrize(
    ("name", "text", "settings", "message"),
    [
        ("run.sh", None, {"RANKS": "0"}, "RANKS must be"),
        ("run.sh", None, {"MPIPAR_MPI": "lam"}, "mpich, openmpi or system"),
        ("run.sh", None, {"SCRIPT": "absent.py"}, "no script absent.py"),
        ("hosts.sh", None, {}, "must be a host file"),
        ("hosts.sh", "# nobody\n\n", {}, "names no host"),
        ("hosts.sh", "localhost:many\n", {}, "has the line 'localhost:many'"),
    ],
)
def test_bad_settings_are_named_before_anything_starts(tmp_path, name, text, settings, message):
    if text is not None:
        (tmp_path / "hosts").write_text(text)
    job = launch(name, "hosts", cwd=tmp_path, **settings)
    assert job.returncode == 2 and message in job.stderr


@pytest.mark.slow
def test_slurm_runs_a_job_to_its_end_without_requeueing(slurm, one_rank_losses, tmp_path):
    job = submit(slurm, tmp_path, "--steps", 12)
    wait_until(lambda: state(slurm, job) in ("COMPLETED", "FAILED"), lambda: (tmp_path / "out").read_text())
    assert state(slurm, job) == "COMPLETED", (tmp_path / "out").read_text()
    assert losses(tmp_path / "log") == pytest.approx(one_rank_losses, rel=1e-4)
    assert (tmp_path / f"checkpoint-{job}.safetensors").exists()
    assert "Restarts=0" in slurm("scontrol", "show", "job", job)


def test_two_hosts_give_the_one_rank_losses(hosts, one_rank_losses, tmp_path):
    first, second = hosts
    (tmp_path / "hosts").write_text(f"# both spellings\n{first.address}:1\n\n{second.address} slots=2 # no newline")
    shell, before = remote_shell(hosts, tmp_path / "remote"), second.bytes_received()
    job = launch(
        "hosts.sh",
        *("hosts", *SMALL, "--steps", 12, "--log", "log"),
        on=first.enter(first.address),
        cwd=tmp_path,
        HYDRA_LAUNCHER="ssh",
        HYDRA_LAUNCHER_EXEC=shell,
        PRTE_MCA_plm_ssh_agent=shell,
        UCX_TLS="tcp,self",
    )
    assert job.returncode == 0 and "dp=3" in job.stdout, job.stdout + job.stderr
    assert losses(tmp_path / "log") == pytest.approx(one_rank_losses, rel=1e-4)
    assert second.bytes_received() - before > 12 * 256 * 16 * 4, "the gradients did not cross the cable"


def test_slurm_signals_the_time_limit_and_the_job_resumes(slurm, tmp_path):
    log, output = tmp_path / "log", (tmp_path / "out").read_text
    job = submit(slurm, tmp_path, "--steps", 10**8, "--save-every", 10**8, "--checkpoint", "my run")
    wait_until(lambda: entries(log), output)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm looks at time limits every 30 s
    wait_until(lambda: state(slurm, job) in ("PENDING", "FAILED", "COMPLETED"), output)
    stopped = len(entries(log))
    assert state(slurm, job) == "PENDING" and f"Stopped at step {stopped} " in output(), output()

    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_until(lambda: len(entries(log)) > stopped, lambda: slurm("scontrol", "show", "job", job) + output()[-999:])
    slurm("scancel", job)
    steps = [entry["step"] for entry in entries(log)]
    assert f"from step {stopped + 1}" in output() and steps == list(range(1, len(steps) + 1))


def finished(slurm, job, folder):
    """The job's state and output, once it has ended or gone back into the queue."""
    out = folder / "out"
    wait_until(lambda: out.exists() and state(slurm, job) in ("PENDING", "FAILED", "COMPLETED"), out.read_text)
    result = state(slurm, job), out.read_text()
    slurm("scancel", "--quiet", job)
    return result


@pytest.mark.parametrize(("options", "ranks"), [(["--nodes=1", "--ntasks-per-node=3"], 3), ([], 8)])
def test_slurm_starts_a_rank_for_each_task(slurm, tmp_path, options, ranks):
    (tmp_path / "job.py").write_text("import os; os.write(1, b'rank;')")
    job = submit(slurm, tmp_path, options=[*options, f"--export=ALL,SCRIPT={tmp_path}/job.py"])
    result, output = finished(slurm, job, tmp_path)
    assert (result, output.count("rank;")) == ("COMPLETED", ranks), output


SIGNAL_NOW = """
import os, signal, subprocess, time
def signal_now():
    subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
    time.sleep(2)
"""
STOP = "stop = mp.io.StopSignal()\nwhile not stop.received(): time.sleep(0.1)"
OWN_HANDLER = "got = []\nsignal.signal(signal.SIGUSR1, lambda *_: got.append(1))\nwhile not got: time.sleep(0.1)"


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(f"signal_now()\nimport mpipar as mp\n{STOP}", id="before the import"),
        pytest.param(f"import mpipar as mp\nmp.init()\nsignal_now()\n{STOP}", id="after MPI has started"),
        pytest.param(f"signal_now()\n{OWN_HANDLER}", id="before a handler of its own"),
    ],
)
@pytest.mark.slow
def test_slurm_keeps_a_signal_that_comes_during_start_up(slurm, tmp_path, source):
    (tmp_path / "job.py").write_text(f"{SIGNAL_NOW}{source}\nos.write(1, b'saved;')")
    job = submit(slurm, tmp_path, options=["--ntasks=2", f"--export=ALL,SCRIPT={tmp_path}/job.py"])
    result, output = finished(slurm, job, tmp_path)
    assert (result, output.count("saved;")) == ("PENDING", 2), output


def test_slurm_does_not_requeue_a_job_that_fails(slurm, tmp_path):
    (tmp_path / "job.py").write_text(f"{SIGNAL_NOW}signal_now()\nraise SystemExit(3)")
    job = submit(slurm, tmp_path, options=["--ntasks=1", f"--export=ALL,SCRIPT={tmp_path}/job.py"])
    assert finished(slurm, job, tmp_path)[0] == "FAILED"


SIZE = "import os, mpipar as mp; mp.print(f\"<{mp.world_size()} in job {os.environ['SLURM_JOB_ID'].isdecimal()}>\")"


def in_terminal(slurm, folder, command, typed=""):
    """What `command` shows in a terminal at which the user types `typed`."""
    (folder / "size.py").write_text(SIZE)
    (folder / "typed").write_text(typed)
    user = "import os, pty, sys; pty.spawn(['sh', '-c', sys.argv[1]])"
    words = shlex.join(["timeout", "55", sys.executable, "-c", user, command])
    return slurm("sh", "-c", f"{words} < typed", cwd=folder)


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
@pytest.mark.slow
def test_python_runs_alone_in_a_slurm_shell_and_mpirun_does_not(slurm, tmp_path, mpi):
    typed = "python size.py; SLURM_OVERLAP=1 mpirun -n 2 python size.py; exit\n"
    shown = in_terminal(slurm, tmp_path, f"srun -n4 --mpi={mpi} --pty bash --norc", typed)
    assert "<1 in job True>" in shown and "<2 in job True>" in shown, shown


def test_a_script_that_all_tasks_run_in_a_terminal_is_not_alone(slurm, tmp_path):
    shown = in_terminal(slurm, tmp_path, "srun -n2 --mpi=none --pty sh -c 'timeout 50 python size.py; true'")
    assert "srun started 2 processes" in shown and "MPIPAR_ALONE=1" in shown, shown


def test_the_tasks_of_srun_run_alone_when_asked(slurm):
    shown = slurm("env", "MPIPAR_ALONE=1", "srun", "-n2", "--mpi=pmi2", "python", "-c", SIZE)
    assert shown.splitlines() == ["<1 in job True>"] * 2
