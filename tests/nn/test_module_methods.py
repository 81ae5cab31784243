import numpy as np
import pytest
from oracles import close, distinct, eagerly_and_compiled, kinds, square_mesh

import mpipar as mp
from mpipar import Shard, nn
from mpipar._ir.graph import initializer_of


class Net(nn.Module):
    def __init__(self):
        mp.random.seed(0)
        self.table = nn.Embedding(5, 4)
        self.blocks = [nn.Sequential(nn.Linear(4, 4), mp.relu, nn.Dropout(p)) for p in (0.0, 0.0, 0.5)]
        self.head, self.scale, self.count = self.table.weight, mp.ones(4), mp.arange(2)


def test_children_and_buffers():
    net = Net()
    net.again, net.table.offset, net.table.owner = net.blocks[0], mp.zeros(1), net
    assert [name for name, _ in net.named_children()] == ["table", "blocks.0", "blocks.1", "blocks.2"]
    assert net.children() == [net.table, *net.blocks]
    assert [name for name, _ in net.named_buffers()] == ["table.offset", "scale", "count"]
    assert net.buffers()[1] is net.scale and "(again): same as blocks.0" in repr(net)


def test_requires_grad_freezes_and_thaws_float_parameters():
    net = Net()
    net.codes = nn.Parameter(mp.arange(2), requires_grad=False)
    assert not any(p.requires_grad for p in net.requires_grad_(False).parameters())
    assert [p.requires_grad for p in net.requires_grad_().parameters()] == [True] * 7 + [False]


@eagerly_and_compiled
def test_the_new_names_may_be_a_programs_own_attributes(run):
    class Own(nn.Embedding):
        def __init__(self):
            super().__init__(3, 2)
            self.children, self.buffers = [nn.Linear(2, 1, bias=False)], {"shift": mp.ones(1)}
            self.astype = self.named_children = self.named_buffers = self.requires_grad_ = self.padding_idx = 1

        def forward(self, x):
            return self.children[0](super().forward(x)) + self.buffers["shift"] * self.astype

    parent = mp.parallelize(nn.Sequential(Own()), square_mesh()).astype(mp.float64).requires_grad_()
    own = parent[0]
    run(lambda x: parent(x).sum().backward())(np.array([1]))
    close(own.weight.grad[1], own.children[0].weight.numpy()[:, 0])
    assert parent.children() == [own] and len(parent.buffers()) == 1 and "(children.0): Linear" in repr(parent)


@pytest.mark.mpi
def test_astype_rounds_the_same_first_values_and_keeps_layouts_ties_and_laziness():
    expected, net = {key: x.numpy() for key, x in Net().state_dict().items()}, Net()
    mp.parallelize(net, square_mesh(), {"blocks.*.0.weight": {"y": Shard(1)}})
    layer = net.blocks[0][0]
    step = mp.jit(lambda: layer(mp.ones((2, 4), layer.weight.dtype)).sum().backward())
    step()
    assert net.astype(mp.bfloat16) is net and net.head is net.table.weight and initializer_of(net.head._value)
    mp.parallelize(net.table, square_mesh(), {"weight": {"y": Shard(0)}})
    for key, x in net.state_dict().items():
        wanted = expected[key] if key == "count" else expected[key].astype(mp.bfloat16)
        assert x.dtype == wanted.dtype and x.numpy().tobytes() == wanted.tobytes()
    step()
    assert layer.weight.grad.dtype == mp.bfloat16 and layer.weight.placements[1] == Shard(1)
    close(layer.weight.grad, np.full((4, 4), 4))
    with pytest.raises(mp.DTypeError, match="float dtype"):
        net.astype(mp.int32)


def test_the_text_is_the_tree_with_layouts_and_folded_runs():
    with mp.dry_run(4):
        net, mesh = Net(), mp.make_mesh(pp=2, tp=2)
        first, second = mesh.select(pp=0), mesh.select(pp=1)
        mp.parallelize(net, first, {"blocks.**.weight": {"tp": Shard(1)}})
        mp.parallelize(net.blocks[2].requires_grad_(False), second)
        first, second = (x._value.type.layout.grid for x in (net.scale, net.blocks[2][0].bias))
        with mp.forbid_collectives():
            text = str(net)
        assert text.splitlines() == [
            "Net(",
            f"  (table): Embedding(weight: f32[5, 4]) on {first}",
            "  (blocks.0-1): 2 x Sequential(",
            "    (0): Linear(weight: f32[4, 4@tp], bias: f32[4])",
            "    (1): relu",
            "    (2): Dropout(p=0.0)",
            f"  ) on {first}",
            "  (blocks.2): Sequential(",
            "    (0): Linear(weight: f32[4, 4] frozen, bias: f32[4] frozen)",
            "    (1): relu",
            "    (2): Dropout(p=0.5)",
            f"  ) on {second}",
            "  (head): same as table.weight",
            f"  (scale): f32[4] buffer on {first}",
            f"  (count): i64[2] buffer on {first}",
            ") with 80 parameters, 60 trainable",
        ]
    net = Net()
    assert repr(net.table) == "Embedding(weight: f32[5, 4]) with 20 parameters" and initializer_of(net.head._value)


@pytest.mark.mpi
@eagerly_and_compiled
def test_the_padding_row_starts_at_zero_and_gets_no_gradient(run):
    mp.random.seed(0)
    expected = nn.Embedding(5, 3).weight.numpy() * (np.arange(5) != 3)[:, None]
    mp.random.seed(0)
    mesh, indices, cotangent = square_mesh(), np.array([[3, 0, 4], [0, 3, 1]]), distinct(2, 3, 3, dtype=np.float32)
    table = mp.parallelize(nn.Embedding(5, 3, padding_idx=-2), mesh, {"weight": {"y": Shard(0)}})
    close(table.weight, expected)
    mp.assign(table.weight, expected + 1)
    with mp.record_collectives() as log:
        rows = run(table)(mp.shard_tensor(indices, mesh, {"x": Shard(0)}))
    assert kinds(log) == ["all_reduce"] * (mp.world_size() > 1)
    close(rows, expected[indices] + 1)
    rows.backward(cotangent)
    gradient = np.zeros((5, 3))
    np.add.at(gradient, indices[indices != 3], cotangent[indices != 3])
    close(table.weight.grad, gradient)
    with pytest.raises(mp.ArgumentError, match="one of the 5 rows, not 5"):
        nn.Embedding(5, 3, 5)
