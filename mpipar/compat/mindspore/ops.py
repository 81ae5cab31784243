"""`mindspore.ops`, with what `ops.operations`, `ops.composite` and `ops.functional` hold."""

from collections.abc import Callable
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, returning
from mpipar.compat.mindspore import _network_operators, _operators  # noqa: F401  # they fill PRIMITIVES
from mpipar.compat.mindspore._gradients import GradOperation, grad, value_and_grad
from mpipar.compat.mindspore._primitive import PRIMITIVES, Primitive
from mpipar.compat.mindspore._tensor import Tensor

_SAME_NAME = (
    "abs add broadcast_to cos equal exp expand_dims floor greater less log log_softmax matmul maximum minimum ones "
    "ones_like relu reshape rsqrt sigmoid sin softmax sqrt square stack tanh tile transpose where zeros "
    "zeros_like"
)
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
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "reduce_max": "ReduceMax",
    "reduce_mean": "ReduceMean",
    "reduce_min": "ReduceMin",
    "reduce_sum": "ReduceSum",
    "select": "Select",
    "shape": "Shape",
    "stop_gradient": "StopGradient",
    "sub": "Sub",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: returning(Tensor, getattr(mp, name)) for name in _SAME_NAME.split()},
    **{name: PRIMITIVES[kind]() for name, kind in _OF_PRIMITIVE.items()},
    "concat": returning(Tensor, mp.concatenate),
    "gelu": returning(Tensor, lambda x, approximate="none": mp.gelu(x, approximate)),
    "mean": Tensor.mean,
    "squeeze": Tensor.squeeze,
}

__all__ = ["GradOperation", "Primitive", "grad", "value_and_grad"]
__all__ += [*PRIMITIVES, *_FUNCTIONS]


def __getattr__(name: str) -> Any:
    return PRIMITIVES.get(name) or _FUNCTIONS.get(name) or refuse(f"mindspore.ops.{name}")


def __dir__() -> list[str]:
    return __all__
