"""Mixed precision: products take half-precision operands, and everything else keeps its dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._tensor.operands import Operand, common_dtype, converted
from mpipar._tensor.tensor import wrap


@contextmanager
def autocast(dtype: Any = dtypes.bfloat16, enabled: bool = True) -> Iterator[None]:
    """Inside the block, products, convolutions and attention round their float32 operands to `dtype`.

    They add up in float32, and give a result of `dtype`. Weights and their gradients stay float32, and norms and losses
    give float32. Operands of float64 are left alone. It also works as a decorator.

    Args:
        dtype: `mp.bfloat16` or `mp.float16`.
        enabled: With False, autocast is off inside the block, whatever the blocks around it say.
    """
    dtype = dtypes.as_dtype(dtype)
    if dtype not in dtypes.HALVES:
        raise DTypeError(f"autocast takes mp.bfloat16 or mp.float16, not {dtype}; to turn it off, pass enabled=False")
    with setting(autocast=dtype if enabled else None):
        yield


def lowered(*operands: Operand) -> tuple[Any, ...]:
    """The operands of a product in the dtype of `autocast`, if that is on and they promote to float32 or less."""
    if now.autocast is None:
        return operands
    items, dtype = common_dtype(operands)
    is_lowered = dtype in dtypes.FLOATS and dtype != dtypes.float64
    return tuple((wrap(converted(x, now.autocast) if is_lowered else x) if isinstance(x, Value) else x) for x in items)
