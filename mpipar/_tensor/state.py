"""Writing to tensors: the only things that change are a tensor's value and its gradient."""

from collections.abc import Callable, Sequence

import numpy as np

from mpipar._base.errors import DTypeError, GradientError, ShapeError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import LazyValue, Role, Value, initializer_of, next_serial
from mpipar._partition.calls import move
from mpipar._partition.layouts import laid_out_as_gradient, laid_out_as_state, laid_out_like, state_layout
from mpipar._partition.tape import detached
from mpipar._primitives.movement import broadcast
from mpipar._sharding.layout import Layout, TensorType
from mpipar._tensor.operands import Operand, as_value, converted
from mpipar._tensor.registry import METHODS
from mpipar._tensor.tensor import Tensor, as_leaf, peek, read, wrap


def assign(variable: Tensor, value: Operand) -> Tensor:
    """Write `value` to `variable`, which keeps its shape, dtype and layout, and return `variable`.

    Writes happen in program order, under `jit` too. Earlier results and arrays handed out do not change, and no
    gradient flows through the write.
    """
    assign_all([variable], [value], "assign")
    return variable


def assign_all(variables: Sequence[Tensor], values: Sequence[Operand], why: str) -> None:
    """Several writes, whose reshards may travel together."""
    for variable in variables:
        if not isinstance(variable, Tensor):
            raise DTypeError(f"only a Tensor can be assigned to, not {type(variable).__name__}")
        if variable._value.tracked and variable._value.owner is None:
            raise GradientError("assigning to a computed tensor would cut its gradient; assign to a leaf, or .detach()")
        now.engine.assigning(variable)
    with setting(taping=False, stage=None):
        shaped = [_shaped(value, variable) for variable, value in zip(variables, values)]
        with setting(bucket=next_serial()):
            moved = [laid_out_like(value, peek(variable), why, True) for variable, value in zip(variables, shaped)]
    for variable, value in zip(variables, moved):
        replace(variable, value)
        if variable._grad_of is not None:
            variable._grad_of.grad = variable


def _shaped(operand: Operand, variable: Tensor) -> Value:
    type = variable._value.type
    value = as_value(operand, type.dtype)
    if value.shape == type.shape:
        return value
    try:
        np.broadcast_to(np.broadcast_to(0, value.shape), type.shape)
    except ValueError:
        raise ShapeError(f"cannot write a value of shape {value.shape} to a tensor of shape {type.shape}") from None
    return broadcast(value, shape=type.shape, hint=peek(variable))


def replace(variable: Tensor, value: Value) -> None:
    """Give a tensor a new value, which is a leaf if its last one was."""
    old = variable._value
    with setting(recomputing=None):  # state must not keep the computation that it came from alive
        variable._value = as_leaf(wrap(value), old.tracked, old.role)
    variable._value.owner = old.owner


def relayout(variable: Tensor, layout: Layout) -> None:
    """Change a tensor's layout in place. One that is still lazy stays so."""
    _relayout(variable, layout, lambda value: move(value, layout, "a new layout"))


def relayout_state(state: Tensor, leaf: Tensor) -> None:
    """Make an optimizer's `state` follow the layout of `leaf`, also when a trace is partitioned again."""
    layout = state_layout(state.shape, leaf._value.type, leaf._shard_over)
    _relayout(state, layout, lambda value: laid_out_as_state(value, peek(leaf), leaf._shard_over))


def _relayout(variable: Tensor, layout: Layout, moved: Callable[[Value], Value]) -> None:
    old = variable._value
    if old.type.layout is layout:
        return
    if (initializer := initializer_of(old)) and not now.engine.root.records:
        replace(variable, LazyValue(old.type.laid_out(layout), initializer))
    else:
        with setting(taping=False):
            replace(variable, moved(read(variable)))
    if variable._grad is not None:
        variable.grad = variable.grad


def change_dtype(variable: Tensor, dtype: np.dtype) -> None:
    """Convert a tensor and its gradient in place. One that is still lazy stays so, and gets the same numbers."""
    old = variable._value.type
    if old.dtype == dtype:
        return
    if (initializer := initializer_of(variable._value)) and not now.engine.root.records:

        def rounded(type: TensorType) -> Value:
            value = converted(initializer(TensorType(old.shape, old.dtype, type.layout)), dtype)
            return move(value, type.layout, "a new tensor")

        replace(variable, LazyValue(TensorType(old.shape, dtype, old.layout), rounded))
    else:
        with setting(taping=False, stage=None):
            replace(variable, converted(read(variable), dtype))
    if variable._grad is not None:
        variable.grad = variable.grad


def set_grad(leaf: Tensor, gradient: Operand) -> None:
    """Replace a gradient, or drop it with None."""
    now.engine.touch(leaf, "_grad")
    if gradient is None:
        leaf._grad = None
        return
    with setting(taping=False, stage=None):
        value = laid_out_as_gradient(_shaped(gradient, leaf), peek(leaf), leaf._shard_over, "gradient", True)
        leaf._grad = detached(value, role=Role.DATA)


METHODS.update(set_grad=set_grad, assign=assign)
