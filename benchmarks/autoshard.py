"""The step that `autoshard` chooses, beside its prediction and beside layouts written by hand, which take turns.

    python benchmarks/autoshard.py [--only gpt llama image] [--links none 1gbit] [--explain]

Two ranks run on one host, and then on two with a limited link between them, which needs root. `llama` needs torch and
transformers.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from link import MPIRUN, across_link

import mpipar as mp

TURNS = 11
ROWS, LATER, WHOLE = [mp.Shard(0)], [mp.Shard(2)], [mp.Replicate()]


class ByHand(NamedTuple):
    """A layout on one axis."""

    axis: str
    placements: list
    plan: dict | None = None
    zero: bool = False
    pieces: int = 1


class Task(NamedTuple):
    """`build` takes a mesh or None."""

    build: Callable
    loss: Callable
    batch: tuple
    by_hand: dict[str, ByHand]


def for_tokens(megatron: dict | None) -> dict[str, ByHand]:
    return {
        "dp": ByHand("dp", ROWS),
        "dp, ZeRO-1": ByHand("dp", ROWS, zero=True),
        "tp": ByHand("tp", WHOLE, megatron),
        "tp, interleaved": ByHand("tp", WHOLE, megatron, pieces=2),
    }


def gpt() -> Task:
    tokens = np.random.default_rng(0).integers(0, 256, (16, 129))
    return Task(
        lambda mesh: mp.models.GPT(256, 128, 256, 4, 8, mesh=mesh),
        lambda model, rows: mp.cross_entropy(model(rows[:, :-1]), rows[:, 1:]),
        (tokens,),
        for_tokens(None),
    )


def llama() -> Task:
    import torch
    import transformers

    def build(_: object) -> mp.nn.Module:
        torch.manual_seed(0)
        sizes = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 3}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, use_cache=False)
        return mp.from_torch(transformers.LlamaForCausalLM(config))

    rows = [f"model.layers.*.{name}_proj.weight" for name in ("*.[qkv]", "mlp.gate", "mlp.up")]
    megatron = dict.fromkeys([*rows, "lm_head.weight", "model.embed_tokens.weight"], ROWS)
    megatron |= {f"model.layers.*.*.{name}_proj.weight": [mp.Shard(1)] for name in ("o", "down")}
    tokens = np.random.default_rng(0).integers(0, 8192, (4, 256))
    return Task(build, lambda model, x: model(input_ids=x, labels=x).loss, (tokens,), for_tokens(megatron))


def image() -> Task:
    def build(_: object) -> mp.nn.Module:
        sizes = 3, 32, 32, 32, 3
        layers = [x for a, b in zip(sizes, sizes[1:]) for x in (mp.nn.Conv2d(a, b, 3, padding=1), mp.relu)]
        return mp.nn.Sequential(*layers[:-1])

    channels = {"[04].*": ROWS, "[26].weight": [mp.Shard(1)]}
    by_hand = {
        "height": ByHand("sp", LATER),
        "width": ByHand("sp", [mp.Shard(3)]),
        "channels": ByHand("tp", WHOLE, channels),
    }
    pixels = np.random.default_rng(0).standard_normal((1, 3, 512, 512), np.float32)
    return Task(build, lambda model, x: mp.mse_loss(model(x), x), (pixels,), by_hand)


TASKS = {"gpt": gpt, "llama": llama, "image": image}


def stepper(model: mp.nn.Module, loss_fn: Callable, batch: tuple, shard_over: str | None) -> Callable[[], float]:
    optimizer = mp.optim.AdamW(model.parameters(), 1e-4, shard_over=shard_over)

    @mp.jit
    def step(*batch):
        (loss := loss_fn(*batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return lambda: step(*batch).item()


def by_hand(task: Task, way: ByHand) -> Callable[[], float]:
    mp.random.seed(0)
    mesh = mp.make_mesh(**{way.axis: -1})
    model = task.build(mesh)
    if not isinstance(model, mp.models.GPT):
        mp.parallelize(model, mesh, way.plan)
    loss_fn = mp.microbatch(lambda *batch: task.loss(model, *batch), way.pieces, combine="mean", schedule="interleave")
    batch = tuple(mp.shard_tensor(x, mesh, way.placements) for x in task.batch)
    return stepper(model, loss_fn, batch, way.axis if way.zero else None)


def seconds(step: Callable[[], float]) -> float:
    mp.barrier()
    start = time.perf_counter()
    step()
    mp.barrier()
    return time.perf_counter() - start


def compare(name: str, link: str, explains: bool) -> None:
    task = TASKS[name]()
    mp.random.seed(0)
    model = task.build(None)
    choice = mp.autoshard(model, lambda *batch: task.loss(model, *batch), *task.batch, combine="mean")
    steps = {"chosen": stepper(model, choice.loss_fn, choice.shard(*task.batch), choice.shard_over)}
    steps |= {label: by_hand(task, way) for label, way in task.by_hand.items()}
    losses = {label: [step() for _ in range(3)] for label, step in steps.items()}
    for label, found in losses.items():
        np.testing.assert_allclose(found, losses["chosen"], 2e-3, err_msg=label)
    turns = [[*map(seconds, steps.values())] for _ in range(TURNS)]
    ms = {label: 1e3 * statistics.median(times) for label, times in zip(steps, zip(*turns))}
    if explains:
        mp.print(f"{choice}\n{choice.script}\n{ms}\n{mp.Machine.measure()}")
    chosen, best = ms.pop("chosen"), min(ms, key=ms.get)
    axes = ", ".join(choice.mesh.dim_names) + ", ZeRO-1" * bool(choice.shard_over)
    cells = axes + ", interleaved" * (choice.micro_batches > 1), f"{chosen:.0f}", f"{1e3 * choice.seconds:.0f}"
    mp.print(f"| {name} | {link} | {' | '.join(cells)} | {best} | {ms[best]:.0f} | {max(ms.values()):.0f} |")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--links", nargs="+", default=["none", "1gbit"])
parser.add_argument("--explain", action="store_true", help="print each choice, all times and the machine too")
parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
settings = parser.parse_args()
if settings.worker:
    compare(*settings.worker, settings.explain)
    sys.exit()

print("\n| Model | link | chosen | its ms | predicted | best by hand | its ms | worst by hand |\n" + "|---" * 8 + "|")
for link in settings.links:
    for name in settings.only:
        words = *sys.argv, "--worker", name, link
        if link == "none":
            print(subprocess.check_output([*MPIRUN, "-n", "2", sys.executable, *words], text=True), end="", flush=True)
        else:
            print(across_link(link, *words), end="", flush=True)
