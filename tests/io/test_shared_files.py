"""The rules that make a file right when its writers and readers are on different NFS clients."""

import os

import numpy as np
import pytest
from files import common, on_rank_zero
from oracles import all_placements, place, square_mesh
from safetensors.numpy import load_file

import mpipar as mp

pytestmark = pytest.mark.mpi
LARGEST_PAGE = 256 * 1024
WHOLE = np.arange(1, 1 + 5 * 301 * 129, dtype=np.float32).reshape(5, 301, 129)


@pytest.fixture
def folder(tmp_path):
    return common(tmp_path)


@pytest.fixture
def writes(monkeypatch):
    """A function that returns each rank's byte ranges since its last call, by inode."""
    ranges, real = [], os.pwrite

    def pwrite(descriptor, data, offset):
        done = real(descriptor, data, offset)
        ranges.append((os.fstat(descriptor).st_ino, offset, offset + done))
        return done

    def collect(path):
        mine = [(start, stop) for inode, start, stop in ranges if inode == path.stat().st_ino]
        ranges.clear()
        return mp.make_mesh(all=-1).comm().allgather(mine)

    monkeypatch.setattr(os, "pwrite", pwrite)
    return collect


def assert_pages_are_written_once_and_whole(by_rank, path):
    starts, stops = zip(*sorted(span for spans in by_rank for span in spans))
    assert [*starts, path.stat().st_size] == [0, *stops]
    assert all(start % LARGEST_PAGE == 0 for start in starts)


def test_no_page_of_a_checkpoint_has_two_writers(folder, writes):
    mesh, path = square_mesh(), folder / "x"
    small = {"bytes": WHOLE[0, :7].astype(np.uint8), "wide": WHOLE[:, 0].astype(np.float64)}
    for placements in all_placements(mesh, 3, partial=False)[::2]:
        state = {key: place(array, mesh, [mp.Shard(1), mp.Replicate()]) for key, array in small.items()}
        mp.save(path, state | {"x": place(WHOLE, mesh, placements), "longer on other ranks": "." * 99 * mp.rank()})
        assert_pages_are_written_once_and_whole(writes(path), path)
        np.testing.assert_equal(load_file(path), small | {"x": WHOLE})


def test_a_header_of_several_stripes(folder, writes):
    path, notes = folder / "x", {"notes": "n" * (2 * LARGEST_PAGE + 5)}
    mp.save(path, notes | {"x": place(WHOLE, square_mesh(), [mp.Shard(2), mp.Shard(1)])})
    assert_pages_are_written_once_and_whole(writes(path), path)
    x = mp.zeros(WHOLE.shape)
    assert mp.load(path, {"x": x}) == notes and np.array_equal(x.numpy(), WHOLE)


@pytest.mark.parametrize("order, byteorder", ["C<", "F>"])
def test_no_page_of_a_npy_file_has_two_writers(folder, writes, order, byteorder):
    mesh, path = square_mesh(), folder / "x.npy"
    for whole in WHOLE, WHOLE.reshape(1, -1, 1):  # in the second, one row is longer than a stripe
        for dim in range(3):
            mp.io.save_npy(path, place(whole, mesh, [mp.Shard(dim), mp.Shard(1)]), order=order, byteorder=byteorder)
            assert_pages_are_written_once_and_whole(writes(path), path)
            assert np.array_equal(np.load(path), whole)


def test_no_page_of_a_pretrained_model_has_two_writers(folder, writes):
    sizes, path = (999, 8, 96, 1, 12), folder / "new" / "model.safetensors"
    model = mp.models.GPT(*sizes, mesh=mp.make_mesh(tp=-1))
    model.save_pretrained(path.parent)
    assert_pages_are_written_once_and_whole(writes(path), path)
    again = mp.models.GPT.from_pretrained(path.parent).state_dict()
    assert all(np.array_equal(x.numpy(), again[key].numpy()) for key, x in model.state_dict().items())


@pytest.mark.parametrize("dim", [0, 1])
def test_ranks_share_the_writing(folder, writes, dim):
    ranks, path = mp.world_size(), folder / "x.npy"
    mp.io.save_npy(path, mp.ones((256 * ranks, 1024), mesh=mp.make_mesh(x=-1), placements=[mp.Shard(dim)]))
    assert all(4 <= len(spans) <= 5 for spans in writes(path))


def test_a_rank_opens_the_folders_before_it_looks_for_what_another_has_written(folder, monkeypatch):
    """That is what makes an NFS client drop the names that it has cached."""
    target, link = folder / "runs" / "x", folder / "links" / "latest"
    on_rank_zero(lambda: (target.parent.mkdir(), link.parent.mkdir(), link.symlink_to(target)))
    opened, real = [], os.open

    def spy(path, *args):
        descriptor = real(path, *args)
        opened.append((os.path.realpath(path), target.exists()))
        return descriptor

    monkeypatch.setattr(os, "open", spy)
    mp.io.save_npy(link, WHOLE[0])
    assert (os.path.realpath(target.parent), True) == opened[-1]
    opened.clear()
    mp.io.load_npy(link)
    assert {os.path.realpath(path) for path in (folder, link.parent, target.parent)} <= {path for path, _ in opened}


def test_every_rank_reads_the_folder_after_a_file_has_been_replaced(folder, monkeypatch):
    """That also drops a name whose old file the client holds a delegation of."""
    path, seen = folder / "x.npy", []
    mp.io.save_npy(path, np.array(1))
    monkeypatch.setattr(os, "listdir", lambda listed: seen.append((listed, np.load(path).item())))
    mp.io.save_npy(path, np.array(2))
    assert seen == [(folder.resolve(), 2)]
