"""Data keeps its value on its way into a tensor, and integers keep theirs in comparisons and means."""

import array
import itertools

import numpy as np
import pytest
from oracles import eagerly_and_compiled

import mpipar as mp

pytestmark = pytest.mark.quick

BIG = 1e9 + 1


class Dataset:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def test_what_has_a_dtype_keeps_it():
    values = np.full(2, BIG)
    for data in Dataset(values), [values], ([BIG, BIG], Dataset(values)), list(values), array.array("d", values):
        for tensor in mp.tensor(data), mp.add(data, 0), mp.shard_tensor(data, mp.make_mesh(x=-1), [mp.Shard(0)]):
            assert tensor.dtype == mp.float64 and (tensor.numpy() == BIG).all()
    for data in BIG, [BIG], [[1, BIG]], [np.float32(1), BIG], Dataset(np.float32([1])):
        assert mp.tensor(data).dtype == mp.float32


MASKED = np.ma.masked_equal([1.0, -999], -999)
LOSSY = [(x, "mask") for x in (MASKED, [MASKED], Dataset(MASKED), np.ma.masked, [1.0, np.ma.masked])]


@pytest.mark.parametrize("data, cause", LOSSY)
def test_masks_are_refused_and_not_dropped(data, cause):
    x = mp.ones(2)
    uses = mp.tensor, lambda a: mp.tensor(a, mp.float32), lambda a: x * a, lambda a: mp.full(2, a, mp.float32)
    for use in *uses, lambda a: x < a, lambda a: mp.assign(x, a), mp.jit(mp.exp):
        with pytest.raises(mp.DTypeError, match=cause):
            use(data)


@pytest.mark.parametrize("data", [1j, np.complex64(1j), np.array(1j), np.array([1j, 2]), [1j, 2], [np.ones(2) * 1j]])
def test_imaginary_parts_are_refused_and_not_dropped(data):
    x = mp.ones(2)
    uses = lambda a: mp.tensor(a, mp.float32), lambda a: mp.full(2, a, mp.float32), lambda a: mp.astype(a, mp.int32)
    for use in *uses, lambda a: x < a, lambda a: mp.assign(x, a), lambda a: x.at[:].set(a), lambda a: x.at[:].add(a):
        with pytest.raises(mp.DTypeError, match="complex"):
            use(data)


def test_a_masked_array_that_hides_nothing_is_an_array():
    assert mp.tensor(np.ma.masked_equal([1.0, 2.0], -999)).tolist() == [1, 2]


@eagerly_and_compiled
def test_signed_and_unsigned_integers_compare_exactly(run):
    pairs = list(itertools.product([-(2**63), -1, 0, 2**63 - 2, 2**63 - 1], [0, 2**63 - 1, 2**63, 2**64 - 1]))
    signed, unsigned = (np.array(side, dtype) for side, dtype in zip(zip(*pairs), ("i8", "u8")))

    def tests(a, b):
        return a < b, a <= b, a == b, a != b, a > b, a >= b, a < 2**63, b > -1, b == 2**63 - 1

    ours = np.stack([x.numpy() for x in run(tests)(signed, unsigned)], 1)
    assert ours.tolist() == [list(tests(a, b)) for a, b in pairs]
    assert mp.less(mp.tensor(np.float32([2**24])), [2**24 + 1]).item()


@eagerly_and_compiled
def test_isclose_does_not_round_integers(run):
    x = np.array([2**24, 2**60, -(2**63), 5])
    y = np.array([2**24 + 1, 2**60 + 1, 2**63 - 1, 5])
    exact, near, mixed = run(
        lambda x, y: (mp.isclose(x, y, 0, 0), mp.isclose(x, y, 0, 1), mp.isclose(x.astype(mp.float32), y, 0, 0))
    )(x, y)
    assert (exact.tolist(), near.tolist(), mixed.tolist()) == ([0, 0, 0, 1], [1, 1, 0, 1], [0, 1, 0, 1])
    assert not mp.allclose(np.uint8([1]), np.uint8([255]), atol=3) and not mp.allclose(x[:1], 2**24 + 1, 0, 0)


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float64])
@eagerly_and_compiled
def test_mean_var_and_std_return_the_dtype_that_is_asked_for(run, dtype):
    values = np.array([-(2**24) - 1, -(2**24) - 4, -(2**24) - 12, -(2**24) - 2, -(2**24) - 30])
    x = mp.shard_tensor(values, mp.make_mesh(x=-1), [mp.Shard(0)])
    results = run(lambda x: [f(x, dtype=dtype) for f in (mp.mean, mp.var, mp.std)])(x)
    for result, oracle in zip(results, (np.mean, np.var, np.std)):
        assert result.dtype == dtype and result.item() == pytest.approx(oracle(values, dtype=dtype), rel=1e-9)
