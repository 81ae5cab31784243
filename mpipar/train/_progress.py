"""What a run prints, logs and profiles."""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

import mpipar as mp
from mpipar.train._flags import require


class Progress:
    """The progress bar, `--log` and `--profile` of a run that has `done` steps behind it. A context manager."""

    def __init__(
        self,
        args: Namespace,
        model: mp.models.GPT | mp.models.Llama,
        mesh: mp.ProcessMesh,
        done: int,
        held_out_loss: Callable[[], float],
    ) -> None:
        self._args, self._model, self._held_out_loss = args, model, held_out_loss
        self._numbers = range(done + 1, args.steps + 1)
        self._profiled = self._numbers[:8][-5:]  # a few steps after compiling is over
        self._latest = done
        self._scores: dict[str, float] = {}
        self._log = mp.io.StepLog(args.log, keep=done)

        before = f", held-out loss {held_out_loss():.3f} at the start" if args.pretrained else ""
        trained = sum(parameter.size for parameter in model.parameters() if parameter.requires_grad)
        size = f"{trained:,} parameters{' in adapters' if args.lora else ''}"
        mp.print(f"Training {type(model).__name__}({size}) on {mesh} from step {done + 1}{before}")
        self._began = time.perf_counter()
        self._bar = tqdm(initial=done, total=args.steps, disable=mp.rank() > 0, file=sys.stdout)
        self._profile = ExitStack()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._bar:
            self._profile.__exit__(*exception)

    def steps(self, batches: Iterable[mp.Tensor]) -> Iterator[tuple[int, mp.Tensor]]:
        """The number, counted from 1, and the batch of each step that is left."""
        for number, rows in zip(self._numbers, batches):
            if self._args.profile and number == self._profiled[0]:
                self._profile.enter_context(mp.profile(self._args.profile))
            yield number, rows

    def record(self, number: int, loss: float) -> None:
        """Show and log a finished step. The run's last is logged with the held-out loss. Neither may be NaN."""
        args, self._latest = self._args, number
        if number == self._profiled[-1]:
            self._profile.close()
        tokens = (number - self._numbers.start + 1) * args.batch * args.sequence
        speed = tokens / (time.perf_counter() - self._began)
        self._bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self._bar.update()
        if number == args.steps:
            self._scores = {"held_out_loss": self._held_out_loss()}
        self._log.write(number, loss=loss, **self._scores)
        is_finite = all(map(math.isfinite, (loss, *self._scores.values())))
        require(is_finite, f"the run has diverged at step {number}, which is not saved; use a lower --lr")

    def print_summary(self, tokenizer: mp.io.Tokenizer) -> None:
        """Say where the run stopped or, if it is complete, print the held-out loss and a sample."""
        args = self._args
        if self._latest < args.steps:
            return mp.print(f"Stopped at step {self._latest} of {args.steps}; go on with --resume")
        mp.print(f"Held-out loss: {self._scores.get('held_out_loss') or self._held_out_loss():.3f}")
        length = 40 if args.pretrained or args.tokenizer else 200
        sample = self._model.generate(tokenizer.encode("The"), length, temperature=0.7, top_k=40)
        mp.print(f"Sample: {tokenizer.decode(sample)}")
