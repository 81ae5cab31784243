"""Calls that read a pending sum several times reduce it only once."""

import pytest
from oracles import kinds

import mpipar as mp


@pytest.mark.mpi
@pytest.mark.parametrize("function", [mp.gelu, mp.softmax, mp.log_softmax, lambda a: mp.sin(a * a)])
def test_an_eager_call_reduces_its_operand_once(function):
    with mp.record_collectives() as log:
        x = mp.ones((8, 4), mesh=mp.make_mesh(x=-1), placements=[mp.Shard(1)])
        function(x @ x.T)
    assert kinds(log) == ["all_reduce"] * (mp.world_size() > 1)


def test_gradients_under_autocast_are_reduced_once_and_together():
    with mp.dry_run(2), mp.autocast():
        model = mp.nn.Sequential(mp.nn.Linear(4, 4), mp.tanh, mp.nn.Linear(4, 4))
        loss_of = mp.microbatch(lambda x: model(x).sum(), 2, combine="sum", split="strided")
        x = mp.ones((8, 4), mesh=mp.make_mesh(dp=2), placements=[mp.Shard(0)])
        assert kinds(mp.jit(lambda x: loss_of(x).backward()).plan(x).collectives) == ["all_reduce"]
