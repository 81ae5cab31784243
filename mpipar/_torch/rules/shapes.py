"""Rules for the operators that rearrange elements, and how a write to such a view reaches the tensor under it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpipar._ops import assembly, shapes
from mpipar._ops.indexing import take
from mpipar._tensor.tensor import Tensor
from mpipar._torch.aliases import PutBack
from mpipar._torch.kinds import Spec
from mpipar._torch.rules.table import rule, rules, without_rule

_RESHAPES = (
    "view reshape _unsafe_view view_as reshape_as flatten unflatten ravel squeeze unsqueeze view_copy prims::view_of"
)
_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def along(x: Any, dim: int, entry: Any) -> tuple[Any, ...]:
    """The key that applies `entry` to one dim."""
    return (*[slice(None)] * (dim % x.ndim), entry)


def _key(name: str, x: Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
    entry = given["index"] if name == "select" else slice(given["start"], given["end"], given["step"])
    return along(x, given["dim"], entry)


def put_back_for(name: str, given: dict[str, Any]) -> PutBack | None:
    """The inverse of a view, if it has a cheaper one than a scatter."""
    if name in ("slice", "select"):
        return lambda x, new: x.at[_key(name, x, given)].set(new)
    if name == "transpose":
        return lambda x, new: new.swapaxes(given["dim0"], given["dim1"])
    if name == "permute":
        return lambda x, new: new.transpose(np.argsort([dim % x.ndim for dim in given["dims"]]).tolist())
    return (lambda x, new: new.reshape(x.shape)) if name in (*_RESHAPES.split(), "detach") else None


def _views(dim: int, entries: Sequence[Any]) -> Iterator[tuple[Callable[[Tensor], Tensor], PutBack]]:
    def pair(entry: Any) -> tuple[Callable[[Tensor], Tensor], PutBack]:
        return lambda x: x[along(x, dim, entry)], lambda x, new: x.at[along(x, dim, entry)].set(new)

    return map(pair, entries)


def _runs(dim: int, results: Sequence[Any]) -> Any:
    ends = [0, *itertools.accumulate(x.shape[dim] for x in results)]
    return _views(dim, [slice(*pair) for pair in itertools.pairwise(ends)])


PARTS = dict.fromkeys(["split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"], _runs) | {
    "unbind": lambda dim, results: _views(dim, range(len(results)))
}
"""For the operators that give a list of views: from the dim and the traced results, each view and its inverse."""


@rule("cat concat concatenate")
def _concatenate(tensors: list[Tensor], like: Spec, dim: int = 0) -> Tensor:
    kept = [x for x in tensors if x.size] or [x for x in tensors if x.ndim == len(like.shape)]
    return shapes.concatenate(kept, dim)


@rule("pad")
def _pad(x: Tensor, widths: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """PyTorch lists the last dim first, and crops where a width is negative."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + [*zip(widths[-2::-2], widths[::-2])]
    kept = tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs)
    if mode == "circular":  # what is cropped does not wrap around
        x, kept = x[kept], ()
    padded = assembly.pad(x, np.maximum(pairs, 0).tolist(), _MODES[mode], value or 0)
    return padded[kept]


@rule("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    return shapes.moveaxis(take(x, starts[:, None] + np.arange(size), dim), dim % x.ndim + 1, -1)


@rule("diagonal")
def _diagonal(x: Tensor, like: Spec, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    places = np.arange(like.shape[-1])
    return shapes.moveaxis(x, (dim1, dim2), (-2, -1))[..., places + max(-offset, 0), places + max(offset, 0)]


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Tensor, shape: list[int], dims: list[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape))
    return shapes.broadcast_to(x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


without_rule("view.dtype")
rules(
    {
        _RESHAPES: lambda x, *_, like, start_dim=0, end_dim=-1: shapes.reshaped(x, like.shape),
        "expand expand_as broadcast_to": lambda x, _, like: shapes.broadcast_to(x, like.shape),
        "permute": shapes.transpose,
        "transpose swapaxes swapdims": lambda x, a, b: x.swapaxes(a, b),
        "t numpy_T": lambda x: x.T,
        "slice": lambda x, dim=0, start=None, end=None, step=1: x[along(x, dim, slice(start, end, step))],
        "select": lambda x, dim, index: x[along(x, dim, index)],
        "stack": lambda tensors, dim=0: assembly.stack(tensors, dim),
        "flip": lambda x, dims: assembly.flip(x, dims),
        "roll": lambda x, shifts, dims=(): assembly.roll(x, shifts if dims else shifts[0], dims or None),
        "repeat tile": assembly.tile,
        "repeat_interleave.self_int": lambda x, times, dim=None, output_size=None: assembly.repeat(x, times, dim),
        "tril": lambda x, diagonal=0: assembly.tril(x, diagonal),
        "triu": lambda x, diagonal=0: assembly.triu(x, diagonal),
        "constant_pad_nd": lambda x, widths, value=0: _pad(x, widths, "constant", value),
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda x, widths: _pad(x, widths, "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": lambda x, widths: _pad(x, widths, "replicate"),
        "slice_scatter": lambda x, new, dim=0, start=None, end=None, step=1: x.at[
            along(x, dim, slice(start, end, step))
        ].set(new),
        "select_scatter": lambda x, new, dim, index: x.at[along(x, dim, index)].set(new),
    }
)
