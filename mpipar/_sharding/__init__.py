"""Grids, layouts, sharding rules and the reshard planner. Nothing here touches data or MPI."""
