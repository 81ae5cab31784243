"""Control flow that can be differentiated. Each gradient is control flow again, so all orders follow.

The backward pass computes a body again from its inputs, so a scan keeps only its carries of each step.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Graph, Role, Value, constant
from mpipar._partition.autodiff import UNREDUCED, cotangents
from mpipar._partition.control import accumulate, entry_type, run_cond, run_scan
from mpipar._partition.layouts import broadcast_as, gathered_along
from mpipar._partition.recording import trace_values
from mpipar._partition.requests import partition
from mpipar._partition.tape import variable, with_gradient
from mpipar._primitives.movement import along, concatenate, reshape, slice_


def differentiable_scan(
    body: Graph, carries: list[Value], sequences: list[Value], constants: list[Value], steps: range
) -> list[Value]:
    """`run_scan`, on the tape."""
    operands, count = [*carries, *sequences, *constants], len(carries)
    if not (now.taping and any(x.tracked for x in operands) and body.outputs):
        return run_scan((body,), carries, sequences, constants, steps)
    saving, own = Graph(body.inputs, body.nodes, body.outputs + body.inputs[:count]), len(body.outputs)
    results = run_scan((saving,), carries, sequences, constants, steps)
    split = count + len(sequences)

    def rule(seeds: dict[int, Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        carries, sequences, constants = [*given[:count]], [*given[count:split]], [*given[split : len(given) - count]]
        saved = [*given[len(given) - count :]]
        if now.taping:  # a higher derivative also flows through the saved carries
            saved = differentiable_scan(saving, carries, sequences, constants, steps)[own:]
        return [*_scan_gradients(body, seeds, carries, saved + sequences, constants, steps), *[None] * count]

    return list(with_gradient(results[:own], operands + results[own:], rule))


def _scan_gradients(
    body: Graph,
    seeds: dict[int, Value],
    carries: list[Value],
    walked: list[Value],
    constants: list[Value],
    steps: range,
) -> list[Value | None]:
    """A scan the other way over `walked`, the saved carries and the sequences. It sums the constants' gradients."""
    count, split = len(carries), len(walked)
    carried = [at for at, x in enumerate(carries) if x.dtype in dtypes.FLOATS]
    summed = [at for at, x in enumerate(constants, split) if x.tracked]
    stacked = [at for at in range(count, split) if walked[at].tracked]
    seeded = [at for at in seeds if at >= count]

    def step(given: list[Value]) -> list[Value]:
        passed, totals, entries, entry_seeds, fixed = _parts(given, len(carried), len(summed), split, len(seeded))
        step_seeds = dict(zip(carried + seeded, passed + entry_seeds))
        found = _pull_back(body, entries + fixed, step_seeds, carried + stacked, summed)
        terms = [accumulate(total, found[at]) for total, at in zip(totals, summed)]
        return [*(found[at] for at in carried), *terms, *(found[at] for at in stacked)]

    first = [seeds.get(at) or _zeros(carries[at], carries[at].dtype) for at in carried]
    first += [_zeros(x := constants[at - split], dtypes.computing(x.dtype)) for at in summed]
    sequences = walked + [seeds[at] for at in seeded]
    backward = trace_values(step, _as_inputs(first, sequences, constants))
    results = differentiable_scan(backward, first, sequences, constants, steps[::-1])
    found = dict(zip(carried + summed + stacked, results))
    return [found.get(at) for at in range(split + len(constants))]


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
        first, entries, fixed = _parts(given, count, len(sequences))
        return differentiable_scan(body, first, entries, fixed, range(every)[::direction])

    def over_chunks(carries: list[Value]) -> list[Value]:
        graph = trace_values(chunk, _as_inputs(carries, chunked, constants))
        results = differentiable_scan(graph, carries, chunked, constants, range(chunks)[::direction])
        return results[:count] + [reshape(y, shape=(whole, *y.shape[2:])) for y in results[count:]]

    def over_rest(carries: list[Value]) -> list[Value]:
        rest = [_rows(x, range(whole, length)) for x in sequences]
        return differentiable_scan(body, carries, rest, constants, range(length - whole)[::direction])

    columns = []
    for part in [over_chunks, over_rest][: 1 + (whole < length)][::direction]:
        results = part(carries)
        carries = results[:count]
        columns.append(results[count:])
    return carries + [concatenate(*ys[::direction], axis=0) if len(ys) > 1 else ys[0] for ys in zip(*columns)]


def differentiable_cond(bodies: tuple[Graph, Graph], condition: Value, operands: list[Value]) -> list[Value]:
    """`run_cond`, on the tape. The branch that is not taken has no part in the gradient."""
    results = run_cond(bodies, condition, operands)
    if not (now.taping and results and any(x.tracked for x in operands)):
        return results

    def rule(seeds: dict[int, Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        condition, *operands = given
        wanted = [at for at, x in enumerate(operands) if x.tracked]

        def backward(body: Graph, given: list[Value]) -> list[Value]:
            found = _pull_back(body, given[: len(operands)], dict(zip(seeds, given[len(operands) :])), wanted, [])
            return [found[at] for at in wanted]

        inputs = [*operands, *seeds.values()]
        first, second = (trace_values(partial(backward, body), _as_inputs([], [], inputs)) for body in bodies)
        found = dict(zip(wanted, differentiable_cond((first, second), condition, inputs)))
        return [None, *(found.get(at) for at in range(len(operands)))]

    return list(with_gradient(results, [condition, *operands], rule))


def _pull_back(
    body: Graph, operands: list[Value], seeds: dict[int, Value], wanted: list[int], summed: list[int]
) -> dict[int, Value]:
    """By position, the cotangents of the `wanted` operands, and those of the `summed` ones as terms of a longer sum."""
    with setting(taping=True):
        operands = [
            variable(x, None if at in summed else x.role) if at in wanted + summed else x
            for at, x in enumerate(operands)
        ]
        outputs = partition(body, operands)
    chosen, axes = [operands[at] for at in wanted + summed], [None] * len(wanted) + [UNREDUCED] * len(summed)
    found = cotangents([outputs[at] for at in seeds], [*seeds.values()], chosen, axes)
    zeros = (partial(_zeros, x, dtypes.computing(x.dtype) if axis else x.dtype) for x, axis in zip(chosen, axes))
    return {at: g or zero() for at, g, zero in zip(wanted + summed, found, zeros)}


def _as_inputs(carries: Sequence[Value], sequences: Sequence[Value], constants: Sequence[Value]) -> list[Value]:
    """Values that describe the inputs of a body."""
    types = [*(x.type for x in carries), *(entry_type(x.type) for x in sequences), *(x.type for x in constants)]
    inputs = [Value(type) for type in types]
    for x, role in zip(inputs, [Role.DATA] * (len(carries) + len(sequences)) + [x.role for x in constants]):
        x.role, x.tracked = role, now.taping and x.dtype in dtypes.FLOATS
    for x, given in zip(inputs[len(carries) + len(sequences) :], constants):
        x.tracked = x.tracked and given.tracked
    return inputs


def _parts(values: list[Value], *sizes: int) -> list[list[Value]]:
    """Runs of these lengths, and the rest."""
    stops = [0, *itertools.accumulate(sizes), len(values)]
    return [values[start:stop] for start, stop in itertools.pairwise(stops)]


def _rows(value: Value, rows: range) -> Value:
    return slice_(value, ranges=along(value.shape, 0, rows))


def _zeros(like: Value, dtype: np.dtype) -> Value:
    return broadcast_as(constant(0, dtype), like.shape, like)
