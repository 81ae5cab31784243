"""Runs programs as C kernels on host memory. Eager calls, and calls without a kernel, are left to NumPy."""

import ctypes
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpipar._backends.c.attention import ATTENTION
from mpipar._backends.c.cache import warn_if_distrusted
from mpipar._backends.c.launch import KernelPattern, Launch, scratch_bytes
from mpipar._backends.c.library import Library, driver, function_source
from mpipar._backends.c.lookup import LOOKUP
from mpipar._backends.c.loops import copy_launch, loop_launch
from mpipar._backends.c.matmul import Product
from mpipar._backends.c.spread import SPREAD
from mpipar._backends.interface import Action, Kernels, Storage
from mpipar._backends.numpy.backend import NumpyBackend, NumpyFrame
from mpipar._base import dtypes
from mpipar._compiler.program import ARENA, Call, Program
from mpipar._compiler.target import Emit
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Kind, Op
from mpipar._primitives.contraction import dot
from mpipar._primitives.elementwise import cast
from mpipar._sharding.layout import TensorType


class CBackend(NumpyBackend):
    """Generates loops, and has hand-written kernels for products and attention."""

    patterns: Sequence[KernelPattern] = (Product(), ATTENTION, LOOKUP, SPREAD)
    fallback = NumpyBackend()

    def can_fuse(self, op: Op) -> bool:
        """Whether it is a reduction, or has an expression for its dtype."""
        expression = op.primitive.expression
        return op.kind is Kind.REDUCTION or (expression is not None and expression(op) is not None)

    def rewrite(self, op: Op, inputs: Sequence[Value], emit: Emit) -> Sequence[Value] | None:
        """The kernels multiply bfloat16 as it is, and float16 as float32. The casts fuse with their neighbours."""
        if op.kind is not Kind.CONTRACTION:
            return None
        params = tuple(op.params.items())
        if op.primitive is dot and (factors := [*map(_unwidened, inputs)]) != list(inputs):
            types = (_as(x.dtype, old) for x, old in zip(factors, op.operands))
            return emit(Op(dot, params, tuple(types), op.type), factors)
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
        launches = {call: launch for call in program.calls if (launch := _lower(call, program.rank, threads))}
        library = Library(launch.body for launch in launches.values())
        return Kernels(lambda: _CFrame(program, launches, library), launches, scratch_bytes(launches.values()))

    def source(self, call: Call, rank: int, name: str) -> str | None:
        """The C of a generated kernel."""
        launch = _lower(call, rank, 1)
        return function_source(launch.body, name) if launch and isinstance(launch.body, str) else None

    def scratch_bytes(self, call: Call, rank: int) -> int:
        """What its launch asks for."""
        launch = _lower(call, rank, 1)
        return launch.scratch_bytes if launch else 0


class _CFrame(NumpyFrame):
    """C kernels find their arrays through a table of the slots' addresses."""

    def __init__(self, program: Program, launches: dict[Call, Launch], library: Library) -> None:
        super().__init__(program.rank)
        self._launches, self._library, self._scratch_offset = launches, library, program.arena_bytes
        self._table: Any = (ctypes.c_void_p * program.slots)()

    def place(self, storages: Sequence[Storage], moved: Container[int]) -> None:
        super().place(storages, moved)
        self._table[:] = self._addresses

    def action(self, calls: Sequence[Call]) -> Action:
        if calls[0] not in self._launches:
            return super().action(calls)
        entries = [number for call in calls for number in self._entry(self._launches[call])]
        return partial(driver().run, (ctypes.c_int64 * len(entries))(*entries), len(calls), self._table)

    def _entry(self, launch: Launch) -> list[int]:
        """A call as `run` in driver.c reads it."""
        places = [ARENA, self._scratch_offset]
        for view in launch.views:
            places += [view.buffer.slot or ARENA, view.buffer.offset + view.offset * view.dtype.itemsize]
        kernel = self._library.address(launch.body)
        return [kernel, launch.parts, launch.combines, len(places) // 2, len(launch.numbers), *places, *launch.numbers]


def _pattern_of(call: Call) -> KernelPattern | None:
    pattern = call.step.pattern
    return pattern if call.kind == "run" and isinstance(pattern, KernelPattern) else None


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    if call.kind == "copy":
        return copy_launch(call.inputs[0], call.outputs[0], threads)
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
