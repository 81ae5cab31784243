"""`mindspore.communication`."""

import mpipar as mp
from mpipar.compat._foreign import uncovered

__all__ = ["get_group_size", "get_rank", "init"]
__getattr__ = uncovered("mindspore.communication")

get_rank, get_group_size = mp.rank, mp.world_size


def init(backend_name: str | None = None) -> None:
    """Wait for all ranks. The back end is always MPI."""
    mp.barrier()
