import numpy as np
import pytest
from oracles import all_placements, square_mesh

import mpipar as mp

pytestmark = pytest.mark.mpi


def draws(**layout):
    normal = mp.random.normal((5, 7), **layout)
    uniform, integers = mp.random.uniform((5, 7), -1, 3, **layout), mp.random.integers((5, 7), -2, 9, **layout)
    return normal, uniform, integers, mp.dropout(uniform, 0.4), mp.random.categorical(normal)


def test_draws_ignore_the_layout_and_the_compiler():
    mesh = square_mesh()
    mp.random.seed(5)
    expected = [x.numpy().tobytes() for x in draws()]
    for number, placements in enumerate(all_placements(mesh, 2, partial=False)):
        mp.random.seed(5)
        found = (mp.jit(draws) if number == 5 else draws)(mesh=mesh, placements=placements)
        assert [x.numpy().tobytes() for x in found] == expected
        assert found[0].placements == placements


def test_drawing_a_block_communicates_nothing():
    with mp.record_collectives() as log:
        mp.dropout(mp.random.normal((9, 4), mesh=square_mesh(), placements=[mp.Shard(1), mp.Shard(0)]), 0.5)
    assert not log


def test_distributions_have_their_moments():
    mp.random.seed(0)
    normal, uniform = mp.random.normal(40_000, 1, 2).numpy(), mp.random.uniform(40_000, dtype=mp.float16).numpy()
    assert [normal.mean(), normal.std(), (abs(normal - 1) > 4).mean()] == pytest.approx([1, 2, 0.0455], rel=0.07)
    assert uniform.min() >= 0 and uniform.max() < 1 and uniform.mean(dtype="f8") == pytest.approx(0.5, abs=0.01)
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.02
    assert set(mp.random.integers(500, 3).tolist()) == {0, 1, 2}
    chosen = mp.random.categorical(np.tile(np.float32([np.log(0.2), -np.inf, np.log(0.8)]), (10_000, 1))).numpy()
    assert np.bincount(chosen) / 10_000 == pytest.approx([0.2, 0, 0.8], rel=0.07)
    kept = mp.dropout(mp.ones(40_000), 0.25).numpy()
    assert [(kept == 0).mean(), kept.mean()] == pytest.approx([0.25, 1], abs=0.015)


def test_parameters_are_drawn_when_needed_but_in_the_order_of_their_making():
    mp.random.seed(2)
    first, second = mp.nn.Linear(5, 7), mp.nn.Linear(5, 7)
    expected = second.weight.numpy(), first.weight.numpy()
    mp.random.seed(2)
    first, second = mp.nn.Linear(5, 7), mp.nn.Linear(5, 7)
    with mp.record_collectives() as log:
        mp.parallelize(first, square_mesh(), {"weight": [mp.Shard(0), mp.Shard(1)]})
        np.testing.assert_array_equal(first.weight.local, expected[1][first.weight.local_slices])
    assert not log and np.array_equal(second.weight.numpy(), expected[0]) and not np.array_equal(*expected)
    mp.parallelize(mp.nn.Linear(2**20, 2**20), square_mesh(), {"weight": [mp.Shard(0), mp.Shard(1)]})  # 4 TiB, not made
