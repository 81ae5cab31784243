"""Optimizers on the public hooks: a user's, Lamb and Muon, against NumPy."""

import numpy as np
import pytest
from files import common
from oracles import close, distinct, eager, kinds, square_mesh

import mpipar as mp
from mpipar import Shard

ARRAYS = [distinct(5, 3), distinct(2, 7, seed=1), np.zeros((1, 2))]


class Normalised(mp.optim.Optimizer):
    def __init__(self, params, lr, beta=0.5, shard_over=None):
        super().__init__(params, {"lr": lr, "beta": beta}, shard_over)

    def state_names(self, group):
        return "step", "mean"

    def update_parameter(self, value, gradient, state, group, lr):
        state["step"] += 1
        state["mean"] = group["beta"] * state["mean"] + gradient
        return value - lr / state["step"] * state["mean"] / abs(state["mean"]).max()


def normalised(p, g, state, step, lr):
    state["m"] = 0.5 * state.get("m", 0) + g
    return p - lr / step * state["m"] / abs(state["m"]).max()


def lamb(p, g, state, step, lr):
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g**2
    u = state["m"] / (1 - 0.9**step) / (np.sqrt(state["v"] / (1 - 0.999**step)) + 1e-6) + 0.01 * p
    return p - lr * u * (np.linalg.norm(p) / np.linalg.norm(u) if p.any() else 1)


def muon(p, g, state, step, lr):
    """The iteration acts on the singular values alone."""
    state["m"] = 0.95 * state.get("m", 0) + 0.05 * g
    left, s, right = np.linalg.svd(0.95 * state["m"] + 0.05 * g, full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return p * (1 - 0.1 * lr) - lr * np.sqrt(max(1, p.shape[0] / p.shape[1])) * (left * s) @ right


def build(kind, run, mesh, placements, shard_over):
    params = [mp.nn.Parameter(mp.shard_tensor(a, mesh, placements)) for a in ARRAYS]
    optimizer = kind(params[:2], 0.1, shard_over=shard_over)
    optimizer.add_param_group({"params": params[2], "lr": 0.05})
    step = run(lambda: (sum(mp.sin(p).sum() for p in params).backward(), optimizer.step(), optimizer.zero_grad()))
    return {"params": params, "optimizer": optimizer}, step


@pytest.mark.mpi
@pytest.mark.parametrize("kind, formula", [(Normalised, normalised), (mp.optim.Lamb, lamb), (mp.optim.Muon, muon)])
def test_cut_and_split_updates_follow_the_formula_across_a_resume_on_another_mesh(kind, formula, tmp_path):
    path, arrays, states = common(tmp_path) / "run", ARRAYS, [{}, {}, {}]
    state, step = build(kind, mp.jit, square_mesh(), {"x": Shard(1)}, "y")
    for number in range(1, 6):
        if number == 4:
            mp.save(path, state)
            state, step = build(kind, eager, mp.make_mesh(tp=-1), [Shard(0)], None)
            mp.load(path, state)
        state["optimizer"].lr = lr = 0.1 * number
        step()
        arrays = [formula(a, np.cos(a), own, number, r) for a, own, r in zip(arrays, states, (lr, lr, lr / 2))]
    for parameter, array in zip(state["params"], arrays):
        close(parameter, array)


def test_a_users_compiled_step_is_traced_once_and_notices_a_new_group_or_setting():
    first, second, traces = mp.nn.Parameter(np.ones(2)), mp.nn.Parameter(np.ones(2)), []
    optimizer = Normalised([first], 0.5)

    @mp.jit
    def step(gradient):
        traces.append(1)
        first.grad = second.grad = gradient
        optimizer.step()
        first.grad = second.grad = None

    step(np.array([1.0, 0])), step(np.array([1.0, 0]))
    assert len(traces) == 1 and first.tolist() == [0.25, 1]
    optimizer.add_param_group({"params": [second]})
    optimizer.param_groups[0]["beta"] = 0
    step(np.array([0.0, 1]))
    close(first, [0.25, 1 - 0.5 / 3])
    close(second, [1, 0.5])


def test_muon_splits_its_state_and_gathers_nothing_but_the_new_value():
    with mp.dry_run(4):
        w = mp.nn.Parameter(mp.zeros((8, 32), mesh=mp.make_mesh(dp=4)))
        optimizer = mp.optim.Muon([w], shard_over="dp")
        plan = mp.jit(lambda: (w.sum().backward(), optimizer.step())).plan()
        assert optimizer.state_dict()["state.0.momentum_buffer"].local_shape == (2, 32)
    assert kinds(plan.collectives) == ["all_to_all", *["all_reduce"] * 6, "all_to_all", "all_gather"]


def test_muon_scales_a_transposed_weight_alike_and_ignores_autocast():
    array = distinct(6, 2, dtype=np.float32)
    w = mp.nn.Parameter(array.T)
    w.grad = np.cos(array.T)
    with mp.autocast():
        mp.optim.Muon([w], 0.5, input_dim=0).step()
    close(w.T, muon(array, np.cos(array), {}, 1, 0.5))


@pytest.mark.parametrize(
    "methods, error, words",
    [
        ({}, NotImplementedError, r"Mine needs a method update_parameter\(self, value"),
        ({"update_parameter": lambda *_: None}, mp.DTypeError, "must return the parameter's new value"),
        ({"update_parameter": lambda self, value, *_: value.sum()}, mp.ShapeError, r"shape \(\) for a parameter"),
        ({"update_parameter": lambda self, p, g, state, *_: state["m"]}, mp.ArgumentError, "'m'.*state_names"),
        ({"update_parameter": lambda self, p, g, s, *_: s.setdefault("m", g)}, mp.ArgumentError, "'m'.*state_names"),
        ({"state_names": lambda *_: "mean"}, mp.DTypeError, "a tuple of names"),
    ],
)
def test_a_faulty_subclass_is_told_what_to_do(methods, error, words):
    w = mp.nn.Parameter(np.ones(2))
    w.grad = np.ones(2)
    with pytest.raises(error, match=words):
        type("Mine", (mp.optim.Optimizer,), methods)([w], {"lr": 0.1}).step()


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda p: mp.optim.Optimizer([p], {}), "a learning rate 'lr'"),
        (lambda p: mp.optim.Adam([p], 0.1, 0.01), "betas are two numbers"),
        (lambda p: mp.optim.Lamb([p], eps=-1), "cannot be negative"),
        (lambda p: mp.optim.Muon([p], adjust_lr_fn="rms"), "adjust_lr_fn is one of"),
        (lambda p: mp.optim.Muon([p, mp.nn.Parameter(np.ones(3))]), r"matrices, not f64\[3\]"),
    ],
)
def test_bad_settings_are_refused(make, words):
    with pytest.raises(mp.ArgumentError, match=words):
        make(mp.nn.Parameter(np.ones((2, 2))))


class InPlace(Normalised):
    def update_parameter(self, value, gradient, state, group, lr):
        step, mean = state["step"], state["mean"]
        step += 1
        mean *= group["beta"]
        mean = state["mean"] = mean + 0.25 * gradient
        mean += 0.75 * gradient
        value -= lr / step * mean / abs(mean).max()
        return value


@pytest.mark.mpi
@pytest.mark.parametrize("run", [eager, mp.jit])
def test_state_that_is_changed_under_another_name_is_kept(run):
    state, step = build(InPlace, run, square_mesh(), {"x": Shard(1)}, "y")
    array, own = ARRAYS[0], {}
    for number in 1, 2, 3:
        step()
        array = normalised(array, np.cos(array), own, number, 0.1)
    close(state["params"][0], array)
    with mp.no_grad():
        mean = state["optimizer"].state_dict()["state.0.mean"]
        mean *= 0
    close(state["optimizer"].state_dict()["state.0.mean"], own["m"])


def test_a_first_group_with_no_rate_does_not_hide_the_rate():
    first, second = (mp.nn.Parameter(np.ones(2)) for _ in range(2))
    optimizer = mp.optim.SGD([{"params": first, "lr": 0}, {"params": second}], 0.5)
    optimizer.lr *= 0.5
    assert [group["lr"] for group in optimizer.param_groups] == [0, 0.25]


def test_parameters_that_come_the_wrong_way_are_refused():
    layer = mp.nn.Linear(2, 2)
    for given in layer, layer.parameters:
        with pytest.raises(mp.DTypeError, match=r"such as model.parameters\(\), not a"):
            mp.optim.Adam(given)
    optimizer = mp.optim.Adam({layer.weight})
    optimizer.param_groups[0]["params"].append(layer.bias)
    layer.bias.grad = np.ones(2)
    with pytest.raises(mp.ArgumentError, match="use add_param_group"):
        optimizer.step()


def test_a_set_of_parameters_has_one_order_on_all_ranks():
    parameters = [mp.nn.Parameter(np.ones(size)) for size in range(1, 30)]
    assert [x.size for x in mp.optim.Adam(set(parameters)).param_groups[0]["params"]] == [*range(1, 30)]
