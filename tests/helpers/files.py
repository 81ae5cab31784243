"""Files that all the ranks of a test use."""

from pathlib import Path

import mpipar as mp

STORED = Path(__file__).parents[1] / "stored"  # files that earlier releases wrote


def on_rank_zero(work):
    """The result of `work`, which rank 0 calls once all ranks have arrived."""
    mp.barrier()
    result = work() if mp.rank() == 0 else None
    mp.barrier()
    return mp.make_mesh(all=-1).comm().bcast(result)


def common(tmp_path):
    """Rank 0's temporary folder: each rank has its own."""
    return on_rank_zero(lambda: tmp_path)
