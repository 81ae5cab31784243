"""Tensor, the public operators and the transformations: jit, grad, microbatch."""
