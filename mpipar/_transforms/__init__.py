"""Functions of functions: jit, gradients, control flow, micro-batches and local_map."""
