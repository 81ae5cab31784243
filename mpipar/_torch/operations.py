"""Finds the function on Tensors for a call of one of PyTorch's operators: a rule, or else PyTorch's decomposition."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ir.context import now
from mpipar._tensor.operands import as_tensor
from mpipar._torch.kinds import Spec, our_dtype, spec_of
from mpipar._torch.rules import RULES
from mpipar._torch.rules.table import Rule
from mpipar._torch.signature import At

_IRRELEVANT = {
    *("layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "requires_grad", "implicit"),
    *("cudnn_enable", "cudnn_enabled", "sparse", "sparse_grad", "stable", "sorted", "generator", "out"),
}
"""Options that do not change a result, or for which what mpipar does is always allowed."""
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


class Call:
    """One call of an operator, with all its arguments by name.

    Attributes:
        name: That of the operator, such as `add`, or for `add_` that of its form that makes a new tensor.
        arguments: With an `At` for each of the `operands`.
        operands: The nodes among the arguments.
        written: The argument that is overwritten with the result, if any.
    """

    def __init__(self, node: Node) -> None:
        assert isinstance(node.target, OpOverload)
        self.op, self.result, schema = node.target, node.meta.get("val"), node.target._schema
        given = dict(zip((x.name for x in schema.arguments), node.args)) | dict(node.kwargs)
        self.operands: list[Node] = []
        self.arguments = {x.name: self._placed(given.get(x.name, x.default_value)) for x in schema.arguments}
        self._defaults = {x.name: x.default_value for x in schema.arguments if x.has_default_value()}
        written = [given[x.name] for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        self.written = written[0] if written and torch.Tag.inplace_view not in self.op.tags else None
        self.name = schema.name.removeprefix("aten::")
        if written:
            self.name = self.name.replace("__i", "__") if self.name.startswith("__i") else self.name.removesuffix("_")

    def _placed(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [*map(self._placed, argument)]
        if not isinstance(argument, Node):
            return argument
        self.operands.append(argument)
        return At(len(self.operands) - 1)

    def rule(self) -> tuple[Rule, "Operation"] | None:
        """The rule for this call, if there is one that knows all the options that it uses."""
        rule = RULES.get(f"{self.name}.{self.op._overloadname}", RULES.get(self.name))
        if rule is None or not rule.applies(self.arguments):
            return None
        accepted, like = {*inspect.signature(rule.function).parameters, *rule.options}, _specs(self.result)
        required = [x for name, x in self.arguments.items() if name not in self._defaults and name != "out"]
        options = {name: self.arguments[name] for name in self._defaults}
        for name, x in options.items():
            is_result_dtype = name == "dtype" and "like" in accepted
            if not (name in accepted or name in _IRRELEVANT or is_result_dtype or x == self._defaults[name]):
                return None
        options = {name: x for name, x in options.items() if name in accepted}
        options |= {"like": like} if "like" in accepted else {}
        return rule, Operation(self.op, rule.function, required, options, like, self._operand_dtype())

    def _operand_dtype(self) -> Any:
        """The dtype to which PyTorch promotes all operands, where our own promotion would give other values."""
        traced = [x.meta.get("val") for x in self.operands]
        if not all(isinstance(x, torch.Tensor) for x in (self.result, *traced)):
            return None
        if self.name in _COMPARISONS and len(traced) == 2:  # a float64 scalar is rounded to float32, for instance
            return our_dtype(torch.result_type(*traced))
        is_double = torch.Tag.pointwise in self.op.tags and self.result.dtype == torch.float64  # the default dtype
        return dtypes.float64 if is_double and not any(x.is_floating_point() for x in traced) else None

    def decomposed(self) -> torch.fx.GraphModule | None:
        """The graph of simpler operators that PyTorch has for this call, from its operands to a list of its results."""
        op = getattr(getattr(torch.ops.aten, self.name, None), self.op._overloadname, None) if self.written else self.op
        if op is None or not all(isinstance(x.meta.get("val"), torch.Tensor) for x in self.operands):
            return None
        is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        function = op.decompose if is_composite else core_aten_decompositions().get(op, decomposition_table.get(op))
        if function is None:
            return None

        def run(*operands: torch.Tensor) -> list[Any]:
            given = {name: _filled(x, operands) for name, x in self.arguments.items()}
            keywords = {x.name: given.pop(x.name) for x in self.op._schema.arguments if x.kwarg_only}
            with torch._C.DisableTorchFunction():  # or the tracer would record the operator itself
                result = function(*given.values(), **keywords)
            return [*result] if isinstance(result, tuple | list) else [result]

        with FakeTensorMode(allow_non_fake_inputs=True):
            traced = [x.meta["val"] for x in self.operands]
            examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in traced]
        try:
            return make_fx(run, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(*examples)
        except Exception:  # it needs data, for instance; the operator is then reported as not covered
            return None


@dataclass
class Operation:
    """A rule with its arguments. It takes the operands, and gives new Tensors of the types that PyTorch traced."""

    op: Any
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    like: Any
    operand_dtype: Any

    def __call__(self, *operands: Any, **changes: Any) -> Any:
        """Apply the rule. `changes` replace fields of the result's Spec."""
        if self.operand_dtype is not None:
            operands = tuple(x.astype(self.operand_dtype) for x in operands)
        kwargs = {name: _filled(x, operands, our_dtype) if name != "like" else x for name, x in self.kwargs.items()}
        result = self.function(*_filled(self.args, operands, our_dtype), **kwargs)
        if isinstance(self.like, list):
            return [like and self._typed(x, like) for x, like in zip(result, self.like)]
        return self._typed(result, self.like._replace(**changes)) if self.like else result

    def _typed(self, result: Any, like: Spec) -> Any:
        x = as_tensor(result)
        if x.shape != like.shape:
            raise ShapeError(f"mpipar's {self.op} gave the shape {x.shape}, and PyTorch's {like.shape}; report this")
        x = x if like.dtype is None or x.dtype == like.dtype else x.astype(like.dtype)
        return +x if now.taping else x.detach()


def _specs(traced: Any) -> Any:
    if isinstance(traced, list | tuple):
        return [*map(_specs, traced)]
    return spec_of(traced) if isinstance(traced, torch.Tensor) else None


def _filled(argument: Any, operands: Sequence[Any], dtype: Callable[[torch.dtype], Any] = lambda x: x) -> Any:
    if type(argument) is list:
        return [_filled(x, operands, dtype) for x in argument]
    if isinstance(argument, torch.dtype):
        return dtype(argument)
    return operands[argument.position] if type(argument) is At else argument


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "pow", "and_", "or_"
ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{vars(operator)[name]: vars(operator)[name] for name in (*_ARITHMETIC, *_COMPARISONS)},
    torch.sym_float: lambda x: as_tensor(x).astype("float64"),
    torch.sym_not: operator.invert,
}
"""What a trace does with the numbers that `item` gives, which stay tensors here."""
