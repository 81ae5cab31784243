"""Paddle's Tensor, Parameter and ProcessMesh."""

from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse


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

    def clear_grad(self) -> None:
        """Drop the gradient."""
        self.grad = None

    clear_gradient = clear_grad

    def set_value(self, value: Any) -> None:
        """Write a new value."""
        mp.assign(self, value)


class Parameter(Tensor, mp.nn.Parameter):
    """A Tensor that a Layer trains."""
