"""A Module that is always compiled."""

from functools import cached_property, wraps
from typing import Any

from mpipar._base import dtypes
from mpipar._ops.pointwise import astype
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.jit import Jitted
from mpipar._transforms.trees import flatten, tree_map
from mpipar.nn._module import Module


class Composite(Module):
    """A Module whose `forward` is always compiled and fused as one unit, with the casts inside its kernels.

    Give its operators a `precision` to choose what each computes in. Its float results come back in the promoted
    dtype of its float inputs, whatever they were computed in. It is traced as by `mp.jit`.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` as a plan, or as part of the plan that is being traced."""
        return self._unit(*args, **kwargs)

    @cached_property
    def _unit(self) -> Jitted:
        @wraps(type(self), updated=())
        def unit(*args: Any, **kwargs: Any) -> Any:
            inputs: list[Any] = []
            flatten((args, kwargs), inputs)
            floats = [x.dtype for x in inputs if _is_float(x)]
            results = Module.__call__(self, *args, **kwargs)
            return tree_map(lambda x: astype(x, dtypes.promote(floats)) if floats and _is_float(x) else x, results)

        return Jitted(unit)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles plans of its own, for its own parameters."""
        return {name: value for name, value in vars(self).items() if name != "_unit"}


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in dtypes.INEXACT
