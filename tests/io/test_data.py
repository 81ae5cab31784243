import bz2
import gzip
import io
import json
import lzma
import os
import signal
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from files import common, on_rank_zero
from oracles import all_placements, close, distinct, place, square_mesh

import mpipar as mp
from mpipar.io._shuffle import shuffled

pytestmark = pytest.mark.mpi
ROWS = {"x": mp.Shard(0), "y": mp.Shard(0)}


@pytest.fixture
def path(tmp_path):
    return common(tmp_path) / "data"


class Squares:
    def __init__(self, item=lambda i: {"x": np.full(3, i * i), "label": (i, i / 2), "tokens": [i, 1]}):
        self.item, self.asked = item, []

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.asked.append(index)
        return self.item(index)


def test_batches_of_arrays_and_memory_maps_under_every_layout(path):
    mesh, x, y = square_mesh(), distinct(11, 3), np.arange(11)
    on_rank_zero(lambda: x.astype(">f8").tofile(path))
    for placements in all_placements(mesh, 2, partial=False):
        loader = mp.io.DataLoader((np.memmap(path, ">f8", "r", shape=x.shape), y), 5, mesh, placements)
        with mp.record_collectives() as log:
            batches = list(loader)
        assert log == [] and len(batches) == len(loader) == 3 and batches[0][0].placements == placements
        for start, (inputs, labels) in zip((0, 5, 10), batches):
            close(inputs, x[start : start + 5])
            close(labels, y[start : start + 5])


def test_a_rank_asks_a_dataset_only_for_its_rows():
    dataset, mine, order = Squares(), [], []
    for batch in mp.io.DataLoader(dataset, 5, square_mesh(), ROWS, shuffle=True):
        index, half = batch["label"]
        mine += index.local.tolist()
        order += index.tolist()
        close(batch["x"], np.tile(index.numpy()[:, None] ** 2, 3))
        assert half.dtype == mp.float32 and batch["tokens"].tolist() == [[i, 1] for i in index.tolist()]
    assert dataset.asked == mine and sorted(order) == list(range(11)) != order
    assert order == next(iter(mp.io.DataLoader(np.arange(11), 11, shuffle=True))).tolist()


def test_ranks_outside_the_mesh_read_nothing():
    dataset, last = Squares(lambda i: i), mp.ProcessMesh([mp.world_size() - 1], ["x"])
    assert next(iter(mp.io.DataLoader(dataset, 3, last, [mp.Shard(0)]))).tolist() == [0, 1, 2]
    assert dataset.asked == ([0, 1, 2] if last.coordinate else [])


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_loader_goes_on_from_any_position(drop_last):
    def make(seed):
        return mp.io.DataLoader(np.arange(7), 3, square_mesh(), ROWS, shuffle=True, seed=seed, drop_last=drop_last)

    loader, states, batches = make(1), [], []
    for _, batch in zip(range(7), loader.forever()):
        states.append(loader.state_dict())
        batches.append(batch.tolist())
    assert list(map(len, batches[:3])) == [3, 3, 3 if drop_last else 1] and batches[0] != batches[len(loader)]
    for state, following in zip(states, batches[1:]):
        (loader := make(2)).load_state_dict(state)
        assert next(iter(loader)).tolist() == following


def test_the_order_is_a_fair_permutation_of_any_length():
    for size in (1, 2, 16, 17, 1000):
        assert sorted(shuffled(np.arange(size), size, 0, 0)) == list(range(size))
    firsts = np.bincount([shuffled(np.arange(1), 13, 0, epoch)[0] for epoch in range(390)], minlength=13)
    assert firsts.min() > 12 and firsts.max() < 52
    assert 0.45 < shuffled(np.arange(1000), 10**15, 0, 0).mean() / 10**15 < 0.55


def test_bad_datasets_are_errors_on_every_rank():
    mesh = square_mesh()
    for dataset, batch, placements, message in [
        (np.arange(3), 0, ROWS, "global_batch"),
        (np.arange(0), 1, ROWS, "has 0 items"),
        ((np.arange(3), np.arange(4)), 1, ROWS, "one number of rows"),
        (iter([1]), 1, ROWS, "__len__ and __getitem__"),
        (np.arange(3), 1, {"x": mp.Partial()}, "Replicate"),
        (Squares(lambda i: np.zeros(1 + (i == 10))), 11, ROWS, r"item 10 has float64\[2\]"),
        (Squares(lambda i: "text" if i == 10 else 1), 11, ROWS, "not str"),
        (Squares(lambda i: np.load("/no/such/file") if i == 10 else 1), 11, ROWS, "cannot read the dataset"),
    ]:
        with pytest.raises(mp.Error, match=message):
            list(mp.io.DataLoader(dataset, batch, mesh, placements))
    for dataset in [np.arange(4) + mp.rank(), Squares(lambda i: mp.rank())] if mp.world_size() > 1 else []:
        with pytest.raises(mp.MismatchError):
            list(mp.io.DataLoader(dataset, 2, mesh, {}))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("byteorder", "<>")
def test_npy_files_by_blocks(path, order, byteorder):
    mesh, path = square_mesh(), path.with_suffix(".npy")
    array = np.asarray(distinct(5, 2, 7), f"{byteorder}f4", order=order)
    on_rank_zero(lambda: np.save(path, array))
    expected = path.read_bytes()
    for placements in all_placements(mesh, 3, partial=False)[1::3]:
        with mp.record_collectives() as log:
            x = mp.io.load_npy(path, mesh, placements)
            mp.io.save_npy(path, x, order=order, byteorder=byteorder)
        assert log == [] and x.dtype == mp.float32 and path.read_bytes() == expected
        close(x.local, array[x.local_slices])


def test_odd_and_bad_npy_files(path):
    for array in (np.array(3), np.zeros((0, 2)), np.array([True, False])):
        mp.io.save_npy(path, array)
        close(np.load(path), array)
        close(mp.io.load_npy(path), array)
    mp.io.save_npy(path, place(distinct(4), square_mesh(), [mp.Partial(), mp.Partial()]))
    close(np.load(path), distinct(4))
    good, objects = path.read_bytes(), io.BytesIO()
    np.save(objects, np.array([{}]))
    for data, message in [(good[:-1], "truncated"), (good[:30], "damaged"), (objects.getvalue(), "pickled")]:
        on_rank_zero(lambda data=data: path.write_bytes(data))
        with pytest.raises(mp.FormatError, match=message):
            mp.io.load_npy(path)


TEXT = "Où est le café? 日本語 😀\n\nA second line,\tand a third:\nthe end.\n"


def test_text_is_the_same_however_it_was_saved(path):
    windows = TEXT.replace("\n", "\r\n")
    forms = [TEXT.encode(), windows.encode(), TEXT.replace("\n", "\r").encode(), TEXT.encode("utf-8-sig")]
    forms += [("\ufeff" + windows).encode(f"utf-{bits}-{end}") for bits in (16, 32) for end in ("le", "be")]
    forms += [TEXT.encode("utf-32"), *(module.compress(windows.encode("utf-16")) for module in (gzip, bz2, lzma))]
    for data in forms:
        on_rank_zero(lambda data=data: path.write_bytes(data))
        assert mp.io.load_text(path).tobytes() == TEXT.encode()
    on_rank_zero(lambda: path.write_bytes(windows.encode() * 9000))  # several pieces
    assert mp.io.load_text(path).tobytes() == TEXT.encode() * 9000


def test_a_named_encoding_is_obeyed(path):
    for text, encoding in [
        ("\xff\xfeabcd", "latin-1"),  # these start as byte-order marks do
        ("\xfe\xffabcd", "cp1252"),
        ("\xef\xbb\xbfabcd", "latin-1"),
        ("one\0two\0six\0", "utf-8"),
        (TEXT, "utf-16-be"),
        (TEXT, "utf-32-le"),
        (TEXT, "utf-16"),
    ]:
        for data in text.encode(encoding), gzip.compress(text.encode(encoding)):
            on_rank_zero(lambda data=data: path.write_bytes(data))
            assert mp.io.load_text(path, encoding=encoding).tobytes() == text.encode()
    on_rank_zero(lambda: path.write_bytes(TEXT.encode("utf-8-sig")))
    assert mp.io.load_text(path, encoding="utf-8").tobytes() == TEXT.encode()


def test_only_one_rank_reads_a_text_and_plain_text_is_not_copied(path, monkeypatch):
    on_rank_zero(lambda: path.write_bytes(TEXT.encode()))
    if mp.rank():
        monkeypatch.delattr("mpipar.io._documents.pieces")
    assert mp.io.load_text(path).filename == path.resolve()


def test_text_that_cannot_be_read_names_the_cause(path):
    with pytest.raises(mp.FileError, match="No such file"):
        mp.io.load_text(path)
    for data, message in [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"\0" * 99, "byte 0x00"),
        (b"one\0two\0six\0", "byte 0x00"),
        ("no mark".encode("utf-16-be"), "byte 0x00.*name its encoding"),
        (gzip.compress(TEXT.encode())[:-9], "compressed, and truncated"),
        (TEXT.encode("utf-16")[:-1], "truncated"),
        ("one\ncafé\n".encode("cp1252"), "not utf-8 text: line 2 has the byte 0xe9"),
    ]:
        on_rank_zero(lambda data=data: path.write_bytes(data))
        with pytest.raises(mp.FormatError, match=message):
            mp.io.load_text(path)
    assert mp.io.Tokenizer().decode(mp.io.load_text(path, encoding="cp1252")) == "one\ncafé\n"
    with pytest.raises(mp.ArgumentError, match="no text encoding"):
        mp.io.load_text(path, encoding="klingon")


RECORDS = [{"id": 1, "text": "one\u2028caf\xe9\r\n\U0001f600", "more": "1"}, {"more": "2", "text": "two"}]


def test_a_field_of_json_lines_gives_documents(path, monkeypatch):
    monkeypatch.setattr("mpipar.io._decoding._PIECE_CHARACTERS", 7)
    first, second = json.dumps(RECORDS[0], ensure_ascii=False), json.dumps(RECORDS[1])
    for data in f"{first}\n{second}".encode(), gzip.compress(f"\r\n{first}\r\n \r\n{second}\r\n".encode("utf-16")):
        on_rank_zero(lambda data=data: path.write_bytes(data))
        assert mp.io.load_text(path, field="text").tobytes().decode() == f"{RECORDS[0]['text']}\n\ntwo\n\n"
    assert mp.io.load_text(path, field=["more", "text"]).tobytes().endswith(b"\n\n2\ntwo\n\n")


def test_json_lines_without_a_field_give_one_warning(path):
    on_rank_zero(lambda: path.write_text(f"{json.dumps(RECORDS[1])}\n" * 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        assert mp.io.load_text(path).tobytes() == path.read_bytes()
        on_rank_zero(lambda: path.write_text("{A text} in braces"))
        mp.io.load_text(path)
    assert ["--field, one of 'more', 'text'" in str(x.message) for x in caught] == [True] * (mp.rank() == 0)


def test_a_bad_line_is_named_on_every_rank(path):
    for line, message in [
        ('{"text": "cut', "is not JSON"),
        ('{"text": "a"} {"text": "b"}', "is not JSON .Extra data: column 15"),
        ('[{"text": "a"}]', "is an array"),
        ('{"body": "a"}', "has no field 'text' .it has 'body'"),
        ('{"text": null}', "'text' is null"),
        ('{"text": 5}', "'text' is a number"),
        ('{"text": "\\ud83d"}', "half of a character"),
    ]:
        on_rank_zero(lambda line=line: path.write_text(f'{{"text": "fine"}}\n\n{line}\n'))
        with pytest.raises(mp.FormatError, match=f"{path.name}, line 3.*{message}"):
            mp.io.load_text(path, field="text")


def test_a_folder_is_its_files_in_order(path):
    def write():
        (path / "b").mkdir(parents=True)
        (path / "b" / "loop").symlink_to(path)
        for name, text in {"c.txt": "three", "b/x": "two", "a.md": "one", "empty": "", ".hidden": "\0"}.items():
            (path / name).write_text(text)

    on_rank_zero(write)
    assert mp.io.load_text(path).tobytes() == b"one\n\ntwo\n\nthree\n\n"
    with pytest.raises(mp.FormatError, match="has no .*jsonl"):
        mp.io.load_text(path, field="text")
    on_rank_zero(lambda: (path / "b" / "y.jsonl.gz").write_bytes(gzip.compress(b'{"text": "four"}')))
    with pytest.warns(UserWarning, match="skipped .*a.md") if mp.rank() == 0 else nullcontext():
        assert mp.io.load_text(path, field="text").tobytes() == b"four\n\n"
    on_rank_zero(lambda: (path / "b" / "gone").symlink_to(path / "nowhere"))
    with pytest.raises(mp.FileError, match="gone: it is a broken link"):
        mp.io.load_text(path)


def test_a_text_that_has_been_read_is_closed(path):
    on_rank_zero(lambda: path.write_bytes(b"one\r\n"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mp.io.load_text(path)
    assert [str(warning.message) for warning in caught] == []


def test_a_resumed_log_drops_the_steps_that_come_again(path):
    on_rank_zero(lambda: path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"st'))
    mp.io.StepLog(path, keep=2).write(3, loss=np.float32(0.5))
    assert list(map(json.loads, path.read_text().splitlines())) == [{"step": 1}, {"step": 2}, {"step": 3, "loss": 0.5}]
    with pytest.raises(mp.FileError, match="cannot write"):
        mp.io.StepLog(path / "deeper")


def test_all_ranks_learn_of_a_signal_to_one():
    before = signal.getsignal(signal.SIGTERM)
    with mp.io.StopSignal() as stop:
        assert not stop.received()
        if mp.rank() == mp.world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        assert stop.received()
    assert signal.getsignal(signal.SIGTERM) == before
