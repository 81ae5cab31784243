"""`mpipar doctor` and `mpipar plan`."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from jobs import ROOT, job_environment

import mpipar as mp
from mpipar._cli.command import main

BIN = str(Path(sys.executable).parent)


def mpipar(*words, cwd=None, **environment):
    command = [sys.executable, "-m", "mpipar", *map(str, words)]
    environment = job_environment(**{"PATH": BIN + os.pathsep + os.environ["PATH"]} | environment)
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=180)


def plan(folder, source, *words):
    (folder / "job.py").write_text("import numpy as np, mpipar as mp\n" + textwrap.dedent(source).lstrip("\n"))
    return mpipar("plan", "job.py", *words, cwd=folder)


def verdicts(report):
    return {line[6:20].strip(): line[:5].strip() for line in report.splitlines()[:-2] if line[0] != " "}


def test_doctor_finds_this_installation_well(tmp_path):
    done = mpipar("doctor", "--machine", tmp_path / "machine.json")
    found = verdicts(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert found["self-test"] == found["launcher"] == found["MPI library"] == found["compiler"] == "ok"
    assert {"BLAS", "threads"} <= set(found) and found["machine"] == "ok"
    assert mp.Machine.load(tmp_path / "machine.json").flops_per_second != mp.Machine().flops_per_second


def test_doctor_names_a_foreign_launcher_a_missing_compiler_and_too_many_threads(tmp_path):
    is_mpich = "HYDRA" in subprocess.check_output([Path(BIN, "mpirun"), "--version"], text=True)
    (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho '{'mpirun (Open MPI) 4.1.4' if is_mpich else 'HYDRA'}'\n")
    (tmp_path / "mpirun").chmod(0o755)
    done = mpipar("doctor", PATH=tmp_path, CC="cc", OMP_NUM_THREADS=4096, MKL_NUM_THREADS="", OPENBLAS_NUM_THREADS="")
    found = verdicts(done.stdout)
    assert (done.returncode, found["launcher"], found["compiler"], found["threads"]) == (1, "FAIL", "warn", "warn")
    assert all(cure in done.stdout for cure in (f'export PATH="{BIN}:$PATH"', "set CC", "unset OMP_NUM_THREADS"))


def test_doctor_survives_a_missing_mpi(tmp_path):
    done = mpipar("doctor", MPI4PY_LIBMPI=tmp_path / "libmpi.so")
    assert (done.returncode, verdicts(done.stdout)["MPI library"]) == (1, "FAIL")
    assert "pip install mpich" in done.stdout and "Traceback" not in done.stderr


@pytest.mark.quick
def test_plan_stops_an_endless_loop_and_shows_bytes_reason_and_line(tmp_path):
    done = plan(
        tmp_path,
        """
        mesh = mp.make_mesh(tp=-1)
        x = mp.zeros((3, 2**30), mesh=mesh, placements=[mp.Shard(1)])
        @mp.jit
        def step(x):
            return mp.exp(x.sum(1)).sum()
        while step(x).item() > 0.01:
            print("still going")
        """,
        *("--ranks", 64),
    )
    assert done.returncode == 0 and "still going" not in done.stdout, done.stderr
    assert "== step, called at job.py:7, on 64 ranks" in done.stdout and "Outside jit" not in done.stdout
    assert re.search(r"^0-63 +192.0 MiB ", done.stdout, re.MULTILINE)
    assert re.search(rf"1 +{63 * 3 * 4} B +job.py:6 +operand 0 of exp +all_reduce f32\[3\]", done.stdout)


def test_plan_changes_none_of_the_scripts_files(tmp_path):
    for name in "log", "old":
        (tmp_path / name).write_text("kept")
    (tmp_path / "beside.py").write_text("")
    done = plan(
        tmp_path,
        """
        import beside, logging, os, pathlib, shutil, tempfile
        os.makedirs("runs/1")
        np.save("runs/1/data.npy", np.arange(4))
        assert os.path.exists("runs/1/data.npy")
        logging.basicConfig(filename="events")
        with open("log", "a") as log:
            log.write(" and more")
        assert pathlib.Path("log").read_text() == "kept and more"
        pathlib.Path("old").write_text("lost")
        pathlib.Path("old").unlink()
        os.replace("log", "moved")
        shutil.rmtree(".")
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "file").touch()
            assert os.listdir(folder) == ["file"]
        x = mp.shard_tensor(np.load("runs/1/data.npy"), mp.make_mesh(dp=-1), [mp.Shard(0)])
        np.savetxt("result", x.numpy())
        mp.save("checkpoint", {"x": x, "step": 3})
        assert mp.load("checkpoint", {"x": x}) == {"step": 3}
        """,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"job.py:18 +numpy\(\) or item\(\) +all_gather i64\[4@dp\]", done.stdout)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["beside.py", "job.py", "log", "old"]
    assert (tmp_path / "log").read_text() == (tmp_path / "old").read_text() == "kept"


def test_plan_shows_what_it_found_before_the_script_failed(tmp_path):
    source = "loss = mp.jit(lambda x: x * 2)(np.zeros(())).item()\nassert loss == 0, 'too high'"
    done = plan(tmp_path, source)
    assert done.returncode == 1 and "on 8 ranks" in done.stdout
    assert "too high" in done.stderr and "got ones, last at job.py:2" in done.stderr and "runpy" not in done.stderr


@pytest.mark.slow
def test_plan_takes_train_py_and_its_flags(tmp_path):
    flags = "--pp", 2, "--tp", 4, "--steps", 2, "--log", "log", "--checkpoint", "saved", "--profile", "trace"
    done = mpipar("plan", ROOT / "train.py", "--ranks", 64, "--html", "plan.html", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("== step", "== loss_of", "send_recv", "_gpt.py:"))
    assert [path.name for path in tmp_path.iterdir()] == ["plan.html"]
    assert "mesh(pp=2, dp=8, tp=4)" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["plan", "absent.py"], "no script"), (["plan", __file__, "--ranks", "0"], "at least 1"), ([], "required")],
)
@pytest.mark.quick
def test_bad_usage(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err
