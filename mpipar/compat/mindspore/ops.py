"""`mindspore.ops`, with what `ops.operations`, `ops.composite` and `ops.functional` hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, returning
from mpipar.compat.mindspore import (  # noqa: F401  # they fill PRIMITIVES
    _bessel,
    _elementwise,
    _image_operators,
    _indexing,
    _network_operators,
    _operators,
)
from mpipar.compat.mindspore._composite import HyperMap, Map, MultitypeFuncGraph, clip_by_global_norm, clip_by_value
from mpipar.compat.mindspore._gradients import GradOperation, grad, value_and_grad
from mpipar.compat.mindspore._primitive import PRIMITIVES, Primitive
from mpipar.compat.mindspore._submodules import Importable
from mpipar.compat.mindspore._tensor import Tensor

_SAME_NAME = (
    "abs add cos equal exp expand_dims floor greater less log log_softmax matmul maximum minimum ones "
    "ones_like relu reshape rsqrt sigmoid silu sin softmax sqrt square stack tanh tile transpose where zeros "
    "zeros_like"
)
_COLLECTIVES = "AllGather", "AllReduce", "AlltoAll", "Broadcast", "ReduceScatter"
_OF_PRIMITIVE = {
    "assign": "Assign",
    "assign_add": "AssignAdd",
    "assign_sub": "AssignSub",
    "cast": "Cast",
    "depend": "Depend",
    "div": "Div",
    "dtype": "DType",
    "fill": "Fill",
    "gather": "Gather",
    "gather_nd": "GatherNd",
    "identity": "Identity",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "reduce_max": "ReduceMax",
    "reduce_mean": "ReduceMean",
    "reduce_min": "ReduceMin",
    "reduce_sum": "ReduceSum",
    "rank": "Rank",
    "scalar_to_array": "ScalarToArray",
    "scalar_to_tensor": "ScalarToTensor",
    "select": "Select",
    "shape": "Shape",
    "stop_gradient": "StopGradient",
    "sub": "Sub",
    "tensor_add": "Add",
    "tensor_mul": "Mul",
    "tuple_to_array": "TupleToArray",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: returning(Tensor, getattr(mp, name)) for name in _SAME_NAME.split()},
    **{name: PRIMITIVES[kind]() for name, kind in _OF_PRIMITIVE.items()},
    "broadcast_to": returning(Tensor, _operators.broadcast_to),
    "concat": returning(Tensor, mp.concatenate),
    "gelu": returning(Tensor, lambda x, approximate="none": mp.gelu(x, approximate)),
    "make_range": lambda *bounds: tuple(range(*bounds)),
    "mean": Tensor.mean,
    "partial": partial,
    "squeeze": Tensor.squeeze,
    "tuple_len": len,
}

__all__ = ["GradOperation", "HyperMap", "Map", "MultitypeFuncGraph", "Primitive", "clip_by_global_norm"]
__all__ += ["add_flags", "clip_by_value", "constexpr", "grad", "value_and_grad", *PRIMITIVES, *_FUNCTIONS]


def constexpr(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`. All Python runs while a graph is traced."""
    return fn


def add_flags(fn: Callable[..., Any] | None = None, **flags: bool) -> Any:
    """A decorator that changes nothing: its flags steer MindSpore's compiler."""
    return fn or constexpr


def __getattr__(name: str) -> Any:
    if name in _COLLECTIVES:
        return Importable(f"mindspore.ops.{name}, only strategies, since mpipar places the collectives itself")
    return PRIMITIVES.get(name) or _FUNCTIONS.get(name) or refuse(f"mindspore.ops.{name}")


def __dir__() -> list[str]:
    return __all__
