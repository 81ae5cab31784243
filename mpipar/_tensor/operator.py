"""The wrapper around every public operator, and the table of them."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPERATORS: dict[str, "Operator"] = {}


class Operator(Generic[Arguments, Result]):
    """A function on tensors."""

    __name__: str

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Apply the operator."""
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<mpipar operator {self.__name__}>"


def operator(function: Callable[Arguments, Result]) -> Operator[Arguments, Result]:
    """Declare a public operator. Tensor's methods find it by its name."""
    declared = OPERATORS[function.__name__] = Operator(function)
    return declared
