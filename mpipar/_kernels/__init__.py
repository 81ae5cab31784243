"""Generated C, its cache and the BLAS binding."""
