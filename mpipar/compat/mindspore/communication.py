"""`mindspore.communication`."""

import mpipar as mp
from mpipar.compat._foreign import uncovered

__all__ = ["GlobalComm", "get_group_size", "get_rank", "init"]
__getattr__ = uncovered("mindspore.communication")

get_rank, get_group_size = mp.rank, mp.world_size


class GlobalComm:
    """The name of the group of all ranks. Its other attributes change nothing."""

    WORLD_COMM_GROUP, CHECK_ENVS = "world_group", True


def init(backend_name: str | None = None) -> None:
    """Wait for all ranks. The back end is always MPI."""
    mp.barrier()
