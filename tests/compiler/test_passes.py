"""The compiler's passes on their own."""

import pytest
from graphs import compiled
from oracles import kinds

import mpipar as mp
from mpipar._ir.graph import Purpose
from mpipar._report.plan import Plan

pytestmark = pytest.mark.quick


def test_simplify_merges_folds_and_drops():
    def program(x):
        unused = mp.exp(x)
        return (mp.sin(x) + mp.sin(x.reshape(-1).reshape(x.shape) * 1)) * mp.sqrt(4.0), unused.shape

    assert [node.op.name for node in compiled(program, mp.zeros((2, 3))).graph.nodes] == ["sin", "add", "multiply"]


def test_the_scheduler_goes_by_purpose_and_not_by_prose():
    with mp.dry_run(2):
        mesh = mp.make_mesh(dp=2)
        layer, x = (
            mp.parallelize(mp.nn.Linear(8, 8, bias=False), mesh),
            mp.zeros((4, 8), mesh=mesh, placements=[mp.Shard(0)]),
        )
        mp.shard_parameters(layer, "dp")
        compilation = compiled(lambda x: mp.tanh(layer(x)).sum().backward(), x)
        starts = [step for action, step in compilation.events if action == "start"]
        assert [step.anchor.purpose for step in starts] == [Purpose.PARAMETER, Purpose.GRADIENT]
        assert kinds(Plan(compilation, 0).collectives) == ["all_gather", "reduce_scatter"]
