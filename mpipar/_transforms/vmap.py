"""`vmap`: a function of one example, run for many at once."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mpipar._base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._partition.batching import ExampleRecorder, Mapped, map_graph, spread
from mpipar._primitives.movement import transpose
from mpipar._runtime.threads import turn
from mpipar._tensor.operands import as_axis, as_value
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._transforms.jit import as_argument
from mpipar._transforms.trees import flatten, unflatten


class _Example(ExampleRecorder):
    """Lets the user's function read the tensors around it, and write to none."""

    def touch(self, holder: Any, attribute: str) -> None:
        if attribute == "_grad":
            raise TraceError(f"a mapped function cannot use `.grad` or backward (at {user_line()}); use mp.grad in it")
        self.outside.touch(holder, attribute)

    def assigning(self, holder: Any) -> None:
        if holder._value.trace is not self:
            raise TraceError(
                f"a mapped function cannot assign to a tensor or draw random numbers (at {user_line()}), since all "
                "examples would share that; draw outside and map over the draw, return new values, or call .eval()"
            )


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` for each entry along an axis of its arguments, with the results stacked, as one computation.

    `fn` is traced once a call. A cut of the mapped axis stays, and costs nothing. Layouts that `fn` names are ignored.

    Args:
        fn: Takes and gives tensors in any nesting. It may not assign or draw random numbers.
        in_axes: The axis of every positional argument, or a tuple with one for each. None passes an argument to all
            examples as it is. An entry may be nested as its argument is. Keyword arguments are mapped along axis 0.
        out_axes: The same for the result. None is for what all examples share.
    """
    if not callable(fn):
        raise DTypeError(f"vmap needs a function, not {type(fn).__name__}")

    @wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        structure = flatten((args, kwargs), leaves)
        axes = _axis_of_each((tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0), (args, kwargs), "in_axes")
        batched = {
            at: _moved(as_value(x), axis, 0) for at, (x, axis) in enumerate(zip(leaves, axes)) if axis is not None
        }
        if len(sizes := {x.shape[0] for x in batched.values()}) != 1:
            raise ShapeError(f"vmap needs at least one mapped axis, and all of one size, not the sizes {sorted(sizes)}")
        operands, recorder, returned = [Mapped(x, True) for x in batched.values()], _Example(), list[Any]()
        inputs = dict(zip(batched, map(recorder.example, operands)))
        args, kwargs = unflatten(
            structure, [wrap(inputs[at]) if at in inputs else as_argument(x) for at, x in enumerate(leaves)]
        )
        with turn, recorder.recording(where=now.where):
            result = fn(*args, **kwargs)
            shape, outputs = flatten(result, returned), [as_value(x) for x in returned if x is not None]
        found = iter(map_graph(recorder.graph([*inputs.values()], outputs), operands))
        places = _axis_of_each(out_axes, result, "out_axes")
        return unflatten(
            shape, [None if x is None else _stacked(next(found), axis, operands) for x, axis in zip(returned, places)]
        )

    return mapped


def _axis_of_each(axes: Any, tree: Any, name: str) -> list[Any]:
    """For each leaf of `tree`, the leaf of `axes` above it. A leaf that is None has no axis."""
    given: list[Any] = []
    flatten(tree, [])  # registers its classes
    try:
        parts = flatten(axes, given).flatten_up_to(tree)
    except ValueError as error:
        raise ArgumentError(f"{name} must be one axis, or be nested as what it describes: {error}") from None
    found: list[Any] = []
    for axis, part in zip(given, parts):
        flatten(part, leaves := list[Any]())
        found += [None if x is None else axis for x in leaves]
    return found


def _moved(value: Value, source: int, target: int) -> Value:
    order = list(range(value.type.ndim))
    order.insert(as_axis(target, len(order)), order.pop(as_axis(source, len(order))))
    return value if order == sorted(order) else transpose(value, axes=tuple(order))


def _stacked(result: Mapped, axis: int | None, operands: list[Mapped]) -> Tensor:
    if axis is None and result.is_batched:
        raise ArgumentError("out_axes is None for a result that depends on a mapped argument; give it an axis")
    return wrap(result.value if axis is None else _moved(spread(result, operands), 0, axis))
