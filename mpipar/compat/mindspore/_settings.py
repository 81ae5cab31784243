"""The global settings of a MindSpore program."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, require, use_device

GRAPH_MODE, PYNATIVE_MODE = 0, 1


class ParallelMode:
    """The values of `parallel_mode`. Strategies count in the last two; none is searched for."""

    STAND_ALONE, SEMI_AUTO_PARALLEL, AUTO_PARALLEL = "stand_alone", "semi_auto_parallel", "auto_parallel"


@dataclass(frozen=True)
class General:
    """What `set_context` sets."""

    mode: int = PYNATIVE_MODE
    device_target: str = "CPU"
    device_id: int = 0
    save_graphs: bool = False
    save_graphs_path: str = "."
    enable_graph_kernel: bool = True


@dataclass(frozen=True)
class Parallel:
    """What `set_auto_parallel_context` sets."""

    parallel_mode: str = ParallelMode.STAND_ALONE
    device_num: int | None = None
    global_rank: int = 0
    gradients_mean: bool = False
    full_batch: bool = True
    dataset_strategy: str = "full_batch"


class Settings:
    """The present values."""

    general, parallel = General(), Parallel()


def _changed(old: Any, changes: dict[str, Any], function: str) -> Any:
    for name in changes.keys() - asdict(old).keys():
        refuse(f"{function}({name}=)")
    return replace(old, **changes)


def set_context(**changes: Any) -> None:
    """Set `mode`, `device_target`, `save_graphs` or `save_graphs_path`."""
    new = _changed(Settings.general, changes, "set_context")
    require("mode", new.mode, GRAPH_MODE, PYNATIVE_MODE)
    require("device_target", new.device_target, "CPU", "GPU", "Ascend")
    use_device(new.device_target)
    Settings.general = new


def set_auto_parallel_context(**changes: Any) -> None:
    """Set `parallel_mode`, `device_num`, `global_rank` or `gradients_mean`. Inputs are always the full batch."""
    new = _changed(Settings.parallel, changes, "set_auto_parallel_context")
    require("parallel_mode", new.parallel_mode, "stand_alone", "semi_auto_parallel", "auto_parallel")
    require("full_batch", new.full_batch, True)
    require("dataset_strategy", new.dataset_strategy, "full_batch")
    if new.device_num is not None and (not isinstance(new.device_num, int) or new.device_num < 1):
        raise mp.ArgumentError(f"device_num must be a whole number of at least 1, not {new.device_num!r}")
    Settings.parallel = new


def reset_auto_parallel_context() -> None:
    """Restore the defaults of `set_auto_parallel_context`."""
    Settings.parallel = Parallel()


def get_context(attr_key: str) -> Any:
    """A value of `set_context`."""
    values = asdict(Settings.general)
    return values[attr_key] if attr_key in values else refuse(f"get_context({attr_key!r})")


def get_auto_parallel_context(attr_key: str) -> Any:
    """A value of `set_auto_parallel_context`."""
    values = asdict(Settings.parallel) | {"device_num": device_num()}
    return values[attr_key] if attr_key in values else refuse(f"get_auto_parallel_context({attr_key!r})")


def device_num() -> int:
    """The ranks that the program is meant for: by default, those that there are."""
    return Settings.parallel.device_num or mp.world_size()


def is_parallel() -> bool:
    """Whether strategies count."""
    return Settings.parallel.parallel_mode != ParallelMode.STAND_ALONE
