"""Sharded tensors and parallel training over MPI, in NumPy style.

On any mesh, shape and rank count, a program computes what it computes on one process, or every rank stops with a
clear error.
"""

from math import e, inf, nan, pi

import mpipar._ops.dispatch as _dispatch  # noqa: F401  (gives Tensor its NumPy protocols)
import mpipar._ops.subscripts as _subscripts  # noqa: F401  (and its indexing)
from mpipar import debug, fft, io, linalg, models, nn, optim, random, testing
from mpipar._auto.choice import Choice
from mpipar._auto.entry import autoshard
from mpipar._auto.machine import Machine
from mpipar._base.dtypes import (
    bfloat16,
    bool_,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    set_default_dtype,
    uint8,
    uint16,
    uint32,
    uint64,
)
from mpipar._base.dtypes import bool_ as bool
from mpipar._base.errors import (
    ArgumentError,
    CommunicationError,
    DTypeError,
    Error,
    FileError,
    GradientError,
    IndexingError,
    MismatchError,
    ShapeError,
    ShardingError,
    TraceError,
)
from mpipar._base.version import __version__
from mpipar._ops.activations import dropout, gelu, leaky_relu, log_softmax, relu, silu, softmax, softplus
from mpipar._ops.assembly import diff, flip, pad, repeat, roll, split, stack, tile, tril, triu
from mpipar._ops.attention import attention
from mpipar._ops.autocast import autocast
from mpipar._ops.complexes import angle, conj, imag, real
from mpipar._ops.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from mpipar._ops.cumulative import cumprod, cumulative_prod, cumulative_sum
from mpipar._ops.diagonals import diag, diagonal, trace
from mpipar._ops.einsum import dot, einsum, outer, tensordot
from mpipar._ops.floats import copysign, logaddexp, nextafter, signbit, spacing
from mpipar._ops.grids import broadcast_arrays, ix_, meshgrid, unravel_index
from mpipar._ops.indexing import bincount, one_hot, take, take_along_axis
from mpipar._ops.joining import (
    append,
    array_split,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    block,
    column_stack,
    delete,
    dstack,
    hstack,
    insert,
    resize,
    unstack,
    vstack,
)
from mpipar._ops.logic import (
    allclose,
    array_equal,
    isclose,
    isfinite,
    isinf,
    isnan,
    isneginf,
    isposinf,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
)
from mpipar._ops.losses import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss, nll_loss
from mpipar._ops.missing import (
    nan_to_num,
    nanargmax,
    nanargmin,
    nanmax,
    nanmean,
    nanmin,
    nanprod,
    nanstd,
    nansum,
    nanvar,
)
from mpipar._ops.norms import batch_norm, group_norm, l2_normalize, layer_norm, rms_norm
from mpipar._ops.operator import Operator
from mpipar._ops.pointwise import (
    absolute,
    add,
    astype,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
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
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    power,
    reciprocal,
    remainder,
    right_shift,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
    trunc,
    where,
)
from mpipar._ops.pointwise import absolute as abs
from mpipar._ops.pointwise import invert as bitwise_invert
from mpipar._ops.pointwise import left_shift as bitwise_left_shift
from mpipar._ops.pointwise import power as pow
from mpipar._ops.pointwise import remainder as mod
from mpipar._ops.pointwise import right_shift as bitwise_right_shift
from mpipar._ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from mpipar._ops.products import grouped_matmul, matmul
from mpipar._ops.quantiles import median, nanmedian, nanpercentile, nanquantile, percentile, quantile
from mpipar._ops.reductions import all, any, argmax, argmin, cumsum, logsumexp, max, mean, min, prod, std, sum, var
from mpipar._ops.resizing import interpolate
from mpipar._ops.searching import digitize, interp, isin, searchsorted, select
from mpipar._ops.sets import (
    argwhere,
    flatnonzero,
    nonzero,
    unique,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from mpipar._ops.shapes import (
    ascontiguousarray,
    broadcast_to,
    concatenate,
    copy,
    expand_dims,
    flatten,
    matrix_transpose,
    moveaxis,
    ravel,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from mpipar._ops.shapes import concatenate as concat
from mpipar._ops.shapes import transpose as permute_dims
from mpipar._ops.signals import convolve, correlate, gradient, polyval, trapezoid, unwrap
from mpipar._ops.sorting import argsort, sort, top_k
from mpipar._ops.standard import (
    __array_api_version__,
    __array_namespace_info__,
    broadcast_shapes,
    can_cast,
    finfo,
    from_dlpack,
    iinfo,
    isdtype,
    newaxis,
    result_type,
)
from mpipar._ops.statistics import average, corrcoef, count_nonzero, cov, histogram, ptp
from mpipar._ops.trigonometry import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cosh,
    deg2rad,
    hypot,
    rad2deg,
    sinh,
    tan,
)
from mpipar._ops.trigonometry import arccos as acos
from mpipar._ops.trigonometry import arccosh as acosh
from mpipar._ops.trigonometry import arcsin as asin
from mpipar._ops.trigonometry import arcsinh as asinh
from mpipar._ops.trigonometry import arctan as atan
from mpipar._ops.trigonometry import arctan2 as atan2
from mpipar._ops.trigonometry import arctanh as atanh
from mpipar._ops.vectors import apply_along_axis, cross, inner, kron, vdot, vecdot
from mpipar._report.plan import Plan
from mpipar._report.profile import Profile
from mpipar._report.profiler import profile
from mpipar._sharding.collective import Collective, Stage
from mpipar._sharding.placements import Partial, Placement, Replicate, Shard
from mpipar._tensor.creation import arange, asarray, eye, full, full_like, linspace, ones, ones_like, zeros, zeros_like
from mpipar._tensor.creation import zeros as empty
from mpipar._tensor.creation import zeros_like as empty_like
from mpipar._tensor.distribute import from_local, reshard, shard_tensor, tensor
from mpipar._tensor.mesh import ProcessMesh, make_mesh
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor
from mpipar._tensor.visualize import visualize
from mpipar._tensor.world import barrier, forbid_collectives, init, print, rank, record_collectives, world_size
from mpipar._torch.entry import from_torch, to_torch
from mpipar._transforms.control import cond, scan, while_loop
from mpipar._transforms.custom_vjp import custom_vjp
from mpipar._transforms.gradients import grad, no_grad, recompute, value_and_grad, vjp
from mpipar._transforms.jacobians import hessian, jacfwd, jacrev, jvp
from mpipar._transforms.jit import jit
from mpipar._transforms.local_map import local_map
from mpipar._transforms.microbatch import microbatch
from mpipar._transforms.tracing import dry_run
from mpipar._transforms.vmap import vmap
from mpipar.io._checkpoint import load, save
from mpipar.io._errors import FormatError
from mpipar.nn._parallelize import parallelize, shard_parameters

# `from mpipar import *` leaves these out, since they would hide names of Python's.
_UNSTARRED = bool, copy, e, pow, select

__all__ = [
    "ArgumentError", "Choice", "Collective", "CommunicationError", "DTypeError", "Error", "FileError", "FormatError",
    "GradientError", "IndexingError", "Machine", "MismatchError", "Operator", "Partial", "Placement", "Plan",
    "ProcessMesh", "Profile", "Replicate", "ShapeError", "Shard", "ShardingError", "Stage", "Tensor", "TraceError",
    "__array_api_version__", "__array_namespace_info__", "__version__", "abs", "absolute", "acos", "acosh",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "add", "all", "allclose", "angle", "any",
    "append", "apply_along_axis", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "argmax", "argmin", "argsort", "argwhere", "array_equal", "array_split", "asarray", "ascontiguousarray", "asin",
    "asinh", "assign", "astype", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d", "atleast_3d", "attention",
    "autocast", "autoshard", "average", "avg_pool1d", "avg_pool2d", "avg_pool3d", "barrier", "batch_norm", "bfloat16",
    "binary_cross_entropy_with_logits", "bincount", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "block", "bool_", "broadcast_arrays", "broadcast_shapes", "broadcast_to",
    "can_cast", "ceil", "clip", "column_stack", "complex128", "complex64", "concat", "concatenate", "cond", "conj",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolve", "copysign",
    "corrcoef", "correlate", "cos", "cosh", "count_nonzero", "cov", "cross", "cross_entropy", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "custom_vjp", "debug", "deg2rad", "delete", "diag", "diagonal", "diff",
    "digitize", "divide", "dot", "dropout", "dry_run", "dstack", "einsum", "empty", "empty_like", "equal", "erf", "exp",
    "expand_dims", "expm1", "eye", "fft", "finfo", "flatnonzero", "flatten", "flip", "float16", "float32", "float64",
    "floor", "floor_divide", "forbid_collectives", "from_dlpack", "from_local", "from_torch", "full", "full_like",
    "gelu", "get_default_dtype", "grad", "gradient", "greater", "greater_equal", "group_norm", "grouped_matmul",
    "hessian", "histogram", "hstack", "hypot", "iinfo", "imag", "inf", "init", "inner", "insert", "int16", "int32",
    "int64", "int8", "interp", "interpolate", "invert", "io", "isclose", "isdtype", "isfinite", "isin", "isinf",
    "isnan", "isneginf", "isposinf", "ix_", "jacfwd", "jacrev", "jit", "jvp", "kron", "l1_loss", "l2_normalize",
    "layer_norm", "leaky_relu", "left_shift", "less", "less_equal", "linalg", "linspace", "load", "local_map", "log",
    "log10", "log1p", "log2", "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "make_mesh", "matmul", "matrix_transpose", "max", "max_pool1d", "max_pool2d", "max_pool3d", "maximum",
    "mean", "median", "meshgrid", "microbatch", "min", "minimum", "mod", "models", "moveaxis", "mse_loss", "multiply",
    "nan", "nan_to_num", "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmedian", "nanmin", "nanpercentile",
    "nanprod", "nanquantile", "nanstd", "nansum", "nanvar", "negative", "newaxis", "nextafter", "nll_loss", "nn",
    "no_grad", "nonzero", "not_equal", "one_hot", "ones", "ones_like", "optim", "outer", "pad", "parallelize",
    "percentile", "permute_dims", "pi", "polyval", "positive", "power", "print", "prod", "profile", "ptp", "quantile",
    "rad2deg", "random", "rank", "ravel", "real", "reciprocal", "recompute", "record_collectives", "relu", "remainder",
    "repeat", "reshape", "reshard", "resize", "result_type", "right_shift", "rms_norm", "roll", "round", "rsqrt",
    "save", "scan", "searchsorted", "set_default_dtype", "shard_parameters", "shard_tensor", "sigmoid", "sign",
    "signbit", "silu", "sin", "sinh", "softmax", "softplus", "sort", "spacing", "split", "sqrt", "square", "squeeze",
    "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensor", "tensordot",
    "testing", "tile", "to_torch", "top_k", "trace", "transpose", "trapezoid", "tril", "triu", "trunc", "uint16",
    "uint32", "uint64", "uint8", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "unravel_index", "unstack", "unwrap", "value_and_grad", "var", "vdot", "vecdot", "visualize", "vjp", "vmap",
    "vstack", "where", "while_loop", "world_size", "zeros", "zeros_like",
]  # fmt: skip
