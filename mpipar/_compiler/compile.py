"""The passes, in order."""

from collections.abc import Sequence

from mpipar._compiler.fuse import fuse
from mpipar._compiler.hoist import hoist
from mpipar._compiler.memory import plan_memory
from mpipar._compiler.packing import share_packings
from mpipar._compiler.program import Commit, Program
from mpipar._compiler.project import project
from mpipar._compiler.schedule import Event, schedule
from mpipar._compiler.simplify import base, simplify
from mpipar._compiler.steps import Step
from mpipar._compiler.target import Target
from mpipar._ir import verify
from mpipar._ir.graph import Graph
from mpipar._ir.primitive import Op
from mpipar._sharding.network import Network


class Compilation:
    """A partitioned graph, simplified, fused and scheduled. Up to here nothing depends on the rank.

    Args:
        graph: The partitioned graph.
        target: The back end.
        world_size: The number of ranks.
        network: Where they are.
        donated: By output, the input whose memory it is written to.
        runner: The loop or branch of another plan whose body it is, which provides the memory of all its outputs.
    """

    events: list[Event]

    def __init__(
        self,
        graph: Graph,
        target: Target,
        world_size: int,
        network: Network,
        donated: dict[int, int],
        runner: Op | None = None,
    ) -> None:
        self.target, self.world_size, self._donated, self._runner = target, world_size, donated, runner
        self.network = network
        self.graph = verify.after("simplifying", simplify(graph, target))
        steps = fuse(self.graph, target)
        self._bodies: dict[Step, list[Compilation]] = {}
        for step in steps:
            bodies = self._bodies[step] = [
                Compilation(x, target, world_size, network, {}, step.op) for x in step.op.bodies
            ]
            listed = ([x for action, x in body.events if action != "wait"] for body in bodies)
            step.body = max(listed, key=lambda some: sum(x.seconds for x in some), default=[])
        replaces = {self.graph.outputs[out]: graph.inputs[index] for out, index in donated.items()}
        self.events = schedule(steps, replaces)
        if verify.is_on:
            verify_order(self.graph, self.events)

    def program(self, rank: int) -> Program:
        """What `rank` does."""
        types = [value.type for value in self.graph.inputs]
        program = Program(rank, self.world_size, self.network, self.events, types, self._donated)
        project(program, self.graph, lambda step: [body.program(rank) for body in self._bodies[step]])
        params = self._runner.params if self._runner else {}
        if self._runner:
            program.commit = Commit()  # it writes no state, and the plan that runs it holds the vote
        if "carries" in params:
            hoist(program, params["carries"] + params.get("sequences", 0))
        share_packings(program)
        plan_memory(program, self._runner is not None, params.get("carries", 0))
        return program

    def peak_bytes(self, program: Program) -> int:
        """The memory of one of its programs, and the scratch of the kernel that needs most."""
        scratch = (self.target.scratch_bytes(call, program.rank) for call in program.all_calls())
        return program.held_bytes + max(scratch, default=0)

    def fingerprint(self) -> int:
        """A hash of the graph, its constants and its order, for ranks to compare."""
        order = (self.graph.digests[step.nodes[-1].results[0]] for _, step in self.events)
        return hash((*order, self.graph.digest))


def verify_order(graph: Graph, events: Sequence[Event]) -> None:
    """Check that each step comes after those whose results it reads, and that each collective is awaited."""
    ready, started = set(graph.inputs), set[Step]()
    for action, step in events:
        if action == "wait":
            started.remove(step)
        else:
            assert all(x in ready or x.data is not None for x in map(base, step.inputs)), f"{step.name} is too early"
        if action == "start":
            started.add(step)
        else:
            ready.update(step.outputs)
    assert not started and ready.issuperset(graph.outputs), "the schedule leaves work undone"
