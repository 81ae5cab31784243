"""Ready-made models."""

from mpipar.models._families import from_pretrained
from mpipar.models._gpt import GPT
from mpipar.models._llama import Llama

__all__ = ["GPT", "Llama", "from_pretrained"]
