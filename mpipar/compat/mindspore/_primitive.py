"""MindSpore's operators are objects: made with attributes, given a strategy, and then called."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, TypeVar

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import refuse, retyped
from mpipar.compat.mindspore._settings import device_num, is_parallel
from mpipar.compat.mindspore._tensor import Parameter, Tensor, as_used

SomePrimitive = TypeVar("SomePrimitive", bound="Primitive")


class StrategyError(mp.ShardingError, RuntimeError):
    """A strategy is not valid. MindSpore programs catch that as a RuntimeError."""


class StrategyTypeError(StrategyError, TypeError):
    """A strategy is not made of whole numbers."""


class AttributeValueError(mp.ArgumentError, RuntimeError):
    """An operator's attribute is not valid, which MindSpore reports when it compiles."""


class Primitive:
    """An operator. The keyword-only parameters of its `compute` are its attributes, and the others its inputs."""

    compute: ClassVar[Callable[..., Any]]
    factors: ClassVar[str | None] = None
    _written: ClassVar[tuple[int, ...]] = ()
    """The positions of the inputs that it writes to, which `to_float` does not convert."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.name = type(self).__name__
        if not hasattr(self, "compute"):
            refuse(f"the primitive {args[0] if args else self.name}")
        parameters = inspect.signature(self.compute).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        if len(args) > len(names):
            refuse(f"{self.name} with {len(args)} attributes, only {names}")
        for name in kwargs.keys() - set(names[len(args) :]):
            refuse(f"{self.name}({name}=)")
        self._attribute_names = names
        self._function = partial(self.compute, **dict(zip(names, args)), **kwargs)
        self.attrs: dict[str, Any] = {}
        self._operators: dict[int | None, Callable[..., Any]] = {}

    def shard(self: SomePrimitive, in_strategy: Any = None, out_strategy: Any = None) -> SomePrimitive:
        """Set the strategy, which counts in the semi-automatic and automatic parallel modes."""
        if in_strategy is None and out_strategy is not None:
            raise StrategyError(f"{self.name} has an out_strategy, so it needs an in_strategy too")
        for strategy in in_strategy, out_strategy:
            if strategy is not None and not _is_strategy(strategy):
                raise StrategyTypeError(f"a strategy has a tuple of whole numbers for each tensor, unlike {strategy}")
        return self.add_prim_attr("in_strategy", in_strategy).add_prim_attr("out_strategy", out_strategy)

    def add_prim_attr(self: SomePrimitive, name: str, value: Any) -> SomePrimitive:
        """Set one of its attributes, `fix_precision`, `recompute` or a strategy. Others are only kept in `attrs`."""
        if name in self._attribute_names:
            self._function = partial(self._function, **{name: value})
        self.attrs[name] = value
        self._operators.clear()
        return self

    def recompute(self: SomePrimitive, mode: bool = True) -> SomePrimitive:
        """Compute what its gradient needs again in the backward pass."""
        return self.add_prim_attr("recompute", mode)

    def set_device(self: SomePrimitive, device_target: str) -> SomePrimitive:
        """Changes nothing: everything runs on the CPU."""
        return self.add_prim_attr("primitive_target", device_target)

    def __call__(self, *inputs: Any) -> Any:
        """Apply the operator."""
        inputs = tuple(x if index in self._written else as_used(x) for index, x in enumerate(inputs))
        if not self.attrs:
            return retyped(Tensor, self._function(*inputs))
        ranks = self._ranks()
        try:
            if ranks not in self._operators:
                strategies = [self.attrs.get(name) if ranks else None for name in ("in_strategy", "out_strategy")]
                self._operators[ranks] = self._sharded(*strategies)
            operator = self._operators[ranks]
            result = (mp.recompute(operator) if self.attrs.get("recompute") else operator)(*inputs)
        except mp.ShardingError as error:
            raise StrategyError(*error.args) from None
        if ranks:
            self._note_cuts(inputs)
        return retyped(Tensor, result)

    def _ranks(self) -> int | None:
        """The ranks that its strategy is for, or None if it has none that counts."""
        if not is_parallel() or all(self.attrs.get(name) is None for name in ("in_strategy", "out_strategy")):
            return None
        if device_num() != mp.world_size():
            raise mp.ShardingError(
                f"{self.name} has a strategy for device_num={device_num()}, but there are {mp.world_size()} ranks; "
                f"run under `mpirun -n {device_num()}`, or only plan with _cell_graph_executor.compile"
            )
        return device_num()

    def _operator(self, function: Callable[..., Any]) -> mp.Operator:
        operator = mp.Operator(function, self.factors)
        operator.__name__ = self.name
        return operator.precision(self.attrs.get("fix_precision"))

    def _sharded(self, strategy: Any, out_strategy: Any) -> Callable[..., Any]:
        operator = self._operator(self._function)

        def call(*inputs: Any) -> Any:
            return operator.shard(None if strategy is None else self._completed(strategy, inputs), out_strategy)(
                *inputs
            )

        return call

    def _completed(self, strategy: Any, inputs: tuple[Any, ...]) -> Any:
        """The strategy with an entry for each tensor. MindSpore's may leave out scalars."""
        tensors, given = _tensors(inputs), [cuts for cuts in strategy if len(cuts)]
        if len(given) != sum(x.ndim > 0 for x in tensors):
            return strategy
        return [given.pop(0) if x.ndim else () for x in tensors]

    def _note_cuts(self, inputs: tuple[Any, ...]) -> None:
        """Tell parameters how they are cut, for `gradients_mean`."""
        shaped = [x for x in _tensors(inputs) if x.ndim]
        for x, cuts in zip(shaped, [cuts for cuts in self.attrs["in_strategy"] if len(cuts)]):
            for source in x, getattr(x, "_cast_from", None):
                if isinstance(source, Parameter):
                    source._blocks = math.prod(cuts)

    def __repr__(self) -> str:
        return f"Prim[{self.name}]"


def _is_strategy(strategy: Any) -> bool:
    sequence = tuple | list | np.ndarray
    return isinstance(strategy, sequence) and all(
        isinstance(cuts, sequence) and all(isinstance(cut, Integral) for cut in cuts) for cuts in strategy
    )


def _tensors(inputs: tuple[Any, ...]) -> list[Any]:
    members = [x for item in inputs for x in (item if isinstance(item, tuple | list) else [item])]
    return [x for x in members if isinstance(x, mp.Tensor | np.ndarray)]


PRIMITIVES: dict[str, type[Primitive]] = {}


def register(kind: type[Primitive]) -> type[Primitive]:
    """Put a class in `ops`."""
    PRIMITIVES[kind.__name__] = kind
    return kind


def primitive(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Put a class in `ops` that computes `function`, by default under that function's name."""
    members = {"compute": staticmethod(function), "__doc__": function.__doc__}
    register(type(name or function.__name__, (Primitive,), members))
    return function


def primitives(table: dict[str, Callable[..., Any]]) -> None:
    """`primitive` for each entry, whose key may have several names. An `mp.Operator` has no attributes."""
    for names, function in table.items():
        for name in names.split():
            primitive(without_attributes(function) if isinstance(function, mp.Operator) else function, name)


def without_attributes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, of which all parameters are inputs."""
    return lambda *inputs: function(*inputs)
