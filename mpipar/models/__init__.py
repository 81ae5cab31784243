"""Ready-made models."""

from mpipar.models._gpt import GPT

__all__ = ["GPT"]
