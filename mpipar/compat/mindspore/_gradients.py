"""GradOperation and the functional gradients."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache, reduce
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import FLOATS, refuse, retyped
from mpipar.compat.mindspore._graphs import Graph
from mpipar.compat.mindspore._layouts import detached, stop_search_at
from mpipar.compat.mindspore._settings import Settings, is_parallel
from mpipar.compat.mindspore._tensor import Tensor

Tensors = tuple[mp.Tensor, ...]

_IS_INSIDE_GRADIENT = ContextVar("is_inside_gradient", default=False)


def differentiate(
    fn: Callable[..., Any],
    args: Sequence[Any],
    positions: Sequence[int],
    weights: Sequence[mp.Tensor] = (),
    sens: Any = None,
    has_aux: bool = False,
) -> tuple[Any, Tensors, Tensors]:
    """`fn(*args)`, and its gradients for the arguments at `positions` and for `weights`.

    The cotangent `sens` is ones if it is None, and may be a scalar. With `has_aux` only the first result counts.
    """
    if weights and _IS_INSIDE_GRADIENT.get():  # `backward` leaves nothing to differentiate
        refuse("a gradient for weights inside another gradient, only one for inputs")
    stop_search_at(fn, args)

    def call(*chosen: Any) -> Any:
        replaced = dict(zip(positions, retyped(Tensor, chosen)))
        outer = _IS_INSIDE_GRADIENT.set(True)
        try:
            return fn(*(replaced.get(index, x) for index, x in enumerate(args)))
        finally:
            _IS_INSIDE_GRADIENT.reset(outer)

    inputs = [args[position] for position in positions]
    if weights:
        result, found = _through_leaves(call, inputs, weights, lambda result: _seeds(result, sens, has_aux))
        if isinstance(fn, mp.nn.Module):
            fn.zero_grad()  # a plan then computes no gradients for the parameters that are not listed
    else:
        result, pullback = mp.vjp(call, *inputs)
        seeds = [seed for _, seed in _seeds(result, sens, has_aux)]
        found = list(pullback(seeds)) if any(seed is not None for seed in seeds) else [None] * len(inputs)
    gradients = [mp.zeros_like(x) if g is None else g for x, g in zip([*inputs, *weights], found)]
    return result, tuple(gradients[: len(inputs)]), tuple(map(_averaged, gradients[len(inputs) :], weights))


def _members(result: Any) -> list[Any]:
    return [x for member in result for x in _members(member)] if isinstance(result, tuple | list) else [result]


def _seeds(result: Any, sens: Any, has_aux: bool) -> list[tuple[Any, Any]]:
    """Each result with its cotangent, which is None if it has none."""
    outputs, given = _members(result), _members(1 if sens is None else sens)
    if len(given) == 1 and not getattr(given[0], "ndim", 0):
        given *= len(outputs)
    if len(given) != len(outputs):
        raise mp.ArgumentError(f"the function has {len(outputs)} results, so sens needs as many, not {len(given)}")
    counted = len(_members(result[0])) if has_aux and isinstance(result, tuple | list) else len(outputs)

    def cotangent(index: int, output: Any, seed: Any) -> Any:
        if not isinstance(output, mp.Tensor) or output.dtype not in FLOATS or index >= counted:
            return None
        if not isinstance(seed, mp.Tensor):
            return mp.full_like(output, seed)
        return seed if seed.ndim else mp.ones_like(output) * seed.astype(output.dtype)

    return [(output, cotangent(index, output, given[index])) for index, output in enumerate(outputs)]


def _through_leaves(
    call: Callable[..., Any], inputs: Sequence[Any], weights: Sequence[mp.Tensor], seeds: Callable[[Any], Any]
) -> tuple[Any, list[Any]]:
    """Weights are reached through a Cell and not passed, so their gradients come from `backward`."""
    inputs = [Tensor(x) for x in inputs]
    for x in inputs:
        x.requires_grad = x.dtype in FLOATS
    for weight in weights:
        weight.grad = None
    result = call(*inputs)
    pairs = [(output, seed) for output, seed in seeds(result) if seed is not None and output.requires_grad]
    if len(pairs) == 1:
        pairs[0][0].backward(pairs[0][1])
    elif pairs:
        reduce(mp.add, [mp.sum(output * seed) for output, seed in pairs]).backward()
    found = [x.grad for x in (*inputs, *weights)]
    for weight in weights:
        weight.grad = None
    return detached(result), found


def _averaged(gradient: mp.Tensor, weight: mp.Tensor) -> mp.Tensor:
    """Under `gradients_mean`, divided by the number of ranks that hold the same shard of the weight."""
    if not (is_parallel() and Settings.parallel.gradients_mean):
        return gradient
    return gradient / (mp.world_size() / Settings.parallel.pipeline_stages / getattr(weight, "_blocks", 1))


class GradOperation:
    """Makes gradient functions: for the first input, for all (`get_all`), for a list of weights, or for both.

    With `sens_param` the function takes the cotangent as its last argument; otherwise that is ones.
    """

    def __init__(self, get_all: bool = False, get_by_list: bool = False, sens_param: bool = False) -> None:
        self.get_all, self.get_by_list, self.sens_param = get_all, get_by_list, sens_param

    def __call__(self, fn: Callable[..., Any], weights: Iterable[mp.Tensor] | None = None) -> Callable[..., Any]:
        """The gradient function of `fn`."""
        if self.get_by_list and weights is None:
            raise mp.ArgumentError("get_by_list needs the weights: grad(net, ParameterTuple(net.trainable_params()))")
        listed = tuple(weights) if self.get_by_list and weights is not None else None
        return _gradient_function(fn, listed, self.get_all, self.sens_param)


@lru_cache(maxsize=16)  # `grad(net)(x)` in a loop compiles once
def _gradient_function(fn: Callable[..., Any], weights: Tensors | None, get_all: bool, sens_param: bool) -> Graph:
    def gradient(*args: Any) -> Any:
        args, sens = (args[:-1], args[-1]) if sens_param else (args, None)
        tensors = [index for index, x in enumerate(args) if isinstance(x, mp.Tensor)]
        positions = tensors if get_all else tensors[:1] if weights is None else []
        _, of_inputs, of_weights = differentiate(fn, args, positions, weights or (), sens)
        if weights is not None:
            return (of_inputs, of_weights) if get_all else of_weights
        return of_inputs if get_all or not of_inputs else of_inputs[0]

    return Graph(gradient, f"Grad{getattr(fn, '__name__', type(fn).__name__)}", fn, weights)


def value_and_grad(
    fn: Callable[..., Any], grad_position: Any = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the result of `fn`, and its gradients for the arguments at `grad_position` or `weights`."""
    if grad_position is None and weights is None:
        raise mp.ArgumentError("a gradient needs a grad_position, weights, or both")
    positions = [] if grad_position is None else _members(grad_position)
    listed = [] if weights is None else _members(weights)

    def both(*args: Any) -> Any:
        result, of_inputs, of_weights = differentiate(fn, args, positions, listed, has_aux=has_aux)
        groups: list[Any] = [of_inputs[0] if len(positions) == 1 else of_inputs] if positions else []
        if weights is not None:
            groups.append(of_weights[0] if isinstance(weights, mp.Tensor) else of_weights)
        return result, groups[0] if len(groups) == 1 else tuple(groups)

    return Graph(both, "ValueAndGrad", fn, listed)


def grad(
    fn: Callable[..., Any], grad_position: Any = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """`value_and_grad` without the result. With `has_aux`, the results after the first come with the gradients."""
    both = value_and_grad(fn, grad_position, weights, has_aux)

    def gradient(*args: Any) -> Any:
        result, gradients = both(*args)
        return (gradients, tuple(result[1:])) if has_aux else gradients

    return gradient
