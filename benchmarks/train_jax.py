"""JAX trains a model in one process, with its state donated, on one CPU device or on one for each rank."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import models
import numpy as np
import timing
from jax.sharding import Mesh, NamedSharding, PartitionSpec

run = timing.options()
jax.config.update("jax_num_cpu_devices", run.dp * run.tp)
model = models.Model(run.model, run.depth, run.rows)
mesh = Mesh(np.reshape(jax.devices(), (run.dp, run.tp)), ("dp", "tp"))


def lowered(*arrays):
    return (x.astype(jnp.bfloat16) if run.autocast else x for x in arrays)


def dense(x, matrix, bias=None):
    product = jnp.matmul(*lowered(x, matrix), preferred_element_type=jnp.float32)
    return product if bias is None else product + bias


def attention(q, k, v, mask=None):
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    seen = np.tri(q.shape[2], dtype=bool) if mask is None else mask
    return dense(jax.nn.softmax(jnp.where(seen, dense(q, k.mT) * q.shape[-1] ** -0.5, -np.inf)), v)


def conv2d(x, filters, stride, padding, groups):
    window = {"window_strides": (stride,) * 2, "padding": [(padding,) * 2] * 2, "feature_group_count": groups}
    return jax.lax.conv_general_dilated(*lowered(x, filters), **window).astype(jnp.float32)


def max_pool2d(x, side, stride, padding):
    sides = [(0, 0), (0, 0), *[(padding,) * 2] * 2]
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, side, side), (1, 1, stride, stride), sides)


def batch_norm(x, gain, bias):
    return jax.nn.standardize(x, (0, 2, 3), epsilon=1e-5) * gain.reshape(-1, 1, 1) + bias.reshape(-1, 1, 1)


functions = SimpleNamespace(
    **{function.__name__: function for function in (dense, attention, conv2d, max_pool2d, batch_norm)},
    **{name: getattr(jax.nn, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")},
    array=jnp.asarray,
    concatenate=jnp.concatenate,
    exact_gelu=partial(jax.nn.gelu, approximate=False),
    rms_norm=lambda x, gain: gain * x * jax.lax.rsqrt(1e-6 + jnp.square(x).mean(-1)[..., None]),
    fold=lambda advance, state, xs: jax.lax.scan(lambda state, x: (advance(state, x), ()), state, xs)[0],
    layer_norm=lambda x, gain, bias: jax.nn.standardize(x, epsilon=1e-5) * gain + bias,
    cross_entropy=lambda z, labels: (
        jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[..., None], -1)[..., 0]
    ).mean(),
    lookup=lambda table, index: table[index],
    enter=lambda x: x,
    leave=lambda x: x,
)


def placed(array, axis, dim):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*([] if dim is None else [None] * dim + [axis]))))


def adamw(count, gradient, weight, mean, square):
    mean, square = mean + 0.1 * (gradient - mean), square + 0.001 * (gradient * gradient - square)
    change = mean / (1 - 0.9**count) / (1e-8 + jnp.sqrt(square / (1 - 0.999**count)))
    return weight * (1 - models.RATE * models.DECAY) - models.RATE * change, mean, square


def sgd(count, gradient, weight):
    return (weight - models.RATE * gradient,)


update, moments = (sgd, 0) if run.model == "tiny" else (adamw, 2)
state = {
    key: tuple(placed(array * (index == 0), "tp", model.cut.get(key)) for index in range(1 + moments))
    for key, array in model.weights.items()
}
batch, count = [placed(array, "dp", 0) for array in model.batch], placed(np.float32(0), "", None)


@partial(jax.jit, donate_argnums=(0, 1), out_shardings=(*jax.tree.map(lambda x: x.sharding, (state, count)), None))
def advance(state, count, *batch):
    weights = {key: entry[0] for key, entry in state.items()}
    loss, gradients = jax.value_and_grad(partial(model.loss, functions))(weights, *batch)
    return {key: update(count + 1, gradients[key], *entry) for key, entry in state.items()}, count + 1, loss


def step() -> float:
    global state, count
    state, count, loss = jax.block_until_ready(advance(state, count, *batch))
    return loss.item()


print(timing.timed(step, run.steps))
