"""Which calls have a C kernel. NumPy or the transport carries out the others."""

from mpipar._compiler.program import Call
from mpipar._kernels.attention import attention_launch
from mpipar._kernels.launch import Launch
from mpipar._kernels.lookup import lookup_launch
from mpipar._kernels.loops import copy_launch, loop_launch
from mpipar._kernels.matmul import dot_launch
from mpipar._kernels.spread import spread_launch


def generated_launch(call: Call, rank: int, threads: int) -> Launch | None:
    """The generated kernel for a call, if it has one. Needs no compiler."""
    if call.kind == "loop":
        return loop_launch(call, rank, threads)
    if call.kind == "copy":
        return copy_launch(call.inputs[0], call.outputs[0], threads)
    return lookup_launch(call, rank, threads) or spread_launch(call, rank) if call.kind == "single" else None


def fixed_launch(call: Call, threads: int) -> Launch | None:
    """The hand-written kernel for a call, if it has one."""
    if call.kind == "dot":
        return dot_launch(call, threads)
    return attention_launch(call, threads) if call.kind == "single" else None
