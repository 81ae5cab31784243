"""Recurrent layers, with PyTorch's parameters."""

import math
from collections.abc import Sequence
from typing import Any

from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.activations import check_dropout
from mpipar._ops.recurrent import recurrent, weight_shapes
from mpipar._ops.shapes import expand_dims
from mpipar._tensor.creation import zeros
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar.nn import _initial
from mpipar.nn._module import Module, Parameter


class _Recurrent(Module):
    _cell: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = None,
    ) -> None:
        check_dropout(dropout)
        self.input_size = as_integer(input_size, "input_size", least=1)
        self.hidden_size = as_integer(hidden_size, "hidden_size", least=1)
        self.num_layers = as_integer(num_layers, "num_layers", least=1)
        self.proj_size = as_integer(proj_size, "proj_size", least=0)
        if proj_size and (self._cell != "lstm" or proj_size >= hidden_size):
            raise ArgumentError(f"proj_size={proj_size} needs an LSTM with a larger hidden_size; 0 is no projection")
        self.bias, self.batch_first, self.bidirectional = bool(bias), bool(batch_first), bool(bidirectional)
        self.dropout = dropout
        widths = self.input_size, self.hidden_size, self.proj_size or self.hidden_size
        shapes = weight_shapes(self._cell, *widths, self.bias, self.num_layers, 1 + self.bidirectional)
        for name, shape in shapes.items():
            setattr(self, name, Parameter(_initial.uniform(shape, 1 / math.sqrt(hidden_size), dtype)))
        self._names = tuple(shapes)

    def _run(self, x: Operand, given: Sequence[Operand] | None, *widths: int) -> tuple[Tensor, ...]:
        """The output and the last state, from a first state whose parts have these widths."""
        x, weights = as_tensor(x), [getattr(self, name) for name in self._names]
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs an input of 3 dims, or 2 without a batch, "
                f"of which the last is input_size={self.input_size}, not {x.shape}"
            )
        axis, is_batched = 0 if self.batch_first else 1, x.ndim == 3
        leading = self.num_layers * (1 + self.bidirectional), *((x.shape[axis],) if is_batched else ())
        shapes = [(*leading, width) for width in widths]
        state = [zeros(shape, weights[0].dtype) for shape in shapes] if given is None else [*map(as_tensor, given)]
        if (found := [part.shape for part in state]) != shapes:
            raise ShapeError(f"for an input of {x.shape}, {type(self).__name__} needs a state of {shapes}, not {found}")
        if not is_batched:
            x, state = expand_dims(x, axis), [expand_dims(part, 1) for part in state]
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional, self.batch_first
        output, *last = recurrent(self._cell, x, state, weights, *options)
        return (output, *last) if is_batched else (output.squeeze(axis), *(part.squeeze(1) for part in last))


class LSTM(_Recurrent):
    """Long short-term memory. The steps are a `scan`, and a cut batch costs no communication in them.

    Layer k has `weight_ih_lk` of shape [4 * hidden_size, its input's width], `weight_hh_lk`, `bias_ih_lk` and
    `bias_hh_lk`, whose rows are the input, forget, cell and output gates. All start uniform within
    1 / sqrt(hidden_size).

    Args:
        input_size: The last dim of the input.
        hidden_size: That of the state.
        num_layers: How many layers there are. Each reads the output of the one before.
        bias: Whether there are biases.
        batch_first: The input and the output are [batch, steps, width], and not [steps, batch, width].
        dropout: The probability of dropping an element between two layers, in train mode.
        bidirectional: Each layer also runs backwards, with parameters whose names end in `_reverse`.
        proj_size: If above 0, `weight_hr_lk` projects h to this width.
        dtype: Of the parameters.
    """

    _cell = "lstm"

    def forward(self, x: Operand, hx: Sequence[Operand] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """`output, (h_n, c_n)`, from `hx = (h_0, c_0)` or zeros. A state is [layers * directions, batch, width].

        The input and the state may both lack the batch dim.
        """
        if hx is not None and not isinstance(hx, tuple | list):
            raise ArgumentError(f"the state of an LSTM is a pair (h_0, c_0), not one {type(hx).__name__}")
        output, h, c = self._run(x, hx, self.proj_size or self.hidden_size, self.hidden_size)
        return output, (h, c)


class GRU(_Recurrent):
    """Gated recurrent units, with the arguments of `LSTM` but no projection.

    Its parameters have 3 * hidden_size rows: the reset, update and new gates.
    """

    _cell = "gru"

    def forward(self, x: Operand, hx: Operand = None) -> tuple[Tensor, Tensor]:
        """`output, h_n`, from the state `hx` of shape [layers * directions, batch, hidden_size], or zeros."""
        output, h = self._run(x, None if hx is None else [hx], self.hidden_size)
        return output, h
