"""`mpipar plan`: runs a script without data, MPI or changes to files, and prints its memory and collectives."""

import runpy
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from mpipar._cli.overlay import writes_discarded
from mpipar._transforms.rehearsal import Rehearsal


def plan(script: Path, arguments: list[str], ranks: int, html: Path | None) -> int:
    """Print the report, write the largest plan to `html` if that is given, and give the exit status."""
    rehearsal = Rehearsal(ranks)
    failure = _run(script, arguments, rehearsal)
    print(rehearsal.report(), end="")
    if failure is not None:
        traceback.print_exception(failure)
        if rehearsal.last_read:
            print(f"A plan has no data, so the script got ones, last at {rehearsal.last_read}.", file=sys.stderr)
        return 1
    if not rehearsal.plans:
        print("The script called no jitted function, and only those have a memory plan; put @mp.jit on its step.")
        return 1 if html else 0
    if html:
        title, largest = rehearsal.largest_plan()
        largest.save(html)
        print(f"Wrote the plan of {title} to {html}")
    return 0


def _run(script: Path, arguments: list[str], rehearsal: Rehearsal) -> BaseException | None:
    """Run the script with its output on stderr, and give what it raised, if anything."""
    with (
        patch.object(sys, "argv", [str(script), *arguments]),
        patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
        redirect_stdout(sys.stderr),
        writes_discarded(),
    ):
        try:
            rehearsal.perform(lambda: runpy.run_path(str(script), run_name="__main__"))
        except SystemExit as leaving:
            return leaving.with_traceback(None) if leaving.code else None
        except Exception as error:
            return _from_script(error, script)
        if rehearsal.was_stopped:
            print("\nStopped the script, which only repeats itself.")
    return None


def _from_script(error: Exception, script: Path) -> Exception:
    """`error`, without the frames that led up to the script."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename != str(script):
        trace = trace.tb_next
    return error.with_traceback(trace)
