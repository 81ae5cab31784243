"""`--auto`."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

import mpipar as mp

Loss = Callable[..., mp.Tensor]


def choose_layout(args: Namespace, model: mp.nn.Module, loss_of: Loss, in_pieces: Loss, rows: np.ndarray) -> mp.Choice:
    """Lay the model out for batches like `rows`, and say how and why.

    Dropout's masks depend on the micro-batches, so those stay as in `in_pieces` if there is any, or a flag sets them.
    """
    loss_fn, combine = (in_pieces, None) if args.sets_pieces or args.dropout else (loss_of, "mean")
    machine = mp.Machine.load(args.machine) if args.machine else None
    choice = mp.autoshard(
        model, loss_fn, rows, memory=args.memory, machine=machine, combine=combine, clips=True, keep=False
    )
    mp.print(choice)
    return choice
