import json
import math

import numpy as np
import pytest
from files import common, on_rank_zero
from oracles import all_placements, close, distinct, place, square_mesh
from safetensors import safe_open

import mpipar as mp

pytestmark = [pytest.mark.mpi, pytest.mark.quick]


@pytest.fixture
def path(tmp_path):
    return common(tmp_path) / "run.safetensors"


def splitmix64(seed):
    z = (seed + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def documented_checksum(array):
    array = np.atleast_1d(array)
    words = np.frombuffer(array.tobytes(), f"<u{min(array.itemsize, 4)}")
    words = words.reshape(*array.shape, max(1, array.itemsize // 4))
    total = sum(
        int(word) * math.prod(splitmix64(128 * i + d) | 1 for d, i in enumerate((index[-1], *index[:-1])))
        for index, word in np.ndenumerate(words)
    )
    return f"{total % 2**64:016x}"


def damaged(data, key, change):
    """The file with `change` applied to a tensor's bytes."""
    length = int.from_bytes(data[:8], "little")
    start, stop = (8 + length + at for at in json.loads(data[8 : 8 + length])[key]["data_offsets"])
    content = np.frombuffer(data[start:stop], np.uint8).copy()
    change(content)
    assert content.tobytes() != data[start:stop]
    return data[:start] + content.tobytes() + data[stop:]


def zeroed(content):
    content[64:96] = 0


def swapped(content):
    content[:16], content[128:144] = content[128:144].copy(), content[:16].copy()


def shifted(content):
    content[:] = np.roll(content, 8)


def one_bit(content):
    content[-8] ^= 1


def two_signs(content):
    content[[7, 15]] ^= 0x80


def transposed(content):
    content.view(np.float64)[:] = content.view(np.float64).reshape(7, 7).T.flatten()


def test_checksums_are_the_documented_ones_under_every_layout(path):
    assert splitmix64(0) == 0xE220A8397B1DCDAF
    mesh, cube = square_mesh(), distinct(5, 2, 3)
    arrays = {str(dtype): (9 * cube).astype(dtype) for dtype in (mp.bool_, mp.int8, mp.bfloat16, mp.float32, mp.int64)}
    arrays |= {"long": np.arange(17001, dtype=np.int16), "tall": np.arange(17001, dtype=np.int16)[:, None]}
    arrays |= {"scalar": np.array(-2.5), "empty": np.zeros((0, 3))}
    state = {key: mp.tensor(array) for key, array in arrays.items()}
    for n, placements in enumerate(all_placements(mesh, 3, partial=False)):
        arrays[f"cube{n}"], state[f"cube{n}"] = cube, place(cube, mesh, placements)
    mp.save(path, state)
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["mpipar.checksums"]) == {k: documented_checksum(a) for k, a in arrays.items()}


@pytest.mark.parametrize("change", [zeroed, swapped, shifted, one_bit, two_signs, transposed])
def test_damage_is_refused_by_name_under_any_layout_and_changes_nothing(path, change):
    mesh, array = square_mesh(), distinct(7, 7)
    mp.save(path, {"good": mp.tensor(array), "bad": place(array, mesh, [mp.Shard(0), mp.Shard(1)])})
    on_rank_zero(lambda: path.write_bytes(damaged(path.read_bytes(), "bad", change)))
    targets = [place(np.zeros((7, 7), np.float32), mesh, placements) for placements in all_placements(mesh, 2)]
    targets += [mp.zeros((7, 7), mesh=mp.ProcessMesh([mp.world_size() - 1], ["x"]), placements=[mp.Shard(0)])]
    good = mp.zeros((7, 7), mp.float64)
    for bad in targets:
        with pytest.raises(mp.FormatError, match="damaged: wrong checksum of 'bad';"):
            mp.load(path, {"good": good, "bad": bad})
    assert not good.numpy().any() and not targets[0].numpy().any()
    mp.load(path, {"good": good}, strict=False)
    close(good, array)
    mp.load(path, {"bad": good}, strict=False, verify=False)
    assert not np.array_equal(good.numpy(), array)


def test_a_replica_that_alone_reads_other_bytes_is_noticed(path, tmp_path, monkeypatch):
    mp.save(path, {"x": mp.tensor(distinct(7, 7))})
    data, is_last = path.read_bytes(), mp.rank() == mp.world_size() - 1
    (tmp_path / "own").write_bytes(damaged(data, "x", zeroed) if is_last else data)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mp.FormatError, match="wrong checksum of 'x'"):
        mp.load("own", {"x": mp.zeros((7, 7))})


def test_a_tensor_that_is_read_in_several_slabs(path, monkeypatch):
    monkeypatch.setattr("mpipar.io._blocks._SLAB_BYTES", 100)
    mp.save(path, {"x": mp.tensor(distinct(17, 5))})
    x = place(np.zeros((17, 5)), square_mesh(), [mp.Shard(0), mp.Shard(1)])
    mp.load(path, {"x": x})
    close(x, distinct(17, 5))


def test_a_damaged_pretrained_model_is_refused(path):
    mp.models.GPT(7, 4, 8, 1, 2).save_pretrained(path)
    weights = path / "model.safetensors"
    on_rank_zero(
        lambda: weights.write_bytes(damaged(weights.read_bytes(), "transformer.h.0.attn.c_attn.weight", one_bit))
    )
    with pytest.raises(mp.FormatError, match="wrong checksum of 'h.0.attn.c_attn.weight';"):
        mp.models.GPT.from_pretrained(path)
