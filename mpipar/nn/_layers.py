"""The standard layers. docs/operators.md lists where they differ from PyTorch's."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError
from mpipar._base.pytorch import refuse_pytorch
from mpipar._ops.activations import dropout, gelu, relu
from mpipar._ops.autocast import lowered
from mpipar._ops.indexing import checked, take
from mpipar._ops.norms import layer_norm, rms_norm
from mpipar._ops.pointwise import where
from mpipar._ops.products import matmul
from mpipar._ops.shapes import expand_dims, flatten
from mpipar._partition.layouts import settled
from mpipar._tensor.operands import Operand
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.microbatch import microbatch
from mpipar.nn import _initial
from mpipar.nn._module import Module, Parameter


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape [in, out].

    Both start uniform within `1 / sqrt(in_features)`; with `std`, the weight starts normal and the bias at 0.
    """

    _input_dim = 0

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, std: float | None = None, dtype: Any = None
    ) -> None:
        shape, bound = (in_features, out_features), 1 / math.sqrt(max(in_features, 1))
        if std is None:
            weight, shift = _initial.uniform(shape, bound, dtype), _initial.uniform(out_features, bound, dtype)
        else:
            weight, shift = _initial.normal(shape, std, dtype), _initial.constant(out_features, 0, dtype)
        self.weight = Parameter(weight)
        self.bias = Parameter(shift) if bias else None

    def forward(self, x: Operand) -> Tensor:
        """Apply the layer to the last dim of `x`."""
        product = matmul(x, self.weight)
        return product if self.bias is None else product + lowered(product, self.bias)[1]


class Embedding(Module):
    """A table `weight` of shape [num_embeddings, embedding_dim], which starts normal with `std`.

    The row `padding_idx` starts at zero, and lookups give it no gradient.
    """

    _padding_row: int | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        std: float = 1.0,
        dtype: Any = None,
    ) -> None:
        row = None
        if padding_idx is not None:
            if not isinstance(padding_idx, int | np.integer) or not -num_embeddings <= padding_idx < num_embeddings:
                raise ArgumentError(f"padding_idx must be one of the {num_embeddings} rows, not {padding_idx!r}")
            self.padding_idx = self._padding_row = row = int(padding_idx) % num_embeddings
        self.weight = Parameter(_initial.normal((num_embeddings, embedding_dim), std, dtype, row))

    def forward(self, indices: Operand) -> Tensor:
        """The rows at `indices`. A negative one is an error."""
        indices = checked(indices, len(self.weight), wraps=False)
        rows = take(self.weight, indices, 0)
        if self._padding_row is None or not rows.requires_grad:
            return rows
        rows = wrap(settled(read(rows), "rows of a cut table"))  # once, for both of its uses
        return where(expand_dims(indices.astype(np.int64) == self._padding_row, -1), rows.detach(), rows)


class LayerNorm(Module):
    """`mp.layer_norm` over the last dims, with a `weight` and a `bias` of their shape."""

    def __init__(self, shape: int | Sequence[int], eps: float = 1e-5, bias: bool = True, *, dtype: Any = None) -> None:
        self.weight = Parameter(_initial.constant(shape, 1, dtype))
        self.bias = Parameter(_initial.constant(shape, 0, dtype)) if bias else None
        self.eps = eps

    def forward(self, x: Operand) -> Tensor:
        """Normalise `x`."""
        return layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`mp.rms_norm` over the last dims, with a `weight` of their shape."""

    def __init__(self, shape: int | Sequence[int], eps: float = 1e-6, *, dtype: Any = None) -> None:
        self.weight = Parameter(_initial.constant(shape, 1, dtype))
        self.eps = eps

    def forward(self, x: Operand) -> Tensor:
        """Normalise `x`."""
        return rms_norm(x, self.weight, self.eps)


class ReLU(Module):
    """`mp.relu`."""

    def forward(self, x: Operand) -> Tensor:
        """`max(x, 0)`."""
        return relu(x)


class GELU(Module):
    """`mp.gelu`, in its tanh form unless `approximate` is `"none"`."""

    def __init__(self, approximate: str = "tanh") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        """The GELU of `x`."""
        return gelu(x, self.approximate)


class Flatten(Module):
    """`mp.flatten`, by default of all dims but the batch."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, x: Operand) -> Tensor:
        """Merge the dims."""
        return flatten(x, self.start_axis, self.end_axis)


class Dropout(Module):
    """`mp.dropout` in train mode, and nothing in eval mode."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: Operand) -> Tensor:
        """Drop elements of `x`."""
        return dropout(x, self.p, self.training)


class Sequential(Module):
    """Modules or functions, each applied to the result of the last. Their paths are `0`, `1`, ..."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            refuse_pytorch(layer, "Sequential")
        vars(self).update((str(index), layer) for index, layer in enumerate(layers))

    def __iter__(self) -> Iterator[Any]:
        return (layer for name, layer in vars(self).items() if name.isdecimal())

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def forward(self, x: Any) -> Any:
        """Apply the layers in turn."""
        for layer in self:
            x = layer(x)
        return x


class MicroBatchInterleaved(Module):
    """`module` on `n` interleaved pieces of its inputs, with the results summed. See `mp.microbatch`."""

    def __init__(self, module: Module, n: int = 2) -> None:
        self.module, self.n = module, n

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The sum of the pieces' results."""
        return microbatch(self.module, self.n, combine="sum")(*args, **kwargs)
