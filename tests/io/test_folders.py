"""`load` of a Hugging Face folder, and of a part of a file."""

import json

import numpy as np
import pytest
from files import common, on_rank_zero
from oracles import close, distinct, square_mesh
from safetensors.numpy import save_file

import mpipar as mp
from mpipar import Shard, nn

TABLE, BIAS = distinct(5, 3, dtype=np.float32), distinct(3, dtype=np.float32, seed=1)


def tied_model():
    model = nn.Module()
    model.embed, model.head = nn.Embedding(5, 3), nn.Linear(5, 3)
    model.head.weight = model.embed.weight
    return mp.parallelize(model, square_mesh(), {"**": {"y": Shard(0)}})


def folder_of(tmp_path, *parts):
    def write():
        names = [f"model-{n}.safetensors" for n in range(len(parts))] if len(parts) > 1 else ["model.safetensors"]
        for name, part in zip(names, parts):
            save_file(part, tmp_path / name, {"format": "pt"})
        if len(parts) > 1:
            index = {"weight_map": {key: name for name, part in zip(names, parts) for key in part}}
            (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    on_rank_zero(write)
    return common(tmp_path)


@pytest.mark.mpi
@pytest.mark.parametrize(
    "parts",
    [
        [{"embed.weight": TABLE, "head.bias": BIAS}],
        [{"head.bias": BIAS}, {"head.weight": TABLE}],
        [{"embed.weight": TABLE}, {"head.weight": TABLE, "head.bias": BIAS}],
    ],
)
def test_a_folder_loads_with_a_tied_tensor_under_any_of_its_keys(tmp_path, parts):
    model = tied_model()
    assert mp.load(folder_of(tmp_path, *parts), model) == {}
    close(model.embed.weight, TABLE)
    close(model.head.bias, BIAS)


@pytest.mark.mpi
def test_copies_of_a_tied_tensor_that_differ_in_one_block_stop_all_ranks(tmp_path):
    model, other = tied_model(), TABLE.copy()
    other[-1, -1] += 1
    before = model.head.bias.numpy()
    folder = folder_of(tmp_path, {"embed.weight": TABLE}, {"head.weight": other, "head.bias": BIAS})
    with pytest.raises(mp.FormatError, match="'embed.weight' and 'head.weight' differ in the file"):
        mp.load(folder, model)
    close(model.head.bias, before)
    mp.load(folder, model, strict=False, rename={"embed.weight": None})
    close(model.embed.weight, other)


def test_an_incomplete_or_ambiguous_folder_is_refused(tmp_path):
    with pytest.raises(mp.FileError, match="there is no model.safetensors in"):
        mp.load(tmp_path, tied_model())
    folder_of(tmp_path, {"head.weight": TABLE, "head.bias": BIAS}, {"head.bias": BIAS})
    with pytest.raises(mp.FormatError, match="'head.bias' is stored twice"):
        mp.load(tmp_path, tied_model())
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(mp.FileError, match="model-1.safetensors, which the folder's index lists"):
        mp.load(tmp_path, tied_model())


def test_the_random_stream_can_be_left_alone(tmp_path):
    def draw_after(seed, work):
        mp.random.seed(seed)
        work()
        return mp.random.integers(3, 1000).tolist()

    path = tmp_path / "run"
    saved, own = draw_after(1, lambda: mp.save(path, {})), draw_after(2, lambda: None)
    assert draw_after(2, lambda: mp.load(path, {}, random=False)) == own != saved
    assert draw_after(2, lambda: mp.load(path, {})) == saved


def test_a_partial_load_names_the_tensors_and_loaders_that_it_leaves(tmp_path):
    state = {"head": nn.Linear(5, 3), "skipped": mp.ones(1), "data": mp.io.DataLoader(TABLE, 2)}
    with pytest.warns(UserWarning, match="has nothing for 'head.weight', 'data', so"):
        mp.load(folder_of(tmp_path, {"head.bias": BIAS, "more": BIAS}), state, False, {"skipped": None})
    close(state["head"].bias, BIAS)
