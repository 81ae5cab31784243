"""Calls an operator under a strategy or a precision: its operands are converted before, and its results after."""

import inspect
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError, ShapeError, ShardingError
from mpipar._base.location import user_line
from mpipar._ir.context import home_grid, now, setting
from mpipar._ir.graph import Value
from mpipar._ops.factors import declared, derived
from mpipar._partition.calls import move, reduced_if_known
from mpipar._partition.layouts import settled
from mpipar._partition.strategy import Lowered, Signature, lower
from mpipar._sharding.layout import Layout, TensorType
from mpipar._tensor.operands import as_value, converted, is_scalar
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.trees import flatten, unflatten

_KEPT_SIGNATURES = 256


class Variant:
    """`function` with a strategy, a precision or both. All variants of it share one cache of `signatures`."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        signatures: dict[Any, Signature],
        factors: str | None,
        strategy: Any,
        out_strategy: Any,
        dtype: Any,
    ) -> None:
        self._function, self._name, self._signatures, self._factors = function, name, signatures, factors
        self._strategy, self._out_strategy = _frozen(strategy), _frozen(out_strategy)
        self._dtype = None if dtype is None else dtypes.as_dtype(dtype)
        if self._dtype is not None and self._dtype not in dtypes.FLOATS:
            raise DTypeError(f"a precision is a float dtype such as mp.float16, not {self._dtype}; see astype")
        if strategy is None and out_strategy is not None:
            raise ShardingError(f"{name} has an out_strategy, so it needs a strategy too (at {user_line()})")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the function."""
        call = _Call(self._function, args, kwargs)
        values = self._cast([as_value(x) for x in call.operands])
        lowered = None if self._strategy is None else self._lower(call, [value.type for value in values])
        if lowered:
            values = [self._place(x, layout, "strategy") for x, layout in zip(values, lowered.operands)]
        tensors, leaves = list(map(wrap, values)), list[Any]()
        with setting(autocast=now.autocast if self._dtype is None else None):
            structure = flatten(call(tensors), leaves)
        for operand, tensor, value in zip(call.operands, tensors, values):
            if tensor._value is not value:  # the operator wrote to it, as batch norm does to its statistics
                assign(operand, tensor)
        results = [read(x) for x in leaves if isinstance(x, Tensor)]
        results = [converted(x, self._dtype) if x.dtype in dtypes.FLOATS else x for x in results]
        if lowered:
            layouts = lowered.results
            if layouts and [len(layout.dims) for layout in layouts] != [x.type.ndim for x in results]:
                shapes = [x.shape for x in results]
                raise ShapeError(f"the factors {self._factors!r} need a letter for each dim of the results {shapes}")
            placed = [self._place(x, layout, "result") for x, layout in zip(results, layouts or ())]
            results = placed or [settled(x, f"the result of {self._name}") for x in results]
        remaining = iter(results)
        return unflatten(structure, [wrap(next(remaining)) if isinstance(x, Tensor) else x for x in leaves])

    def _cast(self, values: list[Value]) -> list[Value]:
        """Integers beside a float may be indices or labels, so they are left to the operator."""
        chosen = [index for index, value in enumerate(values) if value.dtype in dtypes.FLOATS] or [0]
        return [converted(value, self._dtype) if index in chosen else value for index, value in enumerate(values)]

    def _place(self, value: Value, layout: Layout, what: str) -> Value:
        return move(reduced_if_known(value), layout, f"the {what} of {self._name}")

    def _lower(self, call: "_Call", types: list[TensorType]) -> Lowered:
        key = call.key(), tuple([(t.shape, t.dtype) for t in types])
        if key not in self._signatures:
            if len(self._signatures) >= _KEPT_SIGNATURES:
                self._signatures.clear()
            shapes = tuple(t.shape for t in types)
            self._signatures[key] = declared(self._factors, shapes) if self._factors else derived(call, types)
        try:
            return lower(self._signatures[key], call.for_tensors(self._strategy), self._out_strategy, home_grid())
        except ShardingError as error:
            shown = ", ".join(str(t.shape) for t in types)
            raise ShardingError(
                f"{self._name} on shapes {shown} cannot take the strategy {self._strategy}: {error} (at {user_line()})"
            ) from None


class _Call:
    """The arguments of one call. Its operands are the tensors and arrays among them, in the parameters' order."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(kwargs) > 1:
            bound = inspect.signature(function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        self._function, self._leaves = function, list[Any]()
        self._structure = flatten((args, kwargs), self._leaves)
        self.operands = [x for x in self._leaves if _is_operand(x)]

    def __call__(self, operands: Sequence[Tensor]) -> Any:
        """Make the call with other operands."""
        remaining = iter(operands)
        args, kwargs = unflatten(self._structure, [next(remaining) if _is_operand(x) else x for x in self._leaves])
        return self._function(*args, **kwargs)

    def key(self) -> Any:
        """What the factors may depend on, apart from the operands."""
        others = [... if _is_operand(x) else float if isinstance(x, float) else repr(x) for x in self._leaves]
        return self._structure, tuple(others)

    def for_tensors(self, strategy: Any) -> Any:
        """`strategy` without the `()` that it may have for each plain number."""
        if not isinstance(strategy, tuple):
            return strategy
        kept, position = list(strategy), 0
        for leaf in self._leaves:
            if _is_operand(leaf):
                position += 1
            elif is_scalar(leaf) and len(kept) > len(self.operands) and kept[position] == ():
                del kept[position]
        return tuple(kept)


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and not is_scalar(leaf)


def _frozen(strategy: Any) -> Any:
    """Nested tuples of ints. What is neither becomes its text, for the error that the first call will raise."""
    if isinstance(strategy, list | tuple) or (isinstance(strategy, np.ndarray) and strategy.ndim):
        return tuple(map(_frozen, strategy))
    return None if strategy is None else int(strategy) if isinstance(strategy, Integral) else str(strategy)
