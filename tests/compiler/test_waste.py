"""Plans reduce a pending sum once, and move split parameters in buckets."""

import numpy as np
import pytest
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar import Shard

USES = {
    "a multiple first": lambda m, a, y: (m.tanh(2 * a), m.sin(a)),
    "two multiples": lambda m, a, y: (m.tanh(2 * a), m.sin(3 * a)),
    "a transpose first": lambda m, a, y: (m.tanh(a.T), m.sin(a)),
    "a reshape first": lambda m, a, y: (m.tanh(a.reshape(-1)), m.sin(a)),
    "a slice first": lambda m, a, y: (m.tanh(a[1:]), m.sin(a)),
    "scattered first": lambda m, a, y: (a + y, m.sin(a)),
}


def product_and_rows():
    mesh, left, right, y = mp.make_mesh(x=-1), distinct(61, 5) / 4, distinct(5, 47, seed=1), distinct(61, 47, seed=2)
    return (left, right, y), [mp.shard_tensor(x, mesh, [Shard(dim)]) for x, dim in ((left, 1), (right, 0), (y, 0))]


def received(function, operands):
    return [entry.bytes_received for entry in mp.jit(function).plan(*operands).collectives]


@pytest.mark.mpi
@pytest.mark.parametrize("name", USES)
def test_a_pending_sum_is_reduced_once_for_all_that_is_linear_in_it(name):
    def program(left, right, y):
        return USES[name](mp, left @ right, y)

    (left, right, y), operands = product_and_rows()
    for found, expected in zip(mp.jit(program)(*operands), USES[name](np, left @ right, y), strict=True):
        close(found, expected)
    assert received(program, operands) == received(lambda left, right, y: mp.sin(left @ right), operands)


def test_small_parts_of_a_pending_sum_are_reduced_by_themselves():
    with mp.dry_run(2):
        operands = product_and_rows()[1][:2]
        assert received(lambda x, y: (mp.sin((x @ y)[:2]), mp.sin((x @ y).sum(0))), operands) == [8 * 2 * 47, 8 * 47]


def gpt_plan(zero, **sizes):
    with mp.dry_run(8):
        mesh = mp.make_mesh(dp=8)
        model = mp.models.GPT(mesh=mesh, **sizes)
        if zero == 3:
            mp.shard_parameters(model, "dp")
        optimizer = mp.optim.AdamW(model.parameters(), shard_over="dp" if zero else None)

        def step(rows):
            mp.cross_entropy(model(rows[:, :-1]), rows[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()

        return mp.jit(step).plan(mp.zeros((8, 17), mp.int64, mesh=mesh, placements=[Shard(0)]))


def test_split_parameters_travel_in_buckets_and_still_save_memory():
    plain, split = (gpt_plan(zero, width=768, layers=8) for zero in (0, 3))
    assert len(split.collectives) < 1.3 * len(plain.collectives)
    assert split.peak_bytes < 0.25 * plain.peak_bytes


def test_autocast_adds_no_reductions_of_split_parameters():
    plain = kinds(gpt_plan(3).collectives)
    with mp.autocast():
        assert kinds(gpt_plan(3).collectives).count("reduce_scatter") <= plain.count("reduce_scatter") + 1


def test_a_tied_table_is_gathered_once_for_each_use():
    table = 4 * 128 << 15
    gathers = [x for x in gpt_plan(3, vocab_size=1 << 15, layers=1).collectives if x.bytes_received > table / 2]
    assert kinds(gathers).count("all_gather") == 2


@pytest.mark.mpi
def test_a_gather_does_not_share_a_bucket_with_one_that_it_depends_on():
    """The second update's parameters come from the first's gradients."""
    mesh, found = mp.make_mesh(dp=-1), []
    for is_split in False, True:
        mp.random.seed(0)
        model = mp.nn.Sequential(*(f for _ in range(3) for f in (mp.nn.Linear(7, 7, dtype="f8"), mp.tanh)))
        x = mp.tensor(distinct(5, 7))
        if is_split:
            mp.shard_parameters(mp.parallelize(model, mesh), "dp")
            x = mp.reshard(x, mesh, [Shard(0)])
        optimizer = mp.optim.SGD(model.parameters(), 0.1)

        def two_updates(x, model=model, optimizer=optimizer):
            for _ in range(2):
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

        (mp.jit(two_updates) if is_split else two_updates)(x)
        found.append(np.concatenate([p.numpy().ravel() for p in model.parameters()]))
    close(*found)
