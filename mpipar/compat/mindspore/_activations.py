"""Activations as layers. Each keeps its operator as an attribute, so that it can be given a strategy."""

from collections.abc import Callable
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse
from mpipar.compat.mindspore import ops
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._tensor import Parameter, Tensor, initializer


class Applies(Cell):
    """A layer that is one operator."""

    def __init__(self, name: str, operator: Callable[..., Any]) -> None:
        super().__init__()
        self._name = name
        setattr(self, name, operator)

    def construct(self, x: Any) -> Any:
        """Apply the operator."""
        return getattr(self, self._name)(x)


class Identity(Applies):
    """`ops.Identity`."""

    def __init__(self) -> None:
        super().__init__("identity", ops.Identity())


class ReLU(Applies):
    """`ops.ReLU`."""

    def __init__(self) -> None:
        super().__init__("relu", ops.ReLU())


class GELU(Applies):
    """`ops.GeLU`, or the exact function if not `approximate`."""

    def __init__(self, approximate: bool = True) -> None:
        super().__init__("gelu", ops.GeLU() if approximate else ops.gelu)


class Tanh(Applies):
    """`ops.Tanh`."""

    def __init__(self) -> None:
        super().__init__("tanh", ops.Tanh())


class Sigmoid(Applies):
    """`ops.Sigmoid`."""

    def __init__(self) -> None:
        super().__init__("sigmoid", ops.Sigmoid())


class Softmax(Applies):
    """`ops.Softmax`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__("softmax", ops.Softmax(axis))


class LogSoftmax(Applies):
    """`ops.LogSoftmax`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__("log_softmax", ops.LogSoftmax(axis))


class ReLU6(Applies):
    """`ops.ReLU6`."""

    def __init__(self) -> None:
        super().__init__("relu6", ops.ReLU6())


class HSigmoid(Applies):
    """`ops.HSigmoid`."""

    def __init__(self) -> None:
        super().__init__("hsigmoid", ops.HSigmoid())


class HSwish(Applies):
    """`ops.HSwish`."""

    def __init__(self) -> None:
        super().__init__("hswish", ops.HSwish())


class ELU(Applies):
    """`ops.Elu`."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__("elu", ops.Elu(alpha))


class LeakyReLU(Cell):
    """`x` where it is positive, and else `alpha * x`."""

    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha = alpha

    def construct(self, x: Any) -> Any:
        """Apply the function."""
        return mp.leaky_relu(x, self.alpha)


class PReLU(Cell):
    """`ops.PReLU` with a slope for each channel. A slope that training has made negative is set to 0."""

    def __init__(self, channel: int = 1, w: Any = 0.25) -> None:
        super().__init__()
        self.w = Parameter(initializer(Tensor(w) if isinstance(w, list) else w, channel), "a")
        self.prelu, self.relu = ops.PReLU(), ops.ReLU()

    def construct(self, x: Any) -> Any:
        """Apply the function."""
        result = self.prelu(x, self.relu(self.w).astype(x.dtype))
        if self.training:
            mp.assign(self.w, mp.relu(self.w.detach()))
        return result


_KINDS = ELU, GELU, HSigmoid, HSwish, LeakyReLU, LogSoftmax, PReLU, ReLU, ReLU6, Sigmoid, Softmax, Tanh


def get_activation(name: str | None) -> Cell | None:
    """The layer whose name, in lower case, is `name`."""
    kinds = {kind.__name__.lower(): kind for kind in _KINDS}
    return None if name is None else (kinds.get(name) or refuse(f"the activation {name!r}"))()
