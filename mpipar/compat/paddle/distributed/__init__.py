"""`paddle.distributed`: the semi-automatic API."""

from mpipar import Placement, barrier
from mpipar import barrier as init_parallel_env
from mpipar import rank as get_rank
from mpipar import world_size as get_world_size
from mpipar.compat._foreign import uncovered
from mpipar.compat.paddle._mesh import DistAttr, Partial, ProcessMesh, ReduceType, Replicate, Shard, to_placements
from mpipar.compat.paddle._paths import module as _module
from mpipar.compat.paddle.distributed import _placing, _training
from mpipar.compat.paddle.distributed._placing import (
    dtensor_from_fn,
    reshard,
    shard_layer,
    shard_tensor,
    unshard_dtensor,
)
from mpipar.compat.paddle.distributed._training import (
    DistModel,
    ShardingStage1,
    ShardingStage2,
    ShardingStage3,
    load_state_dict,
    save_state_dict,
    shard_optimizer,
    shard_scaler,
)

shard_dataloader, to_static = _training.ShardDataloader, DistModel

auto_parallel = _module(
    "distributed.auto_parallel",
    ProcessMesh=ProcessMesh,
    api=_module(
        "distributed.auto_parallel.api",
        dtensor_from_local=_placing.dtensor_from_local,
        dtensor_from_local_list=_placing.dtensor_from_local_list,
        local_tensor_list_from_dtensor=_placing.local_tensor_list_from_dtensor,
    ),
    placement_type=_module("distributed.auto_parallel.placement_type", to_placements=to_placements),
)
fleet = _module("distributed.fleet", utils=_module("distributed.fleet.utils", recompute=_training.recompute))

__all__ = ["auto_parallel", "barrier", "fleet", "get_rank", "get_world_size", "init_parallel_env"]
__all__ += ["DistAttr", "Partial", "Placement", "ProcessMesh", "ReduceType", "Replicate", "Shard"]
__all__ += ["dtensor_from_fn", "reshard", "shard_layer", "shard_tensor", "unshard_dtensor"]
__all__ += ["ShardingStage1", "ShardingStage2", "ShardingStage3", "shard_dataloader", "shard_optimizer", "shard_scaler"]
__all__ += ["DistModel", "load_state_dict", "save_state_dict", "to_static"]
__getattr__ = uncovered("paddle.distributed")
