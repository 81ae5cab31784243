"""The global settings of a MindSpore program."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, require, use_device

GRAPH_MODE, PYNATIVE_MODE = 0, 1

SEARCH_MODES = ("dynamic_programming", "recursive_programming", "sharding_propagation")
TUNING: dict[str, dict[str, Any]] = {
    "set_context": {
        "check_bprop": False,
        "compile_cache_path": "",
        "device_id": 0,
        "enable_compile_cache": False,
        "enable_graph_kernel": True,
        "enable_sparse": False,
        "graph_kernel_flags": "",
        "jit_config": {},
        "max_call_depth": 1000,
        "max_device_memory": "1024GB",
        "reserve_class_name_in_scope": True,
        "variable_memory_max_size": "0GB",
    },
    "set_auto_parallel_context": {
        "all_reduce_fusion_config": [],
        "auto_parallel_search_mode": SEARCH_MODES[0],
        "comm_fusion": {},
        "communi_parallel_mode": "all_group_parallel",
        "enable_all_gather_fusion": True,
        "enable_all_reduce_fusion": True,
        "enable_alltoall": False,
        "enable_reduce_scatter_fusion": True,
        "gradient_fp32_sync": True,
        "group_ckpt_save_file": "",
        "optimizer_weight_shard_aggregated_save": False,
        "parameter_broadcast": False,
        "pipeline_config": {},
        "pipeline_result_broadcast": False,
        "pipeline_segments": 1,
        "search_mode": SEARCH_MODES[0],
        "sharding_propagation": False,
        "strategy_ckpt_config": {},
        "strategy_ckpt_load_file": "",
        "strategy_ckpt_save_file": "",
    },
    "set_algo_parameters": {
        "algo_approxi_epsilon": 0.1,
        "elementwise_op_strategy_follow": False,
        "enable_algo_approxi": False,
        "fully_use_devices": True,
        "tensor_slice_align_enable": False,
        "tensor_slice_align_size": 16,
    },
    "set_cost_model_context": {"run_phase": 0, "multi_subgraphs": False, "single_loop": False},
}
"""Knobs that only steer MindSpore's compiler, with their defaults. So does any `costmodel_*`. They are only stored."""


class ParallelMode:
    """The values of `parallel_mode`. The two in which each rank runs a program of its own are not covered."""

    STAND_ALONE, SEMI_AUTO_PARALLEL, AUTO_PARALLEL = "stand_alone", "semi_auto_parallel", "auto_parallel"
    DATA_PARALLEL, HYBRID_PARALLEL = "data_parallel", "hybrid_parallel"


@dataclass(frozen=True)
class General:
    """What `set_context` sets."""

    mode: int = PYNATIVE_MODE
    device_target: str = "CPU"
    save_graphs: bool = False
    save_graphs_path: str = "."


@dataclass(frozen=True)
class Parallel:
    """What `set_auto_parallel_context` sets."""

    parallel_mode: str = ParallelMode.STAND_ALONE
    device_num: int | None = None
    global_rank: int = 0
    gradients_mean: bool = False
    dataset_strategy: Any = "data_parallel"
    pipeline_stages: int = 1
    enable_parallel_optimizer: bool = False
    optimizer_weight_shard_size: int = -1
    parallel_optimizer_threshold: int = 64


@dataclass(frozen=True)
class CostModel:
    """What `set_cost_model_context` sets."""

    device_memory_capacity: float | None = None


class Settings:
    """The present values."""

    general, parallel, cost_model = General(), Parallel(), CostModel()
    tuning: dict[str, dict[str, Any]] = {function: {} for function in TUNING}


def _changed(old: Any, changes: dict[str, Any], function: str) -> Any:
    """`old` with the changes that count. The knobs among them are stored."""
    knobs = {name for name in changes if name in TUNING[function] or name.startswith("costmodel_")}
    for name in changes.keys() - knobs - (asdict(old).keys() if old else set()):
        refuse(f"{function}({name}=)")
    for name in knobs:
        if isinstance(TUNING[function].get(name), bool) and changes[name] not in (True, False):
            raise mp.DTypeError(f"{name} must be True or False, not {changes[name]!r}")
    Settings.tuning[function] |= {name: changes[name] for name in knobs}
    return old and replace(old, **{name: changes[name] for name in changes.keys() - knobs})


def _value(values: dict[str, Any], key: str, function: str) -> Any:
    values = TUNING[function] | Settings.tuning[function] | values
    return values[key] if key in values else refuse(f"g{function[1:]}({key!r})")


def _whole(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise mp.ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}")


def set_context(**changes: Any) -> None:
    """Set `mode`, `device_target`, `save_graphs` or `save_graphs_path`."""
    new = _changed(Settings.general, changes, "set_context")
    require("mode", new.mode, GRAPH_MODE, PYNATIVE_MODE)
    require("device_target", new.device_target, "CPU", "GPU", "Ascend")
    use_device(new.device_target)
    Settings.general = new


def set_auto_parallel_context(**changes: Any) -> None:
    """Set the fields of `Parallel`, `full_batch` or `parallel_optimizer_config`."""
    if "full_batch" in changes:
        changes.setdefault("dataset_strategy", "full_batch" if changes["full_batch"] else "data_parallel")
        del changes["full_batch"]
    for key, value in changes.pop("parallel_optimizer_config", {}).items():
        if key != "gradient_accumulation_shard":
            changes[key] = value
    for name in "search_mode", "auto_parallel_search_mode":
        require(name, changes.get(name, SEARCH_MODES[0]), *SEARCH_MODES)
    new = _changed(Settings.parallel, changes, "set_auto_parallel_context")
    if new.parallel_mode == ParallelMode.DATA_PARALLEL:
        refuse("parallel_mode='data_parallel', only 'semi_auto_parallel', in which Model joins the ranks' batches")
    require("parallel_mode", new.parallel_mode, "stand_alone", "semi_auto_parallel", "auto_parallel")
    if not isinstance(new.dataset_strategy, tuple):
        require("dataset_strategy", new.dataset_strategy, "full_batch", "data_parallel")
    _whole("device_num", 1 if new.device_num is None else new.device_num, 1)
    for name, least in ("global_rank", 0), ("pipeline_stages", 1), ("parallel_optimizer_threshold", 0):
        _whole(name, getattr(new, name), least)
    Settings.parallel = new


def set_cost_model_context(**changes: Any) -> None:
    """Set `device_memory_capacity`, the bytes that the search may give a rank."""
    Settings.cost_model = _changed(Settings.cost_model, changes, "set_cost_model_context")


def set_algo_parameters(**changes: Any) -> None:
    """Store knobs of MindSpore's own search."""
    _changed(None, changes, "set_algo_parameters")


def reset_auto_parallel_context() -> None:
    """Restore the defaults of `set_auto_parallel_context`."""
    Settings.parallel, Settings.tuning["set_auto_parallel_context"] = Parallel(), {}


def reset_cost_model_context() -> None:
    """Restore the defaults of `set_cost_model_context`."""
    Settings.cost_model, Settings.tuning["set_cost_model_context"] = CostModel(), {}


def reset_algo_parameters() -> None:
    """Restore the defaults of `set_algo_parameters`."""
    Settings.tuning["set_algo_parameters"] = {}


def get_context(attr_key: str) -> Any:
    """A value of `set_context`."""
    return _value(asdict(Settings.general), attr_key, "set_context")


def get_auto_parallel_context(attr_key: str) -> Any:
    """A value of `set_auto_parallel_context`."""
    derived = {"device_num": device_num(), "full_batch": Settings.parallel.dataset_strategy == "full_batch"}
    return _value(asdict(Settings.parallel) | derived, attr_key, "set_auto_parallel_context")


def get_cost_model_context(attr_key: str) -> Any:
    """A value of `set_cost_model_context`."""
    return _value(asdict(Settings.cost_model), attr_key, "set_cost_model_context")


def get_algo_parameters(attr_key: str) -> Any:
    """A value of `set_algo_parameters`."""
    return _value({}, attr_key, "set_algo_parameters")


def _set_algo_single_loop(single_loop: bool = True) -> None:
    set_cost_model_context(single_loop=single_loop)


def _get_algo_single_loop() -> bool:
    return get_cost_model_context("single_loop")


def _set_multi_subgraphs(multi_subgraph: bool = True) -> None:
    set_cost_model_context(multi_subgraphs=multi_subgraph)


def _reset_op_id() -> None:
    """Changes nothing: operators are not numbered."""


class auto_parallel_context:
    """The same settings as methods: `get_device_num()`, `set_device_num(8)`, ..."""

    def __getattr__(self, name: str) -> Any:
        verb, _, key = name.partition("_")
        methods = {
            "get": lambda: get_auto_parallel_context(key),
            "set": lambda *value, **named: set_auto_parallel_context(**dict(zip([key], value)), **named),
        }
        return methods.get(verb) or refuse(f"auto_parallel_context().{name}")


def device_num() -> int:
    """The ranks that the program is meant for: by default, those that there are."""
    return Settings.parallel.device_num or mp.world_size()


def stage_size() -> int:
    """The ranks of one pipeline stage."""
    return max(device_num() // Settings.parallel.pipeline_stages, 1)


def is_parallel() -> bool:
    """Whether strategies count."""
    return Settings.parallel.parallel_mode != ParallelMode.STAND_ALONE


@contextmanager
def without_strategies() -> Iterator[None]:
    """For a backward pass, which lies as the forward one does."""
    outer, Settings.parallel = Settings.parallel, Parallel()
    try:
        yield
    finally:
        Settings.parallel = outer
