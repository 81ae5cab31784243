"""Runs the user's own NumPy code on local blocks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from numbers import Integral
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, GradientError, ShapeError, ShardingError, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import home_grid, now
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Op
from mpipar._partition.calls import emit, move
from mpipar._partition.requests import macro
from mpipar._partition.tape import guarded, with_gradient
from mpipar._primitives.blockwise import BlockFunction, map_blocks
from mpipar._runtime.consensus import from_all_ranks, raising_together
from mpipar._runtime.state import host_block
from mpipar._sharding.grid import WORLD_AXIS, Grid
from mpipar._sharding.layout import Layout, Shape, TensorType
from mpipar._sharding.placements import Placement, Placements, lower, spell
from mpipar._tensor.distribute import from_local
from mpipar._tensor.host import as_array
from mpipar._tensor.mesh import ProcessMesh, layout_from, mesh_of
from mpipar._tensor.operands import as_shape, as_value
from mpipar._tensor.tensor import Tensor, read, wrap

Declared = tuple[Shape, np.dtype | None]
"""A result's global shape, and its dtype if the user gave one."""


def local_map(
    fn: Callable[..., Any],
    in_placements: Any,
    out_placements: Any,
    out_shapes: Any = None,
    vjp: Callable[..., Any] | None = None,
    *,
    mesh: ProcessMesh | None = None,
) -> Callable[..., Any]:
    """A function on tensors that reshards its arguments, and calls `fn` on each rank's blocks, which may be empty.

    Args:
        fn: From read-only NumPy arrays to an array, or a tuple of them. Keyword arguments reach it as they are.
        in_placements: For each positional argument its placements, or None to pass it on as it is.
        out_placements: The placements of the result that `fn`'s blocks make up, or a list of them for a tuple.
        out_shapes: The result's global shape, or a list of them for a tuple. It is needed under `jit`, where each
            block must have the standard size. A result then has the common dtype of the arguments, unless its entry
            is a pair `(shape, dtype)`.
        vjp: `vjp(cotangent, *blocks)` gives a tuple with the gradient of each positional argument's block, or None.
            With several results, `cotangent` is a tuple, and it is called once for each, with zeros for the others.
            Where ranks use one replicated argument for different blocks or addends, their gradients are summed.
        mesh: By default that of the first argument that is cut, or else of the first that is on a mesh.
    """
    if not callable(fn) or not (vjp is None or callable(vjp)):
        raise ArgumentError(f"local_map takes functions as fn and vjp, not {fn!r} and {vjp!r}")
    inputs = [in_placements] if _is_placements(in_placements) else _listed(in_placements, "in_placements")
    is_single = _is_placements(out_placements)
    outputs = [out_placements] if is_single else _listed(out_placements, "out_placements")
    declared = None if out_shapes is None else _declared(out_shapes, len(outputs))

    @wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = _Call(args, kwargs, inputs, mesh)
        results, are_standard = call.results(fn, outputs, declared)
        if now.taping and any(x.tracked for x in call.operands):
            types = [x.type for x in results]
            rule = partial(call.gradients, vjp, types, is_single, are_standard)
            results = [
                with_gradient([x], call.operands, partial(rule, index))[0] if x.dtype in dtypes.INEXACT else x
                for index, x in enumerate(results)
            ]
        return wrap(results[0]) if is_single else tuple(map(wrap, results))

    del mapped.__wrapped__  # `fn` reads its variables on every call, so jit need not guard them
    return mapped


def _is_placements(entry: Any) -> bool:
    """Whether `entry` places one tensor."""
    return isinstance(entry, Mapping) or (isinstance(entry, Sequence) and any(isinstance(p, Placement) for p in entry))


def _listed(entries: Any, name: str) -> list[Any]:
    if not isinstance(entries, list | tuple) or not entries:
        raise ShardingError(f"{name} holds placements for each tensor, such as [[Shard(0)]], not {entries!r}")
    return list(entries)


def _declared(out_shapes: Any, count: int) -> list[Declared]:
    def is_shape(entry: Any) -> bool:
        return isinstance(entry, Integral) or (
            isinstance(entry, Sequence) and all(isinstance(n, Integral) for n in entry)
        )

    def is_typed(entry: Any) -> bool:
        pair = isinstance(entry, Sequence) and len(entry) == 2
        return pair and is_shape(entry[0]) and isinstance(entry[1], np.dtype | str | type)

    entries = [out_shapes] if is_shape(out_shapes) or is_typed(out_shapes) else out_shapes
    if not isinstance(entries, Sequence) or len(entries) != count:
        raise ArgumentError(
            f"out_shapes needs a shape or (shape, dtype) for each of {count} results, not {out_shapes!r}"
        )
    return [(as_shape(e[0]), dtypes.as_dtype(e[1])) if is_typed(e) else (as_shape(e), None) for e in entries]


def _grid_of(values: Sequence[Value]) -> Grid:
    layouts = [x.type.layout for x in values]
    placed = [layout for layout in layouts if not layout.is_replicated]
    placed += [layout for layout in layouts if layout.grid.names != (WORLD_AXIS,)]
    return spell(placed[0])[0] if placed else home_grid()


class _Call:
    """The arguments of one call. Those that have placements are its operands."""

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Any], mesh: ProcessMesh | None
    ) -> None:
        if len(args) != len(inputs):
            raise ArgumentError(f"in_placements has {len(inputs)} entries, for {len(args)} positional arguments")
        self._args = {index: x for index, x in enumerate(args) if inputs[index] is None}
        if any(isinstance(x, Tensor) for x in (*self._args.values(), *kwargs.values())):
            raise ShardingError("each Tensor given to local_map must be a positional argument that has placements")
        values = {index: as_value(x) for index, x in enumerate(args) if index not in self._args}
        self._kwargs, self._positions, self._where = kwargs, list(values), user_line()
        self._grid = _grid_of(list(values.values())) if mesh is None else layout_from(mesh, None, 0).grid
        self.operands = [move(x, self._layout(inputs[at], x.type.ndim), "local_map") for at, x in values.items()]

    def _layout(self, placements: Placements, ndim: int) -> Layout:
        return lower(self._grid, placements, ndim)

    def _arguments(self, blocks: Sequence[np.ndarray]) -> list[Any]:
        merged = self._args | dict(zip(self._positions, map(_read_only, blocks)))
        return [merged[index] for index in sorted(merged)]

    def results(
        self, fn: Callable[..., Any], outputs: list[Placements], declared: list[Declared] | None
    ) -> tuple[list[Value], bool]:
        """The results, and whether `fn`'s blocks had the standard sizes."""

        def function(blocks: list[np.ndarray]) -> Any:
            return fn(*self._arguments(blocks), **self._kwargs)

        if declared is None:
            if now.engine.records:
                raise TraceError(
                    f"in a loop body or a branch, and under jit and dry_run, the local_map called at {self._where} "
                    "needs out_shapes"
                )
            return self._of_any_shape(function, outputs)
        common = dtypes.promote([x.dtype for x in self.operands] or [dtypes.get_default_dtype()])
        types = [
            TensorType(shape, common if dtype is None else dtype, self._layout(placements, len(shape)))
            for (shape, dtype), placements in zip(declared, outputs)
        ]
        return self._of_types(function, self.operands, types), True

    def _of_any_shape(self, function: BlockFunction, outputs: list[Placements]) -> tuple[list[Value], bool]:
        blocks = self._run(lambda blocks: self._arrays(function(blocks), len(outputs)), self.operands, len(outputs))
        tensors = [from_local(block, mesh_of(self._grid), placements) for block, placements in zip(blocks, outputs)]
        ragged = any(block is not None and block.shape != x.local_shape for block, x in zip(blocks, tensors))
        matters = any(x.tracked for x in self.operands)
        return list(map(read, tensors)), not (matters and any(from_all_ranks(ragged, "local_map")))

    def _of_types(self, function: BlockFunction, operands: Sequence[Value], types: list[TensorType]) -> list[Value]:
        def checked(blocks: list[np.ndarray]) -> list[np.ndarray]:
            return [self._fitted(*pair) for pair in zip(self._arrays(function(blocks), len(types)), types)]

        if now.engine.records:
            return list(_map_blocks(checked, list(operands), types))
        blocks, mesh = self._run(checked, operands, len(types)), mesh_of(self._grid)
        return [read(from_local(block, mesh, spell(type.layout)[1])) for block, type in zip(blocks, types)]

    def _run(self, function: BlockFunction, operands: Sequence[Value], count: int) -> Sequence[Any]:
        """Call `function` now, on the ranks of the mesh. A wrong block on one rank is an error on all."""
        blocks: Sequence[Any] = [None] * count
        with raising_together("local_map"):
            if now.engine.rank in self._grid.members:
                blocks = function([*map(host_block, operands)])
        return blocks

    def _arrays(self, returned: Any, count: int) -> list[np.ndarray]:
        parts = returned if isinstance(returned, tuple) or (count > 1 and isinstance(returned, list)) else [returned]
        if len(parts) != count:
            raise ArgumentError(f"the local_map at {self._where} has placements for {count} results, not {len(parts)}")
        return [as_array(part) for part in parts]

    def _fitted(self, block: np.ndarray, type: TensorType) -> np.ndarray:
        rank = now.engine.rank
        if block.shape != type.local_shape(rank):
            raise ShapeError(
                f"rank {rank} holds a block of shape {type.local_shape(rank)} of {type}, but the function of the "
                f"local_map at {self._where} gave {block.shape}"
            )
        if block.size and _kind(block.dtype) != _kind(type.dtype):
            raise DTypeError(
                f"the function of the local_map at {self._where} gave {block.dtype} for {type}; "
                "declare the dtype in out_shapes, as (shape, dtype)"
            )
        return np.asarray(block, type.dtype, order="C")

    def gradients(
        self,
        vjp: Callable[..., Any] | None,
        results: list[TensorType],
        is_single: bool,
        are_standard: bool,
        index: int,
        cotangents: dict[int, Value],
        _: Sequence[Value],
        operands: Sequence[Value],
    ) -> list[Value | None]:
        """The operands' cotangents, from the cotangent of result `index`."""
        if vjp is None:
            raise GradientError(
                f"the local_map at {self._where} has no gradient; give it a vjp, or detach its operands"
            )
        if not are_standard:
            raise GradientError(f"the local_map at {self._where} has a gradient only for blocks of the standard sizes")
        layout = results[index].layout
        floats = {at: x.type for at, x in zip(self._positions, operands) if x.dtype in dtypes.INEXACT}
        wanted = {at: _gradient_type(type, layout) for at, type in floats.items()}

        def function(blocks: list[np.ndarray]) -> tuple[np.ndarray, ...]:
            rank = now.engine.rank
            seeds = [np.zeros(type.local_shape(rank), type.dtype) for type in results]
            seeds[index], arguments = _read_only(blocks[0]), self._arguments(blocks[1:])
            found = vjp(seeds[0] if is_single else tuple(seeds), *arguments, **self._kwargs)
            found = found if isinstance(found, tuple | list) else [found]
            if len(found) != len(arguments):
                raise GradientError(f"the vjp at {self._where} must give {len(arguments)} gradients, not {len(found)}")
            return tuple(
                np.zeros(type.local_shape(rank), type.dtype) if found[at] is None else found[at]
                for at, type in wanted.items()
            )

        inputs = [move(cotangents[0], layout.settled, "cotangent"), *operands]
        parts = dict(zip(wanted, self._of_types(function, inputs, list(wanted.values()))))
        if now.taping and any(x.tracked for x in inputs):
            message = f"the gradient of the local_map at {self._where} is NumPy code, and has no gradient itself"
            parts = dict(zip(parts, guarded([*parts.values()], inputs, message)))
        return [parts.get(at) for at in self._positions]


@macro
def _map_blocks(function: BlockFunction, operands: list[Value], results: list[TensorType]) -> tuple[Value, ...]:
    op = Op(map_blocks, (("function", function),), tuple(x.type for x in operands), *results)
    return emit(op, tuple(operands))


def _gradient_type(operand: TensorType, result: Layout) -> TensorType:
    """Ranks that have the same block of an operand and different ones of the result each find part of its gradient."""
    layout = operand.layout
    shared = result.cut_axes.union(result.pending).difference(layout.cut_axes, layout.pending)
    return operand.laid_out(layout.with_pending(tuple(shared)))


def _kind(dtype: np.dtype) -> str:
    return "float" if dtype in dtypes.FLOATS else "integer" if dtype in dtypes.INTEGERS else dtype.kind


def _read_only(block: np.ndarray) -> np.ndarray:
    view = block.view()
    view.flags.writeable = False
    return view
