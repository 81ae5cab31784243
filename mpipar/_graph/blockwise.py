"""Python code on local blocks, as a step of a plan. Its results travel in one array of bytes, since a step has one."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from mpipar._base import dtypes
from mpipar._graph.primitive import Block, Op, Primitive, emit, unpartitioned
from mpipar._graph.value import Value
from mpipar._sharding.layout import Shape, TensorType, replicated

BlockFunction = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def _run(block: Block, *arrays: np.ndarray, function: BlockFunction, offsets: Shape) -> np.ndarray:
    packed = np.empty(block.shape, dtypes.uint8)
    for offset, result in zip(offsets, function([array.copy() for array in arrays])):  # a plan reuses its memory
        packed[offset : offset + result.nbytes] = result.reshape(-1).view(dtypes.uint8)
    return packed


def _unpack(block: Block, packed: np.ndarray, offset: int) -> np.ndarray:
    dtype = block.op.type.dtype
    return packed[offset : offset + math.prod(block.shape) * dtype.itemsize].view(dtype).reshape(block.shape)


_local_map = Primitive("local_map", unpartitioned, _run, None, may_fail=True)
_local_result = Primitive("local_result", unpartitioned, _unpack, None)


def record_blockwise(function: BlockFunction, operands: Sequence[Value], results: Sequence[TensorType]) -> list[Value]:
    """Record a call that gives a contiguous block of each result. It runs on all their ranks, with empty blocks too."""
    *offsets, end = itertools.accumulate((type.block_bytes for type in results), initial=0)
    bytes_ = TensorType((end + 1,), dtypes.uint8, replicated(results[0].layout.grid, 1))  # an empty step is skipped
    params = ("function", function), ("offsets", tuple(offsets))
    packed = emit(Op(_local_map, params, tuple(x.type for x in operands), bytes_), tuple(operands))
    return [
        emit(Op(_local_result, (("offset", offset),), (bytes_,), type), (packed,))
        for offset, type in zip(offsets, results)
    ]
