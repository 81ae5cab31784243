"""`check_nans` and `assert_matches_serial`."""

import sys

import numpy as np
import pytest
from oracles import close, distinct, square_mesh

import mpipar as mp
from mpipar._runtime import eager
from mpipar._transport import places, rounds

pytestmark = [pytest.mark.mpi, pytest.mark.quick]


def cut(array, **options):
    return mp.shard_tensor(np.asarray(array), mp.make_mesh(x=-1), [mp.Shard(0)], **options)


def next_line():
    return f"test_debugging.py:{sys._getframe(1).f_lineno + 1}"


@pytest.mark.parametrize("wrapper", [lambda f: f, mp.jit], ids=["eager", "jit"])
def test_the_first_nan_is_named_on_every_rank(wrapper):
    lines = []

    @wrapper
    def function(x):
        lines.append(next_line())
        y = mp.log(x - 1)
        return mp.sqrt(y - 9).sum()

    x = cut([0.5, 2.0, 3.0, 4.0, 5.0])
    assert np.isnan(function(x).item())
    with pytest.raises(mp.debug.NanError) as caught, mp.debug.check_nans():
        function(x)
    assert caught.match(f"^log at .*{lines[0]} made a NaN, on rank 0: ")
    assert np.isnan(function(x).item())


@pytest.mark.parametrize("wrapper", [lambda f: f, mp.jit], ids=["eager", "jit"])
def test_a_nan_in_the_backward_pass_names_the_forward_call(wrapper):
    lines = []

    def function(x):
        lines.append(next_line())
        y = mp.sqrt(x)
        return (y * 0).sum()

    with pytest.raises(FloatingPointError) as caught, mp.debug.check_nans():
        wrapper(mp.grad(function))(cut([4.0, 1.0, 0.0]))
    assert caught.match(f"^the gradient of sqrt at .*{lines[0]} made a NaN")


def test_a_composition_is_named_and_so_is_bad_data():
    with mp.debug.check_nans():
        with pytest.raises(mp.Error, match="^softmax at .* made a NaN"):
            mp.softmax(cut([1.0, np.inf, 2.0]))
        with pytest.raises(mp.Error, match="^add at .* got a NaN in an operand"):
            cut(np.array([1, np.nan], mp.bfloat16)) + 1
        with pytest.raises(mp.Error, match="made a NaN"):
            cut([np.inf, 1.0, -np.inf]).sum().item()
        with pytest.raises(mp.TraceError), mp.dry_run(2):
            mp.debug.check_nans()


def training():
    mp.random.seed(3)
    mesh = mp.make_mesh(dp=-1, tp=1) if mp.world_size() % 2 else mp.make_mesh(dp=-1, tp=2)
    model = mp.models.GPT(11, 4, 8, 1, 2, 0.1, mesh)
    optimizer = mp.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    rows = mp.shard_tensor(np.arange(25).reshape(5, 5) * 7 % 11, mesh, {"dp": mp.Shard(0)})

    def step(rows):
        loss = mp.cross_entropy(model(rows[:, :-1]), rows[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss, "weights": model.parameters()}

    return step, rows


def test_neither_check_changes_training():
    step, rows = training()
    expected = [step(rows)["loss"].item() for _ in range(3)]
    step, rows = training()
    losses = [mp.testing.assert_matches_serial(step, rows)["loss"].item() for _ in range(2)]
    with mp.debug.check_nans():
        losses.append(mp.jit(step)(rows)["loss"].item())
    assert losses == expected


def test_strategies_pending_sums_and_jit_match_serial():
    mesh, a, b = square_mesh(), distinct(5, 7), distinct(7, 3, seed=1)
    x, w = mp.shard_tensor(a, mesh, [mp.Shard(0), mp.Shard(1)]), mp.shard_tensor(b, mesh, {"y": mp.Shard(0)})
    pending, split = x @ w, mp.matmul.shard(((1, mp.world_size()), (mp.world_size(), 1)))
    found = mp.testing.assert_matches_serial(mp.jit(lambda x, k: (mp.tanh(split(x, w)) + k * pending).max(0)), x, k=2)
    close(found, (np.tanh(a @ b) + 2 * a @ b).max(0))


def forget_transfers():
    rounds.rounds_of.cache_clear()
    eager._kept_transfer.cache_clear()


def test_a_fault_in_communication_is_found(monkeypatch):
    if mp.world_size() == 1:
        pytest.skip("nothing is communicated")
    monkeypatch.setitem(places._COMBINE, "sum", np.maximum)
    forget_transfers()
    try:
        with pytest.raises(AssertionError, match="result 1 differs in 1 of 1 elements.*on one process 153"):
            mp.testing.assert_matches_serial(lambda x: (x + 1, x.sum()), cut(np.arange(1.0, 18)))
    finally:
        forget_transfers()


def test_nothing_to_compare_is_refused():
    with pytest.raises(mp.ArgumentError, match="nothing to compare"):
        mp.testing.assert_matches_serial(lambda x: None, cut([1.0]))
