"""The command line, its checks, and the settings that follow from it."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NoReturn

import mpipar as mp

_COUNTS = {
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
    "lora": (None, "train only low-rank adapters of this rank, on the linear layers of --pretrained"),
    "stop-after": (None, "save and stop at this step"),
}
"""The flags that take a positive whole number, with their defaults and help."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise, so that one rank reports the mistake."""
        raise mp.ArgumentError(message)


def arguments() -> argparse.Namespace:
    """The flags in `sys.argv`. A mistake in them raises `mp.ArgumentError`."""
    parser = _parser()
    with redirect_stdout(StringIO() if mp.rank() else sys.stdout):  # one --help, not one for each rank
        args = parser.parse_args()
    parser.set_defaults(**dict.fromkeys(("pp", "micro_batches", "schedule")))
    given = parser.parse_args()
    args.sets_pieces = bool(given.micro_batches or given.schedule)
    by_hand = [f"--{name}" for name in ("dp", "tp", "pp", "zero") if getattr(given, name)]
    require(not (args.auto and by_hand), f"--auto chooses the layout itself; leave out {' and '.join(by_hand)}")
    require(args.auto or not (args.memory or args.machine), "--memory and --machine guide a search; add --auto")
    if args.batch is None:
        args.batch = 4 if args.pretrained else 32
    if args.lr is None:
        args.lr = 5e-4 if args.lora else 1e-4 if args.pretrained else 3e-3
    _check(args)
    return args


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(description="Train a language model on any number of ranks: mpirun -n 8 python train.py")
    add = parser.add_argument
    add("--data", type=Path, metavar="PATH", help="a text, JSON Lines, or a folder (default: Python's manual)")
    add("--field", action="append", metavar="NAME", help="--data is JSON Lines, with the text here; may be repeated")
    add("--encoding", help="of --data, such as cp1252 (default: UTF-8, or as its byte-order mark says)")
    add("--pretrained", metavar="NAME", help="fine-tune this GPT-2, Llama, Mistral or Qwen2: a Hub name or a folder")
    add("--tokenizer", metavar="NAME", help="a Hub name or a folder (default: that of --pretrained, or else bytes)")
    add("--export", type=Path, metavar="FOLDER", help="write the finished model and its tokenizer, for transformers")
    add("--bf16", action="store_true", help="multiply in bfloat16; weights and their gradients stay float32")
    for name, (default, text) in _COUNTS.items():
        add(
            f"--{name}",
            type=count,
            default=default,
            metavar="N",
            help=f"{text} (default: {default})" if default else text,
        )
    add("--schedule", default="interleave", help="interleave (default), sequential, gpipe, 1f1b or zero_bubble")
    add("--zero", type=int, nargs="?", const=1, choices=[1, 3], help="split the optimizer over dp; 3: parameters too")
    add("--auto", action="store_true", help="choose the mesh, ZeRO, recomputation and micro-batches by a search")
    add("--memory", metavar="SIZE", help="the most that --auto may plan for a rank, such as 2GiB (default: its share)")
    add("--machine", type=Path, metavar="FILE", help="figures for --auto from `mpipar doctor` (default: measure them)")
    add("--lr", type=float, help="peak learning rate (default: 3e-3; 1e-4 with --pretrained; 5e-4 with --lora)")
    add("--dropout", type=float, default=0.0, metavar="P", help="probability of dropout (default: 0)")
    add("--seed", type=int, default=0, metavar="N", help="of weights, dropout and the order of data (default: 0)")
    add("--log", type=Path, metavar="FILE", help="write a JSON line for each step")
    add("--checkpoint", type=Path, metavar="FILE", help="save here: regularly, at the end, and on SIGUSR1 or SIGTERM")
    add("--resume", action="store_true", help="go on from --checkpoint, on any mesh and number of ranks")
    add("--profile", metavar="FILE", help="write a Perfetto trace of a few steps")
    add("--plan", nargs="?", const="-", metavar="FILE", help="print a step's plan, or save it as HTML, and exit")
    return parser


def _check(args: argparse.Namespace) -> None:
    require(args.micro_batches <= args.batch, f"{args.batch} rows cannot make {args.micro_batches} micro-batches")
    require(args.pretrained or not args.lora, "--lora adapts a model that is already trained; add --pretrained NAME")
    require(args.data or not args.field, "--field names a field of JSON Lines; add --data PATH")
    written = [path for path in (args.log, args.checkpoint, args.profile, args.plan, args.export) if path]
    files = [os.path.realpath(path) for path in (args.data, *written) if path]
    require(len(set(files)) == len(files), "two flags name the same file, and one would overwrite the other")
    for path in written if args.data else ():
        is_inside = path != "-" and Path(os.path.realpath(path)).is_relative_to(files[0])
        require(not is_inside, f"{path} is inside --data, and the next run would train on it; write it elsewhere")
    if args.export:
        _check_export(args.export, args)
    if path := args.checkpoint:
        require(args.resume or not path.exists(), f"{path} exists; go on with --resume, or delete it to start again")
        require(os.access(path.parent, os.W_OK), f"cannot write {path}: its folder is missing or read-only")
    else:
        wanted = args.resume or args.stop_after or args.save_every != _COUNTS["save-every"][0]
        require(not wanted, "--resume, --stop-after and --save-every need --checkpoint FILE")


def _check_export(folder: Path, args: argparse.Namespace) -> None:
    """Now, and not when the training is over."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write {folder}: {nearest} is no writable folder")
    is_source = args.pretrained and os.path.realpath(args.pretrained) == os.path.realpath(folder)
    require(not is_source, f"--export would overwrite the model in {folder}; name another folder")
    is_free = args.resume or not (folder / "config.json").exists()
    require(is_free, f"{folder} has a model in it; name another folder for --export, or delete it")


def mesh_sizes(args: argparse.Namespace) -> dict[str, int]:
    """The sizes of the axes `pp`, `dp` and `tp`, for `mp.make_mesh`. One may be -1, for the ranks that are left."""
    if args.tp:
        tp = args.tp
    elif getattr(args, "auto", False):  # only to load the model, of which no rank may have room for all
        tp = mp.world_size()
    elif args.dp:
        tp = -1
    else:
        tp = 2 if mp.world_size() % (4 * args.pp) == 0 else 1
    return {"pp": args.pp, "dp": args.dp or -1, "tp": tp}


def rate_schedule(args: argparse.Namespace) -> Callable[[int], float]:
    """The learning rate of each step, counted from 0: a warm-up to `--lr`, then a decay to a tenth of it."""
    warmup = max(args.steps // 10, 0 if args.pretrained else 40)  # with less, a new model's training is chaotic
    return mp.optim.warmup_cosine(args.lr, max(args.steps, warmup), warmup, floor=args.lr / 10)


def count(text: str) -> int:
    """The value of a flag that takes a whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {text!r}")
    return int(text)


def require(condition: object, message: str) -> None:
    """Raise `mp.ArgumentError` unless `condition` holds."""
    if not condition:
        raise mp.ArgumentError(message)
