"""Runs the benchmarks and prints the tables of docs/performance.md.

    python benchmarks/run.py [steps] [calls] [start] [scaling] [overlap] [--rivals DIR] [--rounds 3] [--quick]

Systems take turns, and each figure is the median of its rounds. The rivals are installed in DIR if it does not exist.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
RIVALS = "JAX", "PyTorch", "torch.compile"


def command(system: str, ranks: int, script: str = "") -> list:
    if system in ("mpipar", "floor"):
        launcher = [Path(sys.executable).with_name("mpirun"), "-n", ranks, sys.executable]
        return [*launcher, HERE / (script or "train_mpipar.py"), *["--variant=floor"] * (system == "floor")]
    if system == "JAX":
        return [settings.rivals / "bin/python", HERE / "train_jax.py"]
    launcher = [settings.rivals / "bin/torchrun", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [*launcher, HERE / (script or "train_torch.py"), *["--variant=compile"] * (system == "torch.compile")]


def run(arguments: list, **environment: str) -> dict:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment
    done = subprocess.run(["timeout", "900", *map(str, arguments)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{arguments} failed")
    return json.loads(done.stdout.splitlines()[-1])


def in_turn(jobs: dict, **environment: str) -> dict:
    """For each job, the median of each of its figures."""
    rounds = [{name: run(job, **environment) for name, job in jobs.items()} for _ in range(settings.rounds)]
    return {name: {key: np.median([r[name][key] for r in rounds], 0) for key in rounds[0][name]} for name in jobs}


def training(system: str, model: str, dp: int, tp: int, *more: str) -> list:
    return [
        *command(system, dp * tp),
        model,
        f"--dp={dp}",
        f"--tp={tp}",
        f"--steps={500 if model == 'tiny' else 8}",
        *more,
    ]


def row(*cells: object, heading: bool = False) -> None:
    texts = (str(c) if not isinstance(c, float) else f"{c:.3g}" if c < 999 else f"{c:,.0f}" for c in cells)
    print("\n" * heading + f"| {' | '.join(texts)} |")
    print("|---" * len(cells) + "|\n" if heading else "", end="", flush=True)


def steps() -> None:
    row(
        "Model", "dp", "tp", "mpipar, ms", "its products", *RIVALS, "fastest rival / mpipar", "third loss", heading=True
    )
    for model, dp, tp in [*((m, *mesh) for m in ("gpt", "mlp") for mesh in ((2, 1), (1, 2), (4, 2))), ("tiny", 1, 2)]:
        is_crowded = dp * tp > (os.cpu_count() or 1)
        rivals = RIVALS[:2] if is_crowded and settings.quick else RIVALS
        floor = [] if is_crowded or model == "tiny" else ["floor"]
        found = in_turn({system: training(system, model, dp, tp) for system in ("mpipar", *floor, *rivals)})
        for system, figures in found.items():
            np.testing.assert_allclose(figures["losses"], found["mpipar"]["losses"], 2e-4, err_msg=system)
        times = [found[system]["ms"] if system in found else "-" for system in ("mpipar", "floor", *RIVALS)]
        ratio = min(found[system]["ms"] for system in rivals) / found["mpipar"]["ms"]
        row(model, dp, tp, *times, ratio, f"{found['mpipar']['losses'][2]:.4f}")


def calls() -> None:
    row("Call", "mpipar, µs", "PyTorch", "PyTorch / mpipar", heading=True)
    jobs = {system: [*command(system, 2, "calls.py"), system] for system in ("mpipar", "torch")}
    ours, theirs = in_turn(jobs, OMP_NUM_THREADS="1").values()
    for name in ours:
        row(name, ours[name], theirs[name], theirs[name] / ours[name])


def start() -> None:
    row("gpt, dp=2", "first step, s", "peak memory of a process, MiB", heading=True)
    found: dict[str, list[dict]] = {}
    for _ in range(settings.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name in "mpipar, empty kernel cache", "mpipar, warm cache", "JAX", "PyTorch":
                found.setdefault(name, []).append(run(training(name.split(",")[0], "gpt", 2, 1), MPIPAR_CACHE=cache))
    for name, reports in found.items():
        row(name, *(statistics.median(report[key] for report in reports) for key in ("first", "MiB")))


def scaling() -> None:
    row("Times the base case", "step", "peak memory", "planning", heading=True)
    sizes = {"base": (1, 1), "10 times the layers": (10, 1), "10 times the batch": (1, 10)}
    plan = [sys.executable, HERE / "planning.py"]
    trained = in_turn(
        {k: training("mpipar", "gpt", 2, 1, f"--depth={d}", f"--rows={r}", "--steps=3") for k, (d, r) in sizes.items()}
    )
    planned = in_turn({name: [*plan, 8, *size] for name, size in sizes.items()} | {"1,024 ranks, not 8": [*plan, 1024]})
    for name in list(planned)[1:]:
        ratios = (trained[name][key] / trained["base"][key] if name in trained else "-" for key in ("ms", "MiB"))
        row(name, *ratios, planned[name]["seconds"] / planned["base"]["seconds"])


def overlap() -> None:
    if os.geteuid():
        print("\nThe table of overlap needs root, to make network namespaces.")
    else:
        subprocess.run([sys.executable, HERE / "overlap.py"], check=True)


TABLES = {table.__name__: table for table in (steps, calls, start, scaling, overlap)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
parser.add_argument("--rivals", type=Path, default=HERE.parent / ".venv-rivals")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--quick", action="store_true", help="leave out torch.compile with more ranks than cores")
settings = parser.parse_args()
if unknown := set(settings.tables) - set(TABLES):
    parser.error(f"there is no table {unknown.pop()!r}; choose from {', '.join(TABLES)}")
if not settings.rivals.exists():
    subprocess.run([sys.executable, "-m", "venv", settings.rivals], check=True)
    subprocess.run([settings.rivals / "bin/pip", "install", "--quiet", "torch==2.13.0", "jax", "numpy"], check=True)
for table in settings.tables:
    TABLES[table]()
