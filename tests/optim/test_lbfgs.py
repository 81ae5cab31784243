import numpy as np
import pytest
from files import common
from oracles import close, distinct, eagerly_and_compiled, kinds, square_mesh
from scipy.optimize import minimize, rosen, rosen_der

import mpipar as mp
from mpipar._transforms.jit import Jitted

pytestmark = pytest.mark.mpi
A, B = np.random.default_rng(0).normal(size=(23, 7)), distinct(23, 2)
WOLFE = {"line_search_fn": "strong_wolfe"}


def closure_of(optimizer, loss, calls=None):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    return closure if calls is None else lambda: (calls.append(None), closure())[1]


def cut(values, dtype=np.float64):
    return mp.nn.Parameter(mp.shard_tensor(np.array(values, dtype), mp.make_mesh(x=-1), [mp.Shard(0)]))


def least_squares(mesh, placements, **settings):
    w = mp.nn.Parameter(mp.zeros((7, 2), mp.float64, mesh=mesh, placements=placements))
    bias = mp.nn.Parameter(mp.zeros((), mp.float64, mesh=mesh))
    a, b = (mp.shard_tensor(x, mesh, {}) for x in (A, B))
    optimizer = mp.optim.LBFGS([w, bias], **settings)
    state = {"w": w, "bias": bias, "optimizer": optimizer}
    return state, closure_of(optimizer, lambda: ((a @ w + bias - b) ** 2).mean())


def test_it_finds_scipys_minimum_of_rosenbrocks_function():
    start, calls = [-1.2, 1, 0.5, 0.8, 1.5], []
    x = cut(start)
    optimizer = mp.optim.LBFGS([x], max_iter=200, tolerance_change=1e-14, history_size=10, **WOLFE)
    with mp.no_grad():
        first = optimizer.step(
            closure_of(optimizer, lambda: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), calls)
        )
    theirs = minimize(rosen, start, jac=rosen_der, method="L-BFGS-B", tol=1e-14)
    close(first, rosen(start))
    close(x, theirs.x, 1e-6)
    assert len(calls) < 1.5 * theirs.nfev


@pytest.mark.parametrize("search, axis", [(None, None), ("strong_wolfe", None), ("strong_wolfe", "y")])
@eagerly_and_compiled
def test_it_solves_cut_least_squares(monkeypatch, run, search, axis):
    settings = {"max_iter": 15, "tolerance_change": 1e-16, "line_search_fn": search, "shard_over": axis}
    state, closure = least_squares(square_mesh(), {"x" if axis else "y": mp.Shard(0)}, **settings)
    closure, traces, trace = run(closure), [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda *arguments: (traces.append(None), trace(*arguments))[1])
    for _ in range(3):
        state["optimizer"].step(closure)
    assert len(traces) <= 2
    expected = np.linalg.lstsq(np.c_[np.kron(A, np.eye(2)), np.ones(46)], B.ravel(), rcond=None)[0]
    close(np.append(state["w"].numpy(), state["bias"].item()), expected, 1e-5)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_an_evaluation_and_an_iteration_each_cost_one_small_all_reduce(search):
    xs, calls = [cut(distinct(500, seed=seed)) for seed in range(3)], []
    optimizer = mp.optim.LBFGS(xs, max_iter=6, max_eval=99, history_size=3, line_search_fn=search)
    with mp.record_collectives() as log:
        optimizer.step(closure_of(optimizer, lambda: (xs[0] ** 4 + xs[1] ** 4 + xs[2] ** 2).sum(), calls))
    assert kinds(log) == ["all_reduce"] * (len(calls) + 6) * (mp.world_size() > 1)
    assert all(entry.bytes_received <= 8 * 27 * mp.world_size() for entry in log)
    assert optimizer.state_dict()["state.0.s_2"].local_shape == xs[0].local_shape


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_a_run_resumes_on_any_mesh(tmp_path, search):
    path, settings = common(tmp_path) / "state", {"max_iter": 3, "history_size": 3, "line_search_fn": search}
    layouts = (square_mesh(), {"y": mp.Shard(0)}), (mp.ProcessMesh([mp.world_size() - 1], ["x"]), {})
    state, closure = least_squares(*layouts[0], **settings)
    state["optimizer"].step(closure), state["optimizer"].step(closure)
    mp.save(path, state)
    state["optimizer"].step(closure)
    expected = state["w"].numpy()
    for other, other_closure in (state, closure), *(least_squares(*layout, **settings) for layout in layouts):
        mp.load(path, other)
        other["optimizer"].step(other_closure)
        close(other["w"], expected, 1e-12)
        assert other["w"].mesh != state["w"].mesh or (other["w"].numpy() == expected).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lr", [1, 1e7])
@pytest.mark.parametrize(
    "loss, least", [(lambda x: 30 * x - mp.log(x), 1 / 30), (lambda x: mp.exp(x) - 2 * x, np.log(2))]
)
def test_the_search_backs_out_of_nan_and_overflow(loss, least, lr, dtype):
    x = cut([0.2, 0.1], dtype)
    optimizer = mp.optim.LBFGS([x], lr, max_eval=500, **WOLFE)
    optimizer.step(closure_of(optimizer, lambda: loss(x).sum()))
    close(x, [least] * 2, 3e-3)


@pytest.mark.parametrize("loss", [lambda x: (2 * x.detach() - x) ** 2, lambda x: mp.log(-x)])
def test_nothing_moves_if_the_gradient_is_wrong_or_the_loss_is_nan(loss):
    x, calls = cut([1, 2]), []
    optimizer = mp.optim.LBFGS([x], **WOLFE)
    optimizer.step(closure_of(optimizer, lambda: loss(x).sum(), calls))
    assert x.tolist() == [1, 2] and len(calls) <= 51


@pytest.mark.parametrize("lr, loss, count", [(1, lambda x: -x, 3), (1e9, lambda x: x**2, None)])
def test_a_search_exceeds_max_eval_only_until_the_loss_is_lower(lr, loss, count):
    x, calls = cut([1, 2]), []
    optimizer = mp.optim.LBFGS([x], lr, max_eval=3, **WOLFE)
    first = optimizer.step(closure_of(optimizer, lambda: loss(x).sum(), calls))
    assert loss(x).sum().item() < first.item() and (len(calls) == count if count else len(calls) > 3)


def test_frozen_unused_and_half_precision_parameters():
    x, frozen, unused = cut([1, 2], mp.bfloat16), cut([3, 4]), cut([5])
    frozen.requires_grad = False
    optimizer = mp.optim.LBFGS([frozen, x, unused], **WOLFE)
    closure = closure_of(optimizer, lambda: ((x - frozen) ** 2).sum())
    assert optimizer.step(lambda: closure().item()) == 8
    assert (x.tolist(), frozen.tolist(), unused.tolist()) == ([3, 4], [3, 4], [5]) and x.dtype == mp.bfloat16


def test_what_it_cannot_do_is_refused():
    x, y = cut([1, 2]), cut([3])
    for settings in {"history_size": 0}, {"max_iter": 1.5}, {"line_search_fn": "armijo"}:
        with pytest.raises(mp.ArgumentError, match=next(iter(settings))):
            mp.optim.LBFGS([x], **settings)
    optimizer = mp.optim.LBFGS([x], history_size=2)
    closure = closure_of(optimizer, lambda: (x * x).sum())
    for call, error, message in [
        (lambda: mp.optim.LBFGS([{"params": [x]}, {"params": [y]}]), mp.ArgumentError, "one group"),
        (lambda: optimizer.add_param_group({"params": [y]}), mp.ArgumentError, "one group"),
        (optimizer.step, mp.ArgumentError, "takes a function"),
        (lambda: optimizer.step(lambda: None), mp.DTypeError, "must return the loss"),
        (lambda: optimizer.step(lambda: x), mp.DTypeError, "must return the loss"),
        (mp.jit(lambda: optimizer.step(closure)), mp.TraceError, "jit its closure"),
    ]:
        with pytest.raises(error, match=message):
            call()
    optimizer.param_groups[0]["history_size"] = 3
    with pytest.raises(mp.ArgumentError, match="cannot change"):
        optimizer.step(closure)
    if mp.world_size() > 1:
        with pytest.raises(mp.MismatchError, match="settings of LBFGS"):
            mp.optim.LBFGS([x], max_iter=1 + mp.rank()).step(closure)


def test_a_tiny_loss_is_minimised_too():
    p = mp.nn.Parameter(np.zeros(2))
    options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe", "history_size": 3}
    optimizer = mp.optim.LBFGS([p], max_iter=100, **options)

    def closure():
        optimizer.zero_grad()
        (loss := 1e-9 * ((p - 3) ** 2).sum()).backward()
        return loss

    optimizer.step(closure)
    np.testing.assert_allclose(p.numpy(), 3)
