"""Forward-mode derivatives, Jacobians and Hessians, all from the rules of the backward pass."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, GradientError, ShapeError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._partition.tangents import pushed_forward
from mpipar._tensor.creation import eye
from mpipar._tensor.operands import as_value
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._transforms.gradients import Taped, of_chosen
from mpipar._transforms.trees import flatten, nested_like, tree_map, unflatten
from mpipar._transforms.vmap import vmap


def jvp(
    fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fn(*primals)`, and its derivative in the direction of `tangents`, which are nested as `primals` are.

    What is not a float has None for a tangent. With `has_aux`, `fn` returns a pair, whose second member comes third.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentError("jvp takes a tuple of arguments and a tuple of their tangents, as in jvp(f, (x,), (t,))")
    function, chosen, extra = of_chosen(fn, range(len(primals)), primals, {}, has_aux)
    call = Taped(function, chosen)
    return call.result, _pushed_forward(call, tuple(tangents)), *extra


def _pushed_forward(call: Taped, directions: tuple[Any, ...]) -> Any:
    given: list[Any] = []
    if flatten(nested_like(call.arguments, directions), given) != call.arguments:
        raise ArgumentError(f"the tangents must be nested as the arguments are: {call.arguments}")
    pairs = [(x, _direction(x, t)) for x, t in zip(call.variables, given) if x is not None and t is not None]
    outputs = [*{x: None for x in call.outputs if x is not None and x.dtype in dtypes.INEXACT}]
    with setting(taping=now.taping and (call.is_nested or any(t.tracked for _, t in pairs))):
        found = dict(zip(outputs, pushed_forward([x for x, _ in pairs], [t for _, t in pairs], outputs)))
    return unflatten(call.structure, [wrap(found[x]) if x in found else None for x in call.outputs])


def _direction(x: Value, tangent: Any) -> Value:
    value = as_value(tangent, x.dtype)
    if value.shape != x.shape:
        raise ShapeError(f"a tangent has the shape {value.shape}, but the argument that it belongs to has {x.shape}")
    return value


def _over_basis(linear: Callable[[list[Any]], Any], values: Sequence[Value | None], is_last: bool) -> list[Any]:
    """For each value, the results of a linear function on each unit tensor of its shape, stacked in that shape."""
    found = []
    for at, x in enumerate(values):
        if x is None or x.dtype not in dtypes.FLOATS:
            raise GradientError("a Jacobian needs real floats; convert integers, and pass .real and .imag on their own")

        def of_unit(unit: Tensor, at: int = at) -> Any:
            return linear([unit if other == at else None for other in range(len(values))])

        def shaped(y: Tensor | None, shape: tuple[int, ...] = x.shape) -> Tensor:
            if y is None:
                raise GradientError("only floats have derivatives; pass 3.0 and not 3, or convert with .astype")
            return y.reshape(y.shape[:-1] + shape if is_last else shape + y.shape[1:])

        units = eye(size := math.prod(x.shape), dtype=x.dtype).reshape(size, *x.shape)
        found.append(tree_map(shaped, vmap(of_unit, out_axes=-is_last)(units)))
    return found


def _jacobian(
    blocks: Callable[[Taped], list[Any]], fn: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., Any]:
    """`blocks` gives, for each result, a tuple of its derivatives by the chosen arguments."""

    @wraps(fn, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, chosen, extra = of_chosen(fn, argnums, args, kwargs, has_aux)
        call = Taped(function, chosen)
        found = unflatten(call.structure, [x[0] if isinstance(argnums, int) else x for x in blocks(call)])
        return (found, *extra) if has_aux else found

    return jacobian


def _by_rows(call: Taped) -> list[Any]:
    return _over_basis(lambda seeds: call.pullback(unflatten(call.structure, seeds)), call.outputs, is_last=False)


def _by_columns(call: Taped) -> list[Any]:
    def push(directions: list[Any]) -> list[Any]:
        flatten(_pushed_forward(call, unflatten(call.arguments, directions)), leaves := list[Any]())
        return leaves

    return [unflatten(call.arguments, row) for row in zip(*_over_basis(push, call.variables, is_last=True))]


def jacrev(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the Jacobian of `fn`, with the dims of its result and then those of the argument.

    `fn` runs once, and one mapped backward pass gives all the rows. The arguments are those of `grad`.
    """
    return _jacobian(_by_rows, fn, argnums, has_aux)


def jacfwd(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """`jacrev` by columns, which is quicker where the result is larger than the argument, and takes a `while_loop`."""
    return _jacobian(_by_columns, fn, argnums, has_aux)


def hessian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the second derivatives of `fn`: the dims of its result, then twice the argument's."""
    return jacrev(jacrev(fn, argnums, has_aux), argnums, has_aux)
