"""The kernel cache under damage, sharing and distrust, and life without a compiler."""

import ctypes
import errno
import fcntl
import os
import stat
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import run_script

from mpipar._backends.c import cache, store

USUAL_CACHE = cache.directory()
"""For jobs that test the compiler and not the cache, so that they need not build the hand-written kernels again."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPIPAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


def build(number):
    return cache.build([f"int answer(void) {{ return {number}; }}"])[0]


def answer(path):
    return ctypes.CDLL(str(path)).answer()


def test_a_library_is_built_once_in_a_private_folder(folder):
    path = build(1)
    inode = path.stat().st_ino
    assert (answer(path), build(1).stat().st_ino, list(folder.iterdir())) == (1, inode, [path])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:4000], lambda b: b[:5000] + b"?" + b[5001:]])
def test_a_damaged_library_is_built_again(damage):
    path = build(2)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert build(2).read_bytes() == whole and answer(path) == 2


def test_a_library_under_the_wrong_name_is_built_again():
    path = build(3)
    path.write_bytes(build(4).read_bytes())
    assert answer(build(3)) == 3


@pytest.mark.parametrize("opened", ["cache", "."])
def test_a_folder_that_others_can_write_to_is_not_trusted(folder, opened, monkeypatch):
    folder = folder.parent / "open" / "cache"
    monkeypatch.setenv("MPIPAR_CACHE", str(folder))
    planted = build(5)
    (folder.parent / opened).chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write") as caught:
        cache.warn_if_distrusted()
        cache.warn_if_distrusted()
    paths = build(5), build(6)
    assert len(caught) == 1 and [*map(answer, paths)] == [5, 6]
    assert planted not in paths and list(folder.iterdir()) == [planted]


def test_only_rank_zero_of_the_world_warns_of_a_distrusted_folder(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    source = """
        import os
        mp.init()
        os.environ["PMI_RANK"] = os.environ["OMPI_COMM_WORLD_RANK"] = "0"  # as under a launcher that sets neither
        mp.print([mp.jit(lambda x: x * k)(mp.ones(())).item() for k in (2, 3)])
    """
    job = run_script(2, tmp_path, source, MPIPAR_CACHE=str(tmp_path / "open"), PYTHONWARNINGS="")
    assert (job.returncode, job.stdout, job.stderr.count("is not used")) == (0, "[2.0, 3.0]\n", 1), job.stderr


def test_a_file_that_others_can_write_to_is_replaced():
    build(7).chmod(0o666)
    assert stat.S_IMODE(build(7).stat().st_mode) == 0o600


def test_a_read_only_cache_is_read_and_not_written(folder, monkeypatch):
    old = build(8)
    folder.chmod(0o500)
    monkeypatch.setattr(os, "access", lambda path, mode, real=os.access: path != folder and real(path, mode))  # root
    new = build(9)
    assert (build(8), answer(new), build(9), list(folder.iterdir())) == (old, 9, new, [old])


def test_a_cache_that_is_no_folder(folder):
    folder.write_text("in the way")
    assert answer(build(10)) == 10 and folder.read_text() == "in the way"


def test_builders_that_share_a_cache_compile_each_library_once(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"""sh -c 'echo >> {tmp_path}/runs; exec cc "$@"' cc""")
    sources = [f"int answer(void) {{ return {n}; }}" for n in range(4)]
    cache.build(["int first;"])
    runs = len((tmp_path / "runs").read_text())
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(cache.build, [sources] * 6))
    assert all([*map(answer, paths)] == [0, 1, 2, 3] for paths in found)
    assert len((tmp_path / "runs").read_text()) == 5 * runs


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other places for caches")
@pytest.mark.parametrize(("xdg", "place"), [("", "home/.cache/mpipar"), ("{}/xdg", "xdg/mpipar")])
def test_the_default_place(tmp_path, monkeypatch, xdg, place):
    monkeypatch.delenv("MPIPAR_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", xdg.format(tmp_path))
    assert cache.directory() == tmp_path / place


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(folder, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits for a lock that nobody holds"))
    path = build(14)
    assert (answer(path), list(folder.iterdir())) == (14, [path])


def test_a_lock_that_is_a_link_is_not_followed(folder, tmp_path):
    path, other = build(15), tmp_path / "other"
    other.write_text("precious")
    path.unlink()
    path.with_suffix(".lock").symlink_to(other)
    assert (answer(build(15)), other.read_text()) == (15, "precious")


def test_the_cache_drops_what_was_unused_for_longest(folder, monkeypatch):
    paths = [build(n) for n in range(3)]
    (folder / "notes.so").write_bytes(bytes(100_000))
    for days, path in enumerate([*paths, folder / "notes.so"], 1):
        os.utime(path, (time.time() - 86400 * days,) * 2)
    build(2)
    monkeypatch.setattr(store, "MAX_BYTES", 3.5 * paths[0].stat().st_size)
    monkeypatch.setattr(store, "_WRITES_PER_PRUNING", 1)
    newest = build(3)
    assert set(folder.iterdir()) == {paths[0], paths[2], newest, folder / "notes.so"}


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "cc 'unclosed"])
def test_a_useless_compiler_is_a_build_error(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(cache.BuildError, match=compiler.split()[0]):
        build(11)


def test_a_compiler_that_is_killed_runs_again_with_the_same_flags(tmp_path, monkeypatch):
    log = tmp_path / "runs"
    monkeypatch.setenv("CC", f"""sh -c 'echo "$@" >> {log}; [ $(wc -l < {log}) -gt 1 ] || kill $$; cc "$@"' cc""")
    assert answer(build(13)) == 13
    first, second, *_ = log.read_text().splitlines()
    assert first == second


def test_bad_source_does_not_condemn_the_compiler():
    with pytest.raises(cache.RejectedSourceError, match="error"):
        cache.build(["this is not C"])
    assert answer(build(12)) == 12


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc -fno-such-option"])
def test_a_job_without_a_compiler_warns_once_and_is_right(tmp_path, compiler):
    source = """
        x = mp.shard_tensor(np.arange(7.0), mp.make_mesh(x=-1), [mp.Shard(0)])
        mp.print([mp.jit(lambda x: (x * k + 1).sum())(x).item() for k in (2, 3)])
    """
    job = run_script(2, tmp_path, source, CC=compiler, PYTHONWARNINGS="")
    assert (job.returncode, job.stdout, job.stderr.count("runs on NumPy")) == (0, "[49.0, 70.0]\n", 1), job.stderr


def test_one_rank_without_a_compiler_keeps_replicas_identical(tmp_path):
    source = """
        import os
        if mp.rank() == 1:
            os.environ["CC"] = "no-such-compiler"
        result = mp.jit(mp.gelu)(np.linspace(-4, 4, 1000, dtype=np.float32))
        mp.tensor(result.local)  # raises unless the ranks have the same bits
    """
    job = run_script(2, tmp_path, source, PYTHONWARNINGS="", MPIPAR_CACHE=USUAL_CACHE)
    assert (job.returncode, job.stderr.count("no-such-compiler")) == (0, 1), job.stderr


def test_generated_code_that_one_rank_cannot_compile_raises_on_all(tmp_path):
    source = """
        import os
        if mp.rank() == 1:
            os.environ["CC"] = "cc -Dsmaller=1"
        try:
            mp.jit(mp.gelu)(np.ones(3))
        except mp.Error as error:
            mp.print(mp.make_mesh(x=2).comm().allgather("bug in mpipar" in str(error)))
    """
    job = run_script(2, tmp_path, source, MPIPAR_CACHE=USUAL_CACHE)
    assert (job.returncode, job.stdout) == (0, "[True, True]\n"), job.stderr
