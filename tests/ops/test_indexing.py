"""`x[key]` and `x.at[key]` against NumPy."""

import numpy as np
import pytest
from oracles import check_operator, close, distinct, kinds, place, square_mesh

import mpipar as mp

X = distinct(3, 4, 2)
KEYS = [
    -1,
    (..., None, 1),
    (slice(None, None, -2), slice(1, 9)),
    (slice(2, 1), 0),
    [2, 0, 2],
    (slice(None), np.array([[3, -4], [3, 1]])),
    ([0, 2, 0], slice(1, None), [1, 0, 1]),
    (np.array([[0], [2]]), [1, 3, 1]),
    (1, slice(None), [1, 0]),
    X > 0,
    (slice(None), X[0] > 0),
    (True, [0, 1]),
    [],
]


def written(x, key, value, adds):
    x = x.copy()
    if adds:
        np.add.at(x, key, value)
    else:
        x[key] = value
    return x


@pytest.mark.mpi
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reads_and_writes_with_their_gradients(key):
    options = {"layouts": {1: 1, 2: 2, 8: 2}.get(mp.world_size(), 4), "compiled": 1}
    check_operator(lambda x: x[key], lambda x: x[key], X, **options)
    values = distinct(*X[key].shape, seed=1)
    check_operator(lambda x, v: x.at[key].set(v), lambda x, v: written(x, key, v, False), X, values, **options)
    check_operator(lambda x, v: x.at[key].add(v), lambda x, v: written(x, key, v, True), X, values, **options)


def random_key(rng):
    def bound():
        return rng.choice([None, *range(-4, 5)])

    makers = [
        lambda: None,
        lambda: ...,
        lambda: int(rng.integers(-3, 3)),
        lambda: slice(bound(), bound(), rng.choice([None, 2, -1, -3])),
        lambda: slice(None),
        lambda: rng.integers(-2, 2, rng.integers(1, 3, rng.integers(3))),
        lambda: rng.random(rng.integers(2, 4, rng.integers(1, 3))) < 0.5,
        lambda: bool(rng.integers(4)),
    ]
    return tuple(makers[rng.integers(len(makers))]() for _ in range(rng.integers(5)))


def test_random_keys_do_what_they_do_in_numpy():
    rng, array = np.random.default_rng(0), np.arange(36).reshape(3, 2, 3, 2)
    x, valid = mp.tensor(array), 0
    for _ in range(1500):
        key = random_key(rng)
        ours = tuple(mp.tensor(k) if isinstance(k, np.ndarray) and rng.integers(2) else k for k in key)
        try:
            expected = array[key]
        except IndexError:
            with pytest.raises(mp.IndexingError):
                x[ours]
            continue
        valid += 1
        values = rng.integers(100, 200, expected.shape[rng.integers(expected.ndim + 1) :])
        close(x[ours], expected)
        close(x.at[ours].set(values), written(array, key, values, False))
        close(x.at[ours].add(values), written(array, key, np.broadcast_to(values, expected.shape), True))
    assert valid > 800


@pytest.mark.mpi
def test_traced_indices_and_masks_under_jit():
    mesh = square_mesh()
    x, rows = place(X, mesh, [mp.Shard(0), mp.Shard(1)]), place(np.array([3, 1, 3]), mesh, [mp.Shard(0)] * 2)

    @mp.jit
    def run(x, rows):
        return x[:, rows, rows[1]], x.at[:, rows].set(mp.arange(3)[:, None]), x.at[x > 0].set(7), x[X > 0]

    expected = X[:, [3, 1, 3], 1], written(X, np.s_[:, [3, 1]], [[2], [1]], False), np.where(X > 0, 7, X), X[X > 0]
    for found, wanted in zip(run(x, rows), expected):
        close(found, wanted)
    with pytest.raises(mp.TraceError, match="mp.where"):
        mp.jit(lambda x: x[x > 0])(x)


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", [mp.bool_, mp.uint8, mp.bfloat16], ids=str)
def test_writes_keep_the_dtype_and_the_cuts_and_move_nothing(dtype):
    array = (distinct(9, 3) > 0).astype(dtype)
    x = mp.shard_tensor(array, mp.make_mesh(dp=-1), [mp.Shard(0)])
    with mp.record_collectives() as log:
        results = [x.at[[7, 2, 7]].set([0, 1, 1]), x.at[1:, 0].add(1), x.at[-1].set(True)]
    assert not log
    expected = (
        written(array, [7, 2], [0, 1, 1], False),
        written(array, np.s_[1:, 0], dtype.type(1), True),
        written(array, -1, 1, False),
    )
    for result, wanted in zip(results, expected):
        assert result.dtype == dtype and result.placements == [mp.Shard(0)]
        close(result, wanted)


@pytest.mark.mpi
def test_one_row_of_a_cut_dim_does_not_gather_the_others():
    array = distinct(24, 5)
    x = mp.shard_tensor(array, mp.make_mesh(dp=-1), [mp.Shard(0)])
    with mp.record_collectives() as log:
        close(x[-2], array[-2])
    assert kinds(log) == ["all_reduce"] * (mp.world_size() > 1)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("key", "words"),
    [
        (3, "index 3 is out of range for a dim of size 3"),
        ((0, [0, -5]), "index -5 is out of range"),
        ((0, 0, 0, 0), "too many"),
        ((..., ...), "at most once"),
        (1.0, "not float32"),
        ("a", "not str"),
        (slice(0, 2, 0), "step"),
        (slice(0.5), "whole numbers"),
        (([0, 1], [0, 1, 2]), "broadcast"),
        (np.ones(4, bool), "mask of shape"),
    ],
)
def test_bad_keys_are_named_on_every_rank(key, words):
    x = mp.shard_tensor(X, mp.make_mesh(dp=-1), [mp.Shard(0)])
    for use in lambda: x[key], lambda: x.at[key].set(0):
        with pytest.raises(mp.IndexingError, match=words):
            use()


def test_values_must_fit_the_selection():
    with pytest.raises(mp.ShapeError, match=r"selection of shape \(4, 2\)"):
        mp.tensor(X).at[0].set(np.ones(3))
    with pytest.raises(mp.DTypeError, match=r"\.at\["):
        mp.tensor(X)[0] = 1
