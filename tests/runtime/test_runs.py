"""Runs of plans: their memory, nesting, threads, and failures half way."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracles import close, distinct, eagerly_and_compiled

import mpipar as mp

pytestmark = [pytest.mark.mpi, pytest.mark.quick]


def cut(array):
    return mp.shard_tensor(np.asarray(array), mp.make_mesh(x=-1), [mp.Shard(0)])


def test_memory_follows_the_largest_live_plan():
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / activation

    w, activation = mp.tensor(distinct(2, 4096, dtype=np.float32)), 1000 * 4096 * 4
    small, large = (mp.jit(lambda x: mp.tanh(x @ w) @ w.T) for _ in range(2))
    tracemalloc.start()
    try:
        for length in range(995, 1001):
            large(mp.ones((length, 2)))
            small(mp.ones((3, 2)))
        assert held() < 1.5
        del large
        assert held() < 0.2
    finally:
        tracemalloc.stop()


def test_peak_bytes_covers_what_a_long_reduction_takes():
    x, total = mp.tensor(np.ones(4_000_000, np.float32)), mp.jit(lambda x: mp.softmax(x).max())
    mp.jit(mp.relu)(mp.ones(1))
    tracemalloc.start()
    total(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.local.nbytes + peak < 1.1 * total.plan(x).peak_bytes


def test_a_plan_runs_inside_itself():
    whole, depth = [mp.Replicate()], []

    def on_block(block):
        depth.append(1)
        return outer(mp.tensor(block / 2)).numpy() if len(depth) < 3 else block

    inside = mp.local_map(on_block, [whole], whole, (6, 6), mesh=mp.make_mesh(x=-1))
    outer = mp.jit(lambda x: (x @ x) @ inside(x))
    x = distinct(6, 6)
    close(outer(mp.tensor(x)), x @ x @ (x @ x / 4) @ (x @ x / 16) @ (x / 4))


def test_threads_share_plans_and_state_but_not_settings():
    f, count = mp.jit(lambda x: mp.tanh(x @ x) @ x), mp.zeros(())
    bump = mp.jit(lambda: mp.assign(count, count + 1) is None)
    arrays = [distinct(90, 90, seed=seed, dtype=np.float32) / 20 for seed in range(3)]
    tensors = [mp.tensor(array) for array in arrays]
    f(tensors[0]), bump()

    def work(x, array):
        for _ in range(50):
            close(f(x), np.tanh(array @ array) @ array)
            bump()

    with ThreadPoolExecutor(3) as pool, mp.dry_run(5):
        list(pool.map(work, tensors, arrays))
    assert count.item() == 151


@eagerly_and_compiled
@pytest.mark.parametrize("is_used", [True, False])
def test_a_bad_index_on_one_rank_raises_on_all_and_stops_later_writes(run, is_used):
    table, count, total = mp.arange(3.0), mp.zeros(()), cut(np.zeros(9))

    def step(index):
        picked = table[index]
        mp.assign(count, count + 1)
        mp.assign(total, total + 1)
        return picked.sum() if is_used else None

    step = run(step)
    for wrong in 0, 8:
        with pytest.raises(mp.IndexingError, match=r"index 7 is out of range.*test_runs.py"):
            step(cut(np.where(np.arange(9) == wrong, 7, 1)))
        step(cut(np.ones(9, int)))
    assert (count.item(), total.tolist()) == (2, [2] * 9)


def test_a_failed_plan_writes_nothing_even_before_the_failure():
    state = cut(np.zeros(5))

    def fail_when_large(block):
        if block.size and block.max() > 1:
            raise mp.ArgumentError("too large")
        return block

    checked = mp.local_map(fail_when_large, [[mp.Shard(0)]], [mp.Shard(0)], (5,))
    step = mp.jit(lambda x: checked(mp.assign(state, state + x)).sum())
    assert step(cut([1.0, 0, 0, 0, 0])).item() == 1
    with pytest.raises(mp.ArgumentError, match="too large"):
        step(cut([1.0, 1, 1, 1, 1]))
    assert step(cut([0.0, 0, 0, 0, 1])).item() == 2


def test_a_pipeline_whose_last_stage_gets_a_bad_label_trains_on():
    mesh = mp.make_mesh(pp=-1)
    layers = [mp.parallelize(mp.nn.Linear(3, 3), mesh.select(pp=stage)) for stage in (0, -1)]
    model = mp.nn.Sequential(*layers)
    optimizer = mp.optim.SGD(model.parameters(), 0.1)
    loss_of = mp.microbatch(lambda x, y: mp.cross_entropy(model(x), y), 4, combine="mean", schedule="1f1b")

    @mp.jit
    def step(x, y):
        (loss := loss_of(x, y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    x = distinct(4, 3, dtype=np.float32)
    good, bad = (mp.shard_tensor(np.array([0, 1, 2, last]), mesh.select(pp=-1), [mp.Replicate()]) for last in (1, 3))
    before = [p.numpy() for p in model.parameters()]
    with pytest.raises(mp.IndexingError):
        step(x, bad)
    assert all(np.array_equal(p.numpy(), old) for p, old in zip(model.parameters(), before))
    assert step(x, good).item() > step(x, good).item()
