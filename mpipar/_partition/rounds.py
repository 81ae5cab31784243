"""Sums of as many terms as the data asks for. The gradient of such a sum is another, so it has any order."""

from collections.abc import Callable, Sequence
from functools import reduce

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Role, Value, constant
from mpipar._partition.autodiff import UNREDUCED, cotangents
from mpipar._partition.control import accumulate, run_while
from mpipar._partition.layouts import broadcast_as
from mpipar._partition.recording import trace_values
from mpipar._partition.tape import detached, variable, with_gradient
from mpipar._primitives.elementwise import add, less

Terms = Callable[[Value, list[Value]], Sequence[Value | None]]
"""`(start, operands)`: one round's term of each sum, or None if it has none."""


def sum_of_rounds(
    term: Callable[[Value, list[Value]], Value], stop: Value, step: int, operands: list[Value], like: Value
) -> Value:
    """The sum of `term(start, operands)` for each start in `range(0, stop, step)`, and always for 0.

    Args:
        term: It may use no value but its arguments. In a plan, the backward pass computes it again.
        stop: An int64 scalar that every rank of the world holds.
        step: At least 1.
        operands: Those that have gradients get them.
        like: Has the type of a term.
    """
    if now.engine.records:
        return _loop(lambda start, values: [term(start, values)], stop, step, operands, [_zeros(like, False)])[0]
    starts = range(0, max(now.engine.read_scalar(stop), 1), step)
    return reduce(add, (term(constant(start, dtypes.int64), operands) for start in starts))


def _loop(terms: Terms, stop: Value, step: int, operands: list[Value], zeros: list[Value]) -> list[Value]:
    count, wanted = len(zeros), [at for at, x in enumerate(operands) if x.tracked and now.taping]

    def turn(values: list[Value]) -> list[Value]:
        start, _, stop, *operands = values[count:]
        totals = [total if x is None else accumulate(total, x) for total, x in zip(values, terms(start, operands))]
        following = add(start, step)
        return [*totals, following, less(following, stop)]

    def rule(seeds: dict[int, Value], _: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        (stop, *operands), seeded = given, list(seeds)
        count, is_weight = len(operands), {at: operands[at].is_weight for at in wanted}

        def backward(start: Value, values: list[Value]) -> list[Value | None]:
            primals = values[:count]
            with setting(taping=True):
                for at in wanted:
                    primals[at] = variable(primals[at], None if is_weight[at] else Role.DATA)
                outputs = terms(start, primals)
            reached = [(x, seed) for at, seed in zip(seeded, values[count:]) if (x := outputs[at]) is not None]
            axes = [UNREDUCED if is_weight[at] else None for at in wanted]
            return cotangents([x for x, _ in reached], [g for _, g in reached], [primals[at] for at in wanted], axes)

        zeros = [_zeros(operands[at], is_weight[at]) for at in wanted]
        found = dict(zip(wanted, _loop(backward, stop, step, [*operands, *seeds.values()], zeros)))
        return [None, *map(found.get, range(count))]

    with setting(taping=False):
        carries = [*zeros, detached(constant(0, dtypes.int64)), detached(constant(True, dtypes.bool_))]
        body = trace_values(turn, [*carries, stop, *map(detached, operands)])
        totals = run_while((body,), carries, [stop, *operands])[:count]
    return list(with_gradient(totals, [stop, *operands], rule)) if wanted else totals


def _zeros(like: Value, widened: bool) -> Value:
    return broadcast_as(constant(0, dtypes.computing(like.dtype) if widened else like.dtype), like.shape, like)
