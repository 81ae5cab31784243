"""Marks the call-outs while PyTorch traces."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

from mpipar._base.errors import TraceError
from mpipar._torch.callouts import ENTER, LEAVE, CallOut, UnknownResultError
from mpipar._torch.functions import run_forward
from mpipar._torch.kinds import Spec, empty, our_dtype, spec_of
from mpipar._torch.mirror import Mirror
from mpipar._torch.signature import At, Template, is_called_out, template_of
from mpipar._torch.twins import Dressed, differs
from mpipar._transforms.wrappers import unwrapped


class Marker:
    """Collects the call-outs of one trace.

    Args:
        found: The tensors and modules of the signature.
        positions: Where each twin is among those, by identity.
        native: The results of native modules, as far as they are known.
    """

    def __init__(self, found: Sequence[Any], positions: dict[int, int], native: dict[Any, Template]) -> None:
        self._found, self._positions, self._native = found, positions, native
        self._dressed: dict[int, Dressed] = {}
        self._is_inside = False
        self.callouts: list[CallOut] = []

    def stand_in(self, position: int) -> torch.nn.Module:
        """What PyTorch is shown for a module or an operator."""
        if isinstance(module := unwrapped(self._found[position]), Mirror):
            return module._code.twin
        proxy = torch.nn.Module()
        proxy.forward = functools.partial(self._call_native, position)
        return proxy

    @contextmanager
    def marking(self, dressed: Iterable[Dressed], root: torch.nn.Module | None) -> Iterator[None]:
        """Turn the calls of twins that need it, other than `root`, and those of all Functions into call-outs."""

        def intercepting(plain: Callable[..., Any]) -> Callable[..., Any]:
            def call(twin: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if self._is_inside or id(twin) not in marked:
                    return plain(twin, *args, **kwargs)
                return self._call_twin(twin, functools.partial(plain, twin), args, kwargs)

            return call

        self._dressed = {id(each.twin): each for each in dressed}
        twins = [each.twin for each in self._dressed.values() if each.twin is not root]
        marked = {id(twin): type(twin) for twin in twins if is_called_out(self._found[self._positions[id(twin)]])}
        with ExitStack() as stack:
            for cls, plain in {cls: cls.__call__ for cls in marked.values()}.items():
                stack.enter_context(mock.patch.object(cls, "__call__", intercepting(plain)))
            # `Function.apply` calls this, so it is also reached through an `f = MyFunction.apply` made earlier.
            base, apply = torch.autograd.function._SingleLevelFunction, classmethod(self._call_function)
            stack.enter_context(mock.patch.object(base, "apply", apply))
            yield

    def _call_twin(self, twin: torch.nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inside, name = [self._dressed[id(x)] for x in twin.modules() if id(x) in self._dressed], type(twin).__name__
        if changed := [key for each in inside for key in each.changes()]:
            raise TraceError(
                f"the imported module sets {changed[0]!r} in a {name} and then calls it, which cannot be done to a "
                "stage or to a hooked or wrapped module; pass the value as an argument"
            )
        result = self._marked(self._positions[id(twin)], name, args, kwargs, lambda *_: plain(*args, **kwargs))
        for each in inside:  # the real call makes these writes
            each.settle()
        return result

    def _call_function(self, cls: Any, /, *args: Any) -> Any:
        if cls is CheckpointFunction:
            return args[0](*args[2:])
        needed = tuple(getattr(x, "requires_grad", False) for x in args)
        return self._marked(
            len(self._found), cls.__name__, (cls, *args), {}, lambda *_: run_forward(cls, needed, *args)[0]
        )

    def _call_native(self, position: int, /, *args: Any, **kwargs: Any) -> Any:
        def result(call: CallOut, operands: list[torch.Tensor]) -> Any:
            specs = tuple(map(spec_of, operands))
            key = position, repr(call), specs
            if key not in self._native:
                raise UnknownResultError(key, call, specs)
            structure, leaves = self._native[key]
            return structure.unflatten([empty(x) if isinstance(x, Spec) else x for x in leaves])

        return self._marked(position, type(self._found[position]).__name__, args, kwargs, result)

    def _marked(self, position: int, name: str, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        """`run(call, its tensors)` between the two marks, which stands for calling the program's input `position`."""
        before = template_of((args, kwargs))
        operands = [*{id(x): x for x in before.leaves if isinstance(x, torch.Tensor)}.values()]
        modules = [*{id(x): x for x in before.leaves if isinstance(x, torch.nn.Module)}.values()]
        places = {id(x): At(at) for at, x in enumerate([*modules, *operands], 1)}
        call = CallOut(
            name,
            template_of((At(0), args, kwargs), lambda x: places.get(id(x), x)),
            [position, *(self._positions[id(x)] for x in modules)],
            torch.is_grad_enabled(),
            our_dtype(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else None,
        )
        if self._is_inside:  # the call-out around this one will be traced by itself
            return run(call, operands)
        versions, token = [x._version for x in operands], ENTER(operands, len(self.callouts))
        self._is_inside = True
        try:
            returned = template_of(run(call, operands))
        finally:
            self._is_inside = False
        if differs(before, (args, kwargs)):
            raise TraceError(f"{name} changes a list or a dict that it is given; let it return the new one instead")
        results = [x for x in returned.leaves if isinstance(x, torch.Tensor)]
        count = iter(range(len(results)))
        leaves = tuple(At(next(count)) if isinstance(x, torch.Tensor) else x for x in returned.leaves)
        call.result, call.specs = Template(returned.structure, leaves), [*map(spec_of, results)]
        call.written = [at for at, x in enumerate(operands) if x._version != versions[at]]
        self.callouts.append(call)
        return call.result.filled(LEAVE(token, results, len(self.callouts) - 1))
