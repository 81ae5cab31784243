"""Chooses a mesh and layouts for a model, and measures the machine that it chooses for."""
