"""`mp.profile`: its trace, its summary and its clocks."""

import json

import numpy as np
import pytest
from jobs import run_script

import mpipar as mp
from mpipar._report import profiler
from mpipar._report.profile import Event, Profile, RankTimes, add_up


def slices(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


@pytest.mark.mpi
@pytest.mark.parametrize("compiled", [False, True])
def test_the_trace_holds_the_kernels_and_transfers_of_every_rank(tmp_path, compiled):
    mesh, rng = mp.make_mesh(tp=-1), np.random.default_rng(0)
    a, b = rng.normal(size=(5, 19)), rng.normal(size=(19, 3))
    x, w = mp.shard_tensor(a, mesh, [mp.Shard(1)]), mp.shard_tensor(b, mesh, [mp.Shard(0)])

    def step(x):
        return mp.tanh(x @ w)

    with mp.profile(tmp_path / "trace.json", quiet=True) as profile:
        results = [(mp.jit(step) if compiled else step)(x) for _ in range(2)]

    np.testing.assert_allclose(results[1].numpy(), np.tanh(a @ b))
    assert len(profile.ranks) == mp.world_size()
    assert all(0 <= r.hidden <= r.compute and 0 < r.compute + r.exposed <= r.total for r in profile.ranks)
    assert (tmp_path / "trace.json").exists() == (mp.rank() == 0)
    for rank in range(mp.world_size() if mp.rank() == 0 else 0):
        own = [event for event in slices(tmp_path / "trace.json") if event["pid"] == rank]
        kernels = [event for event in own if event["cat"] == "compute"]
        assert [event["name"] for event in kernels].count("dot") == 2
        assert {event["args"]["where"] for event in kernels} == {f"{__file__}:{step.__code__.co_firstlineno + 1}"}
        assert sum(event["dur"] for event in kernels) == pytest.approx(profile.ranks[rank].compute * 1e6, abs=0.1)
        assert [event["name"] for event in own].count("all_reduce") == 2 * (mp.world_size() > 1)
        for track in {event["tid"] for event in own}:
            times = [(event["ts"], event["ts"] + event["dur"]) for event in own if event["tid"] == track]
            assert all(before[1] <= after[0] + 1e-3 for before, after in zip(times, times[1:]))


def test_hidden_time_is_compute_under_a_transfer_counted_once():
    spans = [("exposed", 0, 1), ("transfer", 0, 7), ("compute", 1, 4), ("transfer", 3, 9), ("compute", 8, 12)]
    assert add_up([Event(*span, "", "") for span in [*spans, ("exposed", 13, 15)]]) == (7, 4, 3)


def test_the_slowest_rank_is_the_one_that_others_wait_for():
    profile = Profile()
    profile.ranks = [RankTimes(10, 3, 0, 7), RankTimes(10, 2, 0, 1), RankTimes(10, 4, 1, 6)]
    assert profile.slowest_rank == 1
    assert "Slowest rank: 1, with 9.00 s of its own work; the median is 4.00 s." in str(profile)


def test_a_rank_whose_clock_is_an_hour_ahead_is_aligned(tmp_path):
    job = run_script(
        2,
        tmp_path,
        """
        import time
        from mpipar._report import profiler
        ahead = 3600 * mp.rank()
        time.perf_counter = profiler.perf_counter = lambda now=time.perf_counter: now() + ahead
        with mp.profile("trace.json"):
            time.sleep(mp.rank())
            mp.barrier()
        """,
    )
    assert job.stdout.count("Slowest rank: 1") == 1, job.stderr
    waiting, late = slices(tmp_path / "trace.json")
    assert waiting["ts"] < late["ts"] < waiting["ts"] + waiting["dur"] + 5e5


def test_a_long_trace_is_cut_short_but_the_summary_is_not(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(profiler, "MAX_EVENTS", 5)
    x = mp.tensor([1.0])
    with mp.profile(tmp_path / "trace.json") as profile:
        for _ in range(20):
            x = -x
    kept = slices(tmp_path / "trace.json")
    assert len(kept) == 5 and sum(event["dur"] for event in kept) < profile.ranks[0].compute * 1e6
    assert "the first 5 events" in capsys.readouterr().out


@pytest.mark.mpi
def test_misuse_is_an_error_on_every_rank_and_leaves_nothing_running(tmp_path):
    with pytest.raises(mp.ArgumentError, match="cannot write the trace"), mp.profile(tmp_path / "no" / "trace.json"):
        pytest.fail("the block ran")
    with pytest.raises(mp.ArgumentError, match="inside another"), mp.profile(), mp.profile():
        pass
    with pytest.raises(mp.TraceError, match="around the call"):
        mp.jit(lambda: mp.profile().__enter__())()
    with mp.profile(quiet=True) as profile:
        mp.tensor([1.0]) * 2
    assert profile.ranks[mp.rank()].compute > 0


def test_a_dry_run_measures_and_writes_nothing(tmp_path):
    with mp.dry_run(4), mp.profile(tmp_path / "trace.json") as profile:
        mp.ones(3) * 2
    assert not profile.ranks and not list(tmp_path.iterdir())
