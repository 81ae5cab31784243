"""Long runs, many meshes, deep graphs, odd names and the limits."""

import gc
import itertools

import numpy as np
import pytest
from jobs import run_script
from oracles import close

import mpipar as mp
from mpipar._backends.c import library
from mpipar._partition import recording
from mpipar._transport import places


@pytest.mark.mpi
def test_long_messages_are_cut(monkeypatch):
    monkeypatch.setattr(places, "MESSAGE_BYTES", 100)
    mesh, array = mp.make_mesh(cut_short=-1), np.arange(41.0 * 19).reshape(41, 19)
    x = mp.reshard(mp.shard_tensor(array, mesh, [mp.Shard(0)]), mesh, [mp.Shard(1)])
    close(x @ x.T, array @ array.T)


@pytest.mark.mpi
def test_ranks_that_disagree_can_catch_it_and_go_on():
    if mp.world_size() == 1:
        pytest.skip("there is nobody to disagree with")
    is_last, x = mp.rank() == mp.world_size() - 1, mp.arange(5, mesh=mp.make_mesh(x=-1), placements=[mp.Shard(0)])
    last = f"rank {mp.world_size() - 1}: version 2 of"
    with pytest.raises(mp.MismatchError, match=rf"(?s)version 1 of .*f64\[3\].*{last} .*f64\[4\].*test_extremes.py"):
        mp.tensor(np.zeros(3 + is_last))
    with pytest.raises(mp.MismatchError, match=f"{last} the plan"):
        mp.jit(lambda x: x + 2 * is_last)(x)
    assert x.sum().item() == 10


def test_thousands_of_meshes(tmp_path):
    source = """
        for n in range(2500):
            mesh = mp.ProcessMesh([n % 2, 1 - n % 2], f"axis{n}")
            if n % 101 == 0: assert mp.full(3, n, mesh=mesh, placements=[mp.Shard(0)]).sum().item() == 3 * n
            assert mesh.comm().rank == mesh.coordinate[0]
    """
    job = run_script(2, tmp_path, source)
    assert (job.returncode, job.stderr) == (0, "")


@pytest.mark.slow
def test_changing_shapes_take_bounded_memory():
    mesh, sizes = mp.make_mesh(x=-1), itertools.count(1)

    def objects_after(steps):
        for size in itertools.islice(sizes, steps):
            x = mp.ones((size % 97 + 1, size // 97 + 1), mesh=mesh, placements=[mp.Shard(0)])
            assert (x * 2).sum().item() == 2 * x.size
        gc.collect()
        return len(gc.get_objects())

    full = objects_after(9000)
    assert objects_after(3000) < full + 3000


@pytest.mark.slow
def test_a_graph_of_ten_thousand_operators():
    def deep(x):
        for _ in range(5000):
            x = x * 0.9999 + 0.25
        return x.sum()

    x = mp.shard_tensor(np.arange(3.0), mp.make_mesh(x=-1), [mp.Shard(0)])
    for function in mp.value_and_grad(deep), mp.jit(mp.value_and_grad(deep)):
        value, gradient = function(x)
        close(value, deep(np.arange(3.0)))
        close(gradient, np.full(3, 0.9999**5000))


def test_names_never_reach_c(monkeypatch):
    name, sources = 'odd */ "name"\n#error', []
    monkeypatch.setattr(library, "build", lambda s, *more, real=library.build: sources.extend(s) or real(s, *more))

    def function(**tensors):
        return {name: mp.tanh(tensors[name]).sum()}

    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_filename=name, co_name=name)
    x = mp.shard_tensor(np.arange(5.0), mp.make_mesh(**{name: -1}), [mp.Shard(0)])
    close(mp.jit(function)(**{name: x})[name], np.tanh(np.arange(5.0)).sum())
    assert sources and not any("odd */" in source for source in sources)


def test_limits_are_refused(monkeypatch):
    assert mp.ones((1,) * 16).sum().item() == 1
    for make in mp.ones, mp.ones(1).reshape, lambda shape: mp.tensor(np.ones(shape)):
        with pytest.raises(mp.ShapeError, match="16 dims"):
            make((1,) * 17)
    with pytest.raises(mp.ShardingError, match="8 axes"):
        mp.ProcessMesh(np.zeros((1,) * 9, int))
    monkeypatch.setattr(recording, "MAX_GRAPH_NODES", 100)
    with pytest.raises(mp.TraceError, match="100 operations"):
        mp.jit(lambda x: sum(x * k for k in itertools.count()))(mp.ones(1))
