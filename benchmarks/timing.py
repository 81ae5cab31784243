"""The command line and the report of each system's trainer."""

import argparse
import json
import resource
import statistics
import time

import numpy as np
from models import BUILDERS


def options() -> argparse.Namespace:
    """What to train, and on which mesh."""
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=BUILDERS)
    for name, default in {"dp": 1, "tp": 1, "depth": 1, "rows": 1, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--variant", default="")
    parser.add_argument("--autocast", action="store_true", help="multiply in bfloat16")
    return parser.parse_args()


def timed(step, steps: int) -> str:
    """Run `step`, which returns a float, and describe the run as JSON. The first three steps warm up."""
    marks, losses = [time.perf_counter()], []
    for _ in range(steps + 3):
        losses.append(step())
        marks.append(time.perf_counter())
    seconds, peak = np.diff(marks), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return json.dumps(
        {"ms": 1e3 * statistics.median(seconds[3:]), "first": seconds[0], "losses": losses[:3], "MiB": peak}
    )
