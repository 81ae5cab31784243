"""The wrapper around every public operator, and the table of them."""

import copy
import re
from collections.abc import Callable, Sequence
from functools import update_wrapper, wraps
from typing import Any, Generic, ParamSpec, TypeVar

from mpipar._base.errors import ArgumentError
from mpipar._ir.context import now, setting
from mpipar._ops.variants import Variant
from mpipar._tensor.registry import OPERATORS

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Cuts = Sequence[Sequence[int]]


class Operator(Generic[Arguments, Result]):
    """A function on tensors that can be given a strategy and a precision. As a decorator, it makes one of your own.

    Args:
        function: A composition of operators. Under a strategy it is also traced once without data for each set of
            shapes, to find which dims must be cut alike.
        factors: Says that instead, with a letter for each dim of the operands and results: `"mk,kn->mn"`.
    """

    __name__: str

    def __init__(self, function: Callable[Arguments, Result], factors: str | None = None) -> None:
        if not callable(function):
            raise ArgumentError(f"an operator is made of a function, not of {type(function).__name__}")
        if factors is not None and not re.fullmatch(r"[a-zA-Z, ]*->[a-zA-Z, ]*", factors):
            raise ArgumentError(f"factors are spelled with a letter for each dim, like 'mk,kn->mn', not {factors!r}")
        self.__name__ = type(function).__name__
        update_wrapper(self, function, updated=())
        self._function = self._plain = function
        self._signatures: dict[Any, Any] = {}
        self._options: dict[str, Any] = {"factors": factors, "strategy": None, "out_strategy": None, "dtype": None}

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Apply the operator."""
        if now.engine.names_operators and now.operator is None:
            with setting(operator=self.__name__):
                return self._function(*args, **kwargs)
        return self._function(*args, **kwargs)

    def shard(self, strategy: Cuts | None, out_strategy: Cuts | None = None) -> "Operator[Arguments, Result]":
        """This operator with a strategy: `mp.matmul.shard(((4, 2), (2, 1)))(x, w)`.

        Operands are resharded as it says, and results have no pending sum. If it needs fewer ranks than there are,
        neighbouring ranks repeat the work.

        Args:
            strategy: For each tensor operand, the number of blocks that each of its dims is cut into. A scalar has
                `()`. None is no strategy.
            out_strategy: The same for each result. A cut contraction is reduce-scattered if that gives these cuts.
        """
        return self._with(strategy=strategy, out_strategy=out_strategy)

    def precision(self, dtype: Any) -> "Operator[Arguments, Result]":
        """This operator with its float operands cast to `dtype`, in which it computes and returns its floats."""
        return self._with(dtype=dtype)

    def _with(self, **options: Any) -> "Operator[Arguments, Result]":
        changed = copy.copy(self)
        changed._options = self._options | options
        changed._function = Variant(self._plain, self.__name__, self._signatures, **changed._options)
        return changed

    def __repr__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self._options.items() if value is not None)
        return f"<mpipar operator {self.__name__}{options}>"


def operator(function: Callable[Arguments, Result]) -> Operator[Arguments, Result]:
    """Declare a public operator. Tensor's methods find it by its name."""
    declared = OPERATORS[function.__name__] = Operator(function)
    return declared


def operator_in(module: str) -> Callable[[Callable[Arguments, Result]], Operator[Arguments, Result]]:
    """`operator` for a name in `mp.fft` or `mp.linalg`, which is listed as `fft.rfft`. `autocast` leaves it alone."""

    def declare(function: Callable[Arguments, Result]) -> Operator[Arguments, Result]:
        @wraps(function)
        def exact(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with setting(autocast=None):
                return function(*args, **kwargs)

        declared = OPERATORS[f"{module}.{function.__name__}"] = Operator(exact)
        return declared

    return declare
