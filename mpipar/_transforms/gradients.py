"""`backward`, the functional gradients, and control over what the tape keeps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, GradientError, ShapeError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value, next_serial
from mpipar._partition.autodiff import cotangents
from mpipar._partition.calls import reduced_if_known
from mpipar._partition.recompute import forget
from mpipar._partition.tangents import pulled_back
from mpipar._partition.tape import tape, variable, with_gradient
from mpipar._primitives.elementwise import add
from mpipar._tensor.creation import filled
from mpipar._tensor.operands import Operand, as_value, is_scalar
from mpipar._tensor.registry import METHODS
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.trees import flatten, nested_like, unflatten
from mpipar._transforms.wrappers import Wrapper


@contextmanager
def no_grad() -> Iterator[None]:
    """Compute without recording for gradients. A context manager, or a decorator as `@mp.no_grad()`."""
    with setting(taping=False):
        yield


def backward(output: Tensor, cotangent: Operand = None) -> None:
    """Add the gradients of `output` to the `.grad` of the leaves that it depends on."""
    value = read(output)
    if not value.tracked:
        raise GradientError(
            "this tensor has no gradient: it depends on no Parameter or tensor with requires_grad=True, was computed "
            "under no_grad, or came from a jitted function that has already called backward"
        )
    leaves = {}
    for x in tape([value]):
        if x.owner is None and x.node is None:
            raise GradientError(
                "backward under jit reached a tensor that was computed outside; compute it inside the jitted "
                "function, detach() it, or call backward outside"
            )
        leaf = x.owner() if x.owner and x.is_leaf else None
        if leaf is not None:
            leaves[x] = leaf
    now.engine.differentiated = True
    with setting(taping=False, stage=None):
        axes = [leaf._shard_over for leaf in leaves.values()]
        for leaf, gradient in zip(leaves.values(), cotangents([value], [_seed(value, cotangent)], [*leaves], axes)):
            if gradient is not None:
                earlier = leaf.grad
                leaf.grad = wrap(gradient if earlier is None else add(read(earlier), gradient))


METHODS["backward"] = backward


def _seed(output: Value, cotangent: Operand) -> Value:
    if cotangent is None:
        if output.type.size != 1:
            raise GradientError(f"only a scalar has a gradient, not {output.type}; reduce it, or pass a cotangent")
        if output.dtype in dtypes.COMPLEX:
            raise GradientError(f"only a real scalar has a gradient, not {output.type}; take .real or abs() of it")
        return filled(output.type, 1, like=output)
    seed = as_value(cotangent, output.dtype)
    if seed.shape != output.shape:
        raise ShapeError(f"the cotangent has shape {seed.shape}, but the tensor that it belongs to has {output.shape}")
    return seed


class Taped:
    """A call, with the tape between its arguments and its results.

    Attributes:
        arguments: How the arguments are nested.
        variables: For each of their leaves, the value that stood for it, or None if it is no float.
        structure: How the result is nested.
        outputs: For each of its leaves the value, or None if it is no tensor.
        is_nested: Whether something outside could be differentiated through the call.
        result: What the function returned. It stays on the tape only if the call is nested.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        given, returned, taping = list[Any](), list[Any](), now.taping
        self.arguments = flatten(args, given)
        with setting(taping=True, differentiates=True):
            self.variables = [_variable(x) for x in given]
            shown = unflatten(self.arguments, [x if v is None else wrap(v) for x, v in zip(given, self.variables)])
            self.structure = flatten(fn(*shown), returned)
        self.outputs = [read(x) if isinstance(x, Tensor) else None for x in returned]
        self._wanted = dict.fromkeys(v for v in self.variables if v is not None)
        reached = tape(x for x in self.outputs if x is not None)
        self.is_nested = taping and any(
            x not in self._wanted and (x.owner or not any(y.tracked for y in x.inputs)) for x in reached
        )
        results = [x.detach() if isinstance(x, Tensor) and not self.is_nested else x for x in returned]
        self.result = unflatten(self.structure, results)

    def pullback(self, cotangent: Any = None) -> tuple[Any, ...]:
        """The gradients of the arguments, from cotangents that are nested as the result."""
        seeds: list[Any] = []
        flatten(nested_like(self.structure, cotangent), seeds)
        if len(seeds) != len(self.outputs):
            raise ArgumentError(
                f"the function has {len(self.outputs)} results, so it needs as many cotangents, not {len(seeds)}"
            )
        is_single = self.structure.is_leaf()
        pairs = [
            (x, _seed(x, g)) for x, g in zip(self.outputs, seeds) if x is not None and (g is not None or is_single)
        ]
        with setting(taping=now.taping and (self.is_nested or any(g.tracked for _, g in pairs))):
            found = pulled_back([x for x, _ in pairs], [g for _, g in pairs], [*self._wanted])
        gradients = dict(zip(self._wanted, found))
        return unflatten(self.arguments, (v and wrap(gradients[v]) for v in self.variables))


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """`fn(*args)`, and a function from cotangents shaped like that result to a tuple of the gradients of `args`.

    Arguments and results may be nested tuples, lists and dicts. What is not a float gets None. `.grad` is not written.
    """
    call = Taped(fn, args)
    return call.result, lambda cotangent=None: call.pullback(cotangent)


def of_chosen(
    fn: Callable[..., Any], argnums: int | Sequence[int], args: Sequence[Any], kwargs: dict[str, Any], has_aux: bool
) -> tuple[Callable[..., Any], tuple[Any, ...], list[Any]]:
    """`fn` as a function of the arguments `argnums` alone; those arguments; and a list for its auxiliary result."""
    numbers, extra = [argnums] if isinstance(argnums, int) else list(argnums), []
    if not all(-len(args) <= number < len(args) for number in numbers):
        raise ArgumentError(f"argnums is {argnums}, but the function got {len(args)} positional arguments")

    def function(*chosen: Any) -> Any:
        merged = list(args)
        for number, argument in zip(numbers, chosen):
            merged[number] = argument
        result = fn(*merged, **kwargs)
        if has_aux:
            result, aux = result
            extra.append(aux)
        return result

    return function, tuple(args[number] for number in numbers), extra


def _variable(argument: Any) -> Value | None:
    if not isinstance(argument, Tensor | np.ndarray) and not is_scalar(argument):
        return None
    value = as_value(argument)
    return variable(value) if value.dtype in dtypes.INEXACT else None


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the scalar result of `fn` and its gradient for the argument, or arguments, `argnums`.

    With `has_aux`, `fn` returns a pair of the scalar and anything else, and that pair stands for the result.
    """

    @wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        function, chosen, extra = of_chosen(fn, argnums, args, kwargs, has_aux)
        result, pullback = vjp(function, *chosen)
        if not isinstance(result, Tensor) or result.dtype not in dtypes.FLOATS:
            raise GradientError(f"grad needs a function that returns a real float scalar, not {result!r}; see vjp")
        gradients = pullback()
        if any(gradient is None for gradient in gradients):
            raise GradientError("only floats have gradients; pass 3.0 and not 3, or convert with .astype(mp.float32)")
        return (result, *extra) if has_aux else result, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `fn`'s scalar result for the argument, or arguments, `argnums`.

    With `has_aux`, `fn` returns a pair, and the new function returns the gradient and the pair's second member.
    """
    both = value_and_grad(fn, argnums, has_aux)

    @wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def recompute(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, but its activations are not kept: the backward pass computes them again, with the same random numbers."""
    return Wrapper(fn, "recompute", _without_activations)


def without_recompute(fn: Any) -> Any:
    """The function that `recompute` has wrapped, or else `fn` itself."""
    return fn.__wrapped__ if isinstance(fn, Wrapper) and fn._call is _without_activations else fn


def _without_activations(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    returned: list[Any] = []
    with setting(recomputing=next_serial() if now.taping else None):
        structure = flatten(fn(*args, **kwargs), returned)
        kept = iter(forget([read(x) for x in returned if isinstance(x, Tensor)]))
    return unflatten(structure, [wrap(next(kept)) if isinstance(x, Tensor) else x for x in returned])


def with_rule(compute: Callable[..., Any], rule: Callable[..., Sequence[Tensor | None]], *operands: Tensor) -> Any:
    """`compute(*operands)`, whose gradients are `rule(g, result, *operands)`: for a composition with a cheaper one.

    If the result is a tuple, so is `g`, with None for what no gradient has reached. The rule must be linear in `g`.
    """
    values = [read(x) for x in operands]
    with setting(taping=False):
        result = compute(*operands)
    if not now.taping or not any(value.tracked for value in values):
        return result
    count = len(result) if isinstance(result, tuple) else None

    def on_values(seeds: dict[int, Value], results: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
        g = tuple(wrap(seeds[at]) if at in seeds else None for at in range(len(results)))
        found = rule(*((g, tuple(map(wrap, results))) if count else (g[0], wrap(results[0]))), *map(wrap, given))
        return [None if part is None else read(part) for part in found]

    taped = with_gradient([*map(read, result if count else [result])], [*map(reduced_if_known, values)], on_values)
    return tuple(map(wrap, taped)) if count else wrap(taped[0])
