"""A 3-D FFT and a conjugate-gradient iteration on 2 ranks, against SciPy and JAX on the same 2 cores.

    python benchmarks/science.py [--rounds 5] [--rivals PYTHON]

Systems take turns, each in a process of its own. `--rivals` is a Python that has JAX and SciPy.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

SIDE, GRID, ITERATIONS = 256, 1024, 100
FIELD = np.random.default_rng(0).standard_normal


def laplacian(xp, u):
    """Minus the five-point Laplacian on a periodic grid, shifted to be definite."""
    return 4.001 * u - xp.roll(u, 1, 0) - xp.roll(u, -1, 0) - xp.roll(u, 1, 1) - xp.roll(u, -1, 1)


def conjugate_gradients(xp, while_loop, b):
    def iterate(state):
        x, r, p, size, count = state
        image = laplacian(xp, p)
        step = size / (p * image).sum()
        r = r - step * image
        new = (r * r).sum()
        return x + step * p, r, r + new / size * p, new, count + 1

    return while_loop(lambda state: state[4] < ITERATIONS, iterate, (0 * b, b, b, (b * b).sum(), 0))[0]


def with_mpipar(case: str):
    import mpipar as mp

    mesh = mp.make_mesh(x=-1)
    x = mp.shard_tensor(operand(case), mesh, [mp.Shard(0)], check=False)
    function = mp.jit((lambda b: conjugate_gradients(mp, mp.while_loop, b)) if case == "cg" else getattr(mp.fft, case))
    return lambda: (function(x), mp.barrier())[0], lambda result: abs(result).sum().item(), mp.rank()


def with_scipy(case: str):
    from scipy import fft, sparse
    from scipy.sparse.linalg import cg

    x = operand(case)
    if case != "cg":
        return lambda: getattr(fft, case)(x, workers=2), lambda result: abs(result).sum(), 0
    ring = sparse.diags([-1.0, -1, 2.0005, -1, -1], [1 - GRID, -1, 0, 1, GRID - 1], (GRID, GRID))
    matrix = sparse.kronsum(ring, ring, "csr")
    return lambda: cg(matrix, x.ravel(), rtol=0, maxiter=ITERATIONS)[0], lambda result: abs(result).sum(), 0


def with_jax(case: str):
    import jax

    jax.config.update("jax_enable_x64", True)
    xp, x = jax.numpy, jax.numpy.asarray(operand(case))
    function = jax.jit(
        (lambda b: conjugate_gradients(xp, jax.lax.while_loop, b)) if case == "cg" else getattr(xp.fft, case)
    )
    return lambda: function(x).block_until_ready(), lambda result: float(abs(result).sum()), 0


def operand(case: str) -> np.ndarray:
    if case == "cg":
        return FIELD((GRID, GRID))
    return FIELD((SIDE,) * 3) + (1j * FIELD((SIDE,) * 3) if case == "fftn" else 0)


def measure(system: str, case: str) -> None:
    """Print the median milliseconds of a transform or an iteration, and a sum by which results are compared."""
    call, checksum, rank = globals()[f"with_{system}"](case)
    total, times = checksum(call()), []
    for _ in range(7):
        before = time.perf_counter()
        call()
        times.append(time.perf_counter() - before)
    if not rank:
        print(json.dumps([1e3 * statistics.median(times) / (ITERATIONS if case == "cg" else 1), total]))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rivals", default=sys.executable)
    parser.add_argument("--only", nargs="+", default=["rfftn", "fftn", "cg"])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    mpirun = [str(Path(sys.executable).with_name("mpirun")), "-n", "2", sys.executable]
    launchers = {"mpipar": mpirun, "scipy": [options.rivals], "jax": [options.rivals]}
    print("| Case | mpipar, ms | SciPy | JAX | mpipar / SciPy | mpipar / JAX |\n" + "|---" * 6 + "|")
    for case in options.only:
        runs = {system: [] for system in launchers}
        for _ in range(options.rounds):
            for system, launcher in launchers.items():
                command = [*launcher, os.path.abspath(__file__), "--measure", system, case]
                runs[system].append(json.loads(subprocess.check_output(command, timeout=600)))
        times, totals = np.transpose(list(runs.values()), (2, 0, 1))
        np.testing.assert_allclose(totals, totals[0, 0], rtol=1e-9)
        cells = [*(f"{x:.3g}" for x in np.median(times, 1)), *(f"{x:.2f}" for x in np.median(times[0] / times[1:], 1))]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
