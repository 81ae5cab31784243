"""Files that all the ranks of a test use."""

import mpipar as mp


def on_rank_zero(work):
    """The result of `work`, which rank 0 calls once all ranks have arrived."""
    mp.barrier()
    result = work() if mp.rank() == 0 else None
    mp.barrier()
    return mp.make_mesh(all=-1).comm().bcast(result)


def common(tmp_path):
    """Rank 0's temporary folder: each rank has its own."""
    return on_rank_zero(lambda: tmp_path)
