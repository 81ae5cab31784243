"""Paddle's Tensor and Parameter."""

from collections.abc import Callable
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import is_integer
from mpipar.compat._foreign import FLOATS, refuse, retyped
from mpipar.compat.paddle import _hooks
from mpipar.compat.paddle._mesh import DistAttr, ProcessMesh, as_mesh, as_placement, attr_of
from mpipar.compat.paddle._settings import CPUPlace


class LocalValue:
    """One rank's block. Every Tensor is global, so this is only an array with Paddle's names."""

    def __init__(self, block: np.ndarray) -> None:
        self._block, self.shape, self.dtype = block, list(block.shape), block.dtype

    def numpy(self) -> np.ndarray:
        """A copy of the block. Nothing is communicated."""
        return self._block.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"LocalValue({self._block!r})"

    def __getattr__(self, name: str) -> Any:
        refuse(f"{name} of a local value, only numpy(), shape and dtype")


def is_placed(x: mp.Tensor) -> bool:
    """Whether `x` lies on a mesh of the program's, and not on the one axis of all ranks where tensors start."""
    return list(x.mesh.dim_names) != ["world"]


class Tensor(mp.Tensor):
    """`mp.Tensor` with Paddle's names. The functions of `paddle` that take a tensor first are its methods too."""

    @property
    def shape(self) -> Any:
        """The global shape, as a list."""
        return list(super().shape)

    @property
    def _local_shape(self) -> list[int]:
        return list(self.local_shape)

    def _local_value(self) -> LocalValue:
        return LocalValue(self.local)

    @property
    def place(self) -> CPUPlace:
        """The CPU."""
        return CPUPlace()

    def is_dist(self) -> bool:
        """Whether it has been placed on a mesh, or computed from a tensor that has."""
        return is_placed(self)

    @property
    def placements(self) -> list[mp.Placement]:
        """How it lies along each axis of its mesh."""
        return [*map(as_placement, super().placements)]

    @property
    def dist_attr(self) -> DistAttr:
        """The axis that cuts each dim."""
        return attr_of(self)

    @property
    def process_mesh(self) -> ProcessMesh:
        """The ranks that hold it."""
        return as_mesh(self.mesh)

    @property
    def stop_gradient(self) -> bool:
        """Whether no gradient flows into it. None ever flows into integers or bools."""
        return not self.requires_grad

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        try:
            self.requires_grad = not stop and self.dtype in FLOATS
        except mp.GradientError:  # a computed tensor is cut off from what it was computed from
            mp.Tensor.__init__(self, self)

    def backward(self, grad_tensor: Any = None, retain_graph: bool = False) -> None:
        """Add the gradients to the leaves' `.grad`. The cotangent is ones by default, whatever the shape."""
        with _hooks.applied():
            super().backward(mp.ones_like(self) if grad_tensor is None else grad_tensor)

    def register_hook(self, hook: Callable[[Any], Any]) -> _hooks.Handle:
        """Call `hook` on each new gradient of this leaf. Unless it returns None, that is what is added to `.grad`."""
        return _hooks.register(self, hook)

    _register_grad_hook = register_hook

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        """Fill the gradient with zeros, if there is one, or with `set_to_zero=False` drop it."""
        self.grad = mp.zeros_like(self.grad) if set_to_zero and self.grad is not None else None

    clear_grad = _zero_grads = clear_gradient

    def item(self, *args: int) -> Any:
        """The only element, or the one at a flat index or at an index for each dim, as a Python number."""
        if len(args) > 1 and len(args) != self.ndim:
            raise mp.IndexingError(f"item takes one flat index or {self.ndim} for a shape of {self.shape}, not {args}")
        if len(args) == 1:
            return mp.ravel(self)[args[0]].item()
        return mp.Tensor.item(self[args] if args else self)

    def __getitem__(self, key: Any) -> Any:
        """As in NumPy, but integers are applied before arrays: `x[0, :, rows]` is `x[0][:, rows]`."""
        entries = [_plain(entry) for entry in (key if isinstance(key, tuple) else (key,))]
        if not (any(map(_is_position, entries)) and any(map(_is_array, entries))):
            return retyped(Tensor, super().__getitem__(tuple(entries)))
        first: list[Any] = []
        second: list[Any] = []
        for entry in entries:
            first += [slice(None)] * _dims_indexed_by(entry) if _is_array(entry) else [entry]
            if not _is_position(entry):
                second.append(entry if _is_array(entry) or entry is ... else slice(None))
        return retyped(Tensor, super().__getitem__(tuple(first))[tuple(second)])

    def set_value(self, value: Any) -> None:
        """Write a new value."""
        mp.assign(self, value)


def _plain(entry: Any) -> Any:
    """An entry of a key, with a tuple for its shape."""
    if isinstance(entry, Tensor):
        return mp.astype(entry, entry.dtype)
    return np.array(entry) if isinstance(entry, list) and entry else entry


def _is_array(entry: Any) -> bool:
    return getattr(entry, "ndim", 0) > 0


def _is_position(entry: Any) -> bool:
    return is_integer(entry) and not _is_array(entry)


def _dims_indexed_by(array: Any) -> int:
    return array.ndim if array.dtype == mp.bool_ else 1


class Parameter(Tensor, mp.nn.Parameter):
    """A Tensor that a Layer trains, with the settings of its `ParamAttr`."""

    name = ""
    optimize_attr: dict[str, float] = {"learning_rate": 1.0}
    regularizer: Any = None
    need_clip = True

    @property
    def trainable(self) -> bool:
        """The opposite of `stop_gradient`."""
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, wanted: bool) -> None:
        self.stop_gradient = not wanted

    def _with_value(self, value: mp.Tensor) -> "Parameter":
        """A new Parameter with the same settings."""
        twin = Parameter(value, False)
        twin.name, twin.optimize_attr = self.name, dict(self.optimize_attr)
        twin.regularizer, twin.need_clip = self.regularizer, self.need_clip
        return twin
