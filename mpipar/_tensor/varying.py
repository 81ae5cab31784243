"""Stand-ins for the float arguments of a jitted function, so that one plan serves all their values.

Arithmetic among them and other numbers is noted, and the host repeats it before each call. What then meets a tensor is
an input of the plan. Anything else gets the real value, and makes the trace valid for that value alone.
"""

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
import optree

from mpipar._base import dtypes
from mpipar._base.errors import TraceError
from mpipar._ir.context import now
from mpipar._ir.graph import LazyValue, Value
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.tensor import Tensor, read, wrap

_NUMBERS = int, float, complex, np.number, np.ndarray


@np.errstate(all="raise", under="ignore")
def _strictly(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """The result, or None where there is an error or a warning, which the user's code may handle."""
    try:
        return function(*operands)
    except Exception:
        return None


class Formulas:
    """The stand-ins of one trace, and how each is computed from the arguments.

    Args:
        varies: From the name and the value of a float argument, whether it gets a stand-in.

    Attributes:
        arguments: By name, the position and the traced value of each argument that has a stand-in.
        looked_at: The names of those whose values have turned out to matter.
        inputs: For each tensor that stands for an input of the plan, the number of its formula.
    """

    def __init__(self, varies: Callable[[str, float], bool] = lambda name, number: False) -> None:
        self._varies = varies
        self.clear()

    def clear(self) -> None:
        """Start again, for another trace."""
        self.arguments: dict[str, tuple[int, Any]] = {}
        self.looked_at, self.is_open = set[str](), True
        self.inputs: dict[Tensor, int] = {}
        self._steps: list[tuple[Callable[..., Any] | None, Sequence[Any], type]] = []
        self._alive: list[weakref.ref[Varying]] = []

    def shown(self, name: str, position: int, sample: float) -> Any:
        """What the function gets for the number that the guards find at `position`."""
        if not self._varies(name, sample):
            return sample
        self.arguments[name] = position, sample
        return self._add(None, [position], sample, frozenset([name]))

    def derived(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """A stand-in for a function of numbers and stand-ins or, where there can be none, the plain result."""
        varying = [x for x in operands if isinstance(x, Varying)]
        is_noted = all(x._formulas is self and x._is_live for x in varying)
        result = _strictly(function, [*map(sample_of, operands)]) if is_noted else None
        if not isinstance(result, _NUMBERS):
            return function(*map(value_of, operands))
        kept = [slice(x._number) if isinstance(x, Varying) else copy(x) for x in operands]
        return self._add(function, kept, result, frozenset().union(*(x._names for x in varying)))

    def _add(self, function: Any, operands: Sequence[Any], sample: Any, names: frozenset[str]) -> "Varying":
        self._steps.append((function, operands, type(sample)))
        made = (_VaryingArray if isinstance(sample, np.ndarray) else Varying)(self, len(self._steps) - 1, sample, names)
        self._alive.append(weakref.ref(made))
        return made

    def kept_names(self) -> set[str]:
        """The arguments whose stand-ins something still holds, such as a closure that a plan would call."""
        return set[str]().union(*(x._names for reference in self._alive if (x := reference()) is not None))

    def changed(self, found: Sequence[Any]) -> str | None:
        """An argument that was looked at, and has another value in this call."""
        fixed = ((name, *self.arguments[name]) for name in self.looked_at)
        return next((name for name, at, sample in fixed if repr(found[at]) != repr(sample)), None)

    def evaluated(self, found: Sequence[Any]) -> list[Any] | None:
        """The value of each formula in one call, or None if the trace is not valid for that."""
        values: list[Any] = []
        for function, operands, kind in self._steps:
            given = [values[x.stop] if type(x) is slice else x for x in operands]
            values.append(found[given[0]] if function is None else _strictly(function, given))
            if type(values[-1]) is not kind:
                return None
        return None if self.looked_at and self.changed(found) else values


class Varying:
    """A number that differs from call to call. `isinstance` takes it for its sample."""

    __slots__ = "_formulas", "_number", "_sample", "_names", "_original", "__weakref__"

    def __init__(self, formulas: Formulas, number: int, sample: Any, names: frozenset[str]) -> None:
        self._formulas, self._number, self._sample, self._names = formulas, number, sample, names
        self._original = copy(sample)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sample)

    @property
    def _is_live(self) -> bool:
        """Whether its formula still stands for it. An array that was handed out may have been written to."""
        is_written = isinstance(self._sample, np.ndarray) and not np.array_equal(self._sample, self._original, True)
        return self._formulas.is_open and not is_written

    def __getattr__(self, name: str) -> Any:
        is_known = name in ("dtype", "shape", "ndim", "size") or not hasattr(self._sample, name)
        return getattr(self._sample if is_known else value_of(self), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy, (value_of(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(value_of(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Tensor) for x in inputs):
            return NotImplemented
        if method == "__call__" and not kwargs and all(isinstance(x, _NUMBERS) for x in inputs):
            return self._formulas.derived(ufunc, inputs)
        options = {key: tuple(map(value_of, x)) if key == "out" else value_of(x) for key, x in kwargs.items()}
        return getattr(ufunc, method)(*map(value_of, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        return function(*with_values(args), **with_values(kwargs))  # `__array__` would make a Python float a float64


class _VaryingArray(Varying):
    """An array that is computed from such a number."""

    __slots__ = ()


def _arithmetic(function: Callable[..., Any], step: int) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        if all(isinstance(x, _NUMBERS) for x in others):
            return self._formulas.derived(function, [self, *others][::step])
        return NotImplemented if isinstance(others[0], Tensor) else function(*[value_of(self), *others][::step])

    return method


def _looking(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        is_with_tensor = others and isinstance(others[0], Tensor)
        return NotImplemented if is_with_tensor else function(value_of(self), *map(value_of, others))

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    setattr(Varying, f"__{_name}__", _arithmetic(getattr(operator, _name), 1))
    setattr(Varying, f"__r{_name}__", _arithmetic(getattr(operator, _name), -1))
    setattr(_VaryingArray, f"__i{_name}__", _looking(getattr(operator, f"i{_name}")))
for _name in "neg", "pos", "abs":
    setattr(Varying, f"__{_name}__", _arithmetic(getattr(operator, _name), 1))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Varying, f"__{_name}__", _looking(getattr(operator, _name)))
_function: Any
for _function in float, int, complex, bool, hash, repr, str, format, round, divmod, math.trunc:
    setattr(Varying, f"__{_function.__name__}__", _looking(_function))
for _function in len, iter, operator.getitem, operator.setitem:
    setattr(_VaryingArray, f"__{_function.__name__}__", _looking(_function))


def sample_of(x: Any) -> Any:
    """For a stand-in its value in this trace, of which only the type may be used. Anything else is itself."""
    return x._sample if isinstance(x, Varying) else x


def value_of(x: Any) -> Any:
    """The same for any use, on which the trace then depends."""
    if isinstance(x, Varying):
        x._formulas.looked_at |= x._names
    return sample_of(x)


def with_values(tree: Any) -> Any:
    """`value_of` each leaf of tuples, lists and dicts. What holds no stand-in is not copied."""
    leaves, structure = optree.tree_flatten(tree)
    return structure.unflatten(map(value_of, leaves)) if any(isinstance(x, Varying) for x in leaves) else tree


def input_for(x: Varying, dtype: np.dtype) -> Value | None:
    """The input of the plan that holds `x` in `dtype`, if there can be one."""
    is_in_macro = now.transcript is None and not now.engine.ignores_layouts  # which may run again after the trace
    if not x._is_live or is_in_macro or dtype not in dtypes.INEXACT:
        return None
    dtypes.check_cast(np.asarray(x._sample).dtype, dtype)
    shape, inputs = np.shape(x._sample), x._formulas.inputs
    holder = next((held for held, number in inputs.items() if number == x._number and held.dtype == dtype), None)
    if holder is None:
        holder = wrap(LazyValue(TensorType(shape, dtype, replicated(now.engine.grid, len(shape))), without_data))
        inputs[holder] = x._number
    return read(holder)


def without_data(type: TensorType) -> Value:
    """The initializer of a tensor that stands for an argument."""
    raise TraceError(f"the {type} argument of a jitted function has no data outside it; return what you need")
