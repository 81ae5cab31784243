"""`paddle.optimizer.lr`: learning rates that change with each `step()` of their own."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import mpipar as mp
from mpipar.compat._foreign import uncovered

__all__ = ["CosineAnnealingDecay", "ExponentialDecay", "LRScheduler", "LambdaDecay", "LinearWarmup", "MultiStepDecay"]
__all__ += ["NoamDecay", "PiecewiseDecay", "PolynomialDecay", "StepDecay"]
__getattr__ = uncovered("paddle.optimizer.lr")


class LRScheduler(mp.nn.Module):
    """Base class. A subclass defines `get_lr` in terms of `base_lr` and `last_epoch`.

    It is a Module so that `jit` follows its attributes, if a compiled function steps it.
    """

    def __init__(self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False) -> None:
        self.base_lr, self.last_epoch, self.verbose = float(learning_rate), last_epoch, verbose
        self.last_lr = self.base_lr
        self.step()

    @property
    def last_lr(self) -> float:
        """The present rate. A new one is written to the optimizers at once, so a compiled step reads it as data."""
        return self._last_lr

    @last_lr.setter
    def last_lr(self, rate: float) -> None:
        self._last_lr = rate
        for optimizer in self._optimizers():
            optimizer.lr = rate

    def _optimizers(self) -> WeakSet[mp.optim.Optimizer]:
        return vars(self).setdefault("_driven", WeakSet())

    def __call__(self) -> float:
        """The present rate."""
        return self.last_lr

    def get_lr(self) -> float:
        """The rate at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method get_lr")

    def step(self, epoch: int | None = None) -> None:
        """Go on to the next epoch, or to `epoch`."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.last_lr = self.get_lr()
        if self.verbose:
            mp.print(f"{type(self).__name__}: the rate of epoch {self.last_epoch} is {self.last_lr}")

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the rate."""
        return {"last_epoch": self.last_epoch, "last_lr": self.last_lr}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        self.last_epoch, self.last_lr = state_dict["last_epoch"], state_dict["last_lr"]


class LambdaDecay(LRScheduler):
    """`learning_rate * lr_lambda(epoch)`."""

    def __init__(self, learning_rate: float, lr_lambda: Any, *args: Any, **kwargs: Any) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate, *args, **kwargs)

    def get_lr(self) -> float:
        """The rate at `last_epoch`."""
        return self.base_lr * self.lr_lambda(self.last_epoch)


class ExponentialDecay(LambdaDecay):
    """Multiplied by `gamma` in each epoch."""

    def __init__(self, learning_rate: float, gamma: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(learning_rate, lambda epoch: gamma**epoch, *args, **kwargs)


class StepDecay(LambdaDecay):
    """Multiplied by `gamma` every `step_size` epochs."""

    def __init__(self, learning_rate: float, step_size: int, gamma: float = 0.1, *args: Any, **kwargs: Any) -> None:
        super().__init__(learning_rate, lambda epoch: gamma ** (epoch // step_size), *args, **kwargs)


class MultiStepDecay(LambdaDecay):
    """Multiplied by `gamma` at each milestone."""

    def __init__(
        self, learning_rate: float, milestones: Sequence[int], gamma: float = 0.1, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, lambda epoch: gamma ** sum(at <= epoch for at in milestones), *args, **kwargs)


class PiecewiseDecay(LambdaDecay):
    """The first of `values`, and the next from each boundary on."""

    def __init__(self, boundaries: Sequence[int], values: Sequence[float], *args: Any, **kwargs: Any) -> None:
        if len(values) != len(boundaries) + 1:
            raise mp.ArgumentError(f"{len(boundaries)} boundaries need one value more, not {len(values)} values")
        super().__init__(1, lambda epoch: values[bisect.bisect_right(boundaries, epoch)], *args, **kwargs)


class NoamDecay(LambdaDecay):
    """Rises linearly for `warmup_steps`, and then falls as the inverse root of the epoch."""

    def __init__(self, d_model: int, warmup_steps: int, learning_rate: float = 1.0, *args: Any, **kwargs: Any) -> None:
        def factor(epoch: int) -> float:
            return min(max(epoch, 1) ** -0.5, epoch * warmup_steps**-1.5) / math.sqrt(d_model)

        super().__init__(learning_rate, factor, *args, **kwargs)


class _Blend(LRScheduler):
    """Between `learning_rate`, where `share(epoch)` is 1, and `floor`, where it is 0."""

    def __init__(self, learning_rate: float, floor: float, share: Any, *args: Any, **kwargs: Any) -> None:
        self._floor, self._share = floor, share
        super().__init__(learning_rate, *args, **kwargs)

    def get_lr(self) -> float:
        """The rate at `last_epoch`."""
        return self._floor + (self.base_lr - self._floor) * self._share(self.last_epoch)


class CosineAnnealingDecay(_Blend):
    """Along a cosine, which reaches `eta_min` after `T_max` epochs and then rises again."""

    def __init__(self, learning_rate: float, T_max: int, eta_min: float = 0, *args: Any, **kwargs: Any) -> None:
        super().__init__(learning_rate, eta_min, lambda at: (1 + math.cos(math.pi * at / T_max)) / 2, *args, **kwargs)


class PolynomialDecay(_Blend):
    """Down to `end_lr` in `decay_steps`. With `cycle`, that span grows by `decay_steps` each time it has passed."""

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def share(epoch: int) -> float:
            span = decay_steps * (max(math.ceil(epoch / decay_steps), 1) if cycle else 1)
            return max(1 - epoch / span, 0) ** power

        super().__init__(learning_rate, end_lr, share, *args, **kwargs)


class LinearWarmup(LRScheduler):
    """From `start_lr` towards `end_lr` for `warmup_steps`, and then `learning_rate`: a number or another scheduler."""

    def __init__(
        self, learning_rate: Any, warmup_steps: int, start_lr: float, end_lr: float, *args: Any, **kwargs: Any
    ) -> None:
        self.learning_rate, self.warmup_steps, self.end_lr = learning_rate, warmup_steps, end_lr
        super().__init__(start_lr, *args, **kwargs)

    def get_lr(self) -> float:
        """The rate at `last_epoch`."""
        if self.last_epoch < self.warmup_steps:
            return self.base_lr + (self.end_lr - self.base_lr) * self.last_epoch / self.warmup_steps
        if not isinstance(self.learning_rate, LRScheduler):
            return self.learning_rate
        self.learning_rate.step(self.last_epoch - self.warmup_steps)
        return self.learning_rate()
