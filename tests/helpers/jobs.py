"""Starts real MPI jobs from a test."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
HELPERS = Path(__file__).parent
MPIRUN = str(Path(sys.executable).with_name("mpirun"))


def job_environment(**more):
    """Without what this process's own MPI has set, which a new job would take for its own."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PMI_", "PMIX_", "OMPI_", "PRTE_", "HYDRA_"))}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # every rank of every job would compile all of mpipar
    open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    strict = {"PYTHONWARNINGS": "error:mpipar runs on NumPy"}
    kept["PYTEST_ADDOPTS"] = "-p no:zarr"  # its plugin imports NumPy
    return kept | open_mpi | strict | {key: str(value) for key, value in more.items()}


def run_job(ranks, *arguments, timeout=180, cwd=None, **environment):
    """`mpirun -n ranks python arguments...`, finished."""
    command = ["timeout", "-k", "5", timeout, MPIRUN, "-n", ranks, sys.executable, *arguments]
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        errors="replace",
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        env=job_environment(**environment),
    )


def run_script(ranks, folder, source, **options):
    """Run `source`, after imports of NumPy and mpipar on line 1, as `folder/script.py`."""
    script = folder / "script.py"
    script.write_text("import numpy as np, mpipar as mp\n" + textwrap.dedent(source).lstrip("\n"))
    return run_job(ranks, script, cwd=folder, **options)
