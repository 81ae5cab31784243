"""What Tensor's methods call. It is built on Tensor, so it is looked up by name when a method runs."""

from collections.abc import Callable
from typing import Any

OPERATORS: dict[str, Any] = {}
"""The public operators."""

METHODS: dict[str, Callable[..., Any]] = {}
"""The functions that are no operators."""
