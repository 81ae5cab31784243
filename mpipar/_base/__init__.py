"""Errors, dtypes, digests and source locations."""
