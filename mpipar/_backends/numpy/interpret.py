"""Runs calls through their primitives' NumPy evaluations."""

from collections.abc import Sequence

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import IndexingError
from mpipar._base.quiet import quiet_runner
from mpipar._compiler.program import Call
from mpipar._ir.primitive import Block, Kind

_WIDENED_KINDS = Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION


def evaluate(block: Block, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The blocks of a call's results. Arithmetic on half precision is done in float32, and rounded once."""
    op = block.op
    if op.primitive.function and not op.has_half_operands:  # most eager calls, and those with the least work
        return (np.asarray(quiet_runner()(op.primitive.function, *arrays)),)
    return _evaluate(block, arrays)


@np.errstate(all="ignore")
def _evaluate(block: Block, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    op = block.op
    assert op.primitive.evaluate is not None
    widens = op.has_half_operands and op.kind in _WIDENED_KINDS
    if widens:
        arrays = [array.astype(dtypes.computing(array.dtype), copy=False) for array in arrays]
    found = op.primitive.evaluate(block, *arrays, **op.params)
    results = found if op.primitive.has_several_results else [np.asarray(found)]
    return [array.astype(type.dtype, copy=False) for array, type in zip(results, op.types)] if widens else results


def interpret(call: Call, rank: int, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """Compute `outputs` from `inputs`."""
    if call.kind == "pack":
        return  # NumPy reads the input itself
    if call.kind in ("copy", "zero"):
        outputs[0][...] = inputs[0] if inputs else 0
        return
    step = call.step
    if step.op.primitive.fill is not None and len(step.nodes) == 1:
        step.op.primitive.fill(step.op.block(rank), *outputs, *inputs, **step.op.params)
        return
    arrays = dict(zip(step.inputs, inputs))
    for node in step.nodes:
        try:
            arrays.update(
                zip(node.results, evaluate(node.op.block(rank), [arrays.get(x, x.data) for x in node.inputs]))
            )
        except IndexingError as error:
            raise IndexingError(f"{error} (at {node.origin.where})") from None
    # An output may lie over an input, of which another result may be a view.
    results = [arrays[x].copy() if len(outputs) > 1 and arrays[x].base is not None else arrays[x] for x in step.outputs]
    for output, result in zip(outputs, results):
        output[...] = result
