"""Train a byte-level GPT on any number of ranks: mpirun -n 8 python train.py"""

import argparse
import json
import pydoc_data.topics
import sys
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

import mpipar as mp


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=400)
    add("--data", type=Path)
    add("--dp", type=int)
    add("--tp", type=int)
    add("--pp", type=int, default=1)
    add("--zero", type=int, nargs="?", const=1, default=0, choices=[0, 1, 3])
    add("--micro-batches", type=int, default=2)
    add("--schedule", default="interleave")
    add("--seed", type=int, default=0)
    add("--dropout", type=float, default=0.0)
    add("--lr", type=float, default=3e-3)
    for name, default in {"layers": 2, "width": 128, "heads": 4, "sequence": 64, "batch": 32}.items():
        add(f"--{name}", type=int, default=default)
    add("--log", type=Path)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    ranks = mp.world_size()
    tp = args.tp or (ranks // (args.dp * args.pp) if args.dp else 2 if ranks // args.pp % 4 == 0 else 1)
    mesh = mp.make_mesh(pp=args.pp, dp=args.dp or -1, tp=tp)
    text = args.data.read_bytes() if args.data else "".join(pydoc_data.topics.topics.values()).encode()
    tokens = np.frombuffer(text, np.uint8)
    held_out, tokens = tokens[-len(tokens) // 10 :], tokens[: -len(tokens) // 10]
    mp.print(f"Training on {mesh}")

    mp.random.seed(args.seed)
    model = mp.models.GPT(256, args.sequence, args.width, args.layers, args.heads, args.dropout, mesh)
    if args.zero == 3:
        mp.shard_parameters(model, "dp")
    optimizer = mp.optim.AdamW(model.parameters(), args.lr, shard_over="dp" if args.zero else None)
    rate = mp.optim.warmup_cosine(args.lr, args.steps, warmup=args.steps // 10, floor=args.lr / 10)

    def loss_of(rows: mp.Tensor) -> mp.Tensor:
        return mp.cross_entropy(model(rows[:, :-1]), rows[:, 1:])

    @mp.jit
    def step(rows: mp.Tensor) -> mp.Tensor:
        loss = mp.microbatch(loss_of, args.micro_batches, combine="mean", schedule=args.schedule, split="strided")(rows)
        loss.backward()
        mp.optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    rng = np.random.default_rng(args.seed)

    def batch(source: np.ndarray) -> mp.Tensor:
        starts = rng.integers(0, len(source) - args.sequence, (args.batch, 1))
        return mp.shard_tensor(source[starts + np.arange(args.sequence + 1)], mesh, {"dp": mp.Shard(0)})

    lines, began = [], time.perf_counter()
    for number in (bar := tqdm(range(args.steps), disable=mp.rank() > 0, file=sys.stdout)):
        optimizer.lr = rate(number)
        lines.append({"step": number + 1, "loss": step(batch(tokens)).item()})
        speed = (number + 1) * args.batch * args.sequence / (time.perf_counter() - began)
        bar.set_postfix_str(f"loss {lines[-1]['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)

    model.eval()
    with mp.no_grad():
        evaluate = mp.jit(loss_of)
        lines[-1]["held_out_loss"] = float(np.mean([evaluate(batch(held_out)).item() for _ in range(8)]))
    mp.print(f"Held-out loss: {lines[-1]['held_out_loss']:.3f}")
    mp.print(bytes(model.generate(b"The ", 100, 0.7).tolist()).decode(errors="replace"))
    if args.log and mp.rank() == 0:
        args.log.write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
