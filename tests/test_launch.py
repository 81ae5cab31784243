"""The scripts in launch/, on one machine, on two hosts and under Slurm."""

import json
import os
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


def submit(slurm, folder, *flags):
    options = "--parsable", "--ntasks=2", "--output=out"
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
