"""Runs a graph of primitives for a batch of examples at once.

No primitive has a rule for this. Its sharding rule says whether it takes one more leading dim, or has a dim into which
the batch can be folded. Any other call is a loop over the batch. The calls that come out are partitioned,
differentiated and compiled as any others.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from mpipar._base import dtypes
from mpipar._base.errors import TraceError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Graph, Node, Value, ancestry, constant
from mpipar._ir.primitive import Kind, Op, Primitive
from mpipar._ir.structural import custom_gradient, tape_walk
from mpipar._partition.calls import emit
from mpipar._partition.control import run_cond, run_scan, run_while
from mpipar._partition.control_gradients import body_inputs, differentiable_scan, split
from mpipar._partition.fourier import transformed
from mpipar._partition.layouts import indices, on_all_ranks
from mpipar._partition.recording import Recorder, trace_values
from mpipar._partition.requests import macro
from mpipar._partition.sorting import sorted_along
from mpipar._partition.tall import tall_qr
from mpipar._partition.tangents import Walk, over_tape
from mpipar._partition.tape import detached, with_gradient
from mpipar._primitives import control
from mpipar._primitives.contraction import dot, reduce, sum_to
from mpipar._primitives.elementwise import where
from mpipar._primitives.fourier import fourier
from mpipar._primitives.matrices import qr
from mpipar._primitives.movement import broadcast, reshape, transpose
from mpipar._primitives.ordering import sort
from mpipar._sharding.crossing import Piece
from mpipar._sharding.layout import Shape, TensorType, replicated
from mpipar._sharding.rule import Rule

_BEST_CALLS: dict[Primitive, Callable[..., Any]] = {fourier: transformed, sort: sorted_along, qr: tall_qr}
"""The primitives that operators call through a macro, so that they gather nothing."""


class Mapped(NamedTuple):
    """A value for each example along its dim 0, or one for all of them."""

    value: Value
    is_batched: bool = False


class ExampleRecorder(Recorder):
    """Records the primitives of one example, with no layouts. Values from outside are operands as they are."""

    def __init__(self) -> None:
        super().__init__(now.engine.grid, now.engine.rank, now.engine.root)
        self.transcript, self.ignores_layouts = None, True
        self.outside, self._transcript_outside = now.engine, now.transcript

    def adopt(self, holder: Any) -> Value:
        """The value that the engine outside reads."""
        value = holder._value
        if value.trace is self.outside or (value.data is not None and not self.outside.records):
            return value
        with setting(engine=self.outside, transcript=self._transcript_outside):
            return self.outside.adopt(holder)

    def example(self, x: Mapped) -> Value:
        """A new input that stands for one example of `x`."""
        return self.placeholder(_whole(x.value.shape[x.is_batched :], x.value), x.value.role, x.value.tracked)

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """What it has recorded between these values."""
        values = ancestry([*outputs, *self.fallible], lambda value: value.inputs if value.trace is self else ())
        return Graph([*inputs], [*dict.fromkeys(x.node for x in values if x.trace is self and x.node)], [*outputs])


def map_graph(graph: Graph, operands: Sequence[Mapped]) -> list[Mapped]:
    """The outputs of an ExampleRecorder's graph. Its calls are cut along the batch as the first batched operand is."""
    known, batch = dict(zip(graph.inputs, operands)), _Batch.of(operands)
    for node in graph.nodes:
        with setting(taping=now.taping and node.is_taped, where=node.origin.where or now.where):
            known.update(zip(node.results, _map_node(node, [known.get(x) or Mapped(x) for x in node.inputs], batch)))
    return [known.get(x) or Mapped(x) for x in graph.outputs]


def map_batched(graph: Graph, operands: Sequence[Mapped]) -> list[Value]:
    """`map_graph`, with a dim for the batch in every output."""
    return _Batch.of(operands).all_spread(map_graph(graph, operands))


def spread(x: Mapped, operands: Sequence[Mapped]) -> Value:
    """`x`, with a dim for the batch of `operands` if it has none."""
    return _Batch.of(operands).spread(x)


class _Batch(NamedTuple):
    """The number of examples, and a value whose dim 0 is cut as they are."""

    size: int
    cuts: Value | None

    @staticmethod
    def of(operands: Iterable[Mapped]) -> "_Batch":
        first = next((x.value for x in operands if x.is_batched), None)
        return _Batch(first.shape[0], indices(first.shape, first, 0)) if first else _Batch(0, None)

    def spread(self, x: Mapped) -> Value:
        return x.value if x.is_batched else broadcast(x.value, shape=(self.size, *x.value.shape), hint=self.cuts)

    def all_spread(self, values: Iterable[Mapped]) -> list[Value]:
        return [*map(self.spread, values)]


def _whole(shape: Shape, like: Value) -> TensorType:
    return TensorType(shape, like.dtype, replicated(now.engine.grid, len(shape)))


def _batched(values: Iterable[Value]) -> list[Mapped]:
    return [Mapped(x, True) for x in values]


def _call(primitive: Primitive, operands: Sequence[Value], params: dict[str, Any], hint: Any = None) -> list[Value]:
    best = _BEST_CALLS.get(primitive)
    results = best(*operands, **params) if best else primitive(*operands, hint=hint, **params)
    return [*results] if primitive.has_several_results else [results]


def _map_node(node: Node, operands: list[Mapped], batch: _Batch) -> list[Mapped]:
    op, values, is_batched = node.op, [x.value for x in operands], any(x.is_batched for x in operands)
    if op.primitive is custom_gradient and now.taping and any(x.tracked for x in values):
        return _with_mapped_rule(op, operands, batch)
    if op.is_identity:
        passed = operands[: len(op.types)]
        return [x._replace(value=detached(x.value)) if x.value.tracked and not now.taping else x for x in passed]
    if op.primitive is tape_walk:
        (seeds, starts, ends), lead = split(values, *op.params["counts"]), op.params["lead"]
        walk = partial(_mapped_walk, op.params["walk"], tuple(x.is_batched for x in operands[: len(seeds)]))
        found = over_tape(
            walk if is_batched else op.params["walk"], seeds, starts, ends, (batch.size,) * is_batched + lead
        )
        return [Mapped(x, is_batched) for x in found]
    if op.kind is Kind.CONTROL:
        return _map_control(node, operands, batch)
    if op.primitive.rule is None or not op.type.layout.is_replicated:
        # Only the backward pass of a tape from outside has such calls, where it computes a value again.
        if is_batched or now.transcript is not None or op.kind is Kind.CALLBACK:
            raise TraceError(f"vmap cannot map {op.name} (at {now.where}), which works on blocks; use scan or a loop")
        return [*map(Mapped, emit(op, tuple(values)))]
    if not is_batched:
        return [*map(Mapped, _call(op.primitive, values, op.params, None if values else op.type.layout))]
    rule = op.primitive.rule(*op.operands, **op.params)
    mapped = _led if rule.examples is None else _folded
    return _batched((not rule.counts_elements and mapped(op, rule, operands, batch)) or _looped(node, operands))


def _led(op: Op, rule: Rule, operands: list[Mapped], batch: _Batch) -> list[Value] | None:
    """The call with the batch as a new dim 0, if the rule gives that dim one factor wherever it is not broadcast."""
    params, values = _after_new_dim(op, batch.size), [x.value for x in operands]
    if op.primitive is dot:
        label = max(params["left"] + params["right"], default=0) + 1
        sides = zip(("left", "right", "out"), (*(x.is_batched for x in operands), True))
        return _call(dot, values, params | {side: (label,) * has + params[side] for side, has in sides})
    is_elementwise, shapes = op.kind is Kind.ELEMENTWISE, [t.shape for t in op.operands]
    if is_elementwise or not params:  # the operands broadcast from the right
        ndim = op.type.ndim if is_elementwise else max(map(len, shapes))
        shapes = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    shapes = [(batch.size if x.is_batched else 1, *shape) for x, shape in zip(operands, shapes)]
    assert op.primitive.rule is not None
    longer, given = op.primitive.rule(*map(_whole, shapes, values), **params), []
    if any(len(new.factors) != old.ndim + 1 or new.factors[0] is None for new, old in zip(longer.results, op.types)):
        return None
    for x, shape, old, new in zip(operands, shapes, rule.operands, longer.operands):
        if not x.is_batched and (is_elementwise or new == old == (None,) * len(old)):
            given.append(x.value)
        elif len(new) != len(shape) or (new[0] != longer.result[0] and (x.is_batched or new[0] is not None)):
            return None
        elif x.is_batched or new[0] is None:
            given.append(x.value if x.value.shape == shape else reshape(x.value, shape=shape))
        else:
            given.append(broadcast(x.value, shape=(batch.size, *shape[1:]), hint=batch.cuts))
    return _call(op.primitive, given, params, batch.cuts)


def _after_new_dim(op: Op, size: int) -> dict[str, Any]:
    """The parameters of a call whose operands and results get a new dim 0."""
    everything = (range(size),)
    changes: dict[str, Callable[[Any], Any]] = {
        "axis": lambda axis: axis + 1,
        "axes": lambda axes: (0,) * (op.kind is Kind.PERMUTATION) + tuple(axis + 1 for axis in axes),
        "whole": lambda axes: tuple(axis + 1 for axis in axes),
        "shape": lambda shape: (size, *shape),
        "ranges": lambda ranges: everything + ranges,
        "pieces": lambda pieces: tuple(Piece(at, everything + old, everything + new) for at, old, new in pieces),
    }
    return {name: changes[name](param) if name in changes else param for name, param in op.params.items()}


def _folded(op: Op, rule: Rule, operands: list[Mapped], batch: _Batch) -> list[Value] | None:
    """The call with the batch merged into its own examples, if the result and all that is batched have those first."""
    has_it = [factors[:1] == (rule.examples,) for factors in rule.operands]
    if rule.result[0] != rule.examples or any(x.is_batched and not has for x, has in zip(operands, has_it)):
        return None

    def merged(shape: Shape) -> Shape:
        return batch.size * shape[0], *shape[1:]

    given = [
        reshape(batch.spread(x), shape=merged(t.shape)) if has else x.value
        for x, has, t in zip(operands, has_it, op.operands)
    ]
    params = {name: merged(param) if name == "shape" else param for name, param in op.params.items()}
    return [reshape(x, shape=(batch.size, *t.shape)) for x, t in zip(_call(op.primitive, given, params), op.types)]


def _looped(node: Node, operands: list[Mapped]) -> list[Value]:
    """The call for one example after another."""
    order = sorted(range(len(operands)), key=lambda at: not operands[at].is_batched)
    walked, fixed = split([operands[at].value for at in order], sum(x.is_batched for x in operands))

    def step(given: list[Value]) -> list[Value]:
        example = [Mapped(given[order.index(at)]) for at in range(len(order))]
        return [x.value for x in _map_node(node, example, _Batch.of(()))]

    body = trace_values(step, body_inputs([], walked, fixed))
    return differentiable_scan(body, [], walked, fixed, range(walked[0].shape[0]))


def _with_mapped_rule(op: Op, operands: list[Mapped], batch: _Batch) -> list[Mapped]:
    """Results with a gradient rule of their own, which is mapped as the forward pass was."""
    rule, count = op.params["rule"], op.params["count"]
    others, flags = [x.value for x in operands[count:]], [x.is_batched for x in operands[count:]]
    if not any(x.is_batched for x in operands):
        return [*map(Mapped, with_gradient([x.value for x in operands[:count]], others, rule))]

    def mapped(seeds: dict[int, Value], results: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        def one(values: list[Value]) -> list[Value | None]:
            own_seeds, own_results, own = split(values, len(seeds), count)
            return [g and sum_to(g, x.shape) for g, x in zip(rule(dict(zip(seeds, own_seeds)), own_results, own), own)]

        found = _map_function(one, [*_batched([*seeds.values(), *results]), *map(Mapped, given, flags)])
        return [g and (g if flag else sum_to(g, x.shape)) for g, flag, x in zip(found, flags, given)]

    return _batched(with_gradient(batch.all_spread(operands[:count]), others, mapped))


def _map_function(function: Callable[[list[Value]], Sequence[Value | None]], operands: list[Mapped]) -> list[Any]:
    """The results of a function of one example, with a dim for the batch. Those that are None stay so."""
    recorder = ExampleRecorder()
    inputs = [*map(recorder.example, operands)]
    with recorder.recording(where=now.where):
        returned = function(inputs)
    found = iter(map_batched(recorder.graph(inputs, [x for x in returned if x]), operands))
    return [x and next(found) for x in returned]


@macro
def _mapped_walk(
    walk: Walk, flags: Sequence[bool], seeds: list[Value], starts: list[Value], ends: list[Value]
) -> list[Value]:
    """A pass over a tape from outside the mapped function, for a batch of seeds."""
    return _map_function(lambda seeds: walk(seeds, starts, ends), [*map(Mapped, seeds, flags)])


def _map_control(node: Node, operands: list[Mapped], batch: _Batch) -> list[Mapped]:
    """A loop or a branch, with mapped bodies. If anything is batched, all their results are."""
    op, is_batched = node.op, any(x.is_batched for x in operands)
    count = op.params.get("carries", 0)
    diverges = (
        operands[0].is_batched if op.primitive is control.cond else is_batched and op.primitive is control.while_loop
    )
    if diverges and (op.may_fail or _holds_while(op)):  # on a turn or a branch that an example does not take
        return _batched(_looped(node, operands))
    if is_batched:
        operands = _batched(batch.all_spread(operands[:count])) + operands[count:]
    values, flags = [x.value for x in operands], [x.is_batched for x in operands]

    def run(body: Graph, given: Sequence[Value], flags: Sequence[bool] = flags) -> list[Value]:
        mapped = [*map(Mapped, given, flags)]
        return map_batched(body, mapped) if is_batched else [x.value for x in map_graph(body, mapped)]

    if op.primitive is control.scan:
        walked = range(count, count + op.params["sequences"])
        carries, sequences, constants = split(
            [_swapped(x) if at in walked and flags[at] else x for at, x in enumerate(values)], count, len(walked)
        )
        steps = range(op.params["length"])[:: -1 if op.params["reverse"] else 1]
        body = trace_values(partial(run, op.bodies[0]), body_inputs(carries, sequences, constants))
        found = run_scan((body,), carries, sequences, constants, steps)
        results = found[:count] + [_swapped(y) if is_batched else y for y in found[count:]]
    elif op.primitive is control.while_loop and diverges:
        results = _until_all_are_done(partial(run, op.bodies[0]), *split(values, count))
    elif op.primitive is control.while_loop:
        carries, constants = split(values, count)
        results = run_while(
            (trace_values(partial(run, op.bodies[0]), body_inputs(carries, [], constants)),), carries, constants
        )
    elif diverges:
        yes, no = (batch.all_spread(map_graph(body, operands[1:])) for body in op.bodies)
        results = [*map(partial(_chosen, values[0]), yes, no)]
    else:
        first, second = (
            trace_values(partial(run, body, flags=flags[1:]), body_inputs([], [], values[1:])) for body in op.bodies
        )
        results = run_cond((first, second), values[0], values[1:])
    return [Mapped(x, is_batched) for x in results]


def _holds_while(op: Op) -> bool:
    return any(x.op.primitive is control.while_loop or _holds_while(x.op) for body in op.bodies for x in body.nodes)


def _until_all_are_done(
    body: Callable[[list[Value]], list[Value]], carries: list[Value], constants: list[Value]
) -> list[Value]:
    """A while loop in which each example keeps its carries once the last of them is false."""

    def goes_on(flags: Value) -> Value:
        if not flags.shape[0]:
            return constant(False, dtypes.bool_)
        with setting(stage=None):
            return on_all_ranks(reshape(reduce(flags, axes=(0,), kind="max"), shape=()), "the condition of while_loop")

    def step(given: list[Value]) -> list[Value]:
        old, _, fixed = split(given, len(carries), 1)
        new = [*map(partial(_chosen, old[-1]), body(old + fixed), old)]
        return [*new, goes_on(new[-1])]

    first = [*carries, goes_on(carries[-1])]
    return run_while((trace_values(step, body_inputs(first, [], constants)),), first, constants)[:-1]


def _chosen(flags: Value, yes: Value, no: Value) -> Value:
    return where(reshape(flags, shape=flags.shape + (1,) * (yes.type.ndim - 1)), yes, no)


def _swapped(x: Value) -> Value:
    return transpose(x, axes=(1, 0, *range(2, x.type.ndim)))
