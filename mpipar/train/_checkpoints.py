"""When a run saves, stops and resumes."""

from argparse import Namespace
from typing import Any

import mpipar as mp
from mpipar.train._flags import require


class Checkpoints:
    """The file of `--checkpoint`. From now on, SIGUSR1 and SIGTERM ask for a save and a stop after the next step.

    `state` is a dict for `mp.save`, whose `"model"` is a GPT or a Llama. Without the flag, nothing is saved or caught.
    """

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._signal = mp.io.StopSignal() if args.checkpoint else None
        self.stopping = False
        """Whether the run is to end early, now that it has been saved."""

    def resume(self, state: dict[str, Any]) -> int:
        """Load `state` under `--resume`, and return the number of steps that are done."""
        if not self._args.resume:
            return 0
        path, sizes = self._args.checkpoint, self._sizes(state["model"])
        saved = mp.load(path, {}, strict=False).get("sizes", "another program")
        require(saved == sizes, f"{path} is from a run with {saved}, not {sizes}; use the same sizes")
        return mp.load(path, state)["step"]

    def save_if_due(self, number: int, state: dict[str, Any]) -> None:
        """After step `number`, save if it is the last, a multiple of `--save-every`, or one to stop at."""
        if self._signal is None:
            return
        args = self._args
        self.stopping = number < args.steps and (self._signal.received() or number == args.stop_after)
        if self.stopping or number == args.steps or number % args.save_every == 0:
            mp.save(args.checkpoint, state | {"step": number, "sizes": self._sizes(state["model"])})

    def _sizes(self, model: mp.models.GPT | mp.models.Llama) -> str:
        layers, sequence = len(model.blocks), self._args.sequence
        lora = f" --lora {self._args.lora}" if self._args.lora else ""
        return f"--layers {layers} --width {model.width} --heads {model.heads} --sequence {sequence}{lora}"
