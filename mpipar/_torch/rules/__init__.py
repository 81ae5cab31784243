"""PyTorch's operators as compositions of ours. Importing the files fills the table."""

from mpipar._torch.rules import indexing, layers, losses, making, pointwise, reductions, shapes  # noqa: F401
from mpipar._torch.rules.table import RULES

__all__ = ["RULES"]
