"""Train a GPT on any number of ranks: mpirun -n 8 python train.py"""

import argparse
import itertools
import os
import pydoc_data.topics
import sys
import time
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import tqdm

import mpipar as mp


def train(args: argparse.Namespace) -> None:
    tp = args.tp or (-1 if args.dp else 2 if mp.world_size() % (4 * args.pp) == 0 else 1)
    mesh = mp.make_mesh(pp=args.pp, dp=args.dp or -1, tp=tp)
    stop = mp.io.StopSignal() if args.checkpoint else None

    tokenizer = mp.io.Tokenizer.from_pretrained(args.pretrained) if args.pretrained else mp.io.Tokenizer()
    training, held_out = windows(args, tokenizer)
    by_rows = {"dp": mp.Shard(0)}
    loader = mp.io.DataLoader(training, args.batch, mesh, by_rows, shuffle=True, seed=args.seed, drop_last=True)

    mp.random.seed(args.seed)
    if args.pretrained:
        model = mp.models.GPT.from_pretrained(args.pretrained, mesh, dropout=args.dropout).train()
    else:
        model = mp.models.GPT(256, args.sequence, args.width, args.layers, args.heads, args.dropout, mesh)
    if args.zero == 3:
        mp.shard_parameters(model, "dp")
    optimizer = mp.optim.AdamW(model.parameters(), args.lr, shard_over="dp" if args.zero else None)
    warmup = max(args.steps // 10, 0 if args.pretrained else 40)  # with less, a new model's training is chaotic
    rate = mp.optim.warmup_cosine(args.lr, max(args.steps, warmup), warmup, floor=args.lr / 10)

    def loss_of(rows: mp.Tensor) -> mp.Tensor:
        return mp.cross_entropy(model(rows[:, :-1]), rows[:, 1:])

    in_pieces = mp.microbatch(loss_of, args.micro_batches, combine="mean", schedule=args.schedule, split="strided")
    evaluate = mp.jit(loss_of)

    @mp.jit
    def step(rows: mp.Tensor) -> mp.Tensor:
        loss = in_pieces(rows)
        loss.backward()
        mp.optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def held_out_loss() -> float:
        batches = list(itertools.islice(mp.io.DataLoader(held_out, args.batch, mesh, by_rows, shuffle=True), 8))
        model.eval()
        with mp.no_grad():
            losses = [evaluate(rows).item() for rows in batches]
        model.train()
        return float(np.average(losses, weights=[len(rows) for rows in batches]))

    if args.plan:
        plan = step.plan(next(iter(loader)))
        return mp.print(plan) if args.plan == "-" else plan.save(args.plan)

    state, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    sizes = f"--layers {len(model.blocks)} --width {model.width} --heads {model.heads} --sequence {args.sequence}"
    if args.resume:
        saved = mp.load(args.checkpoint, {}, strict=False).get("sizes", "another program")
        require(saved == sizes, f"{args.checkpoint} is from a run with {saved}, not {sizes}; use the same sizes")
        done = mp.load(args.checkpoint, state)["step"]
    log = mp.io.StepLog(args.log, keep=done)
    before = f", held-out loss {held_out_loss():.3f} at the start" if args.pretrained else ""
    mp.print(f"Training {model} on {mesh} from step {done + 1}{before}")

    steps, began, scores = range(done + 1, args.steps + 1), time.perf_counter(), {}
    steady = steps[:8][-5:]  # a few steps after compiling is over
    with tqdm(initial=done, total=args.steps, disable=mp.rank() > 0, file=sys.stdout) as bar, ExitStack() as profile:
        for number, rows in zip(steps, loader.forever()):
            if args.profile and number == steady[0]:
                profile.enter_context(mp.profile(args.profile))
            optimizer.lr = rate(number - 1)
            loss = step(rows).item()
            if number == steady[-1]:
                profile.close()
            speed = (number - done) * args.batch * args.sequence / (time.perf_counter() - began)
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
            bar.update()
            scores = {"held_out_loss": held_out_loss()} if number == args.steps else {}
            log.write(number, loss=loss, **scores)
            stopping = stop and number < args.steps and (stop.received() or number == args.stop_after)
            if stopping or (args.checkpoint and (number == args.steps or number % args.save_every == 0)):
                mp.save(args.checkpoint, state | {"step": number, "sizes": sizes})
            if stopping:
                bar.close()
                return mp.print(f"Stopped at step {number} of {args.steps}; go on with --resume")

    mp.print(f"Held-out loss: {scores.get('held_out_loss') or held_out_loss():.3f}")
    sample = model.generate(tokenizer.encode("The"), 40 if args.pretrained else 200, temperature=0.7, top_k=40)
    mp.print(f"Sample: {tokenizer.decode(sample)}")


def windows(args: argparse.Namespace, tokenizer: mp.io.Tokenizer) -> list[np.ndarray]:
    """Views of every sequence with the token after it: in the text's first nine tenths, and in the last."""
    manual = "".join(pydoc_data.topics.topics.values())
    tokens = mp.io.load_text(args.data, tokenizer, args.encoding) if args.data else tokenizer.encode(manual)
    size, least = len(tokens), max(10 * (args.sequence + 1), 2 * (args.sequence + args.batch))
    require(size >= least, f"{args.data or 'the text'} is too short: it has {size} tokens, and {least} are needed")
    return [sliding_window_view(part, args.sequence + 1) for part in np.split(tokens, [size - size // 10])]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.error = lambda message: require(False, message)  # type: ignore[assignment, method-assign, return-value]
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="text to train on (default: Python's reference manual)")
    add("--encoding", help="of --data, if it is not Unicode, such as cp1252")
    add("--pretrained", metavar="NAME", help="fine-tune this GPT-2: a Hugging Face name or a folder")
    for name, (default, text) in {
        "steps": (400, "steps of the whole run"),
        "batch": (None, "sequences in a step, on all ranks together (default: 32, or 4 with --pretrained)"),
        "sequence": (64, "tokens in a sequence"),
        "layers": (2, "blocks of a new model"),
        "width": (128, "size of a token's vector in a new model"),
        "heads": (4, "attention heads of a new model"),
        "dp": (None, "data-parallel ranks (default: those that are left)"),
        "tp": (None, "tensor-parallel ranks (default: 2 if that leaves an even --dp, else 1)"),
        "pp": (1, "pipeline stages"),
        "micro-batches": (2, "pieces that a batch is cut into"),
        "save-every": (100, "steps between saves to --checkpoint"),
        "stop-after": (None, "save and stop at this step"),
    }.items():
        add(f"--{name}", type=count, default=default, metavar="N", help=text + f" (default: {default})" * bool(default))
    add("--schedule", default="interleave", help="interleave (default), sequential, gpipe, 1f1b or zero_bubble")
    add("--zero", type=int, nargs="?", const=1, choices=[1, 3], help="split the optimizer over dp; 3: parameters too")
    add("--lr", type=float, help="peak learning rate (default: 3e-3, or 1e-4 with --pretrained)")
    add("--dropout", type=float, default=0.0, metavar="P", help="probability of dropout (default: 0)")
    add("--seed", type=int, default=0, metavar="N", help="of weights, dropout and the order of data (default: 0)")
    add("--log", type=Path, metavar="FILE", help="write a JSON line for each step")
    add("--checkpoint", type=Path, metavar="FILE", help="save here: regularly, at the end, and on SIGUSR1 or SIGTERM")
    add("--resume", action="store_true", help="go on from --checkpoint, on any mesh and number of ranks")
    add("--profile", metavar="FILE", help="write a Perfetto trace of a few steps")
    add("--plan", nargs="?", const="-", metavar="FILE", help="print a step's plan, or save it as HTML, and exit")
    with redirect_stdout(StringIO() if mp.rank() else sys.stdout):  # one --help, not one for each rank
        fine_tuning = parser.parse_args().pretrained
    parser.set_defaults(batch=4 if fine_tuning else 32, lr=1e-4 if fine_tuning else 3e-3)
    args = parser.parse_args()
    require(args.micro_batches <= args.batch, f"{args.batch} rows cannot make {args.micro_batches} micro-batches")
    files = [os.path.realpath(path) for path in (args.data, args.log, args.checkpoint, args.profile, args.plan) if path]
    require(len(set(files)) == len(files), "two flags name the same file, and one would overwrite the other")
    if path := args.checkpoint:
        require(args.resume or not path.exists(), f"{path} exists; go on with --resume, or delete it to start again")
        require(os.access(path.parent, os.W_OK), f"cannot write {path}: its folder is missing or read-only")
    else:
        wanted = args.resume or args.stop_after or args.save_every != parser.get_default("save_every")
        require(not wanted, "--resume, --stop-after and --save-every need --checkpoint FILE")
    return args


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {text!r}")
    return int(text)


def require(condition: object, message: str) -> None:
    if not condition:
        raise mp.ArgumentError(message)


if __name__ == "__main__":
    try:
        train(arguments())
    except mp.Error as error:  # every rank has it, and one says it
        mp.print(f"error: {error}", file=sys.stderr)
        mp.barrier()
        sys.exit(1)
