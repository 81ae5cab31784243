"""Tensor, and the ways to make one and to lay it out."""
