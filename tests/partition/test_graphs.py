"""The one-process graph, and the partitioning pass over it."""

import numpy as np
import pytest
from graphs import trace
from oracles import close

import mpipar as mp
from mpipar._backends.selection import selected
from mpipar._compiler.compile import Compilation
from mpipar._ir.printer import graph_text
from mpipar._partition.recording import partitioned
from mpipar._partition.requests import partition
from mpipar._report.plan import Plan
from mpipar._sharding.network import Network
from mpipar._tensor.mesh import layout_from
from mpipar._tensor.tensor import read, wrap


@pytest.mark.mpi
@pytest.mark.slow
def test_a_traced_gpt_step_is_partitioned_again_under_other_layouts():
    mesh, calls = mp.make_mesh(tp=-1), []
    model = mp.parallelize(mp.models.GPT(11, 4, 12, 1, 3, 0.1), mesh)
    optimizer = mp.optim.AdamW(model.parameters(), 0.02)
    tokens = mp.tensor(np.arange(25).reshape(5, 5) * 7 % 11)
    loss_of = mp.microbatch(
        lambda rows: mp.cross_entropy(mp.recompute(model)(rows[:, :-1]), rows[:, 1:]), 2, combine="mean"
    )

    def step(rows):
        calls.append(1)
        (loss := loss_of(rows)).backward()
        mp.optim.clip_grad_norm(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    traced, found = trace(step, tokens), [(tokens,), {}, step]
    assert traced.matches(found)
    given = [wrap(value.snapshot()) for value in traced.inputs_for(found)]
    again = mp.jit(lambda *inputs: [*map(wrap, partition(traced.graph, [*map(read, inputs)]))])
    expected, received = again(*given), set()
    for dim in 0, 1:
        moved = [mp.reshard(x, mesh, [mp.Shard(dim)]) if x.ndim == 2 and x.dtype == mp.float32 else x for x in given]
        moved = [mp.nn.Parameter(x) if x.requires_grad else x for x in moved]
        with mp.record_collectives() as log:
            outputs = again(*moved)
        received.add(sum(entry.bytes_received for entry in log))
        assert bool(log) == (mp.world_size() > 1)
        close(outputs[-1], expected[-1].numpy())
        for output, same in zip(outputs, expected):
            np.testing.assert_allclose(output.numpy(), same.numpy(), atol=2e-3)
    assert len(calls) == 1 and len(received) == min(2, mp.world_size())
    close(expected[-1], step(tokens).numpy())


@pytest.mark.quick
def test_the_same_graph_gives_data_or_tensor_parallel_plans():
    with mp.dry_run(4):
        mesh = mp.make_mesh(x=4)
        up, down = (mp.nn.Parameter(mp.zeros(shape, mesh=mesh)) for shape in ((8, 32), (32, 8)))
        graph = trace(lambda x: mp.tanh(mp.tanh(x @ up) @ down).sum().backward(), mp.zeros((16, 8))).graph

        def collectives(*placements):
            types = [x.type.laid_out(layout_from(mesh, [p], 2)) for x, p in zip(graph.inputs, placements)]
            plan = Plan(Compilation(partitioned(graph, types), selected.backend, 4, Network(), {}), 0)
            return [(entry.kind, entry.why) for entry in plan.collectives]

        whole = mp.Replicate()
        assert collectives(whole, whole, whole) == []
        assert collectives(mp.Shard(0), whole, whole) == [("all_reduce", "gradient")]
        assert collectives(whole, mp.Shard(1), mp.Shard(0)) == [("all_reduce", "operand 0 of tanh")]


@pytest.mark.quick
def test_the_one_process_graph_does_not_depend_on_layouts():
    def program(x):
        values, places = mp.top_k(mp.attention(x, x, x)[:, 0], 1, axis=1)
        return mp.dropout(values).prod((0, 1)) + mp.sort(x, 2)[0, 0, 0] + places.sum() + mp.zeros_like(x).max()

    def text(*placements):
        with mp.dry_run(4):
            x = mp.zeros((4, 4, 8, 2), mesh=mp.make_mesh(a=2, b=2), placements=placements)
            return graph_text(trace(program, x).graph).splitlines()[1:]

    assert text(mp.Shard(0), mp.Shard(1)) == text(mp.Shard(2), mp.Shard(2)) == text(mp.Partial(), mp.Replicate())


@pytest.mark.parametrize("shapes", [((64, 8), (8, 8)), ((8, 8), (8, 64))])
@pytest.mark.quick
def test_requires_grad_changes_no_layout(shapes):
    with mp.dry_run(4):
        mesh, found = mp.make_mesh(x=4), set()
        for flags in (False, False), (True, False), (False, True), (True, True):
            x, w = (mp.zeros(shape, mesh=mesh, placements=[mp.Shard(dim)]) for dim, shape in enumerate(shapes))
            x.requires_grad, w.requires_grad = flags
            found.add(str((x @ w).placements))
            mp.grad(lambda x, w=w: found.add(str((x @ w).placements)) or x.sum())(x)
        assert len(found) == 1
