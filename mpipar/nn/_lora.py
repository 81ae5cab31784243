"""Low-rank adapters (Hu et al., 2021): a frozen linear layer gets a trainable term `x @ a @ b`."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ir.context import setting
from mpipar._ops.products import matmul
from mpipar._sharding.layout import make_layout, translate
from mpipar._tensor.state import assign, relayout
from mpipar._tensor.tensor import Tensor
from mpipar.nn import _initial
from mpipar.nn._hooks import Hook
from mpipar.nn._module import Module, Parameter, SomeModule, as_module, members
from mpipar.nn._patterns import advice, matching


def lora(module: SomeModule, patterns: str | Iterable[str], rank: int, alpha: float) -> SomeModule:
    """Give linear layers low-rank adapters and freeze all other parameters, in place, and return the module.

    A layer then computes as if `alpha / rank` times the product of its new Parameters `lora_a` and `lora_b` were added
    to its weight. `lora_a` starts normal and `lora_b` at zero, so at first nothing changes. They are cut as the weight
    is, and are float32 if it is in half precision. Make the optimizer after this call.

    Args:
        module: The model. Adapters that it has already stay trainable.
        patterns: The dotted paths of the layers, as for `parallelize`: `"**.query"`, or a list of such.
        rank: The inner size of the product.
        alpha: Scales the product.

    Raises:
        ArgumentError: A pattern matches no linear layer, or one that has adapters. Nothing has changed.
    """
    root = as_module(module, "lora")
    if not isinstance(rank, int | np.integer) or rank < 1 or not isinstance(alpha, Real) or not math.isfinite(alpha):
        raise ArgumentError(f"rank is a whole number of at least 1 and alpha a number, not {rank!r} and {alpha!r}")
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    for layer in _chosen(root, list(patterns) if is_several else [patterns]):
        _adapt(layer, int(rank), float(alpha))
    adapters = {id(x) for layer in root.modules() for x in adapters_of(layer)}
    for parameter in root.parameters():
        if id(parameter) not in adapters:
            if parameter._trainable_before_lora is None:
                parameter._trainable_before_lora = parameter.requires_grad
            parameter.grad, parameter.requires_grad = None, False
    return module


def _chosen(root: Module, patterns: list[Any]) -> list[Any]:
    """The matched layers in the model's order, so that the order of the patterns changes no random numbers."""
    layers = {path: x for path, x in members(root) if isinstance(x, Module) and type(x)._input_dim is not None}
    if not patterns or not layers:
        raise ArgumentError(f"lora needs at least one {'pattern' if layers else 'linear layer, such as nn.Linear'}")
    matched: set[str] = set()
    for pattern in patterns:
        if not (paths := matching(pattern, layers)):
            raise ArgumentError(f"the pattern {pattern!r} matches no linear layer; {advice(pattern, layers)}")
        matched.update(paths)
    for path in sorted(matched):
        if hasattr(layers[path], "lora_a") or hasattr(layers[path], "lora_b"):
            raise ArgumentError(f"{path!r} has adapters already; leave it out, or call merge_lora first")
        weight = getattr(layers[path], "weight", None)
        if not isinstance(weight, Tensor) or weight.ndim != 2 or weight.dtype not in dtypes.FLOATS:
            raise ArgumentError(f"the weight of {path!r} is no matrix of floats; leave that layer out")
    return list({id(layer): layer for path, layer in layers.items() if path in matched}.values())


def _adapt(layer: Any, rank: int, alpha: float) -> None:
    dim, dtype = layer._input_dim, dtypes.computing(layer.weight.dtype)
    rows, columns = layer.weight.shape
    a, b = ((rows, rank), (rank, columns)) if dim == 0 else ((rank, columns), (rows, rank))
    layer.lora_a = Parameter(_initial.normal(a, 1 / math.sqrt(max(a[dim], 1)), dtype))
    layer.lora_b = Parameter(_initial.constant(b, 0, dtype))
    layer._lora_scale = alpha / rank
    layer._hooks = (_HOOK, *layer._hooks)
    for adapter in adapters_of(layer):
        follow_weight(layer, adapter)


def _add_low_rank_term(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    a, b = (layer.lora_a, layer.lora_b) if layer._input_dim == 0 else (layer.lora_a.T, layer.lora_b.T)
    return (output + matmul(matmul(x, a) * layer._lora_scale, b)).astype(output.dtype)


_HOOK = Hook(_add_low_rank_term, is_before=False, with_kwargs=True, is_part_of_forward=True)


def adapters_of(layer: Any) -> tuple[Parameter, ...]:
    """The adapters that `lora` gave to this very module."""
    return (layer.lora_a, layer.lora_b) if type(layer)._input_dim is not None and _HOOK in layer._hooks else ()


def follow_weight(layer: Any, adapter: Parameter) -> None:
    """Cut the dim that an adapter shares with the layer's weight as the weight's is, on the layer's ranks."""
    layout = layer.weight._value.type.layout
    layout = translate(layout, layer._stage or layout.grid)  # a tied weight may lie on another stage
    shared = layer._input_dim if adapter is layer.lora_a else 1 - layer._input_dim
    relayout(adapter, make_layout(layout.grid, tuple(layout.dims[dim] if dim == shared else () for dim in range(2))))


def merge_lora(module: SomeModule) -> SomeModule:
    """Add the adapters' products to their weights and remove them, in place, and return the module.

    The parameters that were trainable before `lora` are so again.

    Raises:
        ArgumentError: There are no adapters, or an adapted weight is tied to another. Nothing has changed.
    """
    root = as_module(module, "merge_lora")
    found = list(members(root))
    layers = {path: x for path, x in found if isinstance(x, Module) and adapters_of(x)}
    if not layers:
        raise ArgumentError(f"this {type(root).__name__} has no adapters to merge; nn.lora adds them")
    distinct: dict[int, Any] = {id(layer): layer for layer in layers.values()}
    for layer in distinct.values():
        own = [f"{path}.weight".lstrip(".") for path, other in layers.items() if other is layer]
        if tied := [path for path, x in found if x is layer.weight and path not in own]:
            raise ArgumentError(
                f"{own[0]!r} is tied to {tied[0]!r}, which merging would change too; keep the adapters, or first give "
                "the layer a weight of its own: layer.weight = copy.copy(layer.weight)"
            )
    for layer in distinct.values():
        _merge(layer)
    for parameter in root.parameters():
        if parameter._trainable_before_lora is not None:
            parameter.requires_grad, parameter._trainable_before_lora = parameter._trainable_before_lora, None
    return module


def _merge(layer: Any) -> None:
    left, right = adapters_of(layer)[:: 1 if layer._input_dim == 0 else -1]
    wide = dtypes.computing(layer.weight.dtype)
    with setting(taping=False, autocast=None):
        assign(layer.weight, layer.weight + matmul(left.astype(wide) * layer._lora_scale, right.astype(wide)))
    layer._hooks = tuple(hook for hook in layer._hooks if hook != _HOOK)
    del layer.lora_a, layer.lora_b, layer._lora_scale
