"""The vectors of L-BFGS, each as this rank's block of every parameter, and their inner products."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError
from mpipar._ir.context import now, setting
from mpipar._partition.layouts import laid_out_as_gradient
from mpipar._partition.zero import split_over
from mpipar._sharding.layout import TensorType, make_layout
from mpipar._tensor.host import holding
from mpipar._tensor.state import assign_all
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar.optim._optimizer import Settings, State

Vector = list[np.ndarray]
_LEAST_CURVATURE = 1e-10
"""For the product of a pair, as in PyTorch, or for the cosine of a short one, so that a tiny loss is no obstacle."""


class Point(NamedTuple):
    """The loss and its gradient at `length` along a direction. The loss is inf if either is not finite."""

    length: float
    loss: float
    gradient: Vector
    slope: float
    norm: float
    """The gradient's L1 norm."""
    is_stationary: bool
    is_near: bool
    """Whether no element has moved by more than `tolerance_change`."""


class History:
    """The latest steps `s` and changes of the gradient `y`, in a ring of `size` slots of the parameters' state.

    The table of their inner products is the same on all ranks. It is no state: it is computed again after a load.
    """

    def __init__(self, size: int) -> None:
        self.size, self.count = size, 0
        """`count`, the state `"step"`, is 0 at first, and then 1 more than the pairs that were ever stored."""
        self._names = [f"{kind}_{slot}" for kind in "sy" for slot in range(size)]
        self._table = np.zeros((2 * size + 1,) * 2)
        """By the index in `_names`, and last for the gradient."""
        self._states: dict[Tensor, State] = {}
        self._stamps: list[Any] = []

    @staticmethod
    def state_names(size: int) -> list[str]:
        """Beside the pairs, the latest step and the gradient at which it began."""
        return ["step", "gradient", "change", *(f"{kind}_{slot}" for kind in "sy" for slot in range(size))]

    def attach(self, states: dict[Tensor, State]) -> None:
        """Work on these parameters. Unless their state is as this object left it, compute the table."""
        self._states = states
        if [id(state["step"]._value) for state in states.values()] != list(map(id, self._stamps)):
            self._set_count(max((int(state["step"].item()) for state in states.values()), default=0))
            rows = self._rows()
            for row in rows:
                self._table[row, rows] = self._products([self._get(self._names[row])], self._vectors())[0]

    def forget(self) -> None:
        """Start again, from steepest descent."""
        self._set_count(0)

    def position(self) -> Vector:
        """The parameters."""
        return [_block(p, p) for p in self._states]

    @np.errstate(all="ignore")
    def go(self, origin: Vector, direction: Vector, length: float) -> None:
        """Set the parameters to a point on a line."""
        _assign(list(self._states), [x + length * d for x, d in zip(origin, direction)] if length else origin, length)

    @np.errstate(all="ignore")
    def note_step(self, direction: Vector, length: float) -> None:
        """Keep a step, of which the next gradient makes a pair."""
        self._set("change", [length * d for d in direction])

    @np.errstate(all="ignore")
    def measure(self, loss: Any, settings: Settings, direction: Vector | None = None, length: float = 0.0) -> Point:
        """The point at which the closure has just returned `loss`, from one all-reduce."""
        if not (loss.size == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
            found = loss._value.type if isinstance(loss, Tensor) else type(loss).__name__
            raise DTypeError(f"the closure of LBFGS must return the loss, a single number, not {found}")
        gradient = [np.zeros_like(_block(p, p)) if p.grad is None else _block(p.grad, p) for p in self._states]
        sums = np.zeros(5)
        if _counts(loss._value.type) if isinstance(loss, Tensor) else not now.engine.rank:
            sums[0] = loss.local.astype(np.float64).sum() if isinstance(loss, Tensor) else loss
        for index in self._counted():
            g, d = _wide(gradient[index]), _wide(direction[index]) if direction else 0 * _wide(gradient[index])
            steep, far = abs(g) > settings["tolerance_grad"], abs(length * d) > settings["tolerance_change"]
            sums[1:] += np.vdot(g, d).real, abs(g).sum(), steep.sum(), far.sum()
        total, slope, norm, steep, far = _all_reduce(sums).tolist()
        return Point(
            length, total if math.isfinite(total + norm) else math.inf, gradient, slope, norm, not steep, not far
        )

    @np.errstate(all="ignore")
    def direction(self, gradient: Vector) -> tuple[Vector, float]:
        """Learn from the latest step, and return the quasi-Newton direction and its slope, from one all-reduce."""
        table, size, rows = self._table, self.size, self._rows()
        pair = [self._get("change"), [g - old for g, old in zip(gradient, self._get("gradient"))]]
        products = self._products([gradient, *pair], [*self._vectors(), gradient, *pair])
        table[-1, [*rows, -1]] = products[0, :-2]
        if self.count and products[1, -1] > _LEAST_CURVATURE * min(1, np.sqrt(products[1, -2] * products[2, -1])):
            slot = (self.count - 1) % size
            for row, vector, found in zip((slot, size + slot), pair, products[1:]):
                self._set(self._names[row], vector)
                table[row, [*rows, -1]] = table[[*rows, -1], row] = found[:-2]
            table[np.ix_([slot, size + slot], [slot, size + slot])] = products[1:, -2:]
            self._set_count(self.count + 1)
        elif not self.count:
            self._set_count(1)
        self._set("gradient", gradient)

        rows = [*self._rows(), -1]
        inner, pairs = table[np.ix_(rows, rows)], len(rows) // 2
        weights = np.append(np.zeros(2 * pairs), -1.0)  # of the steps, the changes and the gradient, oldest first
        inner[:, -1] = inner[-1]
        for s in reversed(range(pairs)):  # `sum`, unlike BLAS, rounds alike on all hosts
            weights[pairs + s] = -(inner[s] * weights).sum() / inner[s, pairs + s]
        alphas = -weights[pairs:-1]
        if pairs:
            weights *= inner[pairs - 1, -2] / inner[-2, -2]
        for s in range(pairs):
            weights[s] = alphas[s] - (inner[pairs + s] * weights).sum() / inner[s, pairs + s]
        direction = [
            np.asarray(sum(weight * _wide(block) for weight, block in zip(weights, blocks)), blocks[-1].dtype)
            for blocks in zip(*self._vectors(), gradient)
        ]
        return direction, float((inner[-1] * weights).sum())

    def _rows(self) -> list[int]:
        """Where the steps are in the table, oldest first, and then the changes of the gradient."""
        slots = [pair % self.size for pair in range(self.count - 1)[-self.size :]]
        return slots + [self.size + slot for slot in slots]

    def _vectors(self) -> list[Vector]:
        return [self._get(self._names[row]) for row in self._rows()]

    def _get(self, name: str) -> Vector:
        return [state[name].local for state in self._states.values()]

    def _set(self, name: str, vector: Vector) -> None:
        _assign([state[name] for state in self._states.values()], vector)

    def _set_count(self, count: int) -> None:
        steps, self.count = [state["step"] for state in self._states.values()], count
        assign_all(steps, [count] * len(steps), "optimizer state")
        self._stamps = [step._value for step in steps]

    def _counted(self) -> Iterable[int]:
        return [index for index, state in enumerate(self._states.values()) if _counts(state["gradient"]._value.type)]

    def _products(self, rows: Sequence[Vector], columns: Sequence[Vector]) -> np.ndarray:
        sums = np.zeros((len(columns), len(rows)))
        for index in self._counted():
            blocks = [_wide(row[index]) for row in rows]
            for found, column in zip(sums, columns):
                other = _wide(column[index])
                found += [np.vdot(block, other).real for block in blocks]
        return _all_reduce(sums).T


def _block(x: Tensor, parameter: Tensor) -> np.ndarray:
    """This rank's block of a parameter or its gradient, cut as the state is."""
    with setting(taping=False, stage=None):
        value = laid_out_as_gradient(read(x), read(parameter), parameter._shard_over, "optimizer")
    return wrap(value).local.astype(dtypes.computing(x.dtype), copy=False)


def _wide(block: np.ndarray) -> np.ndarray:
    """In double precision: near the minimum, the recursion subtracts products that are almost equal."""
    return np.asarray(block, np.promote_types(block.dtype, np.float64))


def _assign(tensors: list[Tensor], blocks: Vector, digest: float = 0) -> None:
    types = [x._value.type.laid_out(split_over(x._value.type, x._shard_over)) for x in tensors]
    assign_all(tensors, [wrap(holding(type, block, hash(digest))) for type, block in zip(types, blocks)], "optimizer")


def _counts(type: TensorType) -> bool:
    """Whether this rank's block enters a sum over all ranks: only that of the first replica does."""
    layout, coordinate = type.layout, type.layout.grid.coordinate(now.engine.rank)
    distinct = layout.cut_axes.union(layout.pending)
    return coordinate is not None and not any(i for axis, i in enumerate(coordinate) if axis not in distinct)


def _all_reduce(addend: np.ndarray) -> np.ndarray:
    layout = make_layout(now.engine.grid, ((),) * addend.ndim, (0,))
    return wrap(holding(TensorType(addend.shape, dtypes.float64, layout), addend, 0)).numpy()
