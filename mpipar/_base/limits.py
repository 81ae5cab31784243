"""Sizes beyond which mpipar refuses at once instead of failing late."""

MAX_DIMS = 16
"""Dims of a tensor that the user makes. Operators may use up to twice as many inside."""

MAX_MESH_AXES = 8

MAX_GRAPH_NODES = 2_000_000
"""Primitive calls in one trace."""
