"""Runs programs as C kernels on host memory. Eager calls, and calls without a kernel, are left to NumPy."""

from collections.abc import Sequence

import numpy as np

from mpipar._backends.c.attention import ATTENTION
from mpipar._backends.c.cache import warn_if_distrusted
from mpipar._backends.c.convolution import CONVOLUTIONS
from mpipar._backends.c.ctext import has_expression
from mpipar._backends.c.filter_gradient import FILTER_GRADIENT
from mpipar._backends.c.frame import CFrame
from mpipar._backends.c.grouped import GroupedProduct
from mpipar._backends.c.launch import KernelPattern, Launch, scratch_bytes
from mpipar._backends.c.library import Library, function_source
from mpipar._backends.c.lookup import Lookup
from mpipar._backends.c.loops import copy_launch, loop_launch, zero_launch
from mpipar._backends.c.matmul import Product
from mpipar._backends.c.pooling import POOLING
from mpipar._backends.c.slices import CONCATENATION, SliceUpdate
from mpipar._backends.interface import Kernels
from mpipar._backends.numpy.backend import NumpyBackend
from mpipar._base import dtypes
from mpipar._compiler.program import Call, Program
from mpipar._compiler.target import Emit
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Kind, Op
from mpipar._primitives.contraction import dot
from mpipar._primitives.convolution import MAKERS
from mpipar._primitives.elementwise import cast
from mpipar._primitives.grouped import grouped_dot, grouped_outer
from mpipar._sharding.layout import TensorType

_TAKE_BFLOAT16 = dot, grouped_dot, grouped_outer, *MAKERS


class CBackend(NumpyBackend):
    """Generates loops, and has hand-written kernels for products, convolutions and attention."""

    patterns: Sequence[KernelPattern] = (
        Product(),
        GroupedProduct(),
        ATTENTION,
        *CONVOLUTIONS,
        FILTER_GRADIENT,
        POOLING,
        Lookup(),
        SliceUpdate(),
        CONCATENATION,
    )
    fallback = NumpyBackend()

    def can_fuse(self, op: Op) -> bool:
        """Whether it is a reduction, or has an expression for its dtype."""
        return op.kind is Kind.REDUCTION or has_expression(op)

    def rewrite(self, op: Op, inputs: Sequence[Value], emit: Emit) -> Sequence[Value] | None:
        """The kernels multiply bfloat16 as it is, and float16 as float32. The casts fuse with their neighbours."""
        if op.kind is not Kind.CONTRACTION:
            return None
        params = tuple(op.params.items())
        if op.primitive in _TAKE_BFLOAT16 and (factors := [*map(_unwidened, inputs)]) != list(inputs):
            types = (_as(x.dtype, old) for x, old in zip(factors, op.operands))
            return emit(Op(op.primitive, params, tuple(types), op.type), factors)
        if all(type.dtype != dtypes.float16 for type in op.operands):
            return None

        def convert(value: Value, old: TensorType, new: TensorType) -> Value:
            return emit(Op(cast, (("dtype", new.dtype),), (old,), new), [value])[0]

        wide = Op(op.primitive, params, tuple(map(_widened, op.operands)), *map(_widened, op.types))
        results = emit(wide, [*map(convert, inputs, op.operands, wide.operands)])
        return [*map(convert, results, wide.types, op.types)]

    def load(self, program: Program, threads: int) -> Kernels:
        """Compile the program's kernels, or find them in the cache."""
        if program.rank == 0:
            warn_if_distrusted()
        launches = {call: launch for call in program.all_calls() if (launch := _lower(call, program.rank, threads))}
        library = Library(kernel.body for launch in launches.values() for kernel in launch.in_order())
        programs = program, *(body for call in program.all_calls() for body in call.bodies)
        scratch = {x: scratch_bytes(launches[call] for call in x.calls if call in launches) for x in programs}
        return Kernels(lambda x: CFrame(x, launches, library), launches, scratch)

    def source(self, call: Call, rank: int, name: str) -> str | None:
        """The C of a generated kernel."""
        launch = _lower(call, rank, 1)
        return function_source(launch.body, name) if launch and isinstance(launch.body, str) else None

    def scratch_bytes(self, call: Call, rank: int) -> int:
        """What its launch asks for."""
        launch = _lower(call, rank, 1)
        return scratch_bytes([launch]) if launch else 0


def _pattern_of(call: Call) -> KernelPattern | None:
    pattern = call.step.pattern
    return pattern if call.kind in ("run", "pack") and isinstance(pattern, KernelPattern) else None


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    if call.kind == "copy":
        return copy_launch(call.inputs[0], call.outputs[0], threads)
    if call.kind == "zero":
        return zero_launch(call.outputs[0], threads)
    if call.kind == "run" and call.step.domain is not None:
        return loop_launch(call, rank, threads)
    pattern = _pattern_of(call)
    return pattern.lower(call, rank, threads) if pattern else None


def _unwidened(value: Value) -> Value:
    """The bfloat16 value that a float32 one was cast from, if there is one."""
    is_cast = value.op is not None and value.op.primitive is cast and value.dtype == dtypes.float32
    return value.inputs[0] if is_cast and value.inputs[0].dtype == dtypes.bfloat16 else value


def _widened(type: TensorType) -> TensorType:
    return _as(dtypes.computing(type.dtype), type)


def _as(dtype: np.dtype, type: TensorType) -> TensorType:
    return TensorType(type.shape, dtype, type.layout)
