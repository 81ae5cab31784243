"""The table of rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """How one of PyTorch's operators, and its form that works in place, is computed.

    `function` gets the arguments that have no default by position. It gets the others by PyTorch's names, and a call
    that uses one which it does not take falls to PyTorch's decomposition. With a parameter `like`, it is told the Spec
    of the result, to whose dtype its result is cast in any case.
    """

    function: Callable[..., Any]
    applies: Callable[[dict[str, Any]], Any] = lambda arguments: True
    writes: Callable[[dict[str, Any]], Sequence[str]] = lambda arguments: ()
    """The arguments that `function` assigns to, though PyTorch's schema does not say so."""
    options: Sequence[str] = ()
    """Those that it takes as `**keywords`, since Python reserves their names."""
    is_check: bool = False
    """Whether it runs even if nothing uses its result."""


RULES: dict[str, Rule | None] = {}
"""By `name.overload` or, for all other overloads, by `name`."""


def rule(names: str, **options: Any) -> Callable[[Function], Function]:
    """Declare the rule of the operators in `names`, which spaces separate."""

    def declare(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, **options)))
        return function

    return declare


def rules(table: dict[str, Callable[..., Any]]) -> None:
    """Declare rules that are one expression each."""
    for names, function in table.items():
        rule(names)(function)


def without_rule(names: str) -> None:
    """Exempt overloads from the rule for their name."""
    RULES.update(dict.fromkeys(names.split()))
