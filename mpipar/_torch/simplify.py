"""Undoes what models do to attention for the sake of tracing: they spell a causal mask out, and repeat shared keys.

Without the mask, memory stays linear in the length and a ring can balance its work.
"""

import functools
import math
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

aten = torch.ops.aten
_MASK, _CAUSAL = 3, 5


class _VariesError(Exception):
    """A tensor is not the same in every call."""


def simplify_attention(root: GraphModule) -> None:
    """Rewrite the calls of `scaled_dot_product_attention` in place."""
    nodes = [node for module in root.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]
    writers = [x for x in nodes if isinstance(x.target, OpOverload) and x.target._schema.is_mutable]
    written = {_memory(x) for node in writers for x in node.all_input_nodes} - {None}
    pattern_of = functools.cache(functools.partial(_pattern, written))
    for node in nodes:
        if node.target is aten.scaled_dot_product_attention.default:
            args = [*node.args, *(None, 0.0, False)[len(node.args) - _MASK :]]
            heads = [_unrepeated(x, written) for x in args[1:3]]
            args[1:3] = heads if None not in heads and _shape(heads[0])[1] == _shape(heads[1])[1] else args[1:3]
            scores = *_shape(args[0])[:-1], _shape(args[1])[-2]
            if args[_MASK] is not None and (pattern := pattern_of(args[_MASK], scores)):
                args[_MASK], args[_CAUSAL] = None, args[_CAUSAL] or pattern == "causal"
            node.args = tuple(args)


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def _memory(node: Node) -> StorageWeakRef | None:
    traced = node.meta.get("val")
    return StorageWeakRef(traced.untyped_storage()) if isinstance(traced, torch.Tensor) else None


def _unrepeated(x: Any, written: set[Any]) -> Node | None:
    """The tensor whose heads `x` repeats, as `x[:, :, None].expand(...).reshape(...)` does."""
    if x.target is not aten.reshape.default or (expanded := x.args[0]).target is not aten.expand.default:
        return None
    source = expanded.args[0]
    if source.target is not aten.unsqueeze.default or source.args[1] != 2 or written & {_memory(x), _memory(source)}:
        return None
    heads, wide = source.args[0], _shape(expanded)
    fits = len(wide) == 5 and _shape(heads) == (*wide[:2], *wide[3:])
    return heads if fits and _shape(x) == (wide[0], wide[1] * wide[2], *wide[3:]) else None


def _pattern(written: set[Any], mask: Node, scores: tuple[int, ...]) -> str | None:
    """Whether a mask is "causal" or "full" in every call, or None."""

    @functools.cache
    def value(node: Node) -> Any:
        op = node.target
        if not isinstance(op, OpOverload) or op.namespace != "aten" or _memory(node) in written:
            raise _VariesError
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise _VariesError
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
        return op(*args, **kwargs)

    try:
        found = value(mask)
    except _VariesError:
        return None
    finally:
        value.cache_clear()
    if torch.broadcast_shapes(found.shape, scores) != scores:
        return None
    seen = found if found.dtype == torch.bool else found == 0
    if found.dtype != torch.bool and not (seen | (found == -math.inf)).all():
        return None
    return (
        "full" if seen.all() else "causal" if (seen == torch.ones(scores[-2:], dtype=torch.bool).tril()).all() else None
    )
