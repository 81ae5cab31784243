"""Runs operators eagerly, and binds Plans to buffers, kernels and transfers."""
