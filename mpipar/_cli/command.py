"""The `mpipar` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mpipar import Error, __version__
from mpipar._cli.doctor import doctor
from mpipar._cli.plan import plan


def main(words: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    words = list(sys.argv[1:] if words is None else words)
    cut = words.index("--") if "--" in words else len(words)
    parser = _parser()
    args, others = parser.parse_known_args(words[:cut])
    others += words[cut + 1 :]
    if args.command == "doctor":
        return (
            parser.error(f"doctor takes no arguments but --machine, and got: {' '.join(others)}")
            if others
            else doctor(args.machine)
        )
    if not args.script.is_file():
        parser.error(f"there is no script {args.script}; write: mpipar plan SCRIPT --ranks N [its flags]")
    if args.ranks < 1:
        parser.error(f"--ranks must be at least 1, not {args.ranks}")
    try:
        return plan(args.script, others, args.ranks, args.html)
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
    checking = commands.add_parser(
        "doctor", help="check MPI, BLAS, threads, the compiler and memory; measure the rates"
    )
    checking.add_argument("--machine", type=Path, metavar="FILE", help="save the rates here (default: in the cache)")
    planning = commands.add_parser(
        "plan",
        help="show a script's memory and collectives on any number of ranks, without running them",
        epilog="Other flags, and all that follows --, go to the script.",
        allow_abbrev=False,
    )
    planning.add_argument("script", type=Path, help="a Python file that uses mpipar")
    planning.add_argument("--ranks", type=int, default=8, help="the size of the world to plan for (default: 8)")
    planning.add_argument("--html", type=Path, metavar="FILE", help="also write the largest plan as a page")
    return parser
