"""Runs a call with NumPy: for primitives that have no C, and for everything when there is no compiler."""

import numpy as np

from mpipar._base.errors import IndexingError
from mpipar._compiler.program import Call


def interpret(call: Call, rank: int, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    """Compute `outputs` from `inputs`."""
    if call.kind in ("copy", "zero"):
        outputs[0][...] = inputs[0] if inputs else 0
        return
    step = call.step
    arrays = dict(zip(step.inputs, inputs))
    for node in step.nodes:
        assert node.op is not None
        operands = [arrays.get(x, x.data) for x in node.inputs]
        addends = operands[len(node.op.operands) :]
        try:
            with np.errstate(all="ignore"):
                result = node.op.primitive.evaluate(
                    node.op.block(rank), *operands[: len(node.op.operands)], **node.op.params
                )
                arrays[node] = np.asarray(result + addends[0] if addends else result)
        except IndexingError as error:
            raise IndexingError(f"{error} (at {node.where})") from None
    # An output may lie over an input, of which another result may be a view.
    results = [arrays[x].copy() if len(outputs) > 1 and arrays[x].base is not None else arrays[x] for x in step.outputs]
    for output, result in zip(outputs, results):
        output[...] = result
