"""The text as sequences of tokens, and the loss on the part of it that is held out."""

import itertools
import pydoc_data.topics
from argparse import Namespace
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import mpipar as mp
from mpipar.train._flags import require

_HELD_OUT_BATCHES = 8


def load_tokenizer(args: Namespace) -> mp.io.Tokenizer:
    """That of `--tokenizer`, or else that of `--pretrained`, or else bytes."""
    name = args.tokenizer or args.pretrained
    return mp.io.Tokenizer.from_pretrained(name) if name else mp.io.Tokenizer()


def windows(args: Namespace, tokenizer: mp.io.Tokenizer) -> list[np.ndarray]:
    """Views of every sequence with the token after it: in the text's first nine tenths, and in the last."""
    if args.data:
        tokens = mp.io.load_text(args.data, tokenizer, args.encoding, args.field)
    else:
        tokens = tokenizer.encode("".join(pydoc_data.topics.topics.values()))
    size, least = len(tokens), max(10 * (args.sequence + 1), 2 * (args.sequence + args.batch))
    require(size >= least, f"{args.data or 'the text'} is too short: it has {size} tokens, and {least} are needed")
    return [sliding_window_view(part, args.sequence + 1) for part in np.split(tokens, [size - size // 10])]


def held_out_scorer(
    model: mp.nn.Module,
    loss_of: Callable[..., mp.Tensor],
    held_out: np.ndarray,
    batch: int,
    mesh: mp.ProcessMesh,
    placements: Sequence[mp.Placement] | None = None,
) -> Callable[[], float]:
    """A function that gives the mean of `loss_of`, without dropout, on the same few batches of `held_out`."""
    evaluate = mp.jit(loss_of)

    def held_out_loss() -> float:
        loader = mp.io.DataLoader(held_out, batch, mesh, placements or {"dp": mp.Shard(0)}, shuffle=True)
        batches = list(itertools.islice(loader, _HELD_OUT_BATCHES))
        model.eval()
        with mp.no_grad():
            losses = [evaluate(rows).item() for rows in batches]
        model.train()
        return float(np.average(losses, weights=[len(rows) for rows in batches]))

    return held_out_loss
