"""What watches a Model's loops: callbacks and metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse
from mpipar.compat.mindspore._network_operators import check_labels

_EVENTS = "begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end"


class RunContext:
    """What a callback gets."""

    def __init__(self, original_args: Any) -> None:
        self._args, self._is_stopped = original_args, False

    def original_args(self) -> Any:
        """`cur_epoch_num`, `cur_step_num`, `net_outputs`, `epoch_num`, `mode`, the networks and the optimizer."""
        return self._args

    def request_stop(self) -> None:
        """End the loop after this step. All ranks must ask alike."""
        self._is_stopped = True

    def get_stop_requested(self) -> bool:
        """Whether a callback has asked for the end."""
        return self._is_stopped


class Callback:
    """A subclass defines some of `begin`, `epoch_begin`, `step_begin`, `step_end`, `epoch_end` and `end`.

    With `on_train_` or `on_eval_` before its name, a method is called in that loop only.
    """

    def __getattr__(self, name: str) -> Callable[[RunContext], None]:
        event = name.removeprefix("on_train_").removeprefix("on_eval_")
        if event not in _EVENTS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return (lambda run_context: None) if event == name else getattr(self, event)


class LossMonitor(Callback):
    """Prints the loss, on one rank, after every `per_print_times` steps."""

    def __init__(self, per_print_times: int = 1) -> None:
        self._period = per_print_times

    def on_train_step_end(self, run_context: RunContext) -> None:
        """Print the loss, or raise if it is not finite."""
        now = run_context.original_args()
        loss = mp.mean(now.net_outputs[0] if isinstance(now.net_outputs, tuple) else now.net_outputs)
        if not mp.isfinite(loss):
            raise mp.ArgumentError(f"the loss is {loss.item()} at step {now.cur_step_num}; lower the learning rate")
        if self._period and not now.cur_step_num % self._period:
            mp.print(f"epoch: {now.cur_epoch_num} step: {now.cur_step_num}, loss is {loss.item()}")


class Metric:
    """A mean over batches. A subclass defines `measure`, or all of `clear`, `update` and `eval`."""

    takes_loss = False
    _total = _count = 0.0

    def clear(self) -> None:
        """Start again."""
        self._total = self._count = 0.0

    def measure(self, *inputs: Any) -> tuple[mp.Tensor, int]:
        """The mean of one batch, and its weight."""
        raise NotImplementedError(f"{type(self).__name__} needs the methods clear, update and eval")

    def update(self, *inputs: Any) -> None:
        """Count a batch."""
        mean, weight = self.measure(*inputs)
        self._total, self._count = self._total + mean.item() * weight, self._count + weight

    def eval(self) -> float:
        """The mean so far."""
        if not self._count:
            raise mp.ArgumentError(f"{type(self).__name__} has counted no batch")
        return self._total / self._count


class Loss(Metric):
    """The mean of the batches' losses."""

    takes_loss = True

    def measure(self, *inputs: Any) -> tuple[mp.Tensor, int]:
        """Each batch counts once."""
        return mp.mean(inputs[0]), 1


class Accuracy(Metric):
    """The share of rows whose highest score is that of their class, which is an index or a one-hot row."""

    def measure(self, *inputs: Any) -> tuple[mp.Tensor, int]:
        """Each row counts once."""
        scores, labels = inputs
        check_labels(labels, scores.shape[:1] + scores.shape[2:], scores.shape)
        hits = mp.argmax(scores, 1) == (mp.argmax(labels, 1) if labels.ndim == scores.ndim else labels)
        return mp.mean(hits.astype(mp.float64)), hits.size


def metrics_by_name(metrics: Any) -> dict[str, Any]:
    """A dict of metrics, from one or from a set of names."""
    if isinstance(metrics, Mapping):
        return dict(metrics)
    kinds = {"acc": Accuracy, "accuracy": Accuracy, "loss": Loss}
    return {name: (kinds.get(name) or refuse(f"the metric {name!r}"))() for name in sorted(metrics or ())}
