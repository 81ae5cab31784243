"""MindSpore's operators are objects: made with attributes, given a strategy, and then called."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

import mpipar as mp
from mpipar.compat._foreign import refuse, retyped
from mpipar.compat.mindspore._settings import device_num, is_parallel
from mpipar.compat.mindspore._tensor import Parameter, Tensor

SomePrimitive = TypeVar("SomePrimitive", bound="Primitive")


class Primitive:
    """An operator. The keyword-only parameters of its `compute` are its attributes, and the others its inputs."""

    compute: ClassVar[Callable[..., Any]]
    factors: ClassVar[str | None] = None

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
        self._function = partial(self.compute, **dict(zip(names, args)), **kwargs)
        self.attrs: dict[str, Any] = {}
        self._operators: dict[int | None, Callable[..., Any]] = {}

    def shard(self: SomePrimitive, in_strategy: Any = None, out_strategy: Any = None) -> SomePrimitive:
        """Set the strategy, which counts in the semi-automatic and automatic parallel modes."""
        return self.add_prim_attr("in_strategy", in_strategy).add_prim_attr("out_strategy", out_strategy)

    def add_prim_attr(self: SomePrimitive, name: str, value: Any) -> SomePrimitive:
        """Set `fix_precision`, `in_strategy` or `out_strategy`. Others are kept in `attrs`, and change nothing."""
        self.attrs[name] = value
        self._operators.clear()
        return self

    def __call__(self, *inputs: Any) -> Any:
        """Apply the operator."""
        if not self.attrs:
            return retyped(Tensor, self._function(*inputs))
        ranks = self._ranks()
        if ranks not in self._operators:
            strategies = [self.attrs.get(name) if ranks else None for name in ("in_strategy", "out_strategy")]
            self._operators[ranks] = self._sharded(*strategies)
        result = self._operators[ranks](*inputs)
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
        return self._operator(self._function).shard(strategy, out_strategy)

    def _note_cuts(self, inputs: tuple[Any, ...]) -> None:
        """Tell parameters how they are cut, for `gradients_mean`."""
        operands = [x for item in inputs for x in (item if isinstance(item, tuple | list) else [item])]
        shaped = [x for x in operands if getattr(x, "shape", ())]
        for x, cuts in zip(shaped, [cuts for cuts in self.attrs["in_strategy"] if len(cuts)]):
            for source in x, getattr(x, "_cast_from", None):
                if isinstance(source, Parameter):
                    source._blocks = math.prod(cuts)

    def __repr__(self) -> str:
        return f"Prim[{self.name}]"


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
