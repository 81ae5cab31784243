"""What other libraries find when they are handed a tensor."""

import warnings

import numpy as np
import pytest
import scipy.ndimage
from oracles import close, distinct

import mpipar as mp
from mpipar._partition import waste


@pytest.mark.mpi
def test_scipy_warns_when_it_gathers_a_large_cut_tensor(monkeypatch):
    monkeypatch.setattr(waste, "_HEAVY_BYTES", 8 * 30)
    monkeypatch.setattr(waste, "_warned_lines", set())
    mesh = mp.make_mesh(x=-1)
    large, small = (mp.shard_tensor(distinct(rows, 5), mesh, [mp.Shard(0)]) for rows in (6, 5))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for quiet in small, large.numpy(), mp.reshard(large, mesh, [mp.Replicate()]):
            scipy.ndimage.laplace(quiet)
        assert not caught
        close(scipy.ndimage.laplace(large), scipy.ndimage.laplace(distinct(6, 5)))
    assert [(x.filename, "every rank gathers" in str(x.message)) for x in caught] == [(__file__, True)] * (
        mp.rank() == 0 < mp.world_size() - 1
    )


@pytest.mark.mpi
def test_a_function_written_for_the_array_api_takes_cut_tensors():
    def standardised(x):
        xp = x.__array_namespace__()
        x = xp.astype(x, xp.result_type(x, xp.float64))
        centred = xp.concat([x - xp.mean(x, axis=0), xp.zeros((1, 3), dtype=x.dtype, device=x.device)])
        return xp.pow(xp.permute_dims(centred, (1, 0)) / xp.std(x, correction=1), 2) + xp.finfo(x.dtype).eps

    x = distinct(5, 3, dtype=np.float32)
    wide = x.astype(float)
    expected = (np.vstack([wide - wide.mean(0), np.zeros(3)]).T / wide.std(ddof=1)) ** 2
    close(standardised(mp.shard_tensor(x, mp.make_mesh(x=-1), [mp.Shard(0)])), expected)


def test_dtypes_and_devices_are_described():
    info = mp.__array_namespace_info__()
    assert set(info.dtypes(kind="real floating")) == {"float32", "float64"} and info.devices() == (mp.ones(1).device,)
    assert mp.isdtype(mp.complex64, ("integral", "numeric")) and not mp.isdtype(mp.bool, "numeric")
    assert mp.can_cast(mp.int8, mp.int32) and mp.iinfo(mp.ones(1, mp.int8)).max == 127
    assert mp.finfo(mp.complex64) == (32, 2.0**-23, *[s * float(np.finfo("f4").max) for s in (1, -1)], 2.0**-126, "f4")
    for call in lambda: mp.ones(1, device="cuda"), lambda: mp.ones(1).__array_namespace__(api_version="1999.12"):
        with pytest.raises(mp.ArgumentError):
            call()


def test_a_star_import_hides_no_more_of_python_than_it_did():
    assert {"bool", "pow", "copy", "select", "e"}.isdisjoint(mp.__all__) and mp.bool == mp.bool_


def test_shifts_copies_and_functions_of_each_vector():
    x, array = mp.tensor([1, -8, 5]), distinct(2, 3, 4)
    assert ((x << 2) >> 1).tolist() == [2, -16, 10] and (1 << abs(x)).tolist() == [2, 256, 32]
    kept = x.copy()
    mp.assign(x, 0)
    assert kept.tolist() == [1, -8, 5]
    for axis in range(3):
        for function in lambda v: v.max() - v[0], lambda v: np.outer(v, v[:2]):
            close(np.apply_along_axis(function, axis, mp.tensor(array)), np.apply_along_axis(function, axis, array))


def test_numpy_warns_when_it_cuts_a_gradient():
    with pytest.warns(RuntimeWarning, match="no gradient flows"):
        mp.grad(lambda x: np.sum([x[0], x[1]]) + x.sum())(np.ones(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        close(mp.grad(lambda x: np.sum([x[0].detach()]) * mp.sum([x[0], x[1]]))(np.array([3.0, 1])), [3, 3])
        assert np.asarray(mp.nn.Parameter(np.ones(1)) * 2) == 2
