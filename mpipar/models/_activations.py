"""The activations of a feed-forward net, under the names that `transformers` gives them in config.json."""

import math
from collections.abc import Callable

from mpipar._ops.activations import gelu, leaky_relu, relu, silu, softplus
from mpipar._ops.pointwise import clip, erf, sigmoid, sqrt, square, tanh
from mpipar._tensor.tensor import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), gelu),
    **dict.fromkeys(("gelu", "gelu_python"), lambda x: gelu(x, "none")),
    **dict.fromkeys(("silu", "swish"), silu),
    "gelu_10": lambda x: clip(gelu(x, "none"), -10, 10),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "hardswish": lambda x: x * clip(x + 3, 0, 6) / 6,
    "laplace": lambda x: (1 + erf((x - 0.707107) / (0.282095 * math.sqrt(2)))) / 2,
    "leaky_relu": leaky_relu,
    "linear": lambda x: x,
    "mish": lambda x: x * tanh(softplus(x)),
    "relu": relu,
    "relu2": lambda x: square(relu(x)),
    "relu6": lambda x: clip(x, 0, 6),
    "sigmoid": sigmoid,
    "sqrtsoftplus": lambda x: sqrt(softplus(x)),
    "tanh": tanh,
}
