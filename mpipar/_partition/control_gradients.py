"""Control flow that can be differentiated. Each gradient is control flow again, so all orders follow.

A scan keeps the carries and the results of the products of each step. The backward pass computes the rest again.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Graph, Role, Value, constant
from mpipar._ir.primitive import PRIMITIVES, Kind
from mpipar._partition.autodiff import UNREDUCED, cotangents
from mpipar._partition.control import accumulate, entry_type, run_cond, run_scan
from mpipar._partition.layouts import broadcast_as, gathered_along
from mpipar._partition.recording import trace_values
from mpipar._partition.requests import gradient_paths, partition
from mpipar._partition.tape import variable, with_gradient
from mpipar._primitives.elementwise import add
from mpipar._primitives.movement import along, concatenate, reshape, slice_
from mpipar._sharding.layout import TensorType


def differentiable_scan(
    body: Graph,
    carries: list[Value],
    sequences: list[Value],
    constants: list[Value],
    steps: range,
    sums: range = range(0),
) -> list[Value]:
    """`run_scan`, on the tape. It also stacks each step's first carries and its residuals, for the backward pass."""
    operands, count = [*carries, *sequences, *constants], len(carries)
    tracked = tracked_positions(operands)
    if not (tracked and body.outputs):
        return run_scan((body,), carries, sequences, constants, steps, sums)
    saving_body, own = Graph(body.inputs, body.nodes, body.outputs + body.inputs[:count]), len(body.outputs)
    residuals = _residuals(body, count + len(sequences)) if now.engine.records else []
    forward = Graph(body.inputs, body.nodes, saving_body.outputs + residuals)
    results = run_scan((forward,), carries, sequences, constants, steps)
    sizes = count, len(sequences), len(constants), count

    def rule(seeds: dict[int, Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        carries, sequences, constants, saved, stacks = split([*given], *sizes)
        if now.taping:  # a higher derivative also flows through the saved carries
            saved = differentiable_scan(saving_body, carries, sequences, constants, steps)[own:]
        active = active_inputs(body, count, tracked, seeds)
        kept = dict(zip(residuals, stacks))
        found = (
            _backward_scan(body, seeds, active, carries, saved + sequences, kept, constants, steps) if active else {}
        )
        return [found.get(at) for at in range(len(given))]

    return list(with_gradient(results[:own], operands + results[own:], rule))


def _residuals(body: Graph, first_constant: int) -> list[Value]:
    """What is dearer to compute again than to keep: each product that depends on the step, with what is added to it.

    Calls under `recompute` are left out.
    """
    uses = Counter([*body.outputs, *(x for node in body.nodes for x in node.inputs)])
    varying, kept = set(body.inputs[:first_constant]), list[Value]()
    for node in body.nodes:
        if varying.isdisjoint(node.inputs):
            continue
        varying.update(node.results)
        primitive, result = PRIMITIVES.get(node.op.name), node.results[0]
        if primitive is None or node.op.recomputing is not None:
            continue
        terms = [x for x in node.inputs if primitive is add and x in kept and uses[x] == 1 and x.shape == result.shape]
        if terms or primitive.kind is Kind.CONTRACTION:
            kept = [*(x for x in kept if x not in terms), result]
    return kept


def tracked_positions(operands: Sequence[Value]) -> set[int]:
    """Which operands may need a gradient. A rule cannot tell later: under `recompute` it gets untracked copies."""
    return {at for at, x in enumerate(operands) if x.tracked and now.taping}


def active_inputs(body: Graph, carries: int, tracked: set[int], seeded: Collection[int]) -> list[int]:
    """Activity analysis: the inputs of a loop's body that lie, on some step, between `tracked` and `seeded`.

    The others get no cotangent, not even zeros, which an infinite derivative would turn into NaN.
    """
    paths, varied, useful = gradient_paths(body), set(tracked), set[int]()
    while more := {at for at in range(carries) if at not in varied and paths[at] & varied}:
        varied |= more
    outputs = set(seeded)
    while more := {at for output in outputs for at in paths[output]} - useful:
        useful |= more
        outputs = {at for at in more if at < carries}
    return sorted(varied & useful.union(at for at in seeded if at < carries))


def _backward_scan(
    body: Graph,
    seeds: dict[int, Value],
    active: list[int],
    carries: list[Value],
    walked: list[Value],
    residuals: dict[Value, Value],
    constants: list[Value],
    steps: range,
) -> dict[int, Value]:
    """By position, the cotangents of a scan's `active` operands, from a scan in the other direction.

    That walks the saved carries and the sequences, which are `walked`, and the stack of each of the body's `residuals`.
    It carries the carries' cotangents and the running sums of the constants', and stacks those of the sequences.
    """
    count, first_constant = len(carries), len(walked)
    carried = [at for at in active if at < count]
    stacked = [at for at in active if count <= at < first_constant]
    summed = [at for at in active if at >= first_constant]
    seeded = [at for at in seeds if at >= count]

    def step(given: list[Value]) -> list[Value]:
        sizes = len(carried), len(summed), len(walked), len(seeded), len(residuals)
        carry_seeds, totals, entries, entry_seeds, kept, fixed = split(given, *sizes)
        step_seeds = dict(zip(carried + seeded, carry_seeds + entry_seeds))
        found = _pull_back(body, entries + fixed, step_seeds, carried + stacked, summed, zip(residuals, kept))
        totals = [accumulate(total, found[at]) for total, at in zip(totals, summed)]
        return [*(found[at] for at in carried), *totals, *(found[at] for at in stacked)]

    first = [seeds.get(at) or zeros_for(carries[at]) for at in carried]
    first += [zeros_for(constants[at - first_constant], widened=True) for at in summed]
    sequences = walked + [seeds[at] for at in seeded] + [*residuals.values()]
    backward = trace_values(step, body_inputs(first, sequences, constants))
    results = differentiable_scan(backward, first, sequences, constants, steps[::-1], range(len(carried), len(first)))
    return dict(zip(carried + summed + stacked, results))


def checkpointed_scan(
    body: Graph, carries: list[Value], sequences: list[Value], constants: list[Value], steps: range, every: int
) -> list[Value]:
    """A scan over chunks of `every` steps, so that only each chunk's first carries are kept; and one over the rest."""
    count, length, direction = len(carries), len(steps), steps.step
    chunks, whole = length // every, length // every * every
    if chunks < 2:
        return differentiable_scan(body, carries, sequences, constants, steps)
    sequences = [gathered_along(x, (0,)) for x in sequences]
    chunked = [reshape(_rows(x, range(whole)), shape=(chunks, every, *x.shape[1:])) for x in sequences]

    def chunk(given: list[Value]) -> list[Value]:
        first, entries, fixed = split(given, count, len(sequences))
        return differentiable_scan(body, first, entries, fixed, range(every)[::direction])

    def over_chunks(carries: list[Value]) -> list[Value]:
        graph = trace_values(chunk, body_inputs(carries, chunked, constants))
        results = differentiable_scan(graph, carries, chunked, constants, range(chunks)[::direction])
        return results[:count] + [reshape(y, shape=(whole, *y.shape[2:])) for y in results[count:]]

    def over_rest(carries: list[Value]) -> list[Value]:
        rest = [_rows(x, range(whole, length)) for x in sequences]
        return differentiable_scan(body, carries, rest, constants, range(length - whole)[::direction])

    parts, columns = [over_chunks, over_rest] if whole < length else [over_chunks], []
    for part in parts[::direction]:
        results = part(carries)
        carries = results[:count]
        columns.append(results[count:])
    return carries + [concatenate(*ys[::direction], axis=0) if len(ys) > 1 else ys[0] for ys in zip(*columns)]


def differentiable_cond(bodies: tuple[Graph, Graph], condition: Value, operands: list[Value]) -> list[Value]:
    """`run_cond`, on the tape. The branch that is not taken has no part in the gradient."""
    results, tracked = run_cond(bodies, condition, operands), tracked_positions(operands)
    if not (results and tracked):
        return results

    def rule(seeds: dict[int, Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        condition, *operands = given
        paths = [*map(gradient_paths, bodies)]
        wanted = sorted(tracked & {at for branch in paths for output in seeds for at in branch[output]})

        def backward(body: Graph, given: list[Value]) -> list[Value]:
            primals, branch_seeds = split(given, len(operands))
            return [*_pull_back(body, primals, dict(zip(seeds, branch_seeds)), wanted, []).values()]

        inputs = [*operands, *seeds.values()]
        first, second = (trace_values(partial(backward, body), body_inputs([], [], inputs)) for body in bodies)
        found = dict(zip(wanted, differentiable_cond((first, second), condition, inputs)))
        return [None, *(found.get(at) for at in range(len(operands)))]

    return list(with_gradient(results, [condition, *operands], rule))


def _pull_back(
    body: Graph,
    operands: list[Value],
    seeds: dict[int, Value],
    wanted: list[int],
    summed: list[int],
    kept: Iterable[tuple[Value, Value]] = (),
) -> dict[int, Value]:
    """Run `body` again, and give by position the cotangents of its `wanted` and `summed` operands.

    Those of the `summed` ones are terms of a longer sum, so they are left unreduced and in at least float32.
    `kept` pairs results in the body with their values from the forward pass.
    """
    operands = list(operands)
    with setting(taping=True):
        for at in wanted + summed:
            operands[at] = variable(operands[at], None if at in summed else operands[at].role)
        outputs = partition(body, operands, {result: partial(_recalled, value) for result, value in kept})
    variables, axes = [operands[at] for at in wanted + summed], [None] * len(wanted) + [UNREDUCED] * len(summed)
    found = cotangents([outputs[at] for at in seeds], [*seeds.values()], variables, axes)
    return {at: g or zeros_for(operands[at], widened=at in summed) for at, g in zip(wanted + summed, found)}


def _recalled(kept: Value, computed: Value) -> Value:
    """`kept`, with the gradient of `computed`, which equals it. A plan then has no need to compute that."""
    return with_gradient([kept], [computed], lambda seeds, *_: [seeds[0]])[0]


def body_inputs(carries: Sequence[Value], sequences: Sequence[Value], constants: Sequence[Value]) -> list[Value]:
    """Values with the types, roles and tracking of a body's inputs. Any float carry may come to need a gradient."""

    def described(type: TensorType, role: Role, tracked: bool) -> Value:
        value = Value(type)
        value.role, value.tracked = role, tracked and now.taping
        return value

    return [
        *(described(x.type, Role.DATA, x.dtype in dtypes.INEXACT) for x in carries),
        *(described(entry_type(x.type), Role.DATA, x.tracked) for x in sequences),
        *(described(x.type, x.role, x.tracked) for x in constants),
    ]


def split(values: list[Value], *sizes: int) -> list[list[Value]]:
    """Consecutive runs of these lengths, and then the rest."""
    stops = [0, *itertools.accumulate(sizes), len(values)]
    return [values[start:stop] for start, stop in itertools.pairwise(stops)]


def _rows(value: Value, rows: range) -> Value:
    return slice_(value, ranges=along(value.shape, 0, rows))


def zeros_for(like: Value, widened: bool = False) -> Value:
    """The cotangent of a value that no gradient reaches."""
    return broadcast_as(constant(0, dtypes.computing(like.dtype) if widened else like.dtype), like.shape, like)
