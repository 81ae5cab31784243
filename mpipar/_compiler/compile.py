"""The passes, in order."""

from collections.abc import Sequence

from mpipar._compiler.fuse import fuse
from mpipar._compiler.memory import plan_memory
from mpipar._compiler.program import Program
from mpipar._compiler.project import project
from mpipar._compiler.schedule import schedule
from mpipar._compiler.simplify import simplify
from mpipar._graph.value import Value


class Compilation:
    """A trace, simplified, fused and scheduled. Up to here nothing depends on the rank."""

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        donated: dict[int, int],
        ranks: int,
        fallible: Sequence[Value],
    ) -> None:
        self.world_size = ranks
        self._inputs, self._donated = list(inputs), donated
        self._nodes, self._results = simplify(outputs, fallible)
        replaces = {self._results[output]: self._inputs[index] for output, index in donated.items()}
        self.events = schedule(fuse(self._nodes, self._results), replaces)

    def program(self, rank: int) -> Program:
        """What `rank` does."""
        types = [value.type for value in self._inputs]
        program = Program(rank, self.world_size, self.events, types, self._donated)
        project(program, self._nodes, self._inputs, self._results)
        plan_memory(program)
        return program

    def fingerprint(self) -> int:
        """A hash of the graph, its constants and its order, for ranks to compare."""
        digests = {value: index for index, value in enumerate(self._inputs)}
        for node in self._nodes:
            assert node.op is not None
            digests[node] = hash((node.op.digest, *(digests.get(x, x.digest) for x in node.inputs)))
        order = (digests[step.last] for _, step in self.events)
        return hash((*order, *(digests[node] for node in self._results)))
