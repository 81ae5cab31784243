"""Back ends own memory and kernels. `interface` is all that the rest of mpipar sees of them."""
