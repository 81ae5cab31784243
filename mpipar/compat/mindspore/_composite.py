"""What `ops.composite` has beside gradients: maps over tuples, dispatch by type, and clipping."""

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, retyped
from mpipar.compat.mindspore._tensor import Tensor

_TYPES: dict[str, Any] = {
    "Bool": bool,
    "Function": Callable,
    "List": list,
    "None": type(None),
    "Number": Number,
    "String": str,
    "Tensor": mp.Tensor,
    "Tuple": tuple,
    "RowTensor": (),  # gradients are never sparse
}


class MultitypeFuncGraph:
    """A function that is chosen by the types of its arguments."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._overloads: list[tuple[list[Any], Callable[..., Any]]] = []

    def register(self, *type_names: str) -> Callable[..., Any]:
        """A decorator for the function that takes these types."""
        types = [_TYPES[name] if name in _TYPES else refuse(f"the type {name!r}") for name in type_names]

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            self._overloads.append((types, function))
            return function

        return decorate

    def __call__(self, *args: Any) -> Any:
        """Call the first function that takes these arguments."""
        for types, function in self._overloads:
            if len(types) == len(args) and all(map(isinstance, args, types)):
                return function(*args)
        raise mp.DTypeError(f"{self.name} has no function registered for {[type(x).__name__ for x in args]}")


class Map:
    """Applies a function, which is given here or as the first argument, to the members of sequences."""

    def __init__(self, ops: Callable[..., Any] | None = None) -> None:
        self._function = ops

    def __call__(self, *args: Any) -> Any:
        """The results, as a tuple."""
        function, *sequences = args if self._function is None else (self._function, *args)
        return self._mapped(function, *sequences)

    def _mapped(self, function: Callable[..., Any], *sequences: Any) -> Any:
        return tuple(function(*members) for members in zip(*sequences, strict=True))


class HyperMap(Map):
    """`Map` through nested sequences."""

    def _mapped(self, function: Callable[..., Any], *sequences: Any) -> Any:
        if not isinstance(sequences[0], tuple | list):
            return function(*sequences)
        return tuple(self._mapped(function, *members) for members in zip(*sequences, strict=True))


def clip_by_value(x: Any, clip_value_min: Any = None, clip_value_max: Any = None) -> Tensor:
    """`x` held within the bounds."""
    return retyped(Tensor, mp.clip(x, clip_value_min, clip_value_max))


def clip_by_global_norm(x: Sequence[mp.Tensor], clip_norm: float = 1.0) -> tuple[Tensor, ...]:
    """The tensors, scaled down together so that their joint L2 norm is at most `clip_norm`."""
    squares = sum(mp.sum(mp.square(t.astype(mp.float64 if t.dtype == mp.float64 else mp.float32))) for t in x)
    scale = clip_norm / mp.maximum(mp.sqrt(squares), clip_norm)
    return retyped(Tensor, tuple((t * scale).astype(t.dtype) for t in x))
