"""The default back end: generated and hand-written C, its cache, and BLAS."""
