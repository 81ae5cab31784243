"""JAX trains a model in one process, with a CPU device for each rank, and with its state donated."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import models
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

run = models.options()
jax.config.update("jax_num_cpu_devices", run.dp * run.tp)
model = models.build(run.model, run.depth, run.rows)
mesh = Mesh(np.reshape(jax.devices(), (run.dp, run.tp)), ("dp", "tp"))


def attention(q, k, v):
    scores = jnp.einsum("bhqw,bhkw->bhqk", q, k) * q.shape[-1] ** -0.5
    return jax.nn.softmax(jnp.where(np.tri(q.shape[2], dtype=bool), scores, -np.inf)) @ v


functions = SimpleNamespace(
    relu=jax.nn.relu,
    gelu=jax.nn.gelu,
    layer_norm=lambda x, gain, bias: jax.nn.standardize(x, epsilon=1e-5) * gain + bias,
    cross_entropy=lambda z, labels: (
        jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[..., None], -1)[..., 0]
    ).mean(),
    attention=attention,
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
    loss, gradients = jax.value_and_grad(partial(models.loss, functions, model))(weights, *batch)
    return {key: update(count + 1, gradients[key], *entry) for key, entry in state.items()}, count + 1, loss


def step() -> float:
    global state, count
    state, count, loss = jax.block_until_ready(advance(state, count, *batch))
    return loss.item()


print(models.timed(step, run.steps))
