"""Layer, and the standard layers. Their first values are Paddle's."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import require, retyped
from mpipar.compat.paddle._tensor import Parameter, Tensor
from mpipar.compat.paddle.nn import functional


class Layer(mp.nn.Module):
    """`mp.nn.Module` with Paddle's names."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`."""
        return retyped(Tensor, super().__call__(*args, **kwargs))

    def create_parameter(self, shape: Any, attr: Any = None, dtype: Any = None, is_bias: bool = False) -> Parameter:
        """Zeros for a bias, and otherwise Xavier's uniform distribution."""
        require("attr", attr, None)
        if is_bias:
            return Parameter(mp.zeros(shape, dtype))
        bound = math.sqrt(6 / ((shape[0] + shape[:2][-1]) * math.prod(shape[2:])))
        return Parameter(mp.random.uniform(shape, -bound, bound, dtype or mp.float32))

    def named_sublayers(self) -> Iterator[tuple[str, mp.nn.Module]]:
        """Each layer inside this one, with its dotted path."""
        return (pair for pair in self.named_modules() if pair[0])

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`load_state_dict`."""
        self.load_state_dict(state_dict)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """Fill the parameters' gradients with zeros, or with `set_to_zero=False` drop them."""
        for parameter in self.parameters():
            Tensor.clear_gradient(parameter, set_to_zero)  # type: ignore[arg-type]  # it may be a native Parameter


class Sequential(Layer, mp.nn.Sequential):
    """Layers, each applied to the result of the last."""


class Linear(Layer):
    """`x @ weight + bias`, with `weight` of shape [in, out]. `bias_attr=False` leaves the bias out."""

    def __init__(self, in_features: int, out_features: int, weight_attr: Any = None, bias_attr: Any = None) -> None:
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias = None if bias_attr is False else self.create_parameter([out_features], bias_attr, is_bias=True)

    def forward(self, x: Any) -> Any:
        """Apply the layer to the last dim of `x`."""
        return functional.linear(x, self.weight, self.bias)


class Embedding(Layer):
    """A table `weight` of shape [num_embeddings, embedding_dim]."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.weight = self.create_parameter([num_embeddings, embedding_dim])

    def forward(self, x: Any) -> Any:
        """The rows at `x`."""
        return functional.embedding(x, self.weight)


class LayerNorm(Layer):
    """Layer norm over the last dims."""

    def __init__(self, normalized_shape: Any, epsilon: float = 1e-5) -> None:
        self.weight, self.bias = Parameter(mp.ones(normalized_shape)), Parameter(mp.zeros(normalized_shape))
        self.epsilon = epsilon

    def forward(self, x: Any) -> Any:
        """Normalise `x`."""
        return mp.layer_norm(x, self.weight, self.bias, self.epsilon)


class Dropout(Layer, mp.nn.Dropout):
    """Dropout in train mode."""


class _Applies(Layer):
    """A layer that calls one of `functional`, with the arguments that it was made with after its inputs."""

    _function: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def forward(self, *inputs: Any) -> Any:
        return getattr(functional, self._function)(*inputs, *self._args, **self._kwargs)


def _applying(name: str, function: str) -> type[Layer]:
    return type(name, (_Applies,), {"_function": function, "__doc__": f"`functional.{function}` as a Layer."})


ReLU, GELU, Silu, Sigmoid, Tanh, Softmax = (
    _applying(name, name.lower()) for name in ("ReLU", "GELU", "Silu", "Sigmoid", "Tanh", "Softmax")
)
MSELoss, L1Loss = _applying("MSELoss", "mse_loss"), _applying("L1Loss", "l1_loss")
CrossEntropyLoss = _applying("CrossEntropyLoss", "cross_entropy")
