"""Translates the graph that `torch.export` gives into a Program."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from mpipar._base import dtypes
from mpipar._base.errors import TraceError
from mpipar._tensor.host import as_array
from mpipar._tensor.operands import as_tensor
from mpipar._torch.aliases import Builder, Traced
from mpipar._torch.callouts import ENTER, LEAVE, CallOut
from mpipar._torch.kinds import obstacle, our_dtype
from mpipar._torch.operations import ON_NUMBERS, Call
from mpipar._torch.pitfalls import UNSHARES
from mpipar._torch.program import Program, Slot
from mpipar._torch.rules.shapes import PARTS, put_back_for
from mpipar._torch.sources import node_line

_SKIPPED = Traced(-1)
"""What was made inside a call-out, and so is not made here."""


def translate(
    exported: torch.export.ExportedProgram,
    positions: Sequence[Slot],
    inputs: int,
    arguments: int,
    callouts: Sequence[CallOut],
) -> Program:
    """The program of a graph whose inputs are at `positions` among the program's `inputs`, `arguments` first."""
    translator, remaining, operands = _Translator(inputs, callouts), iter(positions), []
    for spec in exported.graph_signature.input_specs:
        if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT:
            operands.append(Traced(slot := next(remaining), source=slot, is_argument=slot < arguments))
        else:
            operands.append(translator.constant(exported.constants[spec.target]))
    outputs = translator.inlined(exported.graph_module, operands)
    if translator.uncovered:
        lines = [f"  {what}, at {', '.join([*places][:3])}" for what, places in translator.uncovered.items()]
        raise TraceError("\n".join(["mpipar cannot run these operators; write the lines with others:", *lines]))
    return translator.finished(outputs)


class _Translator:
    """Has a `Traced`, or a list of them, for each node."""

    def __init__(self, inputs: int, callouts: Sequence[CallOut]) -> None:
        self._builder, self._callouts = Builder(inputs), callouts
        self._traced: dict[Node, Any] = {}
        self._constants: list[Traced] = []
        self._open: tuple[CallOut, list[Traced]] | None = None
        """The call-out that has begun, and its tensors."""
        self._decomposing: list[str] = []
        self._decompositions: dict[str, GraphModule | None] = {}
        self.uncovered: dict[str, dict[str, None]] = {}
        """Where each operator without a translation is called."""

    def constant(self, x: torch.Tensor) -> Traced:
        """A real tensor that the code reached."""
        self._constants.append(Traced(self._builder.add(functools.partial(as_tensor, as_array(x).copy()))))
        return self._constants[-1]

    def finished(self, outputs: Sequence[Traced]) -> Program:
        """The program that gives `outputs`."""
        if any(x.version for x in self._constants):
            raise TraceError("the imported module changes a tensor that is not its own; register that as a buffer")
        return self._builder.program(self._usable(outputs))

    def inlined(self, module: GraphModule, operands: Sequence[Any]) -> list[Any]:
        """The outputs of a graph."""
        remaining = iter(operands)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._traced[node] = next(remaining)
            elif node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                self._traced[node] = self.constant(held) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function":
                with self._settings(**{"where": where} if (where := node_line(node)) and not self._decomposing else {}):
                    self._traced[node] = self._node(node)
        (outputs,) = node.args
        return [self._traced.get(x) for x in (outputs if isinstance(outputs, list | tuple) else [outputs])]

    @contextmanager
    def _settings(self, **settings: Any) -> Iterator[None]:
        outer = self._builder.settings
        self._builder.settings = outer | settings
        yield
        self._builder.settings = outer

    def _node(self, node: Node) -> Any:
        target, args = node.target, torch.fx.node.map_arg(node.args, self._traced.__getitem__)
        if target is operator.getitem:
            return args[0] if isinstance(args[0], Traced) else args[0][args[1]]
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            with self._settings(taping=args[0]):
                return self.inlined(args[1], args[2:])
        if target is torch.ops.higher_order.wrap_with_autocast:  # the dtypes of each call show what it does
            return self.inlined(args[4], args[5:])
        if node.meta.get("custom", {}).get(UNSHARES) and self._open is None:
            self._builder.unshare(args[0])
        if target is ENTER:
            self._open = self._callouts[args[1]], self._usable(args[0])
        elif target is LEAVE:
            return self._call_out(node)
        elif _is_same_tensor(node) and (self._open or not _is_write(node)):
            return args[0]
        elif self._open is None:
            return self._operator(node)
        return _SKIPPED

    def _usable(self, tensors: Sequence[Traced]) -> list[Traced]:
        if _SKIPPED in tensors:
            raise TraceError(
                "a stage, or a hooked or wrapped module, leaves a tensor in an attribute or a variable that the "
                "imported module around it then uses; let it return the tensor instead"
            )
        return [*tensors]

    def _call_out(self, node: Node) -> list[Traced]:
        assert self._open is not None
        (call, operands), self._open = self._open, None
        slot = self._with_writes(call, call.inputs, operands, call.written, has_effect=True)
        results = self._parts(slot, len(call.specs))
        for inner, result in zip(node.args[1], results):
            if self._traced[inner] is _SKIPPED:  # PyTorch's own hooks may have kept it
                self._traced[inner] = result
        return results

    def _with_writes(
        self, function: Any, given: Sequence[Slot], operands: list[Traced], written: Sequence[int], has_effect: bool
    ) -> Slot:
        """Call a function that assigns to some of its operands. It gets handles of its own for those."""
        builder = self._builder
        slots = [
            builder.add(operator.pos, builder.read(x)) if at in written else builder.read(x)
            for at, x in enumerate(operands)
        ]
        slot = builder.add(function, *given, *slots, has_effect=has_effect or bool(written))
        for at in written:
            builder.write(operands[at], slots[at])
        return slot

    def _parts(self, slot: Slot, count: int) -> list[Traced]:
        return [Traced(self._builder.add(operator.itemgetter(at), slot)) for at in range(count)]

    def _operator(self, node: Node) -> Any:
        result = node.meta.get("val")
        if node.target in ON_NUMBERS:
            function = functools.partial(_on_numbers, ON_NUMBERS[node.target], node.args, node.all_input_nodes)
            return Traced(
                self._builder.add(function, *(self._builder.read(self._traced[x]) for x in node.all_input_nodes))
            )
        if not isinstance(node.target, OpOverload):
            return self._lacking(getattr(node.target, "__name__", str(node.target)))
        call = Call(node)
        operands = self._usable([self._traced[x] for x in call.operands])
        if any(obstacle(x.meta.get("val")) for x in call.operands):  # the call that made it has been reported
            return Traced(0)
        if reason := next(filter(None, map(obstacle, result if isinstance(result, list | tuple) else [result])), None):
            return self._lacking(f"{call.op} ({reason})")
        with self._settings(autocast=_autocast(call)):
            found = self._translated(call, operands)
        if call.written is None:
            return found
        if not isinstance(call.written, Node) or not isinstance(found, Traced):
            return self._lacking(str(call.op))
        self._builder.write(self._traced[call.written], self._builder.read(found))
        return self._traced[call.written]

    def _translated(self, call: Call, operands: list[Traced]) -> Any:
        builder, result = self._builder, call.result
        if call.name in PARTS:
            pieces = PARTS[call.name](call.arguments["dim"], result)
            return [builder.view(take, operands[:1], inverse, False) for take, inverse in pieces]
        if (found := call.rule()) is None:
            return self._decomposed(call, operands)
        rule, operation = found
        is_view = call.written is None and operands and _shares_memory(result, call.operands[0].meta["val"])
        if is_view and not _is_literal(call.op):
            is_moving = any(not isinstance(x.meta["val"], torch.Tensor) for x in call.operands)  # as `x[y.argmax()]` is
            put_back = None if is_moving else put_back_for(call.name, call.arguments)
            return builder.view(operation, operands, put_back, call.name == "detach")
        written = [call.arguments[name].position for name in rule.writes(call.arguments)]
        slot = self._with_writes(operation, (), operands, written, rule.is_check)
        return self._parts(slot, len(result)) if isinstance(result, list | tuple) else Traced(slot)

    def _decomposed(self, call: Call, operands: list[Traced]) -> Any:
        key = repr(
            (
                call.op,
                call.arguments,
                [
                    (x.meta["val"], x.meta["val"].stride())
                    for x in call.operands
                    if isinstance(x.meta["val"], torch.Tensor)
                ],
            )
        )
        if key not in self._decompositions:
            self._decompositions[key] = call.decomposed()
        graph = self._decompositions[key]
        if graph is None or self._decomposing.count(str(call.op)) > 1:
            return self._lacking(str(call.op))
        self._decomposing.append(str(call.op))
        outputs = self.inlined(graph, operands)
        self._decomposing.pop()
        is_several = isinstance(call.result, list | tuple)
        for at, result in enumerate(call.result if is_several else [call.result]):
            if outputs[at] is not None and not any(_shares_memory(result, x.meta["val"]) for x in call.operands):
                slot = self._builder.read(outputs[at])  # it may be a view where the original is none
                if _autocast(call) is not None and isinstance(result, torch.Tensor):  # it was decomposed without
                    slot = self._builder.add(operator.methodcaller("astype", our_dtype(result.dtype)), slot)
                outputs[at] = Traced(slot)
        return outputs if is_several else outputs[0]

    def _lacking(self, what: str) -> Traced:
        outer = (
            f"{self._decomposing[0]} (through {what})" if self._decomposing and self._decomposing[0] != what else what
        )
        self.uncovered.setdefault(outer, {})[self._builder.settings.get("where", "an unknown line")] = None
        return Traced(0)


def _on_numbers(function: Callable[..., Any], args: Sequence[Any], nodes: list[Node], *tensors: Any) -> Any:
    return function(*(tensors[nodes.index(x)] if isinstance(x, Node) else x for x in args))


def _shares_memory(a: Any, b: Any) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and torch._C._is_alias_of(a, b)


def _is_write(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _is_literal(op: Any) -> bool:
    """Whether this is `torch.tensor([...])`, which makes a new tensor in each call, though it is traced as a view."""
    return "lift_fresh" in str(op)


def _is_same_tensor(node: Node) -> bool:
    """Whether a call gives its first operand back, as `contiguous` and `to` often do."""
    first: Any = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], Node) else None
    result = node.meta.get("val")
    if node.target is torch.ops.aten.dropout.default and not (node.args[1] and node.args[2]):  # it is traced as a copy
        return True
    if not _shares_memory(first, result) or "detach" in str(node.target) or _is_literal(node.target):
        return False
    if obstacle(first) or obstacle(result):
        return False
    return len({(x.shape, x.stride(), str(x.storage_offset()), x.dtype) for x in (first, result)}) == 1


def _autocast(call: Call) -> Any:
    """The dtype to which PyTorch has rounded the float32 operands of a call, if it has."""
    result = call.result[0] if isinstance(call.result, list | tuple) and call.result else call.result
    dtype = our_dtype(result.dtype) if isinstance(result, torch.Tensor) else None
    is_rounded = any(getattr(x.meta.get("val"), "dtype", None) == torch.float32 for x in call.operands)
    return dtype if dtype in dtypes.HALVES and is_rounded else None
