"""Model: the loops that train, evaluate and predict."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, require
from mpipar.compat.mindspore._callbacks import Callback, RunContext, metrics_by_name
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._datasets import Dataset
from mpipar.compat.mindspore._graphs import layouts_of, plan_of
from mpipar.compat.mindspore._layouts import global_batch
from mpipar.compat.mindspore._optimizers import Optimizer
from mpipar.compat.mindspore._settings import device_num, is_parallel
from mpipar.compat.mindspore._training import (
    DynamicLossScaleUpdateCell,
    FixedLossScaleUpdateCell,
    TrainOneStepCell,
    TrainOneStepWithLossScaleCell,
    WithEvalCell,
    WithLossCell,
)


class FixedLossScaleManager:
    """One loss scale. Without `drop_overflow_update`, the optimizer's own `loss_scale` must undo it."""

    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        self._scale = loss_scale
        self._cell: Cell | None = FixedLossScaleUpdateCell(loss_scale) if drop_overflow_update else None

    def get_loss_scale(self) -> float:
        """The first scale."""
        return self._scale

    def get_update_cell(self) -> Cell | None:
        """What `TrainOneStepWithLossScaleCell` takes."""
        return self._cell


class DynamicLossScaleManager(FixedLossScaleManager):
    """A loss scale that `DynamicLossScaleUpdateCell` changes."""

    def __init__(self, init_loss_scale: float = 2**24, scale_factor: float = 2, scale_window: int = 2000) -> None:
        self._scale = init_loss_scale
        self._cell = DynamicLossScaleUpdateCell(init_loss_scale, scale_factor, scale_window)


def build_train_network(
    network: Cell, optimizer: Optimizer, loss_fn: Cell | None = None, level: str = "O0", **options: Any
) -> Cell:
    """A training step. At the levels `O2` and `O3` the network computes in float16, but for batch norm and the loss."""
    require("amp_level", level, "O0", "O2", "O3")
    for name in options.keys() - {"loss_scale_manager", "keep_batchnorm_fp32"}:
        refuse(f"Model({name}=)")
    if level != "O0":
        network.to_float(mp.float16)
        if isinstance(loss_fn, Cell):
            loss_fn.to_float(mp.float32)
    forward = network if loss_fn is None else WithLossCell(network, loss_fn)
    manager = options.get("loss_scale_manager", DynamicLossScaleManager() if level == "O2" else None)
    if manager is not None and (update := manager.get_update_cell()) is not None:
        return TrainOneStepWithLossScaleCell(forward, optimizer, update).set_train()
    return TrainOneStepCell(forward, optimizer, 1.0 if manager is None else manager.get_loss_scale()).set_train()


class Model:
    """A network with its loss, optimizer and metrics.

    One process that is told of more, by `device_num`, cannot run their step. Each method then warns, and returns the
    `mp.Plan` of its first batch.
    """

    _is_training = False
    """The mode that any Model last set. Several may share a network."""

    def __init__(
        self,
        network: Cell,
        loss_fn: Cell | None = None,
        optimizer: Optimizer | None = None,
        metrics: Any = None,
        eval_network: Cell | None = None,
        eval_indexes: Sequence[int] | None = None,
        amp_level: str = "O0",
        **options: Any,
    ) -> None:
        self.predict_network, self._optimizer, self._metrics = network, optimizer, metrics_by_name(metrics)
        if optimizer is not None:
            self.train_network = build_train_network(network, optimizer, loss_fn, amp_level, **options)
        elif options.get("loss_scale_manager") is not None:
            raise mp.ArgumentError("a loss_scale_manager needs an optimizer")
        else:
            self.train_network = network if loss_fn is None else WithLossCell(network, loss_fn)
        self.eval_network, self._eval_indexes = eval_network, eval_indexes
        if eval_network is None and loss_fn is not None:
            self.eval_network, self._eval_indexes = WithEvalCell(network, loss_fn, amp_level != "O0"), (0, 1, 2)
        if metrics and self.eval_network is None:
            raise mp.ArgumentError("metrics need a loss_fn or an eval_network")

    def train(
        self,
        epoch: int,
        train_dataset: Any,
        callbacks: Any = None,
        dataset_sink_mode: bool = False,
        sink_size: int = -1,
    ) -> mp.Plan | None:
        """Take a step for each batch, `epoch` times over. In sink mode an epoch is `sink_size` batches, if given."""
        if not isinstance(epoch, int) or epoch < 1:
            raise mp.ArgumentError(f"epoch must be a whole number of at least 1, not {epoch!r}")
        step = self._switched(self.train_network, True)
        if _only_plans("train"):
            return _first_plan(step, train_dataset)
        stream = _endless(train_dataset)

        def batches() -> Iterator[Any]:
            is_counted = dataset_sink_mode and sink_size > 0
            return (next(stream) for _ in range(sink_size)) if is_counted else _one_pass(train_dataset)

        self._loop("train", step, epoch, batches, callbacks)
        return None

    def eval(self, valid_dataset: Any, callbacks: Any = None, dataset_sink_mode: bool = False) -> Any:
        """The metrics by name, over the batches of all ranks."""
        if not self._metrics or self.eval_network is None:
            raise mp.ArgumentError("eval needs metrics, such as Model(net, loss_fn, metrics={'accuracy'})")
        step = self._switched(self.eval_network, False)
        if _only_plans("eval"):
            return _first_plan(step, valid_dataset)
        for metric in self._metrics.values():
            metric.clear()
        self._loop("eval", step, 1, lambda: _one_pass(valid_dataset), callbacks)
        return {name: metric.eval() for name, metric in self._metrics.items()}

    def predict(self, *predict_data: Any) -> Any:
        """The network's result in eval mode. The data are global."""
        network = self._switched(self.predict_network, False)
        return network.compile(*predict_data) if _only_plans("predict") else network(*predict_data)

    def infer_predict_layout(self, *predict_data: Any) -> dict[str, Any]:
        """The mesh and the placements that `predict` gives each parameter, by name. Nothing runs."""
        return layouts_of(self._switched(self.predict_network, False), predict_data)

    def _switched(self, network: Cell, is_training: bool) -> Cell:
        """`network` in train or eval mode. The last switch is noted for a loop whose callback causes one."""
        Model._is_training = is_training
        return network.set_train(is_training)

    def _loop(self, mode: str, step: Cell, epochs: int, batches: Callable[[], Iterator[Any]], callbacks: Any) -> None:
        listeners: list[Callback] = list(callbacks) if isinstance(callbacks, list) else [callbacks] if callbacks else []
        now = SimpleNamespace(mode=mode, epoch_num=epochs, cur_epoch_num=0, cur_step_num=0, net_outputs=None)
        vars(now).update(network=self.predict_network, train_network=self.train_network, optimizer=self._optimizer)
        context = RunContext(now)

        def tell(event: str) -> None:
            for listener in listeners:
                getattr(listener, f"on_{mode}_{event}")(context)

        tell("begin")
        while now.cur_epoch_num < epochs and not context.get_stop_requested():
            now.cur_epoch_num += 1
            tell("epoch_begin")
            for columns in batches():
                now.cur_step_num += 1
                tell("step_begin")
                if Model._is_training != (mode == "train"):
                    self._switched(step, mode == "train")
                now.net_outputs = step(*global_batch(columns, is_planned=False))
                if mode == "eval":
                    self._measure(now.net_outputs)
                tell("step_end")
                if context.get_stop_requested():
                    break
            tell("epoch_end")
        tell("end")

    def _measure(self, outputs: Any) -> None:
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for metric in self._metrics.values():
            places = self._eval_indexes or range(len(outputs))
            if self._eval_indexes:
                places = places[:1] if getattr(metric, "takes_loss", False) else places[1:]
            metric.update(*(outputs[place] for place in places))


def _only_plans(method: str) -> bool:
    if not is_parallel() or device_num() == mp.world_size():
        return False
    cure = f"run under `mpirun -n {device_num()}`"
    if mp.world_size() > 1:
        raise mp.ShardingError(f"device_num is {device_num()}, but there are {mp.world_size()} ranks; {cure}")
    message = f"Model.{method} only plans its step and computes nothing, since device_num is {device_num()}; {cure}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
    return True


def _one_pass(dataset: Any) -> Iterator[Sequence[Any]]:
    rows = dataset._rows(True) if isinstance(dataset, Dataset) else dataset
    for row in rows:
        yield row if isinstance(row, tuple | list) else [row]
    if hasattr(dataset, "reset"):
        dataset.reset()


def _endless(dataset: Any) -> Iterator[Sequence[Any]]:
    while True:
        rows = _one_pass(dataset)
        if (first := next(rows, None)) is None:
            raise mp.ArgumentError("the dataset has no batches")
        yield first
        yield from rows


def _first_plan(step: Cell, dataset: Any) -> mp.Plan:
    columns = next(_endless(dataset))
    return plan_of(step, lambda: global_batch(columns, is_planned=True))
