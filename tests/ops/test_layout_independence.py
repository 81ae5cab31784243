"""Operators, layers, optimizers and models leave layouts to the partitioner."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from graphs import trace
from oracles import close, distinct

import mpipar as mp
from mpipar._partition.recording import partitioned
from mpipar._partition.requests import partition
from mpipar._tensor.mesh import layout_from
from mpipar._tensor.tensor import read, wrap

PACKAGE = Path(mp.__file__).parent
LOOK = re.compile(r".*\b(type\.layout|placements|mesh|local|local_shape|local_slices)")


def test_no_operator_reads_the_layout_of_a_tensor():
    found = {
        (path.relative_to(PACKAGE).as_posix(), function.name)
        for files in ("_ops/*.py", "nn/*.py", "optim/*.py", "models/*.py", "_transforms/stages.py")
        for path in PACKAGE.glob(files)
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and LOOK.fullmatch(ast.unparse(node))
    }
    pins = {("_ops/draws.py", "stretched"), ("_ops/draws.py", "between")}  # the type that `mesh=` asked for
    pins |= {
        ("nn/_initial.py", "normal"),
        ("nn/_initial.py", "make"),
        ("nn/_initial.py", "_drawn"),
    }  # and that of a first value
    pins |= {("nn/_printing.py", "tree_text"), ("nn/_lora.py", "follow_weight")}  # these compute nothing
    pins |= {
        ("optim/_curvature.py", name) for name in ("_get", "_block", "_counts", "measure")
    }  # L-BFGS is never traced
    # A stage looks to save a request, as the next test shows, and to send back what it wrote.
    assert found == pins | {("_transforms/stages.py", name) for name in ("lent_to", "lend", "_lent")}


@pytest.mark.mpi
def test_a_stage_traced_on_an_input_that_it_holds_takes_one_from_elsewhere():
    mesh, array = mp.make_mesh(pp=-1), distinct(5, 3, dtype=np.float32)
    layer = mp.parallelize(mp.nn.Linear(3, 2), mesh.select(pp=0))
    x = mp.shard_tensor(array, mesh.select(pp=0), [mp.Replicate()])
    with mp.no_grad():
        traced, found = trace(layer, x), [(x,), {}, layer]
        assert traced.matches(found)
        given = [wrap(value.snapshot()) for value in traced.inputs_for(found)]
        moved = [mp.reshard(y, mesh, [mp.Shard(0)]) if y.shape == x.shape else y for y in given]
        (result,) = map(wrap, partition(traced.graph, [*map(read, moved)]))
    close(result, array @ layer.weight.numpy() + layer.bias.numpy())
    assert result.mesh == mesh.select(pp=0)


def test_state_that_a_traced_step_moved_follows_its_parameter_to_another_layout():
    with mp.dry_run(2):
        mesh, layer = mp.make_mesh(x=2), mp.nn.Linear(4, 6, bias=False)
        optimizer = mp.optim.SGD(layer.parameters(), momentum=0.9)

        def step():
            layer.weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        mp.parallelize(layer, mesh, {"weight": [mp.Shard(0)]})
        graph, columns = trace(step).graph, layout_from(mesh, [mp.Shard(1)], 2)
        types = [x.type.laid_out(columns) if x.shape == (4, 6) else x.type for x in graph.inputs]
        assert not [node.origin.why for node in partitioned(graph, types).nodes if node.op.communicates]
