"""`scan`, `while_loop` and `cond`: control flow whose body is traced once, however often it runs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, ShapeError
from mpipar._base.location import user_line
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._partition.control import entry_type
from mpipar._partition.control_gradients import checkpointed_scan, differentiable_cond, differentiable_scan
from mpipar._partition.layouts import on_all_ranks
from mpipar._partition.tangents import differentiable_while
from mpipar._partition.tape import guarded
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.operands import as_integer, as_value, converted
from mpipar._tensor.state import assign_all
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.bodies import TracedBody, can_adopt, state_and_constants
from mpipar._transforms.trees import Structure, flatten, nested_like, unflatten


class _Operands:
    """A tree whose leaves, apart from None, become values."""

    def __init__(self, tree: Any) -> None:
        self.leaves: list[Any] = []
        self.structure = flatten(tree, self.leaves)
        self.values = [as_value(x) for x in self.leaves if x is not None]

    def tree(self, items: Iterable[Any]) -> Any:
        """The same tree with these in place of its values."""
        return unflatten(self.structure, _replaced(self.leaves, items))

    def promote_numbers(self, body: TracedBody) -> bool:
        """A Python number takes the dtype that a loop's body gives it. Says whether that changed any."""
        given, before = [x for x in self.leaves if x is not None], [x.dtype for x in self.values]
        for at, (leaf, output) in enumerate(zip(given, body.outputs)):
            if can_adopt(leaf, output.dtype):
                self.values[at] = as_value(leaf, output.dtype)
        return before != [x.dtype for x in self.values]

    def flat(self) -> list[Value | None]:
        """The leaves, as values."""
        return _replaced(self.leaves, self.values)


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
    _check_functions("scan", body)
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

    traced = _trace_loop(step, carried, entries, "the body of scan", [body])
    state, constants = state_and_constants(traced)
    first, fixed = [*map(read, state), *carried.values], [*map(read, constants)]
    arguments = traced.graph(state, constants), first, walked.values, fixed, steps
    trains = any(x.tracked for x in first[: len(state)])
    with setting(taping=now.taping and not trains):
        results = differentiable_scan(*arguments) if every is None else checkpointed_scan(*arguments, every)
    if trains and now.taping:
        problem = "assigns to a tensor which requires a gradient, so it has none itself; put that tensor in the carry"
        results = guarded(results, first + walked.values + fixed, f"scan (at {user_line()}) {problem}")
    return _finish(traced, state, results)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    """Run `carry = body(carry)` for as long as `cond(carry)`, a bool scalar, is true, and give the last carry.

    Both are traced, so a solver's whole iteration can be one plan. They may use tensors from outside, and communicate.
    The number of steps is not known, so there is no reverse gradient: use `scan` for that, or `jvp`.

    Args:
        cond: Gives a bool scalar.
        body: Must give a carry with the nesting, shapes and dtypes of the one that it gets.
        carry: The first carry: tensors, arrays or numbers, in any nesting.
    """
    _check_functions("while_loop", cond, body)
    carried, flag = _Operands(carry), Value(TensorType((), dtypes.bool_, replicated(now.engine.grid, 0)))

    def step(given: list[Tensor]) -> Any:
        new = _checked_nesting(body(carried.tree(given[:-1])), carried, "while_loop")
        return new, wrap(_condition(cond(new), "while_loop"))

    traced = _trace_loop(step, carried, [flag], "the body of while_loop", [cond, body])
    flag = _condition(cond(carried.tree(map(wrap, carried.values))), "while_loop")
    state, constants = state_and_constants(traced)
    first, fixed = [*map(read, state), *carried.values, flag], [*map(read, constants)]
    refusal = f"while_loop (at {user_line()}) has no reverse gradient; use scan or jvp, or detach"
    return _finish(traced, state, differentiable_while(traced.graph(state, constants), first, fixed, refusal))[0]


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands)` if the scalar `pred` is true, else `false_fn(*operands)`, also where `pred` is traced.

    Both are traced, and must give the same nesting, shapes and dtypes. Only one runs, in the backward pass too, so a
    NaN or a bad index in the other does no harm.
    """
    _check_functions("cond", true_fn, false_fn)
    given, condition = _Operands(operands), _condition(pred, "cond")

    def false_branch(tensors: list[Tensor]) -> Any:
        returned = false_fn(*given.tree(tensors))
        return nested_like(first.structure, returned)

    first = TracedBody(lambda tensors: true_fn(*given.tree(tensors)), given.values, "a branch of cond", [true_fn])
    second = TracedBody(false_branch, given.values, "a branch of cond", [false_fn])
    first.convert_numbers(second.leaves)
    second.convert_numbers(first.leaves)
    if _form(first.structure, first.leaves) != _form(second.structure, second.leaves):
        shown = " and ".join(_shown(x.structure, x.leaves) for x in (first, second))
        raise ShapeError(f"the branches of cond must give the same nesting, shapes and dtypes, not {shown}")
    state, constants = state_and_constants(first, second)
    bodies = first.graph(state, constants), second.graph(state, constants)
    inputs = [*map(read, state), *given.values, *map(read, constants)]
    return _finish(first, state, differentiable_cond(bodies, condition, inputs))


def _check_functions(what: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise DTypeError(f"{what} needs a function, not {type(function).__name__}; write it as a lambda")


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
    new = nested_like(carried.structure, new)
    if (found := flatten(new, [])) != carried.structure:
        raise ShapeError(f"the body of {what} got a carry nested as {carried.structure}, but gave {found}")
    return new


def _trace_loop(
    step: Callable[[list[Tensor]], Any], carried: _Operands, more: list[Value], what: str, roots: Sequence[Any]
) -> TracedBody:
    """Trace a body whose result starts with the new carry: again, for as long as that promotes a Python number."""
    for _ in range(len(carried.values) + 1):
        traced = TracedBody(step, carried.values + more, what, roots)
        traced.convert_numbers(old := carried.flat())
        if not carried.promote_numbers(traced):
            break
    structure = traced.structure.children()[0]
    new = traced.leaves[: structure.num_leaves]
    if _form(carried.structure, old) != _form(structure, new):
        raise ShapeError(
            f"{what} got the carry {_shown(carried.structure, old)}, but gave {_shown(structure, new)}; "
            "start from a carry with the shapes and dtypes that the body gives"
        )
    return traced


def _form(structure: Structure, leaves: Sequence[Value | None]) -> Any:
    """What two trees must share to stand in for each other."""
    return structure, [x and (x.shape, x.dtype) for x in leaves]


def _shown(structure: Structure, leaves: Sequence[Value | None]) -> str:
    types = (x and f"{dtypes.short_name(x.dtype)}{list(x.shape)}" for x in leaves)
    return repr(unflatten(structure, types)).replace("'", "")


def _replaced(leaves: Sequence[Any], items: Iterable[Any]) -> list[Any]:
    """`leaves`, with `items` in place of those that are not None."""
    remaining = iter(items)
    return [None if leaf is None else next(remaining) for leaf in leaves]


def _finish(traced: TracedBody, state: list[Tensor], results: list[Value]) -> Any:
    """Write the new state, which comes first, and give the rest nested as the body's result."""
    assign_all(state, [*map(wrap, results[: len(state)])], "state that a loop or a branch writes")
    return unflatten(traced.structure, _replaced(traced.leaves, map(wrap, results[len(state) :])))
