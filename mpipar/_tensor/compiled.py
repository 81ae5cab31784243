"""One trace of a jitted function: when it applies, and how it runs."""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mpipar._base.errors import TraceError
from mpipar._compiler.compile import Compilation
from mpipar._graph.context import now, setting
from mpipar._graph.primitive import move
from mpipar._graph.value import Value
from mpipar._report.plan import Plan
from mpipar._runtime.eager import EAGER
from mpipar._runtime.executable import Executable
from mpipar._runtime.memory import address_of, allocate
from mpipar._runtime.session import session
from mpipar._sharding.layout import replicated
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._tensor.tracing import Cell, Trace
from mpipar._tensor.trees import flatten


class Place(NamedTuple):
    """An attribute of an object, or of the tensor argument at `position`."""

    holder: Any
    position: int
    attribute: str

    def of(self, arguments: Sequence[Tensor]) -> Any:
        """The object, in a call with these arguments."""
        return arguments[self.position] if self.holder is None else self.holder


class Compiled:
    """Traces `call(tensors)`, where `tensors` stand for `arguments`, but for those at the positions in `direct`."""

    def __init__(
        self, name: str, call: Callable[[list[Tensor]], Any], arguments: list[Tensor], direct: set[int]
    ) -> None:
        self.name, outer = name, now.engine
        trace = Trace(outer.grid, outer.rank, outer.root)
        tensors = [x if index in direct else _stand_in(trace, x) for index, x in enumerate(arguments)]
        try:
            with setting(engine=trace, scope=None):
                self.leaves: list[Any] = []
                self.structure = flatten(call(tensors), self.leaves)
                self.results = [_for_all(read(x)) for x in self.leaves if isinstance(x, Tensor)]
        finally:
            trace.restore()
        for reference, where in trace.assigned:
            if reference() is not None and not any(reference() is leaf for leaf in self.leaves):
                raise TraceError(
                    f"the tensor assigned to at {where} was made under jit and outlives the call, so each call "
                    "would start it afresh; make it before calling the jitted function"
                )
        positions = {id(x): index for index, x in enumerate(tensors) if index not in direct}
        self._read_cells(list(trace.cells.values()), positions)
        self.is_differentiable = not trace.differentiated and any(value.tracked for value in self.results)
        outputs = [value for _, value, _ in self._writes] + self.results
        self._compilation = Compilation(self.inputs, outputs, self._donated, outer.grid.size)
        self._rank, self._what = outer.rank, f"a call of the jitted function {name}"

    def _read_cells(self, cells: list[Cell], positions: dict[int, int]) -> None:
        self.inputs: list[Value] = []
        self.reached = {id(cell.holder) for cell in cells if id(cell.holder) not in positions}
        self._reads: list[tuple[Any, int, str, Any, bool]] = []
        self._settings: list[tuple[Place, Any]] = []
        self._writes: list[tuple[Place, Value, int | None]] = []
        self._resets: list[tuple[Place, Any]] = []
        self._donated: dict[int, int] = {}
        for cell in cells:
            position = positions.get(id(cell.holder), -1)
            place = Place(cell.holder if position < 0 else None, position, cell.attribute)
            seen, final, index = cell.seen, cell.final, None
            if isinstance(seen, Value):
                if isinstance(final, Value) and final.type is seen.type and not seen.type.layout.pending:
                    index = len(self.inputs)
                self.inputs.append(seen)
                self._reads.append((*place, seen.type, seen.tracked))
            else:
                self._settings.append((place, seen))
            if final is not seen and isinstance(final, Value):
                if index is not None:
                    self._donated[len(self._writes)] = index
                self._writes.append((place, final, index))
            elif final is not seen:
                self._resets.append((place, final))

    @cached_property
    def plan(self) -> Plan:
        """This rank's plan."""
        return Plan(self._compilation, self._rank)

    @cached_property
    def _executable(self) -> Executable:
        self._fingerprint = self._compilation.fingerprint()
        cure = "every rank must trace the same operators, shapes, layouts and constants"
        session().world.agree(self._fingerprint, f"the plan of {self.name}", cure)
        return Executable(self.plan._program, session())

    def values_for(self, arguments: Sequence[Tensor]) -> list[Value] | None:
        """The inputs of a call with these arguments, or None if state has changed in a way that needs a new trace."""
        for place, seen in self._settings:
            present = getattr(place.of(arguments), place.attribute)
            if present is not seen and present != seen:
                return None
        values = []
        for holder, position, attribute, type, tracked in self._reads:
            value = getattr(arguments[position] if holder is None else holder, attribute)
            if value is None or value.type is not type or value.tracked is not tracked:
                return None
            if value.data is None:
                EAGER.adopt(arguments[position] if holder is None else holder)
            values.append(value)
        return values

    def difference(self, arguments: Sequence[Tensor]) -> str:
        """Why `values_for` refuses."""
        for place, seen in self._settings:
            if getattr(place.of(arguments), place.attribute) != seen:
                what = {"_grad": "which gradients exist", "_training": "train or eval mode"}
                return what.get(place.attribute, f"a setting of a {type(place.of(arguments)).__name__}")
        return "the shape, dtype, layout or gradient of a tensor that it reaches"

    def run(self, arguments: Sequence[Tensor], values: list[Value]) -> list[Value]:
        """Run, write the state back, and return the results."""
        executable = self._executable
        for place, _, index in self._writes:
            if index is not None and not (values[index].is_private and _sharers(values, index) == _ALONE):
                setattr(place.of(arguments), place.attribute, _own_copy(values, index))
        digest = hash((self._fingerprint, *[value.digest for value in values]))
        arrays = executable.run([value.address or _locate(value) for value in values], digest, self._what)
        for number, (place, final, index) in enumerate(self._writes):
            if index is None:
                value = Value(final.type, arrays[number])
                setattr(place.of(arguments), place.attribute, value)
            else:
                value = values[index]
            value.digest, value.is_weight = digest + number, final.is_weight
            if final.tracked or value.tracked:
                value.tracked, value.owner = final.tracked, weakref.ref(place.of(arguments)) if final.tracked else None
        for place, final in self._resets:
            setattr(place.of(arguments), place.attribute, final)
        results = []
        for number, result in enumerate(self.results, len(self._writes)):
            results.append(value := Value(result.type, arrays[number]))
            value.digest = digest + number
        return results


def _stand_in(trace: Trace, argument: Tensor) -> Tensor:
    """A tensor that the function cannot also reach in some other way."""
    tensor = object.__new__(type(argument))
    vars(tensor).update(vars(argument))
    trace.touch(tensor, "_value")
    if tensor._value.owner is not None:
        tensor._value.owner = weakref.ref(tensor)
    return tensor


def _for_all(result: Value) -> Value:
    """Every rank gets a scalar result, so that `.item()` never communicates."""
    layout, world = result.type.layout, now.engine.grid
    if result.type.ndim:
        return result
    with setting(stage=None, where=result.where or None):
        return move(result, replicated(layout.grid if layout.grid.size == world.size else world, 0), "a scalar result")


def _sharers(values: list[Value], index: int) -> tuple[int, int, int]:
    """Reference counts of a value, its array, and the memory that any view of that array refers to."""
    return sys.getrefcount(values[index]), sys.getrefcount(values[index].data), sys.getrefcount(values[index].data.base)  # type: ignore[union-attr]


def _own_copy(values: list[Value], index: int) -> Value:
    """Somebody else may see this state, so it is copied once. The copy is then overwritten on every call."""
    old = values[index]
    assert old.data is not None
    new = values[index] = Value(old.type)
    new.data, new.address = allocate(old.data.shape, old.dtype)
    new.data[...] = old.data
    new.digest, new.tracked, new.owner, new.is_weight, new.is_private = (
        old.digest,
        old.tracked,
        old.owner,
        old.is_weight,
        True,
    )
    return new


def _locate(value: Value) -> int:
    assert value.data is not None
    if not (value.data.flags.c_contiguous and value.data.flags.aligned):
        value.data = value.data.copy()
    value.address = address_of(value.data)
    return value.address


def _count_when_alone() -> tuple[int, int, int]:
    holder = wrap(Value(None, allocate((), np.dtype(np.float32))[0]))  # type: ignore[arg-type]
    return _sharers([holder._value], 0)


_ALONE = _count_when_alone()
