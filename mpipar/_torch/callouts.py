"""Call-outs: calls inside an imported module that mpipar makes itself.

They are those of pipeline stages, of hooked, wrapped and native modules, and of autograd Functions. The trace marks
where each begins and ends, and what PyTorch did in between only gives the shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mpipar._base.errors import TraceError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.tensor import Tensor
from mpipar._torch.kinds import Spec
from mpipar._torch.signature import At, Template, template_of
from mpipar._transforms.bodies import TracedBody
from mpipar._transforms.python_state import PythonState

_library = torch.library.Library("mpipar", "DEF")
_library.define("enter(Tensor[] operands, int call) -> Tensor")
_library.define("leave(Tensor token, Tensor[] results, int call) -> Tensor[]")
torch.library.register_fake("mpipar::enter", lambda operands, call: torch.empty(0), lib=_library)
torch.library.register_fake("mpipar::leave", lambda _, results, call: [*map(torch.empty_like, results)], lib=_library)
ENTER, LEAVE = torch.ops.mpipar.enter.default, torch.ops.mpipar.leave.default


@dataclass
class CallOut:
    """One such call. As a function it takes the inputs of the program that it names, and then its tensors."""

    name: str
    call: Template
    """The callee, its positional arguments and its keywords."""
    inputs: list[int]
    """The positions of the modules that it names."""
    taping: bool
    autocast: np.dtype | None
    written: Sequence[int] = ()
    """Which of its tensors it changes in place."""
    result: Template | None = None
    specs: Sequence[Spec] = ()

    def __call__(self, *given: Any) -> list[Tensor]:
        """Make the call, and give the tensors of its result."""
        callee, args, kwargs = self.call.filled(given)
        with setting(taping=self.taping, autocast=self.autocast):
            returned = template_of(callee(*args, **kwargs))
        assert self.result is not None
        tensors = {x.position: got for x, got in zip(self.result.leaves, returned.leaves) if type(x) is At}
        shapes = [getattr(tensors.get(at), "shape", None) for at in range(len(self.specs))]
        if returned.structure != self.result.structure or shapes != [spec.shape for spec in self.specs]:
            raise TraceError(
                f"inside an imported module, {self.name} gave {returned.structure} with shapes {shapes}, where the "
                f"PyTorch module gives {self.result.structure} with {[spec.shape for spec in self.specs]}; "
                "a hook or a wrapper must keep both"
            )
        return [tensors[at].astype(spec.dtype) for at, spec in enumerate(self.specs)]


class UnknownResultError(Exception):
    """Ends a trace that calls a native module, whose result must be found first."""

    def __init__(self, key: Any, call: CallOut, specs: Sequence[Spec]) -> None:
        self.key, self.call, self.specs = key, call, specs

    def result(self, found: Sequence[Any]) -> Template:
        """The module's result, with a Spec for each tensor. It computes nothing, and its writes are undone."""

        def function(tensors: list[Tensor]) -> None:
            callee, args, kwargs = self.call.call.filled([*modules, *tensors])
            state = PythonState()
            with state.following(), setting(taping=self.call.taping, autocast=self.call.autocast):
                state.enter(callee, (), {})
                returned.append(template_of(callee(*args, **kwargs), _spec_if_tensor))

        modules, returned = [found[position] for position in self.call.inputs], list[Template]()
        grid = now.stage or now.engine.grid
        TracedBody(function, [Value(TensorType(*spec, replicated(grid, len(spec.shape)))) for spec in self.specs], "")
        return returned[0]


def _spec_if_tensor(x: Any) -> Any:
    return Spec(x.shape, x.dtype) if isinstance(x, Tensor) else x
