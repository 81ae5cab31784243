"""The `mpipar` command."""

import argparse
import os
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mpipar._base.errors import Error
from mpipar._base.version import __version__
from mpipar._report.overview import Traffic, traffic_table
from mpipar._tools.doctor import doctor
from mpipar._tools.rehearsal import Rehearsal


def main(words: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    words = list(sys.argv[1:] if words is None else words)
    cut = words.index("--") if "--" in words else len(words)
    parser = _parser()
    args, others = parser.parse_known_args(words[:cut])
    others += words[cut + 1 :]
    if args.command == "doctor":
        return parser.error(f"doctor takes no arguments, but got: {' '.join(others)}") if others else doctor()
    if not args.script.is_file():
        parser.error(f"there is no script {args.script}; write: mpipar plan SCRIPT --ranks N [its flags]")
    if args.ranks < 1:
        parser.error(f"--ranks must be at least 1, not {args.ranks}")
    try:
        return _plan(args.script, others, args.ranks, args.html)
    except Error as error:
        print(f"mpipar plan: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mpipar", description="Tools for sharded training over MPI.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mpipar {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check MPI, BLAS, threads, the compiler and shared memory")
    plan = commands.add_parser(
        "plan",
        help="show a script's memory and collectives on any number of ranks, without running them",
        epilog="Other flags, and all that follows --, go to the script.",
        allow_abbrev=False,
    )
    plan.add_argument("script", type=Path, help="a Python file that uses mpipar")
    plan.add_argument("--ranks", type=int, default=8, help="the size of the world to plan for (default: 8)")
    plan.add_argument("--html", type=Path, metavar="FILE", help="also write the largest plan as a page")
    return parser


def _plan(script: Path, arguments: list[str], ranks: int, html: Path | None) -> int:
    rehearsal = Rehearsal(ranks)
    failure = rehearsal.run(script, arguments)
    for title, plan in rehearsal.plans.values():
        print(f"== {title}, on {ranks} rank{'s' * (ranks > 1)}\n\n{plan._overview}\n")
    if rehearsal.eager:
        print(f"== Outside jit, until the script {'was stopped' if rehearsal.was_stopped else 'ended'}\n")
        print(traffic_table(_merged(rehearsal.eager)) + "\n")
    if failure is not None:
        traceback.print_exception(failure)
        if rehearsal.made_up:
            print(f"A plan has no data, so the script got ones, last at {rehearsal.made_up}.", file=sys.stderr)
        return 1
    if not rehearsal.plans:
        print("The script called no jitted function, and only those have a memory plan; put @mp.jit on its step.")
        return 1 if html else 0
    if html:
        title, plan = max(rehearsal.plans.values(), key=lambda entry: len(entry[1]._compilation.events))
        plan.save(html)
        print(f"Wrote the plan of {title} to {html}")
    return 0


def _merged(traffic: list[Traffic]) -> list[Traffic]:
    return [entry._replace(times=times) for entry, times in Counter(traffic).items()]
