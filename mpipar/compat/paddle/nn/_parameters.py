"""ParamAttr, and the making and naming of parameters."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import mpipar as mp
from mpipar.compat.paddle._settings import or_default
from mpipar.compat.paddle._shapes import sizes
from mpipar.compat.paddle._tensor import Parameter
from mpipar.compat.paddle.nn.initializer import Constant, XavierUniform

_uses: Counter[str] = Counter()


def unique_name(stem: str) -> str:
    """`stem_0`, then `stem_1`, and so on."""
    _uses[stem] += 1
    return f"{stem}_{_uses[stem] - 1}"


@dataclass
class ParamAttr:
    """How a parameter is made and trained.

    Args:
        name: What `apply_decay_param_fun` gets.
        initializer: Writes its first value.
        learning_rate: Multiplies the optimizer's.
        regularizer: Replaces the optimizer's.
        trainable: The opposite of `stop_gradient`.
        do_model_average: Unused.
        need_clip: Whether the optimizer's `grad_clip` counts and clips its gradient.
    """

    name: str | None = None
    initializer: Any = None
    learning_rate: float = 1.0
    regularizer: Any = None
    trainable: bool = True
    do_model_average: bool = True
    need_clip: bool = True


def _as_attr(attr: Any) -> ParamAttr:
    if attr is None or attr is True or isinstance(attr, str):
        return ParamAttr(attr if isinstance(attr, str) else None)
    if not (callable(attr) or isinstance(attr, ParamAttr)):
        raise mp.DTypeError(f"a parameter's attr is a ParamAttr, a name, an initializer, None or False, not {attr!r}")
    return ParamAttr(initializer=attr) if callable(attr) else attr


def create_parameter(
    shape: Any,
    dtype: Any,
    name: str | None = None,
    attr: Any = None,
    is_bias: bool = False,
    default_initializer: Any = None,
) -> Any:
    """A Parameter, or None if `attr` is False. By default a bias is zeros, and anything else `XavierUniform`."""
    if attr is False:
        return None
    attr, parameter = _as_attr(attr), Parameter(mp.zeros(sizes(shape), or_default(dtype)), False)
    (attr.initializer or default_initializer or (Constant() if is_bias else XavierUniform()))(parameter)
    parameter.name = attr.name or name or unique_name("create_parameter") + (".b_0" if is_bias else ".w_0")
    parameter.optimize_attr, parameter.regularizer = {"learning_rate": attr.learning_rate}, attr.regularizer
    parameter.trainable, parameter.need_clip = attr.trainable, attr.need_clip
    return parameter
