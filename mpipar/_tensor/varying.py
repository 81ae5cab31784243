"""Stand-ins for the float arguments of a jitted function, so that one plan serves all their values.

Arithmetic among them and other numbers is noted, and the host repeats it before each call. What then meets a tensor is
an input of the plan. Anything that would look at a value ends the trace, and the argument is a constant again.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import TraceError
from mpipar._ir.context import now
from mpipar._ir.graph import LazyValue, Value
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.tensor import Tensor, read, wrap

_NUMBERS = int, float, complex, np.number, np.ndarray


class ValueNeeded(BaseException):
    """Ends a trace that has looked at a stand-in. The user's `except Exception` must not catch it."""


class Formulas:
    """The stand-ins of one trace, and how each is computed from the arguments.

    Attributes:
        inputs: For each tensor that stands for an input of the plan, the number of its formula.
        names: Those of the arguments that have stand-ins.
        pinned: Those of the arguments whose values have turned out to matter.
    """

    def __init__(self, pinned: set[str]) -> None:
        self.inputs: dict[Tensor, int] = {}
        self.names, self.pinned, self.is_open = set[str](), pinned, True
        self._steps: list[tuple[Callable[..., Any] | None, Sequence[Any], type]] = []
        self._alive: list[weakref.ref[Varying]] = []

    def argument(self, name: str, position: int, sample: float) -> "Varying":
        """A stand-in for the number that the guards find at `position`."""
        self.names.add(name)
        return self._add(None, [position], sample, frozenset([name]))

    def derived(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """A stand-in for a function of numbers and stand-ins."""
        result, varying = function(*map(sample_of, operands)), [x for x in operands if type(x) is Varying]
        if not self.is_open:
            return result
        if not isinstance(result, _NUMBERS) or any(x._formulas is not self for x in varying):
            self.refuse(*varying)
        kept = [slice(x._number) if type(x) is Varying else x.copy() if type(x) is np.ndarray else x for x in operands]
        return self._add(function, kept, result, frozenset().union(*(x._names for x in varying)))

    def _add(self, function: Any, operands: Sequence[Any], sample: Any, names: frozenset[str]) -> "Varying":
        self._steps.append((function, operands, type(sample)))
        made = Varying(self, len(self._steps) - 1, sample, names)
        self._alive.append(weakref.ref(made))
        return made

    def refuse(self, *looked_at: "Varying") -> NoReturn:
        """End the trace."""
        self.pinned.update(*(x._names for x in looked_at))
        raise ValueNeeded

    def kept_names(self) -> set[str]:
        """The arguments whose stand-ins something still holds, such as a closure that a plan would call."""
        return set[str]().union(*(x._names for reference in self._alive if (x := reference()) is not None))

    def evaluated(self, found: Sequence[Any]) -> list[Any] | None:
        """The value of each formula in one call, or None if one has another type than it was traced with."""
        values: list[Any] = []
        for function, operands, kind in self._steps:
            given = [values[x.stop] if type(x) is slice else x for x in operands]
            values.append(found[given[0]] if function is None else function(*given))
            if type(values[-1]) is not kind:
                return None
        return values


class Varying:
    """A number, or an array computed from one, that differs from call to call. `isinstance` takes it for its sample."""

    __slots__ = "_formulas", "_number", "_sample", "_names", "__weakref__"

    def __init__(self, formulas: Formulas, number: int, sample: Any, names: frozenset[str]) -> None:
        self._formulas, self._number, self._sample, self._names = formulas, number, sample, names

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sample)

    def _looked_at(self) -> Any:
        return self._formulas.refuse(self) if self._formulas.is_open else self._sample

    def __getattr__(self, name: str) -> Any:
        is_known = name in ("dtype", "shape", "ndim", "size") or not hasattr(self._sample, name)
        return getattr(self._sample if is_known else self._looked_at(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._looked_at(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Tensor) for x in inputs):
            return NotImplemented
        if method == "__call__" and not kwargs and all(isinstance(x, _NUMBERS) for x in inputs):
            return self._formulas.derived(ufunc, inputs)
        return getattr(ufunc, method)(*(x._looked_at() if type(x) is Varying else x for x in inputs), **kwargs)


def _arithmetic(function: Callable[..., Any], step: int) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        if all(isinstance(x, _NUMBERS) for x in others):
            return self._formulas.derived(function, [self, *others][::step])
        return NotImplemented if isinstance(others[0], Tensor) else function(*[self._looked_at(), *others][::step])

    return method


def _looking(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        return NotImplemented if others and isinstance(others[0], Tensor) else function(self._looked_at(), *others)

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs":
    setattr(Varying, f"__{_name}__", _arithmetic(getattr(operator, _name), 1))
    setattr(Varying, f"__r{_name}__", _arithmetic(getattr(operator, _name), -1))
for _name in "eq", "ne", "lt", "le", "gt", "ge", "getitem":
    setattr(Varying, f"__{_name}__", _looking(getattr(operator, _name)))
for _function in float, int, complex, bool, hash, repr, str, format, round, divmod:
    setattr(Varying, f"__{_function.__name__}__", _looking(_function))


def sample_of(x: Any) -> Any:
    """For a stand-in its value in this trace, of which only the type may be used. Anything else is itself."""
    return x._sample if type(x) is Varying else x


def input_for(x: Varying, dtype: np.dtype) -> Value | None:
    """The input of the plan that holds `x` in `dtype`, or None once its trace has ended."""
    is_in_macro = now.transcript is None and not now.engine.ignores_layouts  # which may run again after the trace
    if not x._formulas.is_open or is_in_macro or dtype not in dtypes.INEXACT:
        x._looked_at()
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
