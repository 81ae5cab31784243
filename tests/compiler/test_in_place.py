"""Work that is in proportion to a slice or to some rows, and not to the tensor that they are part of."""

import numpy as np
import pytest
from kernel_checks import on_threads, only_c
from oracles import close, distinct, finite_difference, kinds

import mpipar as mp
from mpipar import Shard


def recurrence(z):
    h = 0
    for t in range(z.shape[1]):
        h = np.tanh(z[:, t] + h)
    return h.sum()


def test_the_gradients_of_many_slices_add_up_in_one_tensor():
    z = distinct(2, 5, 3)
    with only_c():
        close(mp.jit(mp.grad(recurrence))(z), finite_difference(recurrence, [z], 0, 1), 1e-6)
    for dtype in mp.float32, mp.bfloat16:
        z = mp.zeros((8, 100, 64), dtype)
        assert mp.jit(mp.grad(recurrence)).plan(z).peak_bytes < 8 * z.dtype.itemsize * z.size


@pytest.mark.parametrize("width", [(), (5,), (3, 2100)])
def test_a_long_scatter_add_adds_to_its_table_whatever_bits_that_holds(width):
    index, updates = np.arange(600) ** 2 % 19, distinct(600, *width, dtype=np.float32)
    table = distinct(21, *width, dtype=np.float32, seed=1)
    table[:12] = np.arange(12, dtype=np.uint32).view(np.float32).reshape(-1, *[1] * len(width))  # like row numbers
    table[16] = np.inf
    expected = table.astype(np.float64)
    np.add.at(expected, index, updates)
    state = mp.tensor(table)
    add = mp.jit(lambda index, updates: mp.assign(state, state.at[index].add(updates)))
    add(index, updates)
    close(state, expected, 1e-7)
    assert "add" not in [kernel.name for kernel in add.plan(index, updates).kernels]


@pytest.mark.parametrize("key", [lambda at: (0, slice(7, 8)), lambda at: (slice(None), at)], ids=["slice", "index"])
@pytest.mark.parametrize("verb", ["set", "add"])
def test_a_write_to_state_copies_nothing_and_spares_those_who_hold_the_old_value(verb, key):
    expected = distinct(2, 4000, 8, dtype=np.float32)
    cache = mp.tensor(expected)

    @mp.jit
    def write(row, at):
        mp.assign(cache, getattr(cache.at[key(at)], verb)(row))

    for turn in range(3):
        row, at, held, before = (
            distinct(8, dtype=np.float32, seed=turn),
            np.array([turn - 1]),
            cache[:],
            expected.copy(),
        )
        expected[key(at)] = row + (expected[key(at)] if verb == "add" else 0)
        write(row, at)
        close(cache, expected)
        close(held, before)
    plan = write.plan(row, at)
    assert len(plan.kernels) <= 3 and plan.peak_bytes < 1.05 * expected.nbytes


def test_a_bad_index_leaves_the_cache_as_it_was():
    cache = mp.ones((5, 2))
    write = mp.jit(lambda at: mp.assign(cache, cache.at[at].set(7)))
    with pytest.raises(mp.IndexingError):
        write(np.array([1, 5]))
    close(cache, np.ones((5, 2)))


def test_a_slice_of_a_tensor_may_be_written_to_the_same_tensor():
    def shifted(x):
        y = mp.sin(x)
        return y.at[1:].set(y[:-1]), (z := mp.cos(x)).at[::-1].add(z), (w := mp.exp(x)).at[[1, 0]].set(w[:2])

    x = distinct(70, 9)
    with on_threads(3):
        first, second, third = mp.jit(shifted)(x)
    close(first, np.sin(x[[0, *range(69)]]))
    close(second, np.cos(x) + np.cos(x[::-1]))
    close(third, np.exp(x[[1, 0, *range(2, 70)]]))


def test_a_scan_fills_its_carry_in_place_and_leaves_the_first_one_alone():
    first, rows = mp.zeros((6, 3)), distinct(6, 3, dtype=np.float32)
    fill = mp.jit(lambda x: mp.scan(lambda x, item: (x.at[item[0]].set(item[1]), None), x, (mp.arange(6), rows))[0])
    close(fill(first), rows)
    close(first, np.zeros((6, 3)))


@pytest.mark.parametrize("dtype", [mp.bool_, mp.bfloat16, mp.float32, mp.int64])
@pytest.mark.parametrize("axis", range(4))
def test_pieces_of_any_strides_are_joined_in_c(axis, dtype):
    x = np.rint(distinct(3, 14, 2, 5, low=-9, high=9)).astype(dtype)

    def joined(library, x, turned):
        pieces = x, library.transpose(turned), x[::-1, :, :, ::-1], x[(slice(None),) * axis + (slice(0),)]
        return library.concatenate(pieces, axis)

    with only_c(), on_threads(3):
        close(mp.jit(lambda *x: joined(mp, *x))(x, x.T.copy()), joined(np, x, x.T))


@pytest.mark.mpi
def test_a_write_across_blocks_does_not_move_the_tensor():
    array, values = distinct(41, 3), distinct(9, 3, seed=1)
    x = mp.shard_tensor(array, mp.make_mesh(dp=-1), [Shard(0)])
    array[38:2:-4] = values
    for write in (plain := lambda x: x.at[38:2:-4].set(values)), mp.jit(plain):
        with mp.record_collectives() as log:
            result = write(x)
        assert not log and result.placements == [Shard(0)]
        close(result, array)


@pytest.mark.mpi
def test_a_pending_sum_that_is_used_twice_is_reduced_once():
    def iterate(g):
        a = g @ g.T
        return (2 * a @ a - 5 * a) @ g

    array = distinct(4, 19)
    with mp.record_collectives() as log:
        result = mp.jit(iterate)(mp.shard_tensor(array, mp.make_mesh(x=-1), [Shard(1)]))
    assert kinds(log) == ["all_reduce"] * (mp.world_size() > 1)
    close(result, iterate(array))


@pytest.mark.mpi
@pytest.mark.parametrize("shard_over", [None, "dp"])
def test_the_gradient_of_a_large_table_travels_as_the_rows_that_were_used(shard_over):
    mesh, rng = mp.make_mesh(dp=-1), np.random.default_rng(0)
    array, tokens = rng.standard_normal((20_001, 17)), rng.integers(0, 20_001, (11, 30))
    tokens[:, 0], weights = 20_000, rng.standard_normal((11, 30, 17))
    table = mp.nn.Parameter(mp.shard_tensor(array, mesh, {}))
    optimizer = mp.optim.SGD([table], 1.0, shard_over=shard_over)

    @mp.jit
    def step(tokens, weights):
        (table[tokens] * weights).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    batch = [mp.shard_tensor(x, mesh, [Shard(0)]) for x in (tokens, weights)]
    assert set(kinds(step.plan(*batch).collectives)) <= {"all_gather"}
    step(*batch)
    np.subtract.at(array, tokens, weights)
    close(table, array)
