"""mpipar trains a model. With `--variant floor`, only the time in its matrix products counts."""

import json
import statistics
from functools import partial
from types import SimpleNamespace

import models

import mpipar as mp
from mpipar._runtime.hooks import call_observers

run = models.options()
model, mesh = models.build(run.model, run.depth, run.rows), mp.make_mesh(dp=run.dp, tp=run.tp)
cuts = {key: {"tp": mp.Shard(dim)} for key, dim in model.cut.items()}
weights = {key: mp.nn.Parameter(mp.shard_tensor(a, mesh, cuts.get(key, {}))) for key, a in model.weights.items()}
batch = [mp.shard_tensor(array, mesh, {"dp": mp.Shard(0)}) for array in model.batch]
functions = SimpleNamespace(
    **{name: getattr(mp, name) for name in ("relu", "gelu", "layer_norm", "cross_entropy")},
    attention=partial(mp.attention, causal=True),
    lookup=partial(mp.take, axis=0),
    enter=lambda x: x,
    leave=lambda x: x,
)
if run.model == "tiny":
    optimizer = mp.optim.SGD(weights.values(), models.RATE)
else:
    optimizer = mp.optim.AdamW(weights.values(), models.RATE, models.DECAY, shard_over="dp")


@mp.jit
def step(*batch):
    loss = models.loss(functions, model, weights, *batch)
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


report = json.loads(models.timed(lambda: step(*batch).item(), run.steps))
if run.variant == "floor":
    report["ms"] = 1e3 * statistics.median(seconds_in_products() for _ in range(run.steps))
mp.print(json.dumps(report))
