"""Decides which float arguments of a jitted function get stand-ins, and has the ranks agree on that."""

import gc
from collections.abc import Callable, Container

from mpipar._runtime.consensus import from_all_ranks
from mpipar._tensor.varying import Formulas
from mpipar._transforms.compiled import Compiled


class FloatArguments:
    """A float is a constant until it changes. From then on it has a stand-in, unless some rank has needed its value."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._changed, self._constant = set[str](), set[str]()

    def traced(self, trace: Callable[[Formulas], Compiled], agreed: Container[int]) -> Compiled:
        """A trace that is to run. `agreed` has the fingerprints of the plans that the ranks have compared."""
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
        if compiled is not None and not formulas.arguments:
            return compiled
        if compiled is None or compiled.asks_for_types:
            compiled, formulas.looked_at = trace(Formulas()), set(formulas.arguments)
        elif formulas.kept_names():
            gc.collect()  # a trace has reference cycles
            formulas.looked_at |= formulas.kept_names()
        if (fingerprint := compiled.compilation.fingerprint()) in agreed:
            self._constant |= set() if formulas.inputs else formulas.looked_at
            return compiled
        # Only rank 0 may have printed a value, and ranks that differ on what is a constant get different plans.
        names, fingerprints = zip(*from_all_ranks((formulas.looked_at, fingerprint), "the float arguments of a plan"))
        self._constant.update(*names)
        formulas.looked_at |= self._constant.intersection(formulas.arguments)
        return trace(Formulas()) if any(names) and len({*fingerprints}) > 1 else compiled

    def _varies(self, name: str, number: float) -> bool:
        if self._first.setdefault(name, repr(number)) != repr(number):
            self._changed.add(name)
        return name in self._changed and name not in self._constant
