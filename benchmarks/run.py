"""Runs the benchmarks and prints the tables of docs/performance.md.

    python benchmarks/run.py [models] [meshes] [calls] [scaling] [science] [overlap] [--only MODEL ...] [--autocast]

Systems take turns, and each figure is the median of its rounds. The rivals are installed if they are not there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
RIVALS = "JAX", "PyTorch", "torch.compile"
MODELS = "llama", "llama-long", "bert", "gpt", "mlp", "resnet", "mobilenet", "lstm"
WITH_BATCH_NORM = "resnet", "mobilenet"
"""On CPUs, PyTorch cannot normalise over the batch of several processes."""


def command(system: str, ranks: int, script: str = "") -> list:
    if system in ("mpipar", "floor"):
        launcher = [Path(sys.executable).with_name("mpirun"), "-n", ranks, sys.executable]
        return [*launcher, HERE / (script or "train_mpipar.py"), *["--variant=floor"] * (system == "floor")]
    if system == "JAX":
        return [settings.rivals / "bin/python", HERE / "train_jax.py"]
    launcher = [settings.rivals / "bin/torchrun", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher = launcher if ranks > 1 else [settings.rivals / "bin/python"]
    return [*launcher, HERE / (script or "train_torch.py"), *["--variant=compile"] * (system == "torch.compile")]


def run(arguments: list, **environment: str) -> dict:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment
    done = subprocess.run(["timeout", "900", *map(str, arguments)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{arguments} failed")
    return json.loads(done.stdout.splitlines()[-1])


def in_turn(jobs: dict, **environment: str) -> dict:
    """For each job, the median of each of its figures. Each round starts with an empty kernel cache."""
    rounds = []
    for _ in range(settings.rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append({name: run(job, MPIPAR_CACHE=cache, **environment) for name, job in jobs.items()})
    return {name: {key: np.median([r[name][key] for r in rounds], 0) for key in rounds[0][name]} for name in jobs}


def training(system: str, model: str, dp: int, tp: int, *more: str) -> list:
    flags = [
        f"--dp={dp}",
        f"--tp={tp}",
        f"--steps={500 if model == 'tiny' else 6}",
        *["--autocast"] * settings.autocast,
    ]
    return [*command(system, dp * tp), model, *flags, *more]


def compared(model: str, setups: list[tuple[str, int, int]]) -> dict:
    """The figures of each system on its `dp` and `tp`, all of which must give the same losses."""
    found = in_turn({setup: training(setup[0], model, *setup[1:]) for setup in setups})
    for setup, figures in found.items():
        tolerance = 3e-2 if settings.autocast else 2e-3
        np.testing.assert_allclose(figures["losses"], found[setups[0]]["losses"], tolerance, err_msg=str(setup))
    return found


def fastest(found: dict, *systems: str) -> float:
    return min(figures["ms"] for setup, figures in found.items() if setup[0] in systems)


def row(*cells: object, heading: bool = False) -> None:
    texts = (str(c) if not isinstance(c, float) else f"{c:.3g}" if c < 999 else f"{c:,.0f}" for c in cells)
    print("\n" * heading + f"| {' | '.join(texts)} |")
    print("|---" * len(cells) + "|\n" if heading else "", end="", flush=True)


def models() -> None:
    row("Model", "mpipar, ms", "its products", "one rank", *RIVALS, "fastest rival / mpipar", heading=True)
    costs = []
    for model in settings.only:
        ours = [("mpipar", 2, 1), ("floor", 2, 1), ("mpipar", 1, 1)]
        theirs = [
            (name, dp, 1)
            for name in RIVALS
            for dp in (1, 2)
            if dp == 1 or name == "JAX" or model not in WITH_BATCH_NORM
        ]
        found = compared(model, ours + theirs)
        times = [found[setup]["ms"] for setup in ours] + [fastest(found, name) for name in RIVALS]
        row(model, *times, fastest(found, *RIVALS) / times[0])
        cold, warm, jax, torch = (found[setup] for setup in (*ours[:2], ("JAX", 1, 1), ("PyTorch", 1, 1)))
        costs.append(
            [model, *(x["first"] for x in (cold, warm, jax, torch)), 2 * cold["MiB"], jax["MiB"], torch["MiB"]]
        )
    row(
        "Model",
        "first step, s",
        "with kernels cached",
        "JAX",
        "PyTorch",
        "both ranks, MiB",
        "JAX",
        "PyTorch",
        heading=True,
    )
    for cells in costs:
        row(*cells)


def meshes() -> None:
    row("Model", "dp", "tp", "mpipar, ms", *RIVALS[:2], "fastest rival / mpipar", heading=True)
    for model, dp, tp in [*((name, *mesh) for name in ("gpt", "mlp") for mesh in ((1, 2), (4, 2))), ("tiny", 1, 2)]:
        found = compared(model, [(system, dp, tp) for system in ("mpipar", *RIVALS[:2])])
        row(model, dp, tp, *(x["ms"] for x in found.values()), fastest(found, *RIVALS) / fastest(found, "mpipar"))


def calls() -> None:
    row("Call", "mpipar, µs", "PyTorch", "PyTorch / mpipar", heading=True)
    jobs = {system: [*command(system, 2, "calls.py"), system] for system in ("mpipar", "torch")}
    ours, theirs = in_turn(jobs, OMP_NUM_THREADS="1").values()
    for name in ours:
        row(name, ours[name], theirs[name], theirs[name] / ours[name])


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


def science() -> None:
    print()
    flags = f"--rounds={settings.rounds}", f"--rivals={settings.rivals / 'bin/python'}"
    subprocess.run([sys.executable, HERE / "science.py", *flags], check=True)


def overlap() -> None:
    if os.geteuid():
        print("\nThe table of overlap needs root, to make network namespaces.")
    else:
        subprocess.run([sys.executable, HERE / "overlap.py"], check=True)


TABLES = {table.__name__: table for table in (models, meshes, calls, scaling, science, overlap)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
parser.add_argument("--rivals", type=Path, default=HERE.parent / ".venv-rivals")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="MODEL", help=", ".join(MODELS))
parser.add_argument("--autocast", action="store_true", help="every system multiplies in bfloat16")
settings = parser.parse_args()
if unknown := set(settings.tables) - set(TABLES):
    parser.error(f"there is no table {unknown.pop()!r}; choose from {', '.join(TABLES)}")
if not settings.rivals.exists():
    subprocess.run([sys.executable, "-m", "venv", settings.rivals], check=True)
    subprocess.run([settings.rivals / "bin/pip", "install", "--quiet", "torch==2.13.0", "jax", "numpy"], check=True)
for table in settings.tables:
    TABLES[table]()
