"""Decides which float arguments of a jitted function get stand-ins, and has the ranks agree on that."""

import gc
from collections.abc import Callable, Container

from mpipar._runtime.consensus import from_all_ranks
from mpipar._tensor.varying import Formulas
from mpipar._transforms.compiled import Compiled


class FloatArguments:
    """A float is a constant until it changes. From then on it has a stand-in, unless some rank has needed its value.

    Ranks must make the same choices, or their plans would differ. So they tell each other theirs with each new plan.
    """

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._changed, self._constant = set[str](), set[str]()
        self.varying = frozenset[str]()
        """The names that had stand-ins in the latest new plan. When that changes, earlier traces are out of date."""

    def traced(self, trace: Callable[[Formulas], Compiled], agreed: Container[int]) -> Compiled:
        """A trace that is to run. `agreed` has the fingerprints of the plans that the ranks have compared."""
        compiled, formulas = self._attempt(trace)
        if not self._first or (fingerprint := compiled.compilation.fingerprint()) in agreed:
            self._constant |= set() if formulas.inputs else formulas.looked_at
            return compiled
        own = self._changed, self._constant | formulas.looked_at, fingerprint
        changed, constant, fingerprints = zip(*from_all_ranks(own, f"the plan of {compiled.name}"))
        may_differ_in_floats = any(names != constant[0] for names in constant) or any(x != changed[0] for x in changed)
        self._changed, self._constant = set().union(*changed), set().union(*constant)
        self.varying = frozenset(self._changed - self._constant)
        formulas.looked_at |= self._constant.intersection(formulas.arguments)
        return self.traced(trace, agreed) if may_differ_in_floats and len({*fingerprints}) > 1 else compiled

    def _attempt(self, trace: Callable[[Formulas], Compiled]) -> tuple[Compiled, Formulas]:
        """A trace with stand-ins or, if they will not do, a plain one; and what was looked at."""
        formulas, compiled = Formulas(self._varies), None
        try:
            compiled = trace(formulas)
        except Exception:  # if a stand-in is not the cause, the plain trace raises it again
            if not formulas.arguments:
                raise
        finally:
            formulas.is_open = False
        if compiled is not None and compiled.asks_for_types:  # `type(x)` would see through a stand-in
            self._constant.update(self._first)
        if compiled is None or (compiled.asks_for_types and formulas.arguments):
            compiled, formulas.looked_at = trace(Formulas()), set(formulas.arguments)
        elif formulas.kept_names():
            gc.collect()  # a trace has reference cycles
            formulas.looked_at |= formulas.kept_names()
        return compiled, formulas

    def _varies(self, name: str, number: float) -> bool:
        if self._first.setdefault(name, repr(number)) != repr(number):
            self._changed.add(name)
        return name in self._changed and name not in self._constant
