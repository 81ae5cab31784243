"""Has `torch.export` trace one call, with all its tensors as inputs, and translates the graph."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from mpipar._base.errors import Error, TraceError
from mpipar._ir.context import now
from mpipar._tensor.tensor import Tensor
from mpipar._torch.callouts import UnknownResultError
from mpipar._torch.kinds import Spec, empty, their_dtype
from mpipar._torch.marking import Marker
from mpipar._torch.mirror import Mirror
from mpipar._torch.pitfalls import watching
from mpipar._torch.program import Program
from mpipar._torch.signature import At, Signature, Template, template_of
from mpipar._torch.simplify import simplify_attention
from mpipar._torch.sources import blamed_line
from mpipar._torch.translate import translate
from mpipar._torch.twins import DELETED, Dressed, differs, without_caches
from mpipar._transforms import objects
from mpipar._transforms.wrappers import unwrapped

_TRACED = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool


@dataclass
class Traced:
    """A call as a program. In the templates, positions count through what was found, and then its outputs."""

    program: Program
    """It takes all that the signature has found, and then a function that applies an autograd Function."""
    result: Template
    attributes: list[tuple[int, str, Template | None]]
    """The position of a mirror, a name, and the new value or, to delete it, None."""
    containers: dict[int | str, Template]
    """The new contents of dicts and lists that are arguments."""
    inner: dict[Any, Any] = field(default_factory=dict)
    """The traces of the autograd Functions that it calls."""


def call_twin(twin: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a twin, with its own hooks."""
    return twin(*args, **kwargs)


def trace(function: Callable[..., Any], signature: Signature) -> Traced:
    """Trace and translate a call. It starts again whenever it has learnt the result of a native module."""
    native: dict[Any, Template] = {}
    while True:
        try:
            return _Tracer(function, signature, native).traced()
        except UnknownResultError as unknown:
            native[unknown.key] = unknown.result(signature.found)


class _Root(torch.nn.Module):
    """A module without state, so that `torch.export` takes every tensor for an input."""

    def __init__(self, run: Callable[[Sequence[torch.Tensor]], Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


class _Tracer:
    def __init__(self, function: Callable[..., Any], signature: Signature, native: dict[Any, Template]) -> None:
        self._function, self._signature = function, signature
        self._outputs: list[Any] = []
        self._positions: dict[int, int] = {}
        """Of what PyTorch is shown, and then of the outputs, by identity."""
        self._marker = Marker(signature.found, self._positions, native)

    def traced(self) -> Traced:
        found, cast = self._signature.found, now.autocast
        positions = [position for position, x in enumerate(found) if isinstance(x, Tensor)]
        with FakeTensorMode():
            examples = [empty(Spec(found[at].shape, found[at].dtype)) for at in positions]
        for example, position in zip(examples, positions):
            example.requires_grad = found[position]._is_parameter and found[position].requires_grad
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"torch\.(_?export|fx)")
            stack.enter_context(torch.set_grad_enabled(now.taping))
            stack.enter_context(torch.autocast("cpu", cast and their_dtype(cast), cast is not None, False))
            stack.enter_context(torch.fx.traceback.preserve_node_meta())
            stack.enter_context(mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True))
            stack.enter_context(mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
            printed = stack.enter_context(redirect_stderr(io.StringIO()))  # on an error, PyTorch prints all the graph
            try:
                exported = torch.export.export(_Root(self._run), tuple(examples), strict=False)
            except (Error, UnknownResultError):
                raise
            except Exception as error:
                raise _explained(error) from error
        sys.stderr.write(printed.getvalue())
        simplify_attention(exported.graph_module)
        program = translate(exported, positions, len(found) + 1, self._signature.passed, self._marker.callouts)
        return Traced(program, *self._templates)

    def _run(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        signature, remaining = self._signature, iter(tensors)
        found = signature.found
        shown = [next(remaining) if isinstance(x, Tensor) else self._marker.stand_in(at) for at, x in enumerate(found)]
        for position, item in enumerate(shown):  # a wrapper stands for its module wherever that is called
            if id(item) not in self._positions or not isinstance(found[position], Mirror):
                self._positions[id(item)] = position
        args, kwargs = signature.arguments.filled(shown)
        containers = {key: x for key, x in (*enumerate(args), *kwargs.items()) if isinstance(x, dict | list)}
        before = {key: template_of(x) for key, x in containers.items()}
        with ExitStack() as stack:
            dressed = {at: Dressed(unwrapped(found[at]), state, found, shown) for at, state in signature.state.items()}
            for each in dressed.values():
                stack.callback(each.undress)
            stack.enter_context(without_caches([each.twin for each in dressed.values()]))
            stack.enter_context(
                self._marker.marking(dressed.values(), args[0] if self._function is call_twin else None)
            )
            state = [x for x in shown[signature.passed :] if isinstance(x, torch.Tensor)]
            with watching(state, signature.generators):
                result = self._function(*args, **kwargs)
            attributes = [
                (position, name, None if x is DELETED else self._output(x, f"{type(each.twin).__name__}.{name}"))
                for position, each in dressed.items()
                for name, x in each.changes().items()
            ]
        changed = {key: self._output(x, "an argument") for key, x in containers.items() if differs(before[key], x)}
        for x in state:  # a buffer keeps no history, so where one was written the result is the value itself
            if x._version and x.grad_fn is not None:
                del self._positions[id(x)]
        self._templates = self._output(result, "its result"), attributes, changed
        states = [template for state in signature.state.values() for template in state.values()]
        for leaf in {id(x): x for template in (signature.arguments, *states) for x in template.leaves}.values():
            _check_static(leaf, "an argument or an attribute")
        return self._outputs

    def _output(self, tree: Any, what: str) -> Template:
        def placed(leaf: Any) -> Any:
            if id(leaf) not in self._positions and isinstance(leaf, _TRACED):
                self._positions[id(leaf)] = len(self._signature.found) + len(self._outputs)
                self._outputs.append(leaf)
            return At(self._positions[id(leaf)]) if id(leaf) in self._positions else _check_static(leaf, what)

        return template_of(tree, placed)


def _check_static(leaf: Any, what: str) -> Any:
    """`leaf`, unless it keeps something of the trace that cannot be rebuilt."""
    for inner in objects.reachable(leaf, lambda x: isinstance(x, torch.Tensor)) if type(leaf) is not At else ():
        if isinstance(inner, FakeTensor):
            raise TraceError(
                f"the imported module leaves tensors or a new module in a {type(leaf).__name__}, in {what}; keep "
                "tensors in tuples, lists, dicts or dataclasses, build modules before from_torch, and ask for no cache"
            )
    return leaf


def _explained(error: Exception) -> Error:
    where, reason = blamed_line(error), (str(error).strip() or type(error).__name__).splitlines()[0]
    if "DataDependent" in type(error).__name__:
        return TraceError(
            f"the imported module needs the values of a tensor at {where}, which tracing does not have; use "
            "torch.where for a branch, and set layerdrop to 0"
        )
    return TraceError(f"PyTorch raised a {type(error).__name__} at {where} while it traced the module: {reason}")
