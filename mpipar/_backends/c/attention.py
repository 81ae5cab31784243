"""The arguments of the attention kernel."""

import numpy as np

from mpipar._backends.c.launch import Launch, SingleCall, shares
from mpipar._backends.c.library import Fixed
from mpipar._compiler.program import Call
from mpipar._primitives.attention import attend, attend_gradients

_PADDING = 64
"""No block of queries or panel of columns is wider."""


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    op = call.step.op
    if op.type.dtype != np.float32 or op.has_half_operands:
        return None
    batch, heads, length, width = call.inputs[0].shape
    # An odd number of cache lines, so that the pieces do not compete for the same places in the cache.
    piece = -(-length // _PADDING) * -(-width // _PADDING) * _PADDING**2 + 7 * 16
    scale = int(np.float32(op.params["scale"]).view(np.uint32))
    numbers = [len(call.inputs), piece, scale, op.params["causal"], batch, heads, length, width]
    numbers += [stride for view in call.inputs for stride in view.strides]
    parts = min(shares(batch * heads * length * length, threads), batch * heads)
    return Launch(
        Fixed("attention.c", "attention"),
        call.inputs + call.outputs,
        numbers,
        parts,
        scratch_bytes=parts * 8 * 4 * piece,
    )


ATTENTION = SingleCall((attend, attend_gradients), _lower)
