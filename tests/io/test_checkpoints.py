import json
import os
import pickle
import resource
import struct
import tracemalloc
import warnings

import numpy as np
import pytest
from files import STORED, common, on_rank_zero
from jobs import run_script
from oracles import all_placements, close, distinct, place, square_mesh
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mpipar as mp
from mpipar.compat import paddle

pytestmark = pytest.mark.meshes

VERSION_1 = STORED / "checkpoint_v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return common(tmp_path) / "run.safetensors"


@pytest.mark.mpi
def test_any_layout_is_saved_whole_and_loads_into_any_other(path):
    mesh, array = square_mesh(), distinct(5, 2, 7)
    layouts = all_placements(mesh, 3)
    mp.save(path, {"x": [place(array + n, mesh, p) for n, p in enumerate(layouts)]})
    for key, stored in load_file(path).items():
        close(stored, array + int(key.removeprefix("x.")))
    targets = [place(array * 0, mesh, p) for p in layouts[7:] + layouts[:7]]
    with mp.record_collectives() as log:
        mp.load(path, {"x": targets})
    assert log == [] and [x.placements for x in targets] == layouts[7:] + layouts[:7]
    for n, x in enumerate(targets):
        close(x, array + n)


@pytest.mark.mpi
def test_every_dtype_scalars_empty_tensors_and_sub_meshes(path):
    dtypes = [mp.bool_, mp.int8, mp.uint16, mp.int32, mp.uint64, mp.bfloat16, mp.float16, mp.float32, mp.float64]
    arrays = {dtype.name: np.arange(15).reshape(3, 5).astype(dtype) for dtype in dtypes}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3))}
    last = mp.ProcessMesh([mp.world_size() - 1], ["x"])
    state = {key: mp.shard_tensor(array, last, [mp.Replicate()]) for key, array in arrays.items()}
    state["transposed"], arrays["transposed"] = mp.tensor(arrays["int32"]).T, arrays["int32"].T
    with mp.record_collectives() as log:
        mp.save(path, state)
    assert log == []
    loaded = {key: mp.zeros(array.shape, array.dtype) for key, array in arrays.items()}
    mp.load(path, loaded)
    for found in (load_file(path), {key: x.numpy() for key, x in loaded.items()}):
        assert {k: (a.dtype, a.shape, a.tobytes()) for k, a in found.items()} == {
            k: (a.dtype, a.shape, a.tobytes()) for k, a in arrays.items()
        }


def make_run(mesh, seed, shard_over=None):
    mp.random.seed(seed)
    model = mp.nn.Sequential(mp.nn.Linear(3, 5), mp.nn.Dropout(0.3), mp.nn.Linear(5, 1))
    mp.parallelize(model, mesh, {"0.weight": {"tp": mp.Shard(1)}, "2.weight": {"tp": mp.Shard(0)}})
    optimizer = mp.optim.AdamW(model.parameters(), 0.1 / (1 + seed), shard_over=shard_over)
    data = distinct(11, 3, dtype=np.float32)
    loader = mp.io.DataLoader(data, 4, mesh, {"dp": mp.Shard(0)}, shuffle=True, seed=seed, drop_last=True)

    def step(x):
        loss = ((model(x) - 1) ** 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return {"model": model, "optimizer": optimizer, "loader": loader}, step


def losses(state, step, count):
    return [step(next(iter(state["loader"]))).item() for _ in range(count)]


@pytest.mark.mpi
def test_a_run_goes_on_under_another_mesh_with_its_optimizer_data_and_dropout(path):
    state, step = make_run(mp.make_mesh(dp=-1, tp=1), 0, "dp")
    losses(state, step, 3)
    mp.save(path, state | {"step": np.int64(3), "more": {"best": float("inf"), "names": ["é", None]}})
    expected = losses(state, step, 4)
    state, step = make_run(mp.make_mesh(dp=1, tp=-1), 1)
    step = mp.jit(step)
    for _ in range(2):  # before and after the step has been compiled
        assert mp.load(path, state) == {"step": 3, "more": {"best": float("inf"), "names": ["é", None]}}
        close(np.float32(losses(state, step, 4)), expected)


@pytest.mark.mpi
def test_the_stored_file_of_version_1_opens():
    model = mp.nn.Linear(2, 3)
    optimizer = mp.optim.SGD(model.parameters(), 1.0, momentum=0.9)
    loader = mp.io.DataLoader(np.arange(10), 4, shuffle=True)
    assert mp.load(VERSION_1, {"model": model, "optimizer": optimizer, "loader": loader}) == {"step": 1}
    assert model.weight.tolist() == [[-0.5, 0.5, 1.5], [2, 3, 4]] and model.bias.tolist() == [0.5, 1.5, 2.5]
    assert optimizer.lr == 0.5 and optimizer.state_dict()["state.0.momentum"].tolist() == [[1, 1, 1], [2, 2, 2]]
    assert [batch.tolist() for batch in loader] == [[6, 5, 9, 4], [0, 2]]
    assert mp.random.integers(3, 1000).tolist() == [584, 212, 324]


@pytest.mark.mpi
def test_tied_weights_renaming_metadata_and_partial_loads(path):
    model = mp.models.GPT(7, 4, 4, 1, 1)
    mp.save(path, model, metadata={"note": "hello", "n": [1]}, rename={"head.norm.bias": "b", "head.norm.weight": None})
    with safe_open(path, "np") as file:
        assert set(file.keys()) == set(model.state_dict()) - {"head.norm.bias", "head.norm.weight"} | {"b"}
        assert {"note": "hello", "n": "[1]", "mpipar.format_version": "2"}.items() <= file.metadata().items()
    other, kept = mp.zeros((7, 4), mp.float64), mp.ones(2)
    state = {"head": other, "kept": kept, "embed": {"tokens.weight": other}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mp.load(path, state, strict=False)
    assert ["nothing for 'kept', so" in str(warning.message) for warning in caught] == [True] * (mp.rank() == 0)
    close(other, model.head.weight.numpy())
    close(kept, [1, 1])
    with pytest.raises(mp.FormatError, match="missing in the file: 'model.embed.tokens.weight'"):
        mp.load(path, {"model": model}, strict=False)


@pytest.mark.mpi
def test_a_file_of_another_tool_loads(path):
    on_rank_zero(lambda: save_file({"W": distinct(2, 3, dtype=np.float16)}, path))
    layer = mp.nn.Linear(2, 3, bias=False)
    assert mp.load(path, layer, rename=lambda key: key[0].upper()) == {}
    close(layer.weight, distinct(2, 3, dtype=np.float16))
    assert layer.weight.requires_grad and layer.weight.dtype == mp.float32


def test_a_tensor_whose_shape_is_a_list(path):
    saved, layer = paddle.nn.Linear(2, 3), paddle.nn.Linear(2, 3)
    mp.save(path, saved)
    mp.load(path, layer)
    mp.io.save_npy(path, layer.weight)
    close(np.load(path), saved.weight.numpy())


def edited(data, change):
    length = struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[8 + length :]


def entry(key, **fields):
    return lambda data: edited(data, lambda header: header[key].update(fields))


DAMAGE = [
    (lambda data: b"", "is empty"),
    (lambda data: data[:20], "truncated"),
    (lambda data: data[:-1], "truncated.*'b'"),
    (lambda data: data + b"x", "1 bytes follow"),
    (lambda data: pickle.dumps({"a": 1}), "not a safetensors file.*pickle"),
    (lambda data: b"some text that is long enough", "not a safetensors file"),
    (lambda data: struct.pack("<Q", 2**62) + data[8:], "claims a header"),
    (lambda data: data[:9] + b"?" + data[10:], "not JSON"),
    (entry("b", shape=[2**40, 2**40]), "'b' is damaged"),
    (entry("b", shape=[2**50], data_offsets=[12, 12 + 2**52]), "truncated.*'b'"),
    (entry("b", shape=[-2, -2]), "'b' is damaged"),
    (entry("b", data_offsets=[0, 16]), "'b' does not start"),
    (entry("b", dtype="F8_E4M3"), "'b' has the dtype"),
    (entry("b", shape=[4]), r"wrong shape of 'b' \(\[4\] in the file, \[2, 2\] here\)"),
    (lambda data: data.replace(b'"b"', b'"c"'), "missing in the file: 'b'; surplus in the file: 'c'"),
    (entry("__metadata__", **{"mpipar.format_version": "3"}), "format version 3.*upgrade"),
    (entry("__metadata__", **{"mpipar.values": '{"step": 2}'}), "wrong checksum of the mpipar.* entries"),
    (entry("__metadata__", **{"mpipar.checksums": '{"a": 1}'}), "mpipar.checksums entry"),
    (entry("__metadata__", **{"mpipar.optimizers": "[[[], [[[], [], null, 0, null]]]]"}), "mpipar.optimizers entry"),
    (lambda data: data[:-1] + b"\1", "wrong checksum of 'b'"),
    (entry("__metadata__", **{"mpipar.random": '{"seed": -1}'}), "damaged"),
    (entry("__metadata__", **{"mpipar.loaders": '{"loader": {"epoch": 1}}'}), "loader 'loader'"),
    (entry("__metadata__", **{"mpipar.loaders": "{}"}), "loader 'loader' is missing"),
]


@pytest.mark.mpi
def test_a_bad_file_is_an_error_on_every_rank_and_changes_nothing(path):
    loader = mp.io.DataLoader(np.arange(9), 2)
    mp.save(path, {"a": mp.zeros(3), "b": mp.zeros((2, 2)), "loader": loader})
    good, state = path.read_bytes(), {"a": mp.ones(3), "b": mp.ones((2, 2)), "loader": loader}
    next(iter(loader))
    mp.random.seed(5)
    expected = mp.random.uniform(3).numpy()
    mp.random.seed(5)
    for damage, message in DAMAGE:
        on_rank_zero(lambda damage=damage: path.write_bytes(damage(good)))
        with pytest.raises(mp.FormatError, match=message):
            mp.load(path, state)
    on_rank_zero(lambda: path.write_bytes(good))
    with pytest.raises(mp.FormatError, match="wrong dtype of 'b'"):
        mp.load(path, state | {"b": mp.ones((2, 2), mp.int32)})
    with pytest.raises(FileNotFoundError, match="cannot read"):
        mp.load(path.with_name("absent"), state)
    assert state["a"].tolist() == [1, 1, 1] and loader.state_dict()["position"] == 2
    close(mp.random.uniform(3), expected)


@pytest.mark.mpi
def test_an_unknown_dtype_is_no_error_in_a_tensor_that_is_not_wanted(path):
    on_rank_zero(lambda: save_file({"a": distinct(3), "scales": np.ones((2, 3), np.uint8)}, path))
    on_rank_zero(lambda: path.write_bytes(entry("scales", dtype="F4", shape=[2, 6])(path.read_bytes())))
    a = mp.zeros(3, mp.float64)
    mp.load(path, {"a": a}, strict=False)
    close(a, distinct(3))
    with pytest.raises(mp.FormatError, match="'scales' has the dtype 'F4'"):
        mp.load(path, {"a": a, "scales": mp.zeros(6, mp.uint8)})


@pytest.mark.mpi
def test_what_cannot_be_saved_is_refused(path):
    x = mp.ones(2)
    for arguments, message in [
        ((path, x), "state is a Module or a dict"),
        ((path, {"array": np.ones(2)}), "'array' is no JSON value.*mp.tensor"),
        ((path, {"a.b": x, "a": {"b": x + 1}}), "two tensors"),
        ((path, {"x": x}, {"mpipar.values": "1"}), "metadata"),
        ((path, {"x": x, "y": x + 1}, None, {"x": "y"}), "a string of its own"),
        ((path, {"x": x}, None, {"z": "x"}), "'z' is no path"),
        ((path.parent, {"x": x}), "is a folder"),
        ((path / "deeper", {"x": x}), "cannot write"),
    ]:
        with pytest.raises(mp.Error, match=message):
            mp.save(*arguments)
    if mp.world_size() > 1:
        with pytest.raises(mp.MismatchError, match="same path"):
            mp.save(f"{path}{mp.rank()}", {"x": x})
        with pytest.raises(mp.MismatchError, match="same state"):
            mp.save(path, {"x": x, "y": x + 1} if mp.rank() else {"x": x})
    assert os.listdir(path.parent) == []


@pytest.mark.mpi
def test_a_rank_needs_memory_only_for_its_blocks(path):
    mesh = mp.make_mesh(x=-1)
    x = mp.ones((512, 4096), mesh=mesh, placements=[mp.Shard(1)])
    tracemalloc.start()
    mp.save(path, {"x": x})
    mp.load(path, {"x": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.local.nbytes + 500_000


@pytest.mark.mpi
def test_a_full_disk_on_one_rank_leaves_the_previous_file(path):
    mp.save(path, {"x": mp.ones(3)})
    big = mp.zeros((256, 4096), mesh=mp.make_mesh(x=-1), placements=[mp.Shard(1)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if mp.rank() == mp.world_size() - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))  # it fails while others still need its blocks
    try:
        with pytest.raises(mp.FileError, match="cannot write"):
            mp.save(path, {"x": big})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_file(path)["x"].tolist() == [1, 1, 1] and os.listdir(path.parent) == [path.name]


def test_a_link_and_permissions_survive_and_a_dry_run_writes_nothing(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    mp.save(link, {"x": mp.zeros(2)})
    path.chmod(0o600)
    mp.save(link, {"x": mp.ones(2)})
    with mp.dry_run(4, 1):
        x = mp.zeros(2, mesh=mp.make_mesh(x=4), placements=[mp.Shard(0)])
        mp.load(link, {"x": x})
        mp.save(link, {"x": x + 1})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and load_file(path)["x"].tolist() == [1, 1]


KILLED = """
import os, signal
victim, name, count, number = os.environ["KILL"].split()
real, calls = getattr(os, name), []

def dying(*args):
    calls.append(name)
    if len(calls) == int(count) and mp.rank() == int(victim):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*args)

mesh = mp.make_mesh(x=2)
state = {key: mp.full((64, 1024), int(number), mesh=mesh, placements=[mp.Shard(1)]) for key in "ab"}
setattr(os, name, dying)
mp.save("run.safetensors", state | {"number": int(number)})
"""


def test_a_job_killed_at_any_point_of_a_save_leaves_a_whole_checkpoint(path):
    state = {key: mp.zeros((64, 1024), mp.int64) for key in "ab"}
    mp.save(path, state | {"number": 0})
    before_rename = ["0 pwrite 1", "1 pwrite 1", "0 pwrite 2", "1 pwrite 2", "0 fsync 1", "1 fsync 1", "0 replace 1"]
    for number, point in enumerate([*before_rename, "0 fsync 2"], 1):
        assert run_script(2, path.parent, KILLED, KILL=f"{point} {number}").returncode != 0, point
        expected = 0 if point in before_rename else number
        assert mp.load(path, state) == {"number": expected}
        assert all((x.numpy() == expected).all() for x in state.values())
        assert len(list(path.parent.glob(".*.partial"))) == (point in before_rename)
