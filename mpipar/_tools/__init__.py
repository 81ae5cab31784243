"""The command line, and helpers for tests and debugging."""
