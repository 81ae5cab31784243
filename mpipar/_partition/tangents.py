"""Forward-mode differentiation, as the transpose of the backward pass.

The backward pass is linear in its seeds. So its own backward pass, at any seeds, is the derivative itself. A plan drops
the first of the two, whose values nothing needs.
"""

from collections.abc import Callable, Sequence

from mpipar._base.errors import GradientError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Graph, Role, Value
from mpipar._ir.primitive import Op
from mpipar._ir.structural import tape_walk
from mpipar._partition.autodiff import cotangents
from mpipar._partition.calls import emit
from mpipar._partition.control import run_while
from mpipar._partition.control_gradients import active_inputs, body_inputs, split, tracked_positions, zeros_for
from mpipar._partition.recording import trace_values
from mpipar._partition.requests import gradient_paths, macro, partition
from mpipar._partition.tape import detached, variable, with_gradient
from mpipar._sharding.layout import Shape, TensorType, replicated

Walk = Callable[[list[Value], list[Value], list[Value]], list[Value]]
"""`(seeds, starts, ends)`: carries a seed for each start over the tape, and gives what arrives at each end."""


def over_tape(walk: Walk, seeds: list[Value], starts: list[Value], ends: list[Value], lead: Shape = ()) -> list[Value]:
    """The results of a walk, which have the dims `lead` before those of the `ends`.

    In the example that `vmap` traces, a walk over a tape from outside is one node. What that tape has kept may have
    no name in the one-process graph, so the walk is mapped inside a macro.
    """
    engine, operands = now.engine, (*seeds, *starts, *ends)
    is_outside = engine.ignores_layouts and all(x.trace is not engine for x in (*starts, *ends))
    if not (ends and is_outside and now.transcript is None):
        return walk(seeds, starts, ends)
    params = ("walk", walk), ("counts", (len(seeds), len(starts))), ("lead", lead)
    types = (TensorType(lead + x.shape, x.dtype, replicated(engine.grid, len(lead + x.shape))) for x in ends)
    return [*emit(Op(tape_walk, params, tuple(x.type for x in operands), *types), operands)]


def pulled_back(outputs: list[Value], seeds: list[Value], inputs: list[Value]) -> list[Value]:
    """The cotangents of `inputs`, with zeros where none arrives."""
    return over_tape(_backward, seeds, outputs, inputs)


def _backward(seeds: list[Value], outputs: list[Value], inputs: list[Value]) -> list[Value]:
    return [g or zeros_for(x) for g, x in zip(cotangents(outputs, seeds, inputs), inputs)]


def pushed_forward(inputs: list[Value], directions: list[Value], outputs: list[Value]) -> list[Value]:
    """The derivatives of `outputs` as `inputs` move in these `directions`."""
    return over_tape(_tangents, directions, inputs, outputs)


@macro
def _tangents(directions: list[Value], inputs: list[Value], outputs: list[Value]) -> list[Value]:
    with setting(taping=True, linearizes=True):
        probes = [variable(zeros_for(y), Role.DATA) for y in outputs]
        pairs = [(g, t) for g, t in zip(cotangents(outputs, probes, inputs), directions) if g is not None]
    with setting(linearizes=False):
        found = cotangents([g for g, _ in pairs], [t for _, t in pairs], probes)
    return [t or zeros_for(y) for t, y in zip(found, outputs)]


def differentiable_while(body: Graph, carries: list[Value], constants: list[Value], refusal: str) -> list[Value]:
    """`run_while`, on the tape. A backward pass raises the `refusal`, unless it is only there to be transposed."""
    results, count = run_while((body,), carries, constants), len(carries)
    reached = frozenset[int]().union(*gradient_paths(body))
    operands = carries + [x if at in reached else detached(x) for at, x in enumerate(constants, count)]
    if not (tracked := tracked_positions(operands)):
        return results

    def rule(seeds: dict[int, Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        if not now.linearizes:
            raise GradientError(refusal)
        active, seeded = active_inputs(body, count, tracked, seeds), [*seeds]

        def transposed(directions: dict[int, Value], _: Sequence[Value], saved: Sequence[Value]) -> list[Value | None]:
            primals = [*saved[len(seeded) :]]
            moves = {at: directions.get(index) or zeros_for(primals[at]) for index, at in enumerate(active)}
            found = _tangent_loop(body, primals[:count], primals[count:], moves, refusal)
            return [*map(found.get, seeded), *[None] * len(primals)]

        unused = [zeros_for(given[at]) for at in active]
        found = dict(zip(active, with_gradient(unused, [*seeds.values(), *given], transposed) if active else ()))
        return [*map(found.get, range(len(given)))]

    return [*with_gradient([detached(x) for x in results], operands, rule)]


def _tangent_loop(
    body: Graph, carries: list[Value], constants: list[Value], moves: dict[int, Value], refusal: str
) -> dict[int, Value]:
    """By position, the last tangents of the carries, from those of some operands. The loop runs again with them."""
    carried = [at for at in moves if at < len(carries)]

    def step(given: list[Value]) -> list[Value]:
        own, operands, others = split(given, len(carried), len(carries) + len(constants))
        with setting(taping=True):
            for at in moves:
                operands[at] = variable(operands[at], operands[at].role)
            outputs = partition(body, operands)
        return [
            *pushed_forward([operands[at] for at in moves], own + others, [outputs[at] for at in carried]),
            *outputs,
        ]

    own, others = split([*moves.values()], len(carried))
    first, fixed = own + carries, constants + others
    return dict(
        zip(carried, differentiable_while(trace_values(step, body_inputs(first, [], fixed)), first, fixed, refusal))
    )
