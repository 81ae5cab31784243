"""What a graph can hold, and the verifier."""

import numpy as np
import pytest
from graphs import compiled, trace
from oracles import distinct

import mpipar as mp
from mpipar._ir import verify
from mpipar._ir.graph import Graph
from mpipar._ir.printer import graph_text
from mpipar._tensor.tensor import read

pytestmark = pytest.mark.quick


def test_dtypes_stay_in_the_graph_until_a_back_end_widens_them():
    x = mp.zeros((4, 4), mp.bfloat16)
    traced = trace(mp.softmax, x)
    assert "f32" not in graph_text(traced.graph) and "f32" in graph_text(traced.compilation.graph)


def test_a_node_has_several_results_and_may_hold_a_graph():
    x = mp.tensor(distinct(2, 2, 3, 4, dtype=np.float32))
    nodes = compiled(mp.grad(lambda x: mp.attention(x, 2 * x, 3 * x).sum()), x).graph.nodes
    assert [len(node.results) for node in nodes if node.op.name == "attend_gradients"] == [3]
    text = graph_text(compiled(lambda x: mp.scan(lambda c, x: (mp.sin(c), x), x, x), x).graph)
    assert "= scan(" in text and "\n    %2: f32[2, 2, 3, 4] = sin(%0)" in text


def test_the_verifier_finds_each_kind_of_damage():
    def problems(damage):
        graph = compiled(lambda x: mp.sin(x) @ x, mp.zeros((2, 2))).graph
        assert not list(verify.problems(graph))
        return " ".join(verify.problems(damage(graph) or graph))

    assert "before it is made" in problems(lambda graph: graph.nodes.reverse())
    assert "exists already" in problems(lambda graph: graph.nodes.append(graph.nodes[0]))
    assert "never made" in problems(lambda graph: Graph(graph.inputs, graph.nodes[:1], graph.outputs))
    assert "types of its Op" in problems(lambda graph: setattr(graph.outputs[0], "type", read(mp.zeros(1)).type))
    assert "blocks" in problems(lambda graph: setattr(graph.inputs[0], "type", read(mp.zeros(1)).type))
