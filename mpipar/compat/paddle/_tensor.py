"""Paddle's Tensor, Parameter and ProcessMesh."""

from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import is_integer
from mpipar.compat._foreign import refuse, retyped


class ProcessMesh(mp.ProcessMesh):
    """`mp.ProcessMesh` with Paddle's names."""

    def __init__(self, mesh: Any, dim_names: Any = None) -> None:
        super().__init__(mesh, dim_names)

    @property
    def shape(self) -> Any:
        """The size of each axis, as a list."""
        return list(super().shape)

    @property
    def dim_names(self) -> Any:
        """The name of each axis, as a list."""
        return list(super().dim_names)

    @property
    def process_ids(self) -> list[int]:
        """The ranks, flattened."""
        return self.ranks.ravel().tolist()

    def get_dim_size(self, dim: str | int) -> int:
        """The size of the axis with this name or index."""
        return self.size(dim) if isinstance(dim, str) else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        refuse(f"paddle.distributed.ProcessMesh.{name}")


class Tensor(mp.Tensor):
    """`mp.Tensor` with Paddle's names. The functions of `paddle` that take a tensor first are its methods too."""

    @property
    def shape(self) -> Any:
        """The global shape, as a list."""
        return list(super().shape)

    @property
    def _local_shape(self) -> list[int]:
        return list(self.local_shape)

    @property
    def process_mesh(self) -> ProcessMesh:
        """The ranks that hold it."""
        return ProcessMesh(self.mesh.ranks, self.mesh.dim_names)

    @property
    def stop_gradient(self) -> bool:
        """Whether no gradient flows into it."""
        return not self.requires_grad

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        try:
            self.requires_grad = not stop
        except mp.GradientError:  # a computed tensor is cut off from what it was computed from
            mp.Tensor.__init__(self, self)

    def backward(self, grad_tensor: Any = None, retain_graph: bool = False) -> None:
        """Add the gradients to the leaves' `.grad`. The cotangent is ones by default, whatever the shape."""
        super().backward(mp.ones_like(self) if grad_tensor is None else grad_tensor)

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        """Fill the gradient with zeros, if there is one, or with `set_to_zero=False` drop it."""
        self.grad = mp.zeros_like(self.grad) if set_to_zero and self.grad is not None else None

    clear_grad = clear_gradient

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
    """A Tensor that a Layer trains."""
