"""The models that every system trains, written once against a few functions that each system supplies.

All are float32, with weights as [in, out]. `cut` is the dim of a weight that tensor parallelism splits.
"""

import argparse
import json
import resource
import statistics
import time
from dataclasses import dataclass, field

import numpy as np

RATE, DECAY = 1e-3, 0.01


@dataclass
class Model:
    """Seeded weights and one batch."""

    name: str
    layers: int
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    cut: dict[str, int] = field(default_factory=dict)
    batch: tuple[np.ndarray, ...] = ()
    heads: int = 8


def build(name: str, depth: int = 1, rows: int = 1) -> Model:
    """The model called `name`, with `depth` times its layers and `rows` times its batch."""
    model, rng = Model(name, 4 * depth), np.random.default_rng(1)

    def draw(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def add(key: str, *shape: int, cut: int | None = None, std: float = 0.02) -> None:
        model.weights[key] = std * draw(*shape)
        if cut is not None:
            model.cut[key] = cut

    def add_pair(layer: int, width: int, hidden: int, out: int, std: float = 0.02) -> None:
        add(f"up{layer}", width, hidden, cut=1, std=std)
        add(f"down{layer}", hidden, out, cut=0, std=std)

    if name == "tiny":
        add_pair(0, 32, 64, 64, std=0.2)
        model.batch = (draw(128 * rows, 32),)
    elif name == "mlp":
        for layer in range(model.layers):
            add_pair(layer, 512, 2048, 512)
        model.batch = draw(256 * rows, 512), draw(256 * rows, 512)
    else:
        for key, size in {"tokens": 256, "positions": 128, "head": 256}.items():
            add(key, size, 256)
        for layer in range(model.layers):
            add_pair(layer, 256, 1024, 256)
            for key in "query", "key", "value", "mix":
                add(f"{key}{layer}", 256, 256, cut=int(key != "mix"))
        for norm in range(2 * model.layers + 1):
            model.weights |= {f"gain{norm}": np.ones(256, np.float32), f"bias{norm}": np.zeros(256, np.float32)}
        model.batch = tuple(rng.integers(0, 256, (2, 16 * rows, 128)))
    return model


def loss(f, model: Model, w: dict, x, y=None):
    """The loss of a batch. `f.enter` and `f.leave` bracket the tensor-parallel parts, for a system that needs it."""

    def feed_forward(h, layer):
        return f.leave(f.gelu(f.enter(h) @ w[f"up{layer}"]) @ w[f"down{layer}"])

    def norm(h, number):
        return f.layer_norm(h, w[f"gain{number}"], w[f"bias{number}"])

    if model.name == "tiny":
        return f.relu(f.leave(x @ w["up0"] @ w["down0"])).mean()
    if model.name == "mlp":
        for layer in range(model.layers):
            x = x + feed_forward(x, layer)
        return ((x - y) ** 2).mean()
    x = f.lookup(w["tokens"], x) + w["positions"]
    for layer in range(model.layers):
        h, by_head = f.enter(norm(x, 2 * layer)), (*x.shape[:2], -1, x.shape[2] // model.heads)
        q, k, v = ((h @ w[f"{key}{layer}"]).reshape(by_head).swapaxes(1, 2) for key in ("query", "key", "value"))
        x = x + f.leave(f.attention(q, k, v).swapaxes(1, 2).reshape((*x.shape[:2], -1)) @ w[f"mix{layer}"])
        x = x + feed_forward(norm(x, 2 * layer + 1), layer)
    return f.cross_entropy(norm(x, 2 * model.layers) @ w["head"], y)


def options() -> argparse.Namespace:
    """What to train, and on which mesh."""
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=["tiny", "mlp", "gpt"])
    for name, default in {"dp": 1, "tp": 1, "depth": 1, "rows": 1, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--variant", default="")
    return parser.parse_args()


def timed(step, steps: int) -> str:
    """Run `step`, which returns a float, and describe the run as JSON. The first three steps warm up."""
    marks, losses = [time.perf_counter()], []
    for _ in range(steps + 3):
        losses.append(step())
        marks.append(time.perf_counter())
    seconds, peak = np.diff(marks), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return json.dumps(
        {"ms": 1e3 * statistics.median(seconds[3:]), "first": seconds[0], "losses": losses[:3], "MiB": peak}
    )
