"""Jobs that are expected to end badly, and a check that nothing outlives them."""

import os
import re
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from jobs import run_script

PRELUDE = """
import os, sys, time
r, mesh = mp.rank(), mp.make_mesh(x=-1)
x, y = (mp.shard_tensor(np.arange(7.0) + k, mesh, [mp.Shard(0)]) for k in (0, 1))
open(f"maps.{r}", "w").write(open("/proc/self/maps").read())
"""


def run_watched(ranks, folder, source, **options):
    """Run `source` with `r`, `mesh`, and the sharded `x` and `y`. Its time limit is far less than a sleep of 600."""
    job = run_script(ranks, folder, PRELUDE + textwrap.dedent(source), JOB_FOLDER=folder, **options)
    assert job.returncode != 124, f"the job hung\n{job.stderr}"
    assert_nothing_is_left(folder)
    return job


def assert_nothing_is_left(folder):
    """No process of the job, and none of the shared memory that its ranks had mapped."""
    deadline = time.monotonic() + 10
    while _leftovers(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not _leftovers(folder)


def _leftovers(folder):
    mapped = {path for maps in folder.glob("maps.*") for path in re.findall(r"/dev/shm/\S+", maps.read_text())}
    found = list(filter(os.path.exists, mapped))
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"JOB_FOLDER={folder}".encode() in environment.read_bytes().split(b"\0"):
                found.append(environment.parent.name)
    return found


def line(folder, text):
    """`script.py:N`, for the one line of the script that has `text`."""
    (number,) = [n for n, source in enumerate((folder / "script.py").read_text().splitlines(), 1) if text in source]
    return f"script.py:{number}"


def assert_one_message(job, *parts, code=1):
    """The job ended with `code` and one message, which has `parts` in this order."""
    assert job.returncode == code, job.stderr
    assert len(re.findall(r"^mpipar: ", job.stderr, re.MULTILINE)) == 1, job.stderr
    assert re.search(".*".join(map(re.escape, parts)), job.stderr, re.DOTALL), job.stderr
