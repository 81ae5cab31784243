"""Collectives in stages, played out for worlds and clusters larger than a test can start."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playback import play

import mpipar as mp
from mpipar._partition.route import route
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import TensorType, make_layout
from mpipar._sharding.network import Network

WAYS = {"messages": math.inf, "mpi": 1, "mixed": 3}


def addends_and_blocks(type, seed=0):
    """Different addends for each place along the pending axes, and each rank's block of its own."""
    grid, pending = type.layout.grid, type.layout.pending
    addends = np.random.default_rng(seed).standard_normal((grid.count(pending), *type.shape)).astype(type.dtype)
    shares = dict(zip(grid.ranks, grid.index_along(pending)))
    return addends, [np.array(addends[shares[rank]][type.box(rank).slices]) for rank in range(grid.size)]


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=3).filter(lambda s: 3 < math.prod(s) <= 24)))
    size = math.prod(shape)
    grid = Grid(tuple(draw(st.permutations(range(size)))), shape, tuple("xyz"[: len(shape)]))

    def layout(uses):
        chosen = {axis: draw(st.sampled_from(uses)) for axis in draw(st.permutations(range(len(shape))))}
        first, second, _, pending = (tuple(axis for axis, use in chosen.items() if use == kind) for kind in range(4))
        return make_layout(grid, (first, second), pending)

    hosts = np.array(draw(st.lists(st.integers(0, 3), min_size=size, max_size=size)))
    network = Network(
        draw(st.sampled_from([hosts, np.arange(size) // 2, None])), draw(st.sampled_from([*WAYS.values()]))
    )
    return layout([0, 1, 2, 3, 3]), layout([0, 1, 2, 2]), network


@pytest.mark.quick
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(cases(), st.lists(st.tuples(*[st.sampled_from([1, 2, 7, 70])] * 2), min_size=1, max_size=3))
def test_any_bucket_on_any_hosts_gives_each_rank_its_block_and_replicas_the_same_bits(case, shapes):
    old, new, network = case
    types = [TensorType(shape, np.dtype(np.float32), old) for shape in shapes]
    addends, blocks = zip(*(addends_and_blocks(type, seed) for seed, type in enumerate(types)))
    routes, blocks = [route(type, new) for type in types], list(blocks)
    for step in range(max(map(len, routes))):
        moving = [at for at, legs in enumerate(routes) if step < len(legs)]
        targets, _ = play(tuple(routes[at][step] for at in moving), [*zip(*(blocks[at] for at in moving))], network)
        for at, moved in zip(moving, zip(*targets)):
            blocks[at] = moved
    for type, parts, found in zip(types, addends, blocks):
        boxes, first = [*map(type.laid_out(new).box, range(len(found)))], {}
        for box, block in zip(boxes, found):
            np.testing.assert_allclose(block, parts.sum(0, np.float64)[box.slices], atol=1e-5)
            assert block.tobytes() == first.setdefault(box, block).tobytes()


def line_of(ranks, shape, dims, pending=(), dtype=np.float32, reduction="sum"):
    layout = make_layout(Grid(tuple(range(ranks)), (ranks,), ("x",)), dims, pending, reduction)
    return TensorType(shape, np.dtype(dtype), layout)


def played(source, target, hosts, way, blocks=None):
    blocks = blocks or addends_and_blocks(source)[1]
    targets, crossed = play(route(source, target.layout), [[x] for x in blocks], Network(hosts, WAYS[way]))
    return [x for (x,) in targets], crossed


CLUSTERS = {
    "even": np.arange(120) // 24,
    "by turns": np.arange(60) % 5,
    "uneven": np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [1, 7, 20, 32])),
}


@pytest.mark.parametrize("way", ["messages", "mpi"])
@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.slow
def test_each_element_crosses_to_a_host_once(cluster, way):
    hosts = CLUSTERS[cluster]
    ranks, others = len(hosts), len(set(hosts)) - 1
    cut, whole, pending = (line_of(ranks, (8 * ranks + 5,), *x) for x in [[((0,),)], [((),)], [((),), (0,)]])
    addends, _ = addends_and_blocks(pending)
    for source, target, crossings in (cut, whole, 1), (pending, cut, 1), (pending, whole, 2):
        blocks, crossed = played(source, target, hosts, way)
        assert crossed == crossings * others * 4 * whole.size
        total = addends.sum(0, np.float64) if source is pending else addends[0]
        for rank, block in enumerate(blocks):
            np.testing.assert_allclose(block, total[target.box(rank).slices], atol=2e-5)


def test_a_scalar_is_summed_over_hundreds_of_ranks_by_one_rank_of_each_host():
    hosts = np.arange(300) // 64
    blocks = [np.array(rank, np.float32) for rank in range(300)]
    totals, crossed = played(line_of(300, (), (), (0,)), line_of(300, (), ()), hosts, "mixed", blocks)
    assert set(map(float, totals)) == {299 * 150} and crossed == 4 * 5 * 4


@pytest.mark.parametrize("size", [3, 4000])
@pytest.mark.parametrize("dtype", [mp.float16, mp.bfloat16], ids=str)
def test_half_precision_is_rounded_once_however_many_stages_sum_it(dtype, size):
    """Each host's own sum is beyond the dtype's digits, and for float16 beyond its range."""
    values = [40960, 40960, 1, -40960, -40960, 2]
    blocks = [np.full(size, value, dtype) for value in values]
    pending, whole = (line_of(6, (size,), ((),), axes, dtype) for axes in ((0,), ()))
    totals, _ = played(pending, whole, np.arange(6) // 3, "mpi", blocks)
    assert (np.array(totals) == 3).all()


@pytest.mark.parametrize("size", [3, 4000])
def test_a_maximum_keeps_nan_through_all_stages(size):
    blocks = [np.full(size, rank, np.float32) for rank in range(7)]
    blocks[4][1] = np.nan
    pending = line_of(7, (size,), ((),), (0,), reduction="max")
    for total in played(pending, line_of(7, (size,), ((),)), np.arange(7) % 3, "mpi", blocks)[0]:
        np.testing.assert_array_equal(total, np.where(np.arange(size) == 1, np.nan, 6))


def training_plan(ranks, machine=None):
    with mp.dry_run(ranks, ranks // 3, machine):
        mesh = mp.make_mesh(dp=-1)
        model = mp.nn.Sequential(mp.nn.Linear(512, 2048), mp.gelu, mp.nn.Linear(2048, 512))
        optimizer = mp.optim.AdamW(mp.parallelize(model, mesh, {}).parameters(), shard_over="dp")

        def step(x):
            (loss := model(x).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return mp.jit(step).plan(mp.zeros((2048, 512), mesh=mesh, placements=[mp.Shard(0)]))


@pytest.mark.parametrize("each", [None, 16, 64])
def test_the_calls_of_a_step_hardly_grow_with_the_ranks(each, monkeypatch):
    def calls(ranks):
        plan = training_plan(ranks, each and mp.Machine(-(-ranks // each), each))
        return sum(stage.calls for entry in plan.collectives for stage in entry.stages)

    monkeypatch.setenv("MPIPAR_COLLECTIVES", "auto")
    assert calls(1024) <= 3 * calls(16) < 100
    monkeypatch.setenv("MPIPAR_COLLECTIVES", "messages")
    assert calls(1024) > 500


def test_a_plan_shows_its_stages(monkeypatch):
    monkeypatch.setenv("MPIPAR_COLLECTIVES", "auto")
    plan = training_plan(64, mp.Machine(hosts=4, ranks_per_host=16))
    scattered = next(entry for entry in plan.collectives if entry.kind == "reduce_scatter")
    assert [(x.call, x.group_size, x.leaves_host) for x in scattered.stages] == [
        ("Ialltoallv", 16, False),
        ("Isend", 4, True),
    ]
    assert sum(stage.bytes_received for stage in scattered.stages) == scattered.bytes_received
    assert "by Isend among 4 between hosts, then Iallgather among 16:" in str(plan)


def test_a_small_group_on_uneven_hosts_uses_messages(monkeypatch):
    monkeypatch.setenv("MPIPAR_COLLECTIVES", "auto")
    with mp.dry_run(6, machine=mp.Machine(hosts=2, ranks_per_host=5)):
        mesh = mp.make_mesh(x=-1)
        x = mp.zeros(60, mesh=mesh, placements=[mp.Shard(0)])
        (gather,) = mp.jit(lambda x: mp.reshard(x, mesh, [mp.Replicate()])).plan(x).collectives
    assert {stage.call for stage in gather.stages} == {"Isend"}


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: mp.Machine(0), "at least 1"),
        (lambda: mp.Machine(link_latency=0), "positive numbers"),
        (lambda: mp.dry_run(9, machine=mp.Machine(2, 4)).__enter__(), "9 ranks do not fit 2 hosts of 4"),
        (lambda: mp.dry_run(9, machine=2).__enter__(), "must be an mp.Machine"),
    ],
)
def test_a_bad_machine_is_refused(make, words):
    with pytest.raises(mp.ArgumentError, match=words):
        make()
