import math
from contextlib import contextmanager

import numpy as np
import pytest
from files import common, on_rank_zero
from jobs import run_script
from oracles import all_placements, close, distinct, place, square_mesh

import mpipar as mp
from mpipar.io import _dataset_writer

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
mpi = pytest.mark.mpi
ROWS, WHOLE = [mp.Shard(0)], [mp.Replicate()]


@pytest.fixture
def path(tmp_path):
    return str(common(tmp_path) / "data")


@pytest.fixture
def line():
    return mp.make_mesh(x=-1)


@pytest.fixture
def several():
    if mp.world_size() == 1:
        pytest.skip("needs several ranks")


def is_last():
    return mp.rank() == mp.world_size() - 1


class Logged:
    """A dataset that notes how many elements it is asked for, and passes them through `change`."""

    def __init__(self, array, change=lambda part: part):
        self.array, self.shape, self.dtype, self.change, self.sizes = array, array.shape, array.dtype, change, []

    def __getitem__(self, key):
        assert all(type(s) is slice and s.step is None for s in (key if isinstance(key, tuple) else [key]))
        self.sizes.append(self.array[key].size)
        return self.change(self.array[key])


def new_hdf5(path, data, **options):
    def create():
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=data, **options)

    on_rank_zero(create)


def stored_hdf5(path):
    def read():
        with h5py.File(path) as file:
            return file["x"][...]

    return on_rank_zero(read)


def new_zarr(path, shape, dtype="f8", chunks=True, shards=None):
    def create():
        if shards:
            zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks, shards=shards, overwrite=True)
        else:
            zarr.open_array(path, mode="w", shape=shape, dtype=dtype, **({} if chunks is True else {"chunks": chunks}))

    on_rank_zero(create)
    return zarr.open_array(path, mode="r+")


@mpi
@pytest.mark.parametrize("shape", [(7, 5), (2,), (0, 3), ()])
def test_a_rank_reads_its_block_and_nothing_else(shape):
    array, last = distinct(*shape), mp.ProcessMesh([mp.world_size() - 1], ["x"])
    for mesh in square_mesh(), last:
        for placements in all_placements(mesh, len(shape)):
            dataset = Logged(array)
            with mp.record_collectives() as log:
                x = mp.shard_tensor(dataset, mesh, placements, requires_grad=True)
            expected = mp.shard_tensor(array, mesh, placements)
            assert log == [] and x.requires_grad and x.placements == expected.placements and x.dtype == array.dtype
            np.testing.assert_array_equal(x.local, expected.local, strict=True)
            assert dataset.sizes == ([x.local.size] if x.local.any() else [])


@mpi
@pytest.mark.parametrize("shape, dtype", [((7, 5), ">f4"), ((2,), ">i2"), ((), "f8"), ((0, 2), "f8"), ((5,), "?")])
def test_h5py_and_zarr_are_read_and_written(path, line, shape, dtype):
    array, placements = (9 * distinct(*shape)).astype(int).astype(dtype), ROWS if shape else WHOLE
    x = mp.shard_tensor(array, line, placements)
    new_hdf5(path, np.zeros_like(array, dtype))
    mp.io.write_dataset(x, lambda: h5py.File(path, "r+"), "x")
    folder = new_zarr(path + ".zarr", shape, dtype, (3,) * len(shape))
    mp.io.write_dataset(x, folder)
    with h5py.File(path) as file:
        for dataset in file["x"], folder:
            close(dataset[...], array)
            for back in (mp.shard_tensor(dataset, line, placements, src=src) for src in (None, 0)):
                np.testing.assert_array_equal(back.numpy(), x.numpy(), strict=True)
        close(mp.jit(lambda: mp.shard_tensor(file["x"], line, placements))(), array)


@mpi
def test_the_dtype_is_that_of_what_is_read(line):
    packed = Logged(np.array([3], np.int16), lambda part: np.ma.array(part / 2))
    assert mp.shard_tensor(packed, line, ROWS).tolist() == [1.5]
    packed.sizes.clear()
    with mp.dry_run(4):
        assert mp.shard_tensor(packed, mp.make_mesh(x=4), ROWS).dtype == mp.float64
        mp.io.write_dataset(mp.zeros(3), lambda: 1 / 0)
    assert not any(packed.sizes)


@mpi
def test_arrays_with_indexing_of_their_own_are_converted_whole(line):
    class Table(Logged):
        def __array__(self, dtype=None, copy=None):
            return self.array

        def __getitem__(self, key):
            raise KeyError(key)

    class Series(Table):
        iloc = None

        def __getitem__(self, key):
            return self.array[::-1][key]

    for kind in Table, Series:
        close(mp.shard_tensor(kind(distinct(9)), line, ROWS), distinct(9))


@mpi
@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda part: 1 / 0, mp.FileError, r"rank \d cannot read the dataset: ZeroDivisionError"),
        (lambda part: np.ma.array(part, mask=True), mp.DTypeError, "no mask"),
        (lambda part: part[1:], mp.ShapeError, "does not slice as NumPy"),
    ],
)
def test_a_read_that_fails_on_one_rank_raises_on_all(line, change, error, message):
    array = distinct(2 * mp.world_size())
    with pytest.raises(error, match=message):
        mp.shard_tensor(Logged(array, change) if is_last() else Logged(array), line, ROWS, check=False)


@mpi
def test_a_file_that_one_rank_has_closed_raises_on_all(path, line):
    new_hdf5(path, distinct(4))
    with h5py.File(path) as file, pytest.raises(mp.FileError, match="cannot read"):
        dataset = file["x"]
        if is_last():
            file.close()
        mp.shard_tensor(dataset, line, ROWS)


@mpi
def test_ranks_that_have_different_datasets_raise(line, several):
    array = distinct(2 * mp.world_size())
    for other, placements, message in [
        (Logged(array[1:]), ROWS, "shape, dtype or layout"),
        (Logged(array.astype("f4")), ROWS, "shape, dtype or layout"),
        (Logged(array, np.float32), ROWS, "read float64 and float32"),
        (Logged(array + 1), WHOLE, "different values"),
    ]:
        with pytest.raises(mp.MismatchError, match=message):
            mp.shard_tensor(other if is_last() else Logged(array), line, placements)
    close(mp.shard_tensor(Logged(array + mp.rank()), line, WHOLE, check=False).local, array + mp.rank())


@mpi
@pytest.mark.parametrize("chunks, shards", [((4, 3), None), ((2, 2), (6, 4)), ((20, 20), None)])
def test_each_zarr_chunk_is_written_once_and_whole(path, monkeypatch, chunks, shards):
    if shards and not hasattr(zarr, "create_array"):
        pytest.skip("Zarr 2 has no shards")
    mesh, array, unit, keys = square_mesh(), distinct(13, 7), shards or chunks, []
    dataset, write = new_zarr(path, array.shape, "f8", chunks, shards), zarr.Array.__setitem__
    monkeypatch.setattr(zarr.Array, "__setitem__", lambda self, key, x: (keys.append(key), write(self, key, x)))
    monkeypatch.setattr(_dataset_writer, "_SLAB_BYTES", 100)
    rows, columns = mp.Shard(0), mp.Shard(1)
    for placements in [rows, rows], [rows, columns], [mp.Replicate(), columns], [rows, mp.Partial()]:
        keys.clear()
        mp.io.write_dataset(place(array := array + 1, mesh, placements), dataset)
        close(dataset[...], array)
        touched = sum(math.prod(-(-s.stop // n) - s.start // n for s, n in zip(key, unit)) for key in keys)
        assert mesh.comm().allreduce(touched) == math.prod(-(-size // n) for size, n in zip(array.shape, unit))


@mpi
def test_only_the_ends_of_blocks_travel(path, line):
    size = 41 * mp.world_size()
    for chunk in 41, 4:
        x, dataset = mp.shard_tensor(distinct(size), line, ROWS), new_zarr(path, (size,), chunks=(chunk,))
        with mp.record_collectives() as log:
            mp.io.write_dataset(x, dataset)
        assert sum(entry.bytes_received for entry in log) <= (0 if chunk == 41 else 8 * chunk)
        close(dataset[...], distinct(size))


@mpi
def test_hdf5_is_written_in_turn_and_replicas_write_once(path, monkeypatch):
    array, opened = distinct(7, 5), []
    new_hdf5(path, 0 * array, chunks=(3, 2), compression="gzip")
    monkeypatch.setattr(_dataset_writer, "_SLAB_BYTES", 50)

    def dataset():
        opened.append(h5py.File(path, "r+"))
        return opened[-1]["x"]

    for mesh in square_mesh(), mp.ProcessMesh([mp.world_size() - 1], ["x"]):
        for placements in all_placements(mesh, 2)[::2]:
            opened.clear()
            x = place(array := array + 1, mesh, placements)
            with mp.record_collectives() as log:
                mp.io.write_dataset(x, dataset)
            close(stored_hdf5(path), array)
            assert not any(opened) and (mp.Partial() in placements or log == [])
            blocks, counts = zip(
                *square_mesh().comm().allgather((repr(x.local_slices) * bool(x.local.size), len(opened)))
            )
            assert sum(counts) == 1 + len(set(blocks) - {""})


@mpi
@pytest.mark.skipif(not h5py.get_config().mpi, reason="this h5py is built without MPI")
@pytest.mark.parametrize("chunks", [None, (3, 2)])
def test_parallel_hdf5_is_written_at_once(path, chunks):
    mesh, array = square_mesh(), distinct(7, 5)
    for placements in all_placements(mesh, 2):
        with h5py.File(path, "w", driver="mpio", comm=mesh.comm()) as file:
            file.create_dataset("x", array.shape, array.dtype, chunks=chunks)
            mp.io.write_dataset(place(array, mesh, placements), file, "x")
        close(stored_hdf5(path), array)
    if mp.world_size() > 1:
        with (
            h5py.File(path, "w", driver="mpio", comm=mesh.comm()) as file,
            pytest.raises(mp.ArgumentError, match="filter"),
        ):
            mp.io.write_dataset(array, file.create_dataset("x", array.shape, array.dtype, compression="gzip"))


@mpi
def test_a_dataset_that_does_not_fit_is_left_alone(path, line):
    new_hdf5(path, np.zeros(6))
    folder = new_zarr(path + ".zarr", (6,))
    for x, error in (np.ones(5), mp.ShapeError), (np.ones((6, 1)), mp.ShapeError), (np.ones(6, "f4"), mp.DTypeError):
        for arguments in (folder,), (lambda: h5py.File(path, "r+"), "x"):
            with pytest.raises(error, match="create it with"):
                mp.io.write_dataset(mp.shard_tensor(x, line, ROWS), *arguments)
    for wrong in path, lambda: h5py.File(path, "r+"):
        with pytest.raises(mp.DTypeError, match="expected a dataset"):
            mp.io.write_dataset(np.ones(6), wrong)
    with pytest.raises(mp.TraceError, match="under jit"):
        mp.jit(lambda x: mp.io.write_dataset(x, folder))(np.ones(6))
    assert not stored_hdf5(path).any() and not folder[...].any()


@mpi
@pytest.mark.parametrize("failing", ["open", "write", "close"])
def test_a_write_that_fails_on_one_rank_raises_on_all(path, line, failing):
    x = mp.shard_tensor(distinct(2 * mp.world_size()), line, ROWS)
    new_hdf5(path, np.zeros(x.shape))

    @contextmanager
    def dataset():
        fails = failing if is_last() else None
        with h5py.File(path + "?" * (fails == "open"), "r" if fails == "write" else "r+") as file:
            yield file["x"]
        if fails == "close":
            raise OSError("no space left")

    with pytest.raises(mp.FileError, match=f"rank {mp.world_size() - 1} cannot write"):
        mp.io.write_dataset(x, dataset)
    mp.io.write_dataset(x, lambda: h5py.File(path, "r+"), "x")
    close(x, stored_hdf5(path))


@mpi
def test_datasets_that_ranks_do_not_share_are_refused(path, line, several):
    x, own = mp.shard_tensor(distinct(2 * mp.world_size()), line, ROWS), f"{path}{mp.rank()}"
    like = {"shape": x.shape, "dtype": "f8"}
    with h5py.File(own, "w") as file, pytest.raises(mp.ArgumentError, match="pass a function that opens"):
        mp.io.write_dataset(x, file.create_dataset("x", **like))
    with pytest.raises(mp.ArgumentError, match="keep it in a folder"):
        mp.io.write_dataset(x, zarr.zeros(**like))
    with pytest.raises(mp.MismatchError, match="chunks"):
        mp.io.write_dataset(x, zarr.open_array(own + ".zarr", mode="w", chunks=(1 + is_last(),), **like))
    with pytest.raises(mp.MismatchError, match="rank 1 does not find what rank 0 has written"):
        mp.io.write_dataset(x, zarr.open_array(own + ".zarr", mode="w", chunks=(2,), **like))
    with pytest.raises(mp.MismatchError, match="mode that keeps its contents"):
        mp.io.write_dataset(x, lambda: h5py.File(path, "w").create_dataset("x", **like))


@pytest.mark.slow
def test_a_turn_may_take_longer_than_the_limit_on_a_wait(tmp_path):
    source = """
        import time, h5py
        from mpipar.io import _dataset_writer
        x = mp.shard_tensor(np.arange(32.0), mp.make_mesh(x=2), [mp.Shard(0)])
        if mp.rank() == 0:
            with h5py.File("x.h5", "w") as file:
                file["x"] = np.zeros(32)
            write = h5py.Dataset.__setitem__
            h5py.Dataset.__setitem__ = lambda *arguments: (time.sleep(0.25), write(*arguments))
        _dataset_writer._SLAB_BYTES = 8
        mp.io.write_dataset(x, lambda: h5py.File("x.h5", "r+"), "x")
    """
    job = run_script(2, tmp_path, source, MPIPAR_TIMEOUT=2)
    assert job.returncode == 0, job.stderr
    with h5py.File(tmp_path / "x.h5") as file:
        close(file["x"][...], np.arange(32.0))


@pytest.mark.mpi(min_size=2)
def test_a_lossy_filter_is_refused_before_anything_is_written(mpi_tmp_path):
    path = mpi_tmp_path / "rounded.h5"
    if mp.rank() == 0:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", (9, 4), "f8", scaleoffset=3)
    mp.barrier()
    with pytest.raises(mp.ArgumentError, match="scaleoffset"):
        mp.io.write_dataset(mp.ones((9, 4), mp.float64), lambda: h5py.File(path, "r+"), "x")
    with h5py.File(path) as file:
        assert not file["x"][:].any()
