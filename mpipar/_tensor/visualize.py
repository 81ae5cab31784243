"""Draws a tensor's layout in the terminal."""

from mpipar._base.errors import DTypeError
from mpipar._report.blocks import drawing
from mpipar._tensor import world
from mpipar._tensor.tensor import Tensor


def visualize(x: Tensor) -> None:
    """Print, on rank 0, which ranks hold which block of `x`.

    It reads no data and communicates nothing, so it also works under `jit` and `dry_run`.
    """
    if not isinstance(x, Tensor):
        raise DTypeError(f"visualize draws a Tensor, not {type(x).__name__}; lay an array out with mp.shard_tensor")
    world.print(drawing(x._value.type))
