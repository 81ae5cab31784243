"""A Module under `jit`, `recompute` or `microbatch` is still that Module, and other objects are none."""

import copy
import functools

import numpy as np
import pytest
from oracles import close, distinct, square_mesh

import mpipar as mp

pytestmark = pytest.mark.mpi
WRAPPERS = [mp.jit, mp.recompute, functools.partial(mp.microbatch, n=2, combine="concat")]


class Foreign:
    def __init__(self):
        self.weight = np.ones(2)


@pytest.mark.parametrize("wrap", [*WRAPPERS, lambda layer: mp.jit(mp.recompute(layer))])
def test_a_wrapped_module_is_still_that_module(wrap, tmp_path):
    inner = mp.nn.Sequential(mp.nn.Linear(3, 4), mp.nn.Dropout(1))
    model = mp.nn.Sequential(wrap(inner), mp.nn.Linear(4, 1))
    x = mp.shard_tensor(np.float32(distinct(6, 3)), square_mesh(), {"y": mp.Shard(0)})
    assert list(model.state_dict()) == ["0.0.weight", "0.0.bias", "1.weight", "1.bias"]
    mp.parallelize(model.eval(), square_mesh(), {"0.0.weight": {"y": mp.Shard(1)}})
    assert inner[0].weight.placements[1] == mp.Shard(1) and model[0].eval() is model[0]
    twin, expected = copy.deepcopy(model), model[1](inner[0](x)).numpy()
    path = f"{square_mesh().comm().bcast(tmp_path)}/model.safetensors"
    mp.save(path, {"model": wrap(model)})
    mp.assign(inner[0].weight, 0)
    close(twin(x), expected)
    mp.load(path, {"model": model})
    close(model(x), expected)


def test_a_wrapper_beside_its_module_changes_no_path():
    model, layer = mp.nn.Module(), mp.nn.Linear(1, 1, bias=False)
    model.fast, model.layer = mp.jit(layer), layer
    assert list(model.state_dict()) == ["layer.weight"]


@pytest.mark.parametrize("foreign", [Foreign(), {"w": 1}, mp.jit(mp.relu)])
def test_parallelize_refuses_what_is_no_module(foreign):
    for call in lambda: mp.parallelize(foreign, square_mesh()), lambda: mp.shard_parameters(foreign, "y"):
        with pytest.raises(mp.DTypeError, match="takes an mp.nn.Module"):
            call()


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_passes_on_length_iteration_and_deletion(wrap):
    layers = [mp.nn.Linear(1, 1), mp.nn.Dropout(0)]
    model = wrap(mp.nn.Sequential(*layers))
    assert len(model) == 2 and list(model) == layers and wrap(mp.relu)
    model.note = 1
    del model.note
    assert not hasattr(model, "note")
