"""mpipar trains a model. With `--variant floor`, only the time in its products and convolutions counts."""

import json
import statistics
from functools import partial
from types import SimpleNamespace

import models
import timing

import mpipar as mp
from mpipar._runtime.hooks import call_observers

run = timing.options()
model, mesh = models.Model(run.model, run.depth, run.rows), mp.make_mesh(dp=run.dp, tp=run.tp)
cuts = {key: {"tp": mp.Shard(dim)} for key, dim in model.cut.items()}
weights = {key: mp.nn.Parameter(mp.shard_tensor(a, mesh, cuts.get(key, {}))) for key, a in model.weights.items()}
batch = [mp.shard_tensor(array, mesh, {"dp": mp.Shard(0)}) for array in model.batch]
SAME = "relu gelu silu sigmoid tanh layer_norm rms_norm batch_norm conv2d max_pool2d concatenate cross_entropy"
functions = SimpleNamespace(
    **{name: getattr(mp, name) for name in SAME.split()},
    array=mp.tensor,
    dense=lambda x, matrix, bias=None: x @ matrix if bias is None else x @ matrix + bias,
    exact_gelu=partial(mp.gelu, approximate=False),
    attention=lambda q, k, v, mask=None: mp.attention(q, k, v, mask=mask, causal=mask is None),
    fold=lambda advance, state, xs: mp.scan(lambda state, x: (advance(state, x), ()), state, xs)[0],
    lookup=partial(mp.take, axis=0),
    enter=lambda x: x,
    leave=lambda x: x,
)
if run.model == "tiny":
    optimizer = mp.optim.SGD(weights.values(), models.RATE)
else:
    optimizer = mp.optim.AdamW(weights.values(), models.RATE, weight_decay=models.DECAY, shard_over="dp")


@mp.jit
def step(*batch):
    with mp.autocast(enabled=run.autocast):
        loss = model.loss(functions, weights, *batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def seconds_in_products() -> float:
    """Of one step. Attention counts whole, softmax and all, since its products cannot be timed apart."""
    spans = []
    call_observers.append(lambda call, start, stop, arrived: spans.append((stop - start) * (call.step.flops > 0)))
    step(*batch)
    call_observers.pop()
    return sum(spans)


report = json.loads(timing.timed(lambda: step(*batch).item(), run.steps))
if run.variant == "floor":
    report["ms"] = 1e3 * statistics.median(seconds_in_products() for _ in range(run.steps))
mp.print(json.dumps(report))
