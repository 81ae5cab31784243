"""`set_default_dtype` keeps float32 out of a float64 program."""

import numpy as np
import pytest
from oracles import close, distinct, eagerly_and_compiled

import mpipar as mp


@pytest.fixture
def doubles():
    mp.set_default_dtype(mp.float64)
    yield
    mp.set_default_dtype(mp.float32)


def made_without_a_float():
    whole = mp.arange(1, 4)
    yield from (mp.tensor(0.1), mp.asarray([1, 0.1]), mp.zeros(1), mp.ones(1), mp.full(1, 0.1), mp.eye(1), mp.empty(1))
    yield from (mp.arange(0.5), mp.linspace(0, 1), mp.fft.fftfreq(3), mp.one_hot(whole, 4), mp.Tensor([0.1]))
    yield from (
        whole / 3,
        whole * 0.1,
        mp.sqrt(2),
        mp.sin(whole),
        whole.mean(),
        mp.median(whole),
        mp.linalg.norm(whole),
    )
    yield from (mp.where(whole > 1, 0.1, 0.2), mp.tensor(1j).real, (whole * 1j).real, mp.fft.fft(whole).real)
    yield from (mp.random.normal(1), mp.random.uniform(1), mp.scan(lambda c, _: (c + 0.1, None), 0.0, length=2)[0])
    nn = mp.nn
    for layer in (
        nn.Linear(1, 1),
        nn.Embedding(1, 1),
        nn.LayerNorm(1),
        nn.Conv2d(1, 1, 1),
        nn.BatchNorm2d(1),
        nn.GRU(1, 1),
    ):
        yield from layer.state_dict().values()


def test_floats_that_are_made_without_one_follow_the_default(doubles):
    assert {x.dtype for x in made_without_a_float()} == {mp.get_default_dtype()} == {mp.float64}
    mp.set_default_dtype("float32")
    assert {x.dtype for x in made_without_a_float()} == {mp.float32}


def test_what_has_a_dtype_keeps_it(doubles):
    single = mp.tensor(np.ones(2, np.float32))
    for x in single * 0.1, single + mp.arange(2), mp.sin(single), (single * 1j).real, mp.tensor([np.float32(1)]):
        assert x.dtype == mp.float32


@pytest.mark.mpi
@eagerly_and_compiled
def test_a_grid_is_exact(run, doubles):
    u = distinct(7)
    found = run(lambda u: u * np.sin(2 * np.pi * mp.arange(7) / 7) + mp.linspace(0.1, 0.7, 7))
    expected = u * np.sin(2 * np.pi * np.arange(7) / 7) + np.linspace(0.1, 0.7, 7)
    close(found(mp.shard_tensor(u, mp.make_mesh(x=-1), [mp.Shard(0)])), expected, 1e-15)


def test_jit_notices_another_default(doubles):
    third = mp.jit(lambda x: x / 3)
    assert third(mp.arange(2)).dtype == mp.float64
    mp.set_default_dtype(mp.float32)
    assert third(mp.arange(2)).dtype == mp.float32


@pytest.mark.parametrize("dtype", [mp.bfloat16, mp.int64, mp.complex128, None])
def test_only_two_dtypes_can_be_the_default(dtype):
    with pytest.raises(mp.DTypeError, match="float32 or mp.float64"):
        mp.set_default_dtype(dtype)


@pytest.mark.mpi
def test_linspace_is_numpys_and_is_made_in_blocks():
    with mp.record_collectives() as log:
        line = mp.linspace(-1, 2.5, 7, dtype=mp.float64, mesh=mp.make_mesh(x=-1), placements=[mp.Shard(0)])
    assert not log and line.placements == [mp.Shard(0)] and (line.numpy() == np.linspace(-1, 2.5, 7)).all()
    for arguments in (0, 1, 0), (3, 4, 1), (np.array([0.0, 1]), 2, 4, False), (0, np.complex128(1j), 3):
        close(mp.linspace(*arguments), np.linspace(*arguments))
    close(mp.linspace(-3, 4, 4, dtype=int), np.linspace(-3, 4, 4, dtype=int))
    for count, slopes in (5, [2.5, 2.5]), (1, [1, 0]):
        close(mp.grad(lambda ends, n: mp.linspace(*ends, n).sum())(np.array([0.0, 3]), count), slopes)


def test_pythons_floats_are_not_rounded_beside_float64():
    numbers = [0.1, 0.2]
    v = mp.tensor(array := np.array(numbers))
    assert mp.array_equal(v, numbers)
    for call in (
        lambda xp, v: xp.concatenate([[0.1], v]) + xp.concatenate([[[0.1]], v], None),
        lambda xp, v: xp.stack([v[0], 0.1]) + xp.asarray([v[1], 0.3]),
        lambda xp, v: xp.outer(v, 0.1) + np.multiply.outer(v, [0.1]),
        lambda xp, v: xp.dot(v, numbers) + v @ numbers + xp.where([True, False], v, numbers) * (v * [0.1j, 1]).imag,
        lambda xp, v: xp.linalg.solve([numbers, [0.3, 0.7]], v) + xp.maximum(v, [v[0], 0.3]),
    ):
        close(call(mp, v), call(np, array), 1e-14)


def test_statistics_of_long_integers_round_only_their_result():
    stamps = np.arange(6) ** 2 + 1_700_000_000
    for name in "std", "var", "gradient":
        assert (result := getattr(mp, name)(stamps)).dtype == mp.float32
        close(result, getattr(np, name)(stamps))


def test_running_products_in_single_precision_pass_through_extremes():
    close(mp.cumprod(np.float32([1e-30, 1e20, 1e20])), [1e-30, 1e-10, 1e10])
