"""One trace of a jitted function: when it applies, and how it runs."""

import weakref
from collections.abc import Container
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from mpipar._backends.interface import Backend
from mpipar._backends.selection import selected
from mpipar._base import dtypes
from mpipar._base.digest import array_digest
from mpipar._base.errors import TraceError
from mpipar._compiler.compile import Compilation
from mpipar._ir.context import now, setting
from mpipar._ir.graph import LazyValue, Value
from mpipar._partition.layouts import on_all_ranks
from mpipar._report.plan import Plan
from mpipar._runtime.consensus import agree
from mpipar._runtime.eager import EAGER
from mpipar._runtime.executable import Executable
from mpipar._runtime.session import session
from mpipar._runtime.state import ResidentValue, copy_on_write
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.host import from_whole, holding
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._tensor.varying import Formulas, Varying, without_data
from mpipar._transforms import objects, trees
from mpipar._transforms.guards import tensor_signature
from mpipar._transforms.journal import Cell
from mpipar._transforms.python_state import Access, PythonState
from mpipar._transforms.tracing import Trace

_digest_of, _storage_of = attrgetter("digest"), attrgetter("storage")


class Place(NamedTuple):
    """An attribute of `holder` or, if that is None, of the object that the guards find at `position`."""

    holder: Any
    position: int
    attribute: str

    def of(self, found: list[Any]) -> Any:
        """The object, in one call."""
        return found[self.position] if self.holder is None else self.holder


class _Result(NamedTuple):
    """Among the leaves of what a call returns and stores: one of the plan's results."""

    number: int


class _Found(NamedTuple):
    """Among the same leaves: an object that the call was given or reached."""

    position: int


class _Formula(NamedTuple):
    """Among the same leaves: a number that is computed from float arguments."""

    number: int


class _Made(NamedTuple):
    """Among the same leaves: an object that the function made around tensors, and that each call makes anew."""

    number: int


class Compiled:
    """One trace of `function(*args, **kwargs)`.

    The function gets a stand-in for each tensor argument and buffer, so that the trace serves any other of the same
    type in its place. Parameters in Modules, and the tensors whose ids are in `direct`, are known by identity.
    `formulas` has those of float arguments.
    """

    def __init__(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        direct: Container[int],
        formulas: Formulas,
    ) -> None:
        self.name, self._formulas, trace = name, formulas, Trace(now.engine.root)
        state = PythonState(lambda item, access: _stand_in(trace, item, access, direct), formulas.shown)
        with trace.recording():
            with state.following(trace.has_reached):
                args, kwargs = state.enter(function, args, kwargs)
                returned = function(*args, **kwargs)
            kept = self._read_outputs(trace, state, returned)
        for reference, where in trace.assigned:
            if reference() is not None and id(reference()) not in kept:
                raise TraceError(
                    f"the tensor assigned to at {where} was made under jit and outlives the call, so each call "
                    "would start it afresh; make it before calling the jitted function"
                )
        originals = [state.found[position] for position in state.stand_ins]
        self.aliased = [x for x in originals if isinstance(x, Tensor) and trace.has_reached(x)]
        """Tensors that the function reached both through a stand-in and as themselves, which voids the trace."""
        self.guards, self.asks_for_types = state.guards(), state.asks_for_types
        self._read_cells(list(trace.journal.cells.values()), state)
        self._read_identities(trace, state)
        # A training step stays off the tape, which would hold its old parameters; but not if it is inside `grad`.
        is_inside_grad = any(value.tracked and value.owner is None for value in self.inputs)
        is_wanted = is_inside_grad or not trace.differentiated
        self.is_differentiable = is_wanted and any(value.tracked for value in self.results)
        outputs = [value for _, value, _ in self._writes] + self.results
        self.graph = trace.one_process_graph(self.inputs, outputs)
        """From the state and arguments that it reads, to the state that it writes and then its results."""
        self._partitioned = trace.partitioned_graph(self.inputs, outputs)
        self.calls_backward = trace.differentiated
        self._world = trace.grid.size, trace.root.network
        self._machine = trace.root.machine
        trace.journal.cells.clear()  # the graph is cyclic, and would keep the tensors until the next full collection
        self._rank, self._what = trace.rank, f"a call of the jitted function {name}"

    def _read_outputs(self, trace: Trace, state: PythonState, returned: Any) -> dict[int, int]:
        """Make results of the tensors that the function returned or stored. Gives their numbers by their ids."""
        self.results: list[Value] = []
        self._classes: list[type] = []
        self._made: list[tuple[type, Any]] = []
        numbers: dict[int, int] = {}
        made: dict[int, _Made] = {}

        def is_found(item: Any) -> bool:
            return state.position(item) is not None

        def holds_results(item: Any) -> bool:
            inside = objects.reachable(item, is_found) if objects.fields(item) else ()
            return any(isinstance(x, Tensor) and (is_found(x) or x._value.trace is trace) for x in inside)

        def source(leaf: Any, is_stored: bool) -> Any:
            if isinstance(leaf, Varying):
                return _Formula(leaf._number) if leaf._is_live else leaf._sample
            position = state.position(leaf)
            if position is not None and (is_stored or not isinstance(leaf, Tensor)):
                return _Found(position)
            if not isinstance(leaf, Tensor):
                if id(leaf) not in made and holds_results(leaf):
                    made[id(leaf)] = _Made(number := len(made))
                    self._made.append((type(leaf), None))
                    self._made[number] = type(leaf), template(objects.fields(leaf), True)
                return made.get(id(leaf), leaf)
            value = read(leaf)
            if is_stored and trace.has_reached(leaf):
                return leaf
            if is_stored and value.owner is not None and value.owner() is leaf:
                raise TraceError(
                    f"{self.name} makes and keeps a {value.type} that requires a gradient, which a plan cannot do; "
                    "make it before the jitted call, or make the first call without jit"
                )
            if id(leaf) not in numbers:
                numbers[id(leaf)] = len(self.results)
                self.results.append(_for_all(value))
                self._classes.append(type(leaf) if is_stored and not leaf._is_parameter else Tensor)
            return _Result(numbers[id(leaf)])

        def template(tree: Any, is_stored: bool) -> tuple[trees.Structure, list[Any]]:
            leaves: list[Any] = []
            structure = trees.flatten(tree, leaves, is_found)
            return structure, [source(leaf, is_stored) for leaf in leaves]

        self._stores = [(write.put, write.holder, write.key, template(write.value, True)) for write in state.writes]
        self._returned = template(returned, False)
        self._is_plain = not self._stores and isinstance(returned, Tensor)
        return numbers

    def _read_cells(self, cells: list[Cell], state: PythonState) -> None:
        self.inputs: list[Value] = []
        self._reads: list[tuple[Any, int, str, Any, bool]] = []
        self._settings: list[tuple[Any, int, str, Any]] = []
        self._writes: list[tuple[Place, Value, int | None]] = []
        self._resets: list[tuple[Place, Any]] = []
        self._donated: dict[int, int] = {}
        arrays: dict[int, Value] = {}
        numbers: list[tuple[int, Value]] = []
        for cell in cells:
            if isinstance(cell.holder, Tensor) and cell.holder in self._formulas.inputs:
                numbers.append((self._formulas.inputs[cell.holder], cell.seen))
                continue
            position = state.position(cell.holder)
            if position is not None and isinstance(state.found[position], np.ndarray):
                arrays.setdefault(position, cell.seen)  # writes to the tensor made of it show only inside the call
                continue
            place = Place(cell.holder if position is None else None, position or -1, cell.attribute)
            seen, final, index = cell.seen, cell.final, None
            if isinstance(seen, Value):
                if isinstance(final, Value) and final.type is seen.type and not seen.type.layout.pending:
                    index = len(self.inputs)
                self.inputs.append(seen)
                self._reads.append((*place, seen.type, seen.tracked))
            else:
                self._settings.append((*place, seen))
            if final is not seen and isinstance(final, Value):
                if index is not None:
                    self._donated[len(self._writes)] = index
                self._writes.append((place, final, index))
            elif final is not seen:
                self._resets.append((place, final))
        self._arrays, self._numbers = list(arrays), [(number, value.type) for number, value in numbers]
        self.inputs += [*(value for _, value in numbers), *arrays.values()]

    def _read_identities(self, trace: Trace, state: PythonState) -> None:
        """Note which objects were the same and which distinct, since a write to one shows through the other."""
        self._aliases = state.aliases
        self._distinct = [at for at in state.stand_ins if at not in self._arrays]
        self._distinct += state.containers() if self._stores else []
        stand_ins = set(map(id, state.stand_ins.values()))
        self._direct = {identity for identity, _ in trace.journal.cells if identity not in stand_ins}

    @cached_property
    def compilation(self) -> Compilation:
        """The schedule of all ranks."""
        return Compilation(vars(self).pop("_partitioned"), selected.backend, *self._world, self._donated)

    @cached_property
    def plan(self) -> Plan:
        """This rank's plan."""
        return Plan(self.compilation, self._rank, self._machine)

    def holders(self, found: list[Any]) -> list[Tensor | None]:
        """For each input of a call that `matches`, the tensor whose value it is, or None for a gradient or a number."""
        places = (Place(*entry[:3]) for entry in self._reads)
        tensors = [x.of(found) if x.attribute == "_value" else None for x in places]
        return tensors + [None] * (len(self.inputs) - len(tensors))

    @property
    def overwritten(self) -> list[int | None]:
        """For each output that is state, the input that it replaces, if any."""
        return [index for _, _, index in self._writes]

    @property
    def returned(self) -> list[Any]:
        """The leaves of what a call returns, with a Value for each tensor."""
        return [self.results[x.number] if isinstance(x, _Result) else x for x in self._returned[1]]

    @property
    def stores_results(self) -> bool:
        """Whether a call leaves a tensor that it computed in a Python object."""
        return any(isinstance(x, _Result | _Made) for *_, (_, leaves) in self._stores for x in leaves)

    def load(self, agreed: dict[int, Backend]) -> None:
        """Make the plan ready to run. The ranks compare it, unless its fingerprint is one that they have `agreed` on.

        A rank may thus trace again alone, because of a change that does not reach the plan, such as a log of its own.
        """
        fingerprint = self._fingerprint = self.compilation.fingerprint()
        if fingerprint not in agreed:
            cure = "every rank must trace the same operators, shapes, layouts and constants"
            agree(fingerprint, f"the plan of {self.name}", cure)
        self._executable = Executable(self.plan._program, selected.backend, session(), agreed.get(fingerprint))
        agreed[fingerprint] = self._executable.loader
        self.is_exclusive = bool(self._writes or self._resets or self._stores) or self._executable.communicates
        """Whether a run writes state or talks to other ranks, so that no other thread may run such a plan meanwhile."""

    def matches(self, found: list[Any]) -> bool:
        """Whether the trace is valid for a call. `found` has the call's roots, and gets what the guards find."""
        if not self.guards.match(found):
            return False
        identities = set(map(id, map(found.__getitem__, self._distinct)))
        if len(identities) < len(self._distinct) or not self._direct.isdisjoint(identities):
            return False
        return not self._aliases or all(found[first] is found[second] for first, second in self._aliases)

    def inputs_for(self, found: list[Any]) -> list[Value] | None:
        """The inputs of a call that `matches`, or None if a tensor has changed in a way that needs a new trace."""
        for holder, position, attribute, seen in self._settings:
            present = getattr(found[position] if holder is None else holder, attribute)
            if present is not seen and present != seen:
                return None
        values = []
        for holder, position, attribute, type, tracked in self._reads:
            value = getattr(found[position] if holder is None else holder, attribute)
            if value is None or value.type is not type or value.tracked is not tracked:
                return None
            values.append(value if value.storage else _stored(value))
        if self._formulas.arguments:
            if (computed := self._formulas.evaluated(found)) is None:
                return None
            found.append(computed)
            values += [_stored(_number_value(computed[number], type)) for number, type in self._numbers]
        for position in self._arrays:  # last, since this compares each array between the ranks
            values.append(_stored(from_whole(found[position])))
        return values

    def difference(self, found: list[Any]) -> str:
        """Why the trace is not valid for a call with these roots."""
        if not self.guards.match(found):
            return self.guards.failure(found)
        if name := self._formulas.changed(found):
            return name
        for holder, position, attribute, seen in self._settings:
            place = Place(holder, position, attribute)
            if getattr(place.of(found), place.attribute, None) != seen:
                owner = type(place.of(found)).__name__
                return "which gradients exist" if place.attribute == "_grad" else f"a setting of a {owner}"
        return "the shape, dtype, layout or gradient of a tensor that it reaches"

    def run(self, found: list[Any], values: list[Value], is_alone: bool) -> list[Value]:
        """Run, write the tensors' state back, and return the results. Unless it `is_alone`, another run reads state."""
        for place, _, index in self._writes:
            if index is not None:
                value = values[index]
                if type(value) is not ResidentValue or value.storage.sharers or not is_alone:
                    values[index] = copy_on_write(value)
                    setattr(place.of(found), place.attribute, values[index])
        digest = hash((self._fingerprint, *map(_digest_of, values)))
        arrays = self._executable.run(map(_storage_of, values), digest, self._what)
        for number, (place, final, index) in enumerate(self._writes):
            if index is None:
                value = Value(final.type, arrays[number])
                setattr(place.of(found), place.attribute, value)
            else:
                value = values[index]
            value.digest, value.role = digest + number, final.role
            if final.tracked:
                value.tracked, value.owner = True, weakref.ref(place.of(found))
            elif value.tracked:
                value.tracked, value.owner = False, None
        for place, final in self._resets:
            setattr(place.of(found), place.attribute, final)
        results = []
        for number, result in enumerate(self.results, len(self._writes)):
            results.append(value := Value(result.type, arrays[number]))
            value.digest = digest + number
        return results

    def finish(self, found: list[Any], results: list[Value]) -> Any:
        """Repeat the function's writes to Python objects, and give what it returns."""
        if self._is_plain:
            return wrap(results[0])
        tensors = [wrap(value, cls) for value, cls in zip(results, self._classes)]
        made = [objects.builtin_base(cls).__new__(cls) for cls, _ in self._made]
        sources: dict[type, list[Any]] = {_Result: tensors, _Found: found, _Made: made, _Formula: found[-1]}

        def filled(structure: trees.Structure, leaves: list[Any]) -> Any:
            return structure.unflatten([sources[type(x)][x[0]] if type(x) in sources else x for x in leaves])

        for item, (_, template) in zip(made, self._made):
            for name, value in filled(*template).items():
                objects.put_attribute(item, name, value)
        for put, position, key, template in self._stores:
            put(found[position], key, filled(*template))
        return filled(*self._returned)


def _stand_in(trace: Trace, item: Any, access: Access, direct: Container[int]) -> Tensor:
    """A tensor that the function cannot also reach in some other way, or `item` if it is to be known by identity."""
    if isinstance(item, np.ndarray):
        type = TensorType(item.shape, dtypes.as_dtype(item.dtype), replicated(trace.grid, item.ndim))
        return trace.stand_in(wrap(LazyValue(type, without_data)), is_used=True)
    shares_leaf = tensor_signature(item)[3] is False  # its gradient goes to another tensor
    is_fixed = item._is_parameter and access is not Access.ARGUMENT
    if is_fixed or shares_leaf or item._grad_of is not None or id(item) in direct or trace.has_reached(item):
        return item
    return item if item._value.trace is trace else trace.stand_in(item, is_used=access is Access.ARGUMENT)


def _number_value(number: Any, type: TensorType) -> Value:
    """Ranks that pass different numbers find out from its digest, when they next communicate."""
    with np.errstate(over="ignore"):
        array = np.asarray(number, type.dtype)
    return holding(type, array, array_digest(array))


def _for_all(result: Value) -> Value:
    """Every rank gets a scalar result, so that `.item()` never communicates."""
    if result.type.ndim:
        return result
    with setting(stage=None, where=(result.node and result.node.origin.where) or None):
        return on_all_ranks(result, "a scalar result")


def _stored(value: Value) -> Value:
    """`value`, with storage that a plan can read."""
    value.storage = selected.backend.storage_of(EAGER.materialized(value).data)
    return value
