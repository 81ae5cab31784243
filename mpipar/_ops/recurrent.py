"""Recurrent networks, on PyTorch's flat list of weights. Each layer and direction is one product and one `scan`."""

from collections.abc import Callable, Sequence

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops import activations
from mpipar._ops.assembly import split, stack
from mpipar._ops.pointwise import sigmoid, tanh
from mpipar._ops.products import matmul
from mpipar._ops.shapes import concatenate, swapaxes
from mpipar._partition.layouts import gathered_for_batch
from mpipar._tensor.operands import as_integer, as_tensor, common_dtype
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.control import scan

State = tuple[Tensor, ...]
Update = Callable[..., State]
"""`(what the input adds to the gates, what h adds to them, *state)`: the next state."""


def _lstm(from_input: Tensor, from_state: Tensor, h: Tensor, c: Tensor) -> State:
    admit, keep, candidate, emit = split(from_input + from_state, 4, -1)
    c = sigmoid(keep) * c + sigmoid(admit) * tanh(candidate)
    return sigmoid(emit) * tanh(c), c


def _gru(from_input: Tensor, from_state: Tensor, h: Tensor) -> State:
    reset, keep, new = zip(split(from_input, 3, -1), split(from_state, 3, -1))
    candidate = tanh(new[0] + sigmoid(reset[0] + reset[1]) * new[1])
    return (candidate + sigmoid(keep[0] + keep[1]) * (h - candidate),)


CELLS: dict[str, tuple[int, Update]] = {
    "lstm": (4, _lstm),
    "gru": (3, _gru),
    "rnn_tanh": (1, lambda from_input, from_state, h: (tanh(from_input + from_state),)),
    "rnn_relu": (1, lambda from_input, from_state, h: (activations.relu(from_input + from_state),)),
}
"""By name, the number of gates and the update."""


def weight_shapes(
    cell: str, features: int, hidden: int, width: int, has_biases: bool, layers: int, directions: int
) -> dict[str, tuple[int, ...]]:
    """PyTorch's names and shapes, in the order of its flat list. `width` is that of h: `hidden`, unless projected."""
    rows, shapes = CELLS[cell][0] * hidden, dict[str, tuple[int, ...]]()
    for layer in range(layers):
        for suffix in (f"l{layer}", f"l{layer}_reverse")[:directions]:
            shapes[f"weight_ih_{suffix}"] = rows, directions * width if layer else features
            shapes[f"weight_hh_{suffix}"] = rows, width
            if has_biases:
                shapes[f"bias_ih_{suffix}"] = shapes[f"bias_hh_{suffix}"] = (rows,)
            if width != hidden:
                shapes[f"weight_hr_{suffix}"] = width, hidden
    return shapes


def recurrent(
    cell: str,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The last layer's h at every step, and then the last state: `(output, h_n)` or `(output, h_n, c_n)`.

    The results have the operands' common dtype. Half precision is computed in float32, and `autocast` lowers only the
    products, since a state that is rounded at every step drifts.

    Args:
        cell: `"lstm"`, `"gru"`, `"rnn_tanh"` or `"rnn_relu"`.
        x: [steps, batch, features].
        state: `[h]`, or `[h, c]` for an LSTM, each [layers * directions, batch, width].
        weights: For each layer and direction: w_ih, w_hh, the two biases if any, and w_hr if h is narrower than c.
        has_biases: Whether `weights` holds biases.
        num_layers: How many layers there are. Each reads the output of the one before.
        dropout: The probability of dropping an element between two layers.
        training: Whether to drop any.
        bidirectional: Each layer also runs backwards, and its output is that of both directions, side by side.
        batch_first: The first two dims of `x` and of the output are exchanged.
    """
    x, state, weights = as_tensor(x), [*map(as_tensor, state)], [*map(as_tensor, weights)]
    layers, directions = as_integer(num_layers, "num_layers", least=1), 2 if bidirectional else 1
    activations.check_dropout(dropout)
    _check_shapes(cell, x, state, weights, has_biases, layers, directions, batch_first)
    dtype = common_dtype([x, *state, *weights], floating=True)[1]
    wide, each = dtypes.computing(dtype), len(weights) // (layers * directions)
    x, lasts = (swapaxes(x, 0, 1) if batch_first else x).astype(wide), []
    for layer in range(layers):
        x, outputs = activations.dropout(x, dropout, training) if layer else x, []
        for at in range(layer * directions, (layer + 1) * directions):
            first = tuple(part[at].astype(wide) for part in state)
            own = [w if w.dtype == wide else w.astype(wide) for w in weights[at * each : (at + 1) * each]]
            last, output = _sweep(CELLS[cell][1], x, first, own, has_biases, reverse=at % directions == 1)
            lasts.append(last)
            outputs.append(output)
        x = concatenate(outputs, -1)
    return tuple(y.astype(dtype) for y in (swapaxes(x, 0, 1) if batch_first else x, *map(stack, zip(*lasts))))


def _sweep(
    update: Update, x: Tensor, first: State, weights: list[Tensor], has_biases: bool, reverse: bool
) -> tuple[State, Tensor]:
    """One layer in one direction: its last state, and every h."""
    w_ih, w_hh, *rest = (wrap(gathered_for_batch(read(weight), read(x), 1)) for weight in weights)
    (b_ih, b_hh), projection = rest[:2] if has_biases else (None, None), rest[2 * has_biases :]

    def linear(y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = matmul(y, weight.T).astype(x.dtype)
        return product if bias is None else product + bias

    def step(state: State, from_input: Tensor) -> tuple[State, Tensor]:
        h, *others = update(from_input, linear(state[0], w_hh, b_hh), *state)
        h = linear(h, *projection) if projection else h
        return (h, *others), h

    return scan(step, first, linear(x, w_ih, b_ih), reverse=reverse)


def _check_shapes(
    cell: str,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    directions: int,
    batch_first: bool,
) -> None:
    if cell not in CELLS:
        raise ArgumentError(f"there is no recurrent cell {cell!r}; use one of {tuple(CELLS)}")
    if x.ndim != 3 or not x.shape[1 if batch_first else 0]:
        dims = "batch, steps" if batch_first else "steps, batch"
        raise ShapeError(f"{cell} needs an input [{dims}, features] with at least one step, not {x.shape}")
    leading, found = (layers * directions, x.shape[0 if batch_first else 1]), [part.shape for part in state]
    if [shape[:-1] for shape in found] != [leading] * (2 if cell == "lstm" else 1):
        parts = "h and c" if cell == "lstm" else "h"
        raise ShapeError(f"{cell} needs {parts} of shape [{leading[0]}, {leading[1]}, width] as its state, not {found}")
    shapes = weight_shapes(cell, x.shape[2], found[-1][2], found[0][2], has_biases, layers, directions)
    if len(weights) != len(shapes):
        raise ShapeError(f"{cell} with a state of {found} needs the weights {', '.join(shapes)}, not {len(weights)}")
    for (name, shape), weight in zip(shapes.items(), weights):
        if weight.shape != shape:
            raise ShapeError(
                f"an input of {x.shape} and a state of {found} need a {name} of {shape}, not {weight.shape}; "
                "check their last dims"
            )
