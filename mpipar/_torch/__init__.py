"""Runs PyTorch modules on mpipar's operators. Only `entry` can be imported without PyTorch."""
