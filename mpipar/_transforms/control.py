"""`scan`, `while_loop` and `cond`: control flow whose body is traced once, however often it runs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._base.location import user_line
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._partition.control import entry_type, run_while
from mpipar._partition.control_gradients import checkpointed_scan, differentiable_cond, differentiable_scan
from mpipar._partition.layouts import on_all_ranks
from mpipar._partition.tape import guarded
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.operands import as_integer, as_value, converted
from mpipar._tensor.state import assign_all
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.bodies import TracedBody, state_and_constants
from mpipar._transforms.trees import Structure, flatten, unflatten


class _Operands:
    """A tree whose leaves, apart from None, become values."""

    def __init__(self, tree: Any) -> None:
        self.leaves: list[Any] = []
        self.structure = flatten(tree, self.leaves)
        self.values = [as_value(x) for x in self.leaves if x is not None]

    def tree(self, items: Iterable[Any]) -> Any:
        """The same tree with these in place of its values."""
        return _filled(self.structure, self.leaves, items)

    def promote_numbers(self, outputs: Sequence[Value]) -> bool:
        """A Python number takes the dtype that the body gives it. Says whether that changed any."""
        given, before = [x for x in self.leaves if x is not None], [x.dtype for x in self.values]
        for at, (leaf, output) in enumerate(zip(given, outputs)):
            if type(leaf) in (int, float) and (output.dtype in dtypes.FLOATS or type(leaf) is int):
                self.values[at] = as_value(leaf, output.dtype)
        return before != [x.dtype for x in self.values]


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x)` for each `x` along dim 0 of `xs`, and give the last carry and the stacked `y`s.

    The body is traced once, so compiling takes no longer for more steps. It may use tensors from outside, communicate,
    draw random numbers and `assign`. Gradients of any order flow to `carry`, `xs` and the tensors that it uses.

    Args:
        body: Must give a carry with the nesting, shapes and dtypes of the one that it gets. `y` may be None.
        carry: The first carry: tensors, arrays or numbers, in any nesting.
        xs: Tensors or arrays of one length, in any nesting; or None. A cut dim 0 is gathered.
        length: The number of steps, which is needed only without `xs`.
        reverse: Go from the last entry to the first. Each `y` still stands where its `x` does.
        checkpoint_every: The backward pass needs the carry of every step. With this, only every so many are kept,
            and those between them are computed again.
    """
    carried, walked = _Operands(carry), _Operands(xs)
    steps = range(_length(walked.values, length))[:: -1 if reverse else 1]
    every = None if checkpoint_every is None else as_integer(checkpoint_every, "checkpoint_every", least=1)
    count, entries = len(carried.values), [Value(entry_type(x.type)) for x in walked.values]
    for entry, sequence in zip(entries, walked.values):
        entry.tracked = sequence.tracked

    def step(given: list[Tensor]) -> Any:
        returned = body(carried.tree(given[:count]), walked.tree(given[count:]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ArgumentError(f"the body of scan must return a pair (carry, y), not {type(returned).__name__}")
        return _checked_nesting(returned[0], carried, "scan"), returned[1]

    traced = _trace_loop(step, carried, entries, "the body of scan")
    state, constants = state_and_constants(traced)
    first = [*map(read, state), *carried.values]
    arguments = traced.graph(state, constants), first, walked.values, [*map(read, constants)], steps
    with setting(taping=now.taping and traced.is_differentiable):
        results = differentiable_scan(*arguments) if every is None else checkpointed_scan(*arguments, every)
        if trained := [x for x in first[: len(state)] if x.tracked]:
            results = _without_gradient(results, trained, "a scan that assigns to a tensor which requires a gradient")
    return _finish(traced, state, results)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    """Run `carry = body(carry)` for as long as `cond(carry)`, a bool scalar, is true, and give the last carry.

    Both are traced, so a solver's whole iteration can be one plan. They may use tensors from outside, and communicate.
    The number of steps is not known, so there is no reverse gradient: use `scan` for that.

    Args:
        cond: Gives a bool scalar.
        body: Must give a carry with the nesting, shapes and dtypes of the one that it gets.
        carry: The first carry: tensors, arrays or numbers, in any nesting.
    """
    carried, flag = _Operands(carry), Value(TensorType((), dtypes.bool_, replicated(now.engine.grid, 0)))

    def step(given: list[Tensor]) -> Any:
        new = _checked_nesting(body(carried.tree(given[:-1])), carried, "while_loop")
        return new, wrap(_condition(cond(new), "while_loop"))

    traced = _trace_loop(step, carried, [flag], "the body of while_loop")
    flag = _condition(cond(carried.tree(map(wrap, carried.values))), "while_loop")
    state, constants = state_and_constants(traced)
    first, fixed = [*map(read, state), *carried.values, flag], [*map(read, constants)]
    results = run_while((traced.graph(state, constants),), first, fixed)
    return _finish(traced, state, _without_gradient(results, first + fixed, "while_loop"))[0]


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands)` if the scalar `pred` is true, else `false_fn(*operands)`, also where `pred` is traced.

    Both are traced, and must give the same nesting, shapes and dtypes. Only one runs, in the backward pass too, so a
    NaN or a bad index in the other does no harm.
    """
    given, condition = _Operands(operands), _condition(pred, "cond")
    first, second = (
        TracedBody(partial(_call_with, function, given), given.values, "a branch of cond")
        for function in (true_fn, false_fn)
    )
    if _form(first.structure, first.leaves) != _form(second.structure, second.leaves):
        shown = " and ".join(_shown(x.structure, x.leaves) for x in (first, second))
        raise ShapeError(f"the branches of cond must give the same nesting, shapes and dtypes, not {shown}")
    state, constants = state_and_constants(first, second)
    inputs = [*map(read, state), *given.values, *map(read, constants)]
    with setting(taping=now.taping and first.is_differentiable and second.is_differentiable):
        results = differentiable_cond(
            (first.graph(state, constants), second.graph(state, constants)), condition, inputs
        )
    return _finish(first, state, results)


def _call_with(function: Callable[..., Any], operands: _Operands, tensors: list[Tensor]) -> Any:
    return function(*operands.tree(tensors))


def _length(sequences: Sequence[Value], length: int | None) -> int:
    lengths = {x.shape[0] if x.shape else None for x in sequences}
    lengths |= set() if length is None else {as_integer(length, "length", least=0)}
    if len(lengths) != 1 or (found := lengths.pop()) is None:
        shapes = [x.shape for x in sequences]
        raise ShapeError(f"scan needs `length`, or xs with one size of dim 0, not shapes {shapes} and length {length}")
    return found


def _condition(scalar: Any, what: str) -> Value:
    value = as_value(scalar)
    if value.shape:
        raise ShapeError(f"the condition of {what} must be a scalar, not {value.type}; use .any() or .all()")
    with setting(stage=None):
        return on_all_ranks(converted(value, dtypes.bool_), f"the condition of {what}")


def _checked_nesting(new: Any, carried: _Operands, what: str) -> Any:
    """`new`, with the keys of dicts in the order in which the first carry has them."""
    try:
        return unflatten(carried.structure, carried.structure.flatten_up_to(new))
    except ValueError:
        found = flatten(new, [])
        raise ShapeError(f"the body of {what} got a carry nested as {carried.structure}, but gave {found}") from None


def _trace_loop(step: Callable[[list[Tensor]], Any], carried: _Operands, more: list[Value], what: str) -> TracedBody:
    """Trace a body whose result starts with the new carry."""
    traced = TracedBody(step, carried.values + more, what)
    if carried.promote_numbers(traced.outputs):
        traced = TracedBody(step, carried.values + more, what)
    structure = traced.structure.children()[0]
    old = _filled(carried.structure, carried.leaves, carried.values, is_flat=True)
    new = traced.leaves[: structure.num_leaves]
    if _form(carried.structure, old) != _form(structure, new):
        raise ShapeError(
            f"{what} got the carry {_shown(carried.structure, old)}, but gave {_shown(structure, new)}; "
            "start from a carry with the shapes and dtypes that the body gives"
        )
    return traced


def _form(structure: Structure, leaves: Sequence[Value | None]) -> Any:
    return structure, [x and (x.shape, x.dtype) for x in leaves]


def _shown(structure: Structure, leaves: Sequence[Value | None]) -> str:
    types = (x and f"{dtypes.short_name(x.dtype)}{list(x.shape)}" for x in leaves)
    return repr(unflatten(structure, types)).replace("'", "")


def _filled(structure: Structure, leaves: Sequence[Any], items: Iterable[Any], is_flat: bool = False) -> Any:
    """The tree, or its leaves, with `items` in place of those that are not None."""
    remaining = iter(items)
    replaced = [None if leaf is None else next(remaining) for leaf in leaves]
    return replaced if is_flat else unflatten(structure, replaced)


def _without_gradient(results: list[Value], operands: list[Value], what: str) -> list[Value]:
    """`results`, which raise if a gradient for `operands` is asked of them."""
    if not (now.taping and any(x.tracked for x in operands)):
        return results
    return guarded(results, operands, f"{what} (at {user_line()}) has no reverse gradient; use scan, or detach")


def _finish(traced: TracedBody, state: list[Tensor], results: list[Value]) -> Any:
    """Write the new state, which comes first, and give the rest nested as the body's result."""
    assign_all(state, [*map(wrap, results[: len(state)])], "state that a loop or a branch writes")
    return _filled(traced.structure, traced.leaves, map(wrap, results[len(state) :]))
