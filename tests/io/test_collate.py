from collections import UserDict, namedtuple
from functools import partial

import numpy as np
import pytest
from oracles import square_mesh

import mpipar as mp
from mpipar import Shard
from mpipar.io import DataLoader, pad_batch

LENGTHS = [1, 2, 0, 3, 9, 4, 2]
ITEMS = [{"tokens": list(range(10 * row, 10 * row + n)), "row": row} for row, n in enumerate(LENGTHS)]


@pytest.mark.mpi
@pytest.mark.parametrize("shuffle", [False, True])
def test_all_ranks_pad_to_the_longest_row_of_the_global_batch(shuffle):
    collate, seen = partial(pad_batch, multiple=4, value={"tokens": -1}), []
    for batch in DataLoader(ITEMS, 5, square_mesh(), [Shard(1), Shard(0)], shuffle=shuffle, collate_fn=collate):
        rows = batch["row"].tolist()
        length = 12 if 4 in rows else 4
        assert batch["tokens"].tolist() == [(ITEMS[row]["tokens"] + [-1] * length)[:length] for row in rows]
        assert batch["tokens"].placements == [Shard(1), Shard(0)] and batch["tokens"].dtype == mp.int64
        seen += rows
    assert seen == [row for batch in DataLoader(np.arange(7), 5, shuffle=shuffle) for row in batch.tolist()]


@pytest.mark.mpi
def test_a_collate_function_sees_the_whole_batch_and_may_return_anything():
    def collate(items):
        x = np.stack([x for x, _ in items])
        labels = [y for _, y in items]
        return [x - x.mean(0), UserDict(labels=labels, names=[f"#{y}" for y in labels], rows=len(x)), mp.tensor(x)]

    data, first = np.arange(12.0).reshape(4, 3) ** 2, mp.make_mesh(pp=-1, dp=1).select(pp=0)
    for mesh in mp.make_mesh(dp=-1), first:
        centred, rest, same = next(iter(DataLoader((data, np.arange(4)), 3, mesh, [Shard(0)], collate_fn=collate)))
        np.testing.assert_array_equal(centred.numpy(), data[:3] - data[:3].mean(0))
        assert rest["labels"].tolist() == [0, 1, 2] and rest["names"] == ["#0", "#1", "#2"] and rest["rows"] == 3
        assert same.tolist() == data[:3].tolist() and same.placements == centred.placements == [Shard(0)]


@pytest.mark.mpi(min_size=2)
def test_ranks_that_collate_differently_all_stop():
    with pytest.raises(mp.MismatchError, match="the result of collate_fn"):
        next(iter(DataLoader(ITEMS, 2, collate_fn=lambda items: np.zeros(2 + mp.rank()))))


def test_a_dry_run_gets_the_real_shapes():
    with mp.dry_run(4, rank=1):
        loader = DataLoader(ITEMS, 5, mp.make_mesh(dp=4), [Shard(0)], collate_fn=partial(pad_batch, multiple=2))
        assert [batch["tokens"].shape for batch in loader] == [(5, 10), (2, 4)]


def test_each_field_has_its_own_length_and_pad_value():
    Pair = namedtuple("Pair", "frames text")
    items = [Pair(np.ones((3, 2), np.float16), [7]), Pair(np.full((1, 2), 2, np.float16), [8, 9])]
    batch = pad_batch(items, 2, (-np.inf, -100))
    assert batch.frames.dtype == np.float16 and batch.text.tolist() == [[7, -100], [8, 9]]
    assert batch.frames[..., 1].tolist() == [[1, 1, 1, -np.inf], [2, -np.inf, -np.inf, -np.inf]]
    assert pad_batch([[1] * 32, []]).shape == (2, 32) and pad_batch([[1] * 33]).shape == (1, 64)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: pad_batch([]), "one or more items"),
        (lambda: pad_batch([[1]], 0), "multiple is a whole number"),
        (lambda: pad_batch([np.uint8([1])], value=-100), "uint8, which cannot hold the pad value -100"),
        (lambda: pad_batch([{"a": [1]}], value={"b": 1}), r"do not fit the fields \['a'\]"),
        (lambda: pad_batch([([1], [2])], value=(1,)), "do not fit the fields"),
        (lambda: pad_batch([[1]], value=(1, 2)), "padded with a number"),
        (lambda: pad_batch([{"a": [1]}, {"b": [1]}]), "the same fields"),
        (lambda: pad_batch([(np.ones((1, 2)),), (np.ones((1, 3)),)]), r"only in their length, but item\[0\]"),
        (lambda: pad_batch([1, []]), "only in their length"),
        (lambda: pad_batch([{"a": [1], "text": "one"}]), r"the field \['text'\] is no array of numbers; leave it out"),
        (lambda: DataLoader({"a": [[1], [1, 2]]}, 2), r"the field \['a'\] .* collate_fn"),
        (lambda: DataLoader(np.array([[1], [1, 2]], object), 2), "array of objects .* collate_fn"),
        (lambda: DataLoader({"a": [1, 2], "b": [3]}, 2, collate_fn=list), r"one number of rows, not \[2, 1\]"),
        (lambda: DataLoader(ITEMS, 2, collate_fn="pad"), "collate_fn is a function"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(mp.Error, match=words):
        call()


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_columns_may_hold_sequences_and_strings(kind):
    tokens = [item["tokens"] for item in ITEMS]
    columns = kind(tokens=tokens, row=np.arange(7))
    for found, expected in zip(*(DataLoader(x, 3, collate_fn=pad_batch) for x in (columns, ITEMS)), strict=True):
        assert {key: x.tolist() for key, x in found.items()} == {key: x.tolist() for key, x in expected.items()}
    [batch] = DataLoader(np.array(tokens, object), 7, collate_fn=pad_batch)
    assert batch.tolist() == pad_batch(tokens).tolist()
    texts = DataLoader(kind(text=["a", "bc", "d"]), 2, collate_fn=lambda items: [x["text"] for x in items])
    assert list(texts) == [["a", "bc"], ["d"]]
    assert [batch["x"].tolist() for batch in DataLoader(kind(x=[4, 5, 6]), 2)] == [[4, 5], [6]]
