"""Sharded tensors and parallel training over MPI, in NumPy style.

On any mesh, shape and rank count, a program computes what it computes on one process, or every rank stops with a
clear error.
"""

from mpipar import models, nn, optim, random
from mpipar._base.dtypes import (
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from mpipar._base.errors import (
    ArgumentError,
    CommunicationError,
    DTypeError,
    Error,
    GradientError,
    IndexingError,
    MismatchError,
    ShapeError,
    ShardingError,
    TraceError,
)
from mpipar._base.version import __version__
from mpipar._names_guards import *  # noqa: F403
from mpipar._names_io import *  # noqa: F403
from mpipar._names_ops import *  # noqa: F403
from mpipar._names_strategies import *  # noqa: F403
from mpipar._names_tools import *  # noqa: F403
from mpipar._report.plan import Plan
from mpipar._sharding.collective import Collective
from mpipar._sharding.placements import Partial, Placement, Replicate, Shard
from mpipar._tensor.creation import arange, full, full_like, ones, ones_like, zeros, zeros_like
from mpipar._tensor.distribute import from_local, reshard, shard_tensor, tensor
from mpipar._tensor.gradients import grad, no_grad, recompute, value_and_grad, vjp
from mpipar._tensor.jit import jit
from mpipar._tensor.mesh import ProcessMesh, make_mesh
from mpipar._tensor.microbatch import microbatch
from mpipar._tensor.ops.activations import dropout, gelu, log_softmax, relu, softmax
from mpipar._tensor.ops.attention import attention
from mpipar._tensor.ops.indexing import take
from mpipar._tensor.ops.losses import cross_entropy
from mpipar._tensor.ops.norms import layer_norm
from mpipar._tensor.ops.pointwise import (
    absolute,
    add,
    astype,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    invert,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    remainder,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from mpipar._tensor.ops.products import matmul
from mpipar._tensor.ops.reductions import argmax, argmin, max, mean, min, sum, var
from mpipar._tensor.ops.shapes import broadcast_to, concatenate, expand_dims, reshape, squeeze, swapaxes, transpose
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor
from mpipar._tensor.tracing import dry_run
from mpipar._tensor.world import barrier, forbid_collectives, init, print, rank, record_collectives, world_size
from mpipar.nn._parallelize import parallelize, shard_parameters
