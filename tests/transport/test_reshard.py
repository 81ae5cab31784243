import itertools

import numpy as np
import pytest
from oracles import all_placements, close, distinct, kinds, place, square_mesh

import mpipar as mp
from mpipar import Partial, Replicate, Shard

pytestmark = [pytest.mark.mpi, pytest.mark.quick]


def meshes():
    """The square mesh, the same ranks in another order and shape, and the two halves of the world."""
    ranks = np.arange(mp.world_size())
    half = max(1, len(ranks) // 2)
    return [
        square_mesh(),
        mp.ProcessMesh(ranks[::-1].reshape(square_mesh().shape[::-1]), ["x", "y"]),
        mp.ProcessMesh(ranks[:half], ["x"]),
        mp.ProcessMesh(ranks[-half:], ["x"]),
    ]


def expected_block(array, mesh, placements):
    if mesh.coordinate is None:
        return array[:0, :0]
    for placement, size, index in zip(placements, mesh.shape, mesh.coordinate):
        if isinstance(placement, Shard):
            width = -(-array.shape[placement.dim] // size)
            array = np.take(array, range(array.shape[placement.dim])[index * width :][:width], placement.dim)
    return array


@pytest.mark.parametrize("shape", [(5, 7), (1, 3)])
def test_each_rank_gets_its_block_and_receives_only_what_it_lacked(shape):
    array = distinct(*shape)
    layouts = [(mesh, p) for mesh in meshes() for p in all_placements(mesh, 2, partial=False)]
    for source in layouts:
        x = mp.shard_tensor(array, *source)
        for target in layouts:
            with mp.record_collectives() as log:
                y = mp.reshard(x, *target)
            wanted = expected_block(array, *target)
            np.testing.assert_array_equal(y.local, wanted)
            assert sum(e.bytes_received for e in log) == 8 * np.setdiff1d(wanted, expected_block(array, *source)).size


@pytest.mark.parametrize("shape", [(3, 5), (67, 129), (0, 2)])
def test_pending_sums_reach_any_layout(shape):
    array, rng = distinct(*shape), np.random.default_rng(1)
    layouts = [(mesh, p) for mesh in meshes() for p in all_placements(mesh, 2)]
    pairs = [(a, b) for a, b in itertools.product(layouts, layouts) if Partial() in a[1] + b[1]]
    for index in rng.choice(len(pairs), 100):
        source, target = pairs[index]
        y = mp.reshard(place(array, *source), *target)
        assert (y.mesh, y.placements) == target
        close(y, array)


def test_collectives_have_their_usual_names_and_the_users_line():
    mesh, ranks = mp.make_mesh(x=-1), mp.world_size()
    array = distinct(2 * ranks, 3 * ranks)
    moves = [(Shard(0), Replicate()), (Shard(0), Shard(1)), (Partial(), Shard(0)), (Partial(), Replicate())]
    with mp.record_collectives() as log:
        for source, target in moves:
            mp.reshard(place(array, mesh, [source]), mesh, [target])
    assert kinds(log) == (["all_gather", "all_to_all", "reduce_scatter", "all_reduce"] if ranks > 1 else [])
    assert all(entry.where.startswith(__file__) and entry.why == "reshard" for entry in log)


def hosts_of_ranks(comm):
    from mpi4py import MPI

    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    lowest = min(host.allgather(comm.rank))
    host.Free()
    return np.array(comm.allgather(lowest))


@pytest.mark.parametrize("size", [7, 30_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, mp.bfloat16])
def test_replicas_of_a_sum_are_bit_identical_and_half_precision_adds_in_float32(dtype, size):
    mesh = mp.make_mesh(x=-1)
    addends = np.random.default_rng(0).standard_normal((mp.world_size(), size)).astype(dtype)
    with mp.record_collectives() as log:
        total = mp.reshard(mp.from_local(addends[mp.rank()], mesh, [Partial()]), mesh, [Replicate()])
    hosts = hosts_of_ranks(mesh.comm("x"))
    expected = sum(sum(addends[hosts == host].astype(np.float32)) for host in np.unique(hosts))
    assert total.local.tobytes() == expected.astype(dtype).tobytes()
    assert sum(entry.bytes_received for entry in log) % np.dtype(dtype).itemsize == 0
    assert size < 100 or sum(entry.bytes_received for entry in log) < 2 * addends[0].nbytes


def test_a_pending_sum_is_reduced_once_for_all_its_users():
    mesh = mp.make_mesh(x=-1)
    array = distinct(4, 3)
    x = place(array, mesh, [Partial()])
    with mp.record_collectives() as log:
        doubled = 2 * x
        assert doubled.placements == [Partial()]
        results = mp.tanh(x), x + 10, mp.exp(3 * x)
    assert len(log) == (mp.world_size() > 1)
    for result, expected in zip(results, (np.tanh(array), array + 10, np.exp(3 * array))):
        close(result, expected)


def test_blocks_of_any_size_are_moved_into_the_standard_split():
    mesh, rank = mp.make_mesh(x=-1), mp.rank()
    ends = np.cumsum([0, *((5 * r + 2) % 4 for r in range(mp.world_size()))])
    array = distinct(ends[-1], 3)
    x = mp.from_local(array[ends[rank] : ends[rank + 1]], mesh, [Shard(0)])
    np.testing.assert_array_equal(x.local, expected_block(array, mesh, [Shard(0)]))
    np.testing.assert_array_equal(x.local, array[x.local_slices])


def test_src_reads_one_ranks_value_and_dst_gives_it_to_one():
    array, last = distinct(5, 4), mp.world_size() - 1
    x = mp.shard_tensor(array if mp.rank() == last else None, square_mesh(), [Shard(1), Shard(0)], src=last)
    gathered = x.numpy(dst=0)
    assert np.array_equal(gathered, array) if mp.rank() == 0 else gathered is None


def test_a_rank_stores_only_its_block_and_handed_out_arrays_cannot_change_it():
    array = distinct(16, 4)
    x = mp.reshard(mp.tensor(array), mp.make_mesh(x=-1), [Shard(0)])
    assert x.local.base.base is None and x.local.base.size == x.local.size
    x.numpy()[:] = 0
    array_before, array[:] = array.copy(), 0
    close(x, array_before)
    with pytest.raises(ValueError, match="read-only"):
        x.local[...] = 1


@pytest.mark.mpi(min_size=2)
def test_ranks_that_pass_different_values_all_get_an_error():
    mesh = mp.make_mesh(x=-1)
    with pytest.raises(mp.MismatchError):
        mp.shard_tensor(np.arange(4.0) + mp.rank(), mesh, [Shard(0)])
    with pytest.raises(mp.MismatchError):
        mp.ones(4) + np.arange(4.0) * mp.rank()
    with pytest.raises(mp.MismatchError, match="replicated axis"):
        mp.from_local(np.full(2, mp.rank()), mesh, [Replicate()])
    with pytest.raises(mp.ShapeError, match="do not tile"):
        mp.from_local(np.zeros((1, 1 + mp.rank())), mesh, [Shard(0)])


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: mp.make_mesh(dp=-1, tp=mp.world_size() + 1), "needs a multiple of"),
        (lambda: mp.make_mesh(dp=-1, tp=-1), "one may be -1"),
        (lambda: mp.ProcessMesh([0, 0], ["x"]), "only once"),
        (lambda: mp.ProcessMesh([mp.world_size()], ["x"]), "mpirun -n"),
        (lambda: mp.ProcessMesh([[0]], ["x", "x"]), "distinct names"),
        (lambda: mp.zeros(3, mesh=square_mesh(), placements=[Shard(0)]), "one placement for each"),
        (lambda: mp.zeros(3, mesh=square_mesh(), placements={"x": Shard(1)}), "use a dim from 0 to 0"),
        (lambda: mp.zeros(3, mesh=square_mesh(), placements={"z": Shard(0)}), "no axis 'z'"),
        (lambda: square_mesh().select(x=99), "has indices"),
    ],
)
def test_bad_meshes_and_placements_say_what_would_work(call, words):
    with pytest.raises(mp.ShardingError, match=words):
        call()


def test_mesh_communicators_join_the_ranks_along_an_axis():
    mesh = square_mesh()
    assert mesh.comm("y").allgather(mp.rank()) == mesh.ranks[mesh.coordinate[0]].tolist()


def test_repr_shows_the_layout_without_communicating():
    x = mp.shard_tensor(distinct(4, 6, dtype=np.float32), square_mesh(), [Shard(0), Shard(1)])
    with mp.record_collectives() as log:
        text = repr(x.sum(1))
    assert "f32[4@x] partial(y)" in text and not log


@pytest.mark.parametrize("wrapper", [lambda f: f, mp.jit])
def test_a_float16_sum_does_not_overflow_because_it_is_cut(wrapper):
    signs = np.float16([1] * 8 + [-1] * 8)
    x = mp.shard_tensor(300 * signs, mp.make_mesh(x=-1), [Shard(0)])
    y = np.float16([300] * 15 + [299])
    found = wrapper(lambda x: (x @ y, mp.grad(lambda w: (x * w * 200).sum())(np.float16([0.001]))))(x)
    assert (found[0].item(), found[1].item(), found[0].dtype) == (300, 0, mp.float16)


def test_a_pending_sum_is_reduced_before_it_meets_infinity():
    def total():
        return mp.shard_tensor(np.float32([3, -1, 0]), mp.make_mesh(x=-1), [Shard(0)]).sum()

    assert [(total() * np.inf).item(), (total() / 0).item()] == [np.inf, np.inf]
