"""The global and closure variables that a function names, and how its bytecode uses them."""

import dis
import functools
import types
from dataclasses import dataclass, field
from typing import Any

_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_DEREF"], "load"),
    **dict.fromkeys(["STORE_GLOBAL", "STORE_DEREF"], "store"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "constant"),
    **dict.fromkeys(["INPLACE_ADD", "BINARY_ADD"], "operate"),
    "BINARY_SUBSCR": "get",
    "STORE_SUBSCR": "set",
}


@dataclass
class Use:
    """What code does with a variable."""

    is_read: bool = False
    """Whether its value goes anywhere but back into it, as it does in `calls += 1`."""
    escapes: bool = False
    """Whether it is loaded other than to be subscripted with a constant, as it is in `state["w"]`."""
    keys: set[Any] = field(default_factory=set)
    """Those constants."""
    read_keys: set[Any] = field(default_factory=set)
    """The ones among them whose entry goes anywhere but back into itself."""

    def __or__(self, other: "Use") -> "Use":
        return Use(**{name: value | vars(other)[name] for name, value in vars(self).items()})


@functools.lru_cache(maxsize=1024)
def uses(code: types.CodeType) -> dict[tuple[str, bool], Use]:
    """How `code` and the functions inside it use each variable, by its name and whether it is a global."""
    found = {(name, False): Use() for name in code.co_freevars}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        variable = step.argval, step.opname.endswith("_GLOBAL")
        if variable[1] or (step.opname.endswith("DEREF") and variable in found):
            use = _use_of_load(steps[at : at + 8]) if step.opname.startswith("LOAD") else Use()
            found[variable] = found.get(variable, Use()) | use
    for inner in code.co_consts:
        for variable, use in uses(inner).items() if isinstance(inner, types.CodeType) else ():
            if variable[1] or variable in found:
                found[variable] = found.get(variable, Use()) | use
    return found


def _use_of_load(steps: list[dis.Instruction]) -> Use:
    """Judge a load by the instructions after it. What is not recognised counts as any use at all."""
    kinds, operands = " ".join(map(_kind, steps)), [step.argval for step in steps]
    if kinds.startswith("load constant operate store ") and operands[3] == operands[0]:
        return Use(escapes=True)
    if kinds.startswith(("load constant get", "load constant set")) and isinstance(operands[1], str | int):
        counts = kinds == "load constant get constant operate load constant set" and operands[5:7] == operands[:2]
        is_read = _kind(steps[2]) == "get" and not counts
        return Use(is_read=True, keys={operands[1]}, read_keys={operands[1]} if is_read else set())
    return Use(is_read=True, escapes=True)


def _kind(step: dis.Instruction) -> str:
    """What an instruction does, in terms that hold for every version of Python."""
    if step.opname == "BINARY_OP":
        return "get" if step.argrepr == "[]" else "operate"
    return _KINDS.get(step.opname, "other")
