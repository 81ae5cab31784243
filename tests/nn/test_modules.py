import copy
import pickle

import numpy as np
import pytest
from oracles import close, distinct, kinds, square_mesh

import mpipar as mp
from mpipar import Replicate, Shard, nn

pytestmark = [pytest.mark.mpi, pytest.mark.quick]


class Net(nn.Module):
    def __init__(self):
        self.blocks = [{"up": nn.Linear(4, 6), "down": nn.Linear(6, 4, bias=False)} for _ in range(2)]
        self.tied = self.blocks[0]["up"].weight
        self.offset = mp.ones(4)

    def forward(self, x):
        for block in self.blocks:
            x = x + block["down"](mp.relu(block["up"](x)))
        return x + self.offset


def test_parameters_are_found_in_lists_and_dicts_and_tied_ones_come_once():
    net = Net()
    names = [f"blocks.{i}.{name}" for i in range(2) for name in ("up.weight", "up.bias", "down.weight")]
    assert [name for name, _ in net.named_parameters()] == names
    assert list(net.state_dict()) == [*names, "offset"]
    assert not net.eval().blocks[1]["up"].training


def test_tensor_parallel_layers_give_numpys_result_with_one_all_reduce_each():
    mesh, net, x = square_mesh(), Net(), distinct(5, 4, dtype=np.float32)
    arrays, expected = {name: tensor.numpy() for name, tensor in net.state_dict().items()}, x
    for i in range(2):
        hidden = np.maximum(expected @ arrays[f"blocks.{i}.up.weight"] + arrays[f"blocks.{i}.up.bias"], 0)
        expected = expected + hidden @ arrays[f"blocks.{i}.down.weight"]
    mp.parallelize(net, mesh, {"blocks.*.up.weight": {"y": Shard(1)}, "blocks.*.down.weight": {"y": Shard(0)}})
    with mp.record_collectives() as log:
        result = net(mp.shard_tensor(x, mesh, {"x": Shard(0)}))
    close(result, expected + 1)
    assert kinds(log) == ["all_reduce"] * 2 * (mp.world_size() > 1)
    assert net.tied.placements == [Replicate(), Shard(1)] and net.offset.mesh == mesh


@pytest.mark.parametrize(
    "plan, words",
    [
        ({"blocks.*.weight": {"y": Shard(0)}}, "matches no parameter.*blocks.*weight"),
        ({"blocks.*.up.weight": {"y": Shard(1)}, "tied": {"y": Shard(0)}}, "place tied differently"),
        ({"tied": {"y": Shard(0)}, "blocks.*.up.*": {"y": Shard(1)}}, "differently"),
        ({"blocks.*.up.bias": {"y": Shard(1)}}, "blocks.0.up.bias: Shard"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(plan, words):
    net = Net()
    with pytest.raises(mp.ShardingError, match=words):
        mp.parallelize(net, square_mesh(), plan)
    assert all(p.placements == [Replicate()] for p in net.parameters())


def test_load_state_dict_keeps_layouts_and_refuses_what_does_not_fit():
    source, target = Net(), mp.parallelize(Net(), square_mesh(), {"tied": {"y": Shard(1)}})
    with pytest.raises(mp.Error, match="missing.*offset"):
        target.load_state_dict(dict(source.named_parameters()))
    target.load_state_dict(source.state_dict())
    close(target.tied, source.tied.numpy())
    assert target.tied.placements == [Replicate(), Shard(1)] and target.tied.requires_grad


def test_a_deep_copy_trains_apart_from_its_original():
    def step_of(net):
        optimizer = mp.optim.SGD(net.parameters(), 0.1)
        return mp.jit(lambda: (net(mp.ones((2, 4))).sum().backward(), optimizer.step(), optimizer.zero_grad()))

    net = mp.parallelize(nn.MicroBatchInterleaved(Net()), square_mesh(), {"module.tied": {"y": Shard(1)}})
    (step := step_of(net))()
    twin, before = copy.deepcopy(net), net.module.tied.numpy()
    step()
    close(twin.module.tied, before)
    step_of(twin)()
    close(twin.module.tied, net.module.tied.numpy())
    assert twin.module.tied is twin.module.blocks[0]["up"].weight and twin.module.tied.mesh == square_mesh()
    with pytest.raises(mp.Error, match="mp.save"):
        pickle.dumps(net)


@pytest.mark.parametrize(
    "pattern, expected",
    [
        ("**.down.weight", ["blocks.0.down.weight", "blocks.1.down.weight"]),
        ("**.offset", ["offset"]),
        ("blocks.1.**", ["blocks.1.up.weight", "blocks.1.up.bias", "blocks.1.down.weight"]),
        ("**.0.**.up.**.b*", ["blocks.0.up.bias"]),
    ],
)
def test_two_stars_stand_for_any_number_of_components(pattern, expected):
    net = mp.parallelize(Net(), square_mesh(), {pattern: {"y": Shard(0)}})
    assert [path for path, x in net.state_dict().items() if Shard(0) in x.placements] == expected
