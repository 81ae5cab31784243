"""Public names."""

import mpipar._tensor.dispatch as _dispatch  # these two give Tensor its NumPy protocols and its indexing
import mpipar._tensor.ops.subscripts as _subscripts
from mpipar import linalg
from mpipar._tensor.creation import eye
from mpipar._tensor.local_map import local_map
from mpipar._tensor.ops.activations import leaky_relu, silu, softplus
from mpipar._tensor.ops.assembly import flip, pad, repeat, roll, split, stack, tile, tril, triu
from mpipar._tensor.ops.convolution import avg_pool2d, conv2d, max_pool2d
from mpipar._tensor.ops.einsum import dot, einsum, outer, tensordot
from mpipar._tensor.ops.indexing import bincount, one_hot, take_along_axis
from mpipar._tensor.ops.logic import (
    allclose,
    array_equal,
    isclose,
    isfinite,
    isinf,
    isnan,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
)
from mpipar._tensor.ops.losses import binary_cross_entropy_with_logits, l1_loss, mse_loss, nll_loss
from mpipar._tensor.ops.norms import batch_norm, l2_normalize, rms_norm
from mpipar._tensor.ops.pointwise import absolute as abs
from mpipar._tensor.ops.pointwise import ceil, log2, log10, round, tan
from mpipar._tensor.ops.reductions import all, any, cumsum, logsumexp, prod, std
from mpipar._tensor.ops.shapes import flatten, moveaxis, ravel
from mpipar._tensor.ops.sorting import argsort, sort, top_k
