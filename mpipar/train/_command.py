"""Runs the training program as a command."""

import runpy
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import mpipar as mp
from mpipar.train._flags import arguments


def train(args: Namespace) -> None:
    """Call `train` of train.py, which is at the root of a checkout, and which setup.py copies into a wheel."""
    package = Path(__file__).resolve().parent
    installed, in_checkout = package / "_program.py", package.parents[1] / "train.py"
    runpy.run_path(str(installed if installed.exists() else in_checkout))["train"](args)


def main(program: Callable[[Namespace], None]) -> None:
    """Call `program` with the command line's flags. An `mp.Error` becomes one line and exit code 1."""
    try:
        program(arguments())
    except mp.Error as error:  # every rank has it, and one says it
        mp.print(f"error: {error}", file=sys.stderr)
        mp.barrier()
        sys.exit(1)
