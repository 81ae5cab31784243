"""Tensor and Parameter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import mean, over_all_if_empty
from mpipar.compat._foreign import FLOATS, keep_class, refuse, require, returning, retyped
from mpipar.compat.mindspore._initializers import first_value

UNNAMED = "Parameter"


class Tensor(mp.Tensor):
    """`mp.Tensor` with MindSpore's names."""

    _cast_from: "Tensor | None" = None

    def __init__(self, input_data: Any = None, dtype: Any = None, shape: Any = None, init: Any = None) -> None:
        if input_data is None and init is None:
            refuse("a Tensor that has only a shape, as dynamic shapes need")
        super().__init__(input_data if init is None else initializer(init, shape, dtype or mp.float32), dtype)

    def asnumpy(self) -> np.ndarray:
        """The global value."""
        return self.numpy()

    def item(self, *index: Any) -> Any:
        """The only element, the one at a flat index, or the one at an index for each dim, as a Python number."""
        if not index:
            return super().item()
        place = index[0] if len(index) == 1 else index
        if isinstance(place, tuple) and len(place) != self.ndim:
            raise mp.IndexingError(f"item needs one index, or one for each dim of {self.shape}, not {place}")
        return (self[place] if isinstance(place, tuple) else self.ravel()[place]).item()

    def mean(self, axis: Any = None, keep_dims: bool = False) -> "Tensor":
        """The mean, of all elements if `axis` is None or `()`."""
        return retyped(Tensor, mean(self, axis, keep_dims))

    def view(self, *shape: Any) -> mp.Tensor:
        """`reshape`."""
        return self.reshape(*shape)

    def expand_dims(self, axis: int) -> "Tensor":
        """With a new dim of size 1."""
        return retyped(Tensor, mp.expand_dims(self, axis))


for _name in ("sum", "prod", "max", "min", "var", "std", "all", "any", "squeeze"):
    setattr(Tensor, _name, returning(Tensor, over_all_if_empty(getattr(mp, _name))))
keep_class(Tensor, "mindspore.Tensor")


class Parameter(Tensor, mp.nn.Parameter):
    """A Tensor that a Cell trains."""

    _blocks = 1
    """How many blocks the strategy of the last operator that used it cuts it into."""
    _is_sparse = False
    """Whether an operator that has sparse gradients looks it up."""
    _listed_as = ""
    """Its name when a Cell got it in a tuple or a list."""
    _precision: Any = None
    """The dtype that `to_float` gave the cell which is running."""

    def __init__(
        self,
        default_input: Any,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        parallel_optimizer: bool = True,
    ) -> None:
        require("layerwise_parallel", layerwise_parallel, False)
        value = default_input if isinstance(default_input, mp.Tensor) else mp.tensor(default_input)
        mp.nn.Parameter.__init__(self, value, requires_grad and value.dtype.kind not in "biu")
        self.name, self.parallel_optimizer = name or UNNAMED, parallel_optimizer

    @property
    def data(self) -> "Parameter":
        """The parameter itself."""
        return self

    def set_data(self, data: Any) -> "Parameter":
        """Write a new value."""
        mp.assign(self, data)
        return self

    def clone(self, init: Any = "same") -> "Parameter":
        """Another parameter like this one, with its value or with a first value."""
        value = self if isinstance(init, str) and init == "same" else initializer(init, self.shape, self.dtype)
        return Parameter(value, self.name, self.requires_grad, False, self.parallel_optimizer)


class ParameterTuple(tuple[Parameter, ...]):
    """The weights that a gradient is taken for."""

    def clone(self, prefix: str, init: Any = "same") -> "ParameterTuple":
        """A clone of each, named `prefix.name`."""
        clones = ParameterTuple(parameter.clone(init) for parameter in self)
        for clone in clones:
            clone.name = f"{prefix}.{clone.name}"
        return clones


def initializer(init: Any, shape: Any = None, dtype: Any = mp.float32) -> Tensor:
    """A first value: a number, a tensor, an initializer, or one named `zeros`, `ones`, `normal`, `he_uniform`, ..."""
    return retyped(Tensor, first_value(init, shape, dtype))


def on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for a transform that calls it with plain `mp.Tensor`s."""
    return lambda *args, **kwargs: function(*retyped(Tensor, args), **kwargs)


def converted(x: Any, dtype: Any) -> Any:
    """`x`, or each member of it, in `dtype` if it is a tensor of other floats."""
    if type(x) in (tuple, list):
        return type(x)(converted(member, dtype) for member in x)
    if dtype is None or not isinstance(x, mp.Tensor) or x.dtype not in FLOATS or x.dtype == dtype:
        return x
    result = retyped(Tensor, mp.astype(x, dtype))
    result._cast_from = x if isinstance(x, Parameter) else None
    return result


def as_used(x: Any) -> Any:
    """A Parameter in the precision of the cell that is running, and anything else as it is."""
    return converted(x, Parameter._precision) if isinstance(x, Parameter) else x


@contextmanager
def parameters_in(dtype: Any) -> Iterator[None]:
    """In this block, operators get parameters in `dtype`."""
    outer, Parameter._precision = Parameter._precision, dtype
    try:
        yield
    finally:
        Parameter._precision = outer


def _on_used(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: method(as_used(self), as_used(other))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    for _special in f"__{_name}__", f"__r{_name}__":
        setattr(Tensor, _special, _on_used(getattr(Tensor, _special)))
