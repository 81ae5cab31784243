"""`scan`, `while_loop`, `cond` and `custom_vjp`, against Python loops in NumPy and finite differences."""

import dataclasses

import numpy as np
import pytest
from oracles import check_operator, close, distinct, eagerly_and_compiled, kinds, square_mesh

import mpipar as mp

pytestmark = pytest.mark.mpi


def cut(array, dim=0):
    return mp.shard_tensor(np.asarray(array), mp.make_mesh(x=-1), [mp.Shard(dim)])


def recurrence(xp, scan, h, xs, w):
    def step(h, x):
        h = xp.tanh(h @ w + x) / (1 + (h * h).mean())
        return h, h.max(0) * x[0]

    last, ys = scan(step, h, xs)
    return last.sum(0) + ys * np.arange(len(xs))[:, None]


def python_scan(reverse):
    def scan(step, carry, xs):
        ys = {}
        for at in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[at] = step(carry, xs[at])
        return carry, np.stack([ys[at] for at in range(len(xs))])

    return scan


@pytest.mark.parametrize("reverse, every, length", [(False, None, 3), (True, None, 4), (True, 2, 5), (False, 2, 4)])
def test_scan_and_its_gradients_under_many_layouts(reverse, every, length):
    def scan(*args):
        return mp.scan(*args, reverse=reverse, checkpoint_every=every)

    arrays = distinct(3, 2), distinct(length, 3, 2, seed=1), distinct(2, 2, seed=2) / 2
    ours, numpys = (lambda *xs: recurrence(mp, scan, *xs)), (lambda *xs: recurrence(np, python_scan(reverse), *xs))
    check_operator(ours, numpys, *arrays, layouts=4, compiled=2)


@eagerly_and_compiled
@pytest.mark.parametrize("every", [None, 2])
def test_higher_derivatives_of_scan(run, every):
    def power(x):
        return mp.scan(lambda p, _: (p * x, None), x, length=4, checkpoint_every=every)[0].sum()

    def derivative(function):
        return lambda x: mp.grad(function)(x).sum()

    x = distinct(5)
    close(run(mp.grad(derivative(power)))(cut(x)), 20 * x**3)
    close(run(mp.grad(derivative(derivative(power))))(cut(x)), 60 * x**2)


@eagerly_and_compiled
def test_trees_numbers_nesting_and_no_steps(run):
    State = dataclasses.make_dataclass("State", ["total", "count", "nothing"])

    def outer(state, row):
        total = state.total + mp.scan(lambda total, x: (total + x, None), 0, row["x"])[0]
        return State(total, state.count + 1, None), {"running": total, "index": state.count}

    def sums(x):
        return mp.scan(outer, State(0.0, 0, None), {"x": x})

    x = distinct(4, 3)
    state, ys = run(sums)(cut(x, 1))
    assert (state.total.dtype, state.count.item(), ys["index"].tolist()) == (mp.float64, 4, [0, 1, 2, 3])
    close(ys["running"], x.sum(1).cumsum())
    state, ys = run(sums)(cut(x[:0], 1))
    assert (state.total.item(), ys["running"].shape, state.nothing) == (0, (0,), None)


@eagerly_and_compiled
def test_a_body_draws_and_assigns_as_a_python_loop_does(run):
    def results(loop):
        mp.random.seed(5)
        layer, calls = mp.nn.Linear(3, 3), mp.zeros(())

        def step(h, _):
            mp.assign(calls, calls + 1)
            return mp.dropout(layer(h), 0.3), None

        def train(h):
            loop(step, h).sum().backward()
            return mp.random.uniform(2)

        return run(train)(cut(distinct(5, 3, dtype=np.float32))), layer.weight.grad, calls

    def unrolled(step, h):
        for _ in range(3):
            h, _ = step(h, None)
        return h

    for found, expected in zip(results(lambda step, h: mp.scan(step, h, length=3)[0]), results(unrolled)):
        close(found, expected.numpy())


@eagerly_and_compiled
def test_training_steps_inside_a_scan(run):
    w = mp.nn.Parameter(np.float64([1, 2]))
    optimizer = mp.optim.SGD([w], 0.1, momentum=0.5)

    def step(_, x):
        (loss := ((x @ w) ** 2).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return None, loss

    xs, expected, velocity = distinct(3, 5, 2), np.float64([1, 2]), 0
    run(lambda xs: mp.scan(step, None, xs)[1])(cut(xs, 1))
    for x in xs:
        velocity = 0.5 * velocity + 2 * x.T @ (x @ expected) / 5
        expected = expected - 0.1 * velocity
    close(w, expected)


def test_a_plan_does_not_grow_with_the_length_and_reduces_a_weights_gradient_once():
    w, traces = mp.nn.Parameter(distinct(64, 64) / 64), []

    def cell(h, x):
        traces.append(1)
        return mp.tanh(h @ w + x), None

    def plan(length, every=None, trains=True):
        def step(h):
            last = mp.scan(cell, h, mp.zeros(length, mp.float64), checkpoint_every=every)[0]
            return last.sum().backward() if trains else last

        return mp.jit(step).plan(cut(distinct(96, 64)))

    short, long = plan(100), plan(1600)
    assert len(traces) == 2 and len(short.kernels) == len(long.kernels)
    assert kinds(long.collectives) == ["all_reduce"] * (mp.world_size() > 1)
    assert plan(1600, every=40).peak_bytes < long.peak_bytes / 10 > 4 * plan(1600, trains=False).peak_bytes


@eagerly_and_compiled
def test_conjugate_gradients_in_a_while_loop(run):
    matrix = distinct(7, 7) @ distinct(7, 7).T + np.eye(7)
    a = cut(matrix)

    def iterate(state):
        x, r, p, steps = state
        size, image = r @ r, a @ p
        new = r - size / (p @ image) * image
        return x + size / (p @ image) * p, new, new + new @ new / size * p, steps + 1

    solve = run(lambda b: mp.while_loop(lambda s: s[1] @ s[1] > 1e-22, iterate, (0 * b, b, b, 0)))
    for b in distinct(7), np.zeros(7), distinct(7, seed=3):
        x, _, _, steps = solve(cut(b))
        close(x, np.linalg.solve(matrix, b))
        assert bool(steps) == b.any()


@eagerly_and_compiled
def test_while_loop_refuses_only_the_gradient_that_it_lacks(run):
    def doubled(x):
        return mp.while_loop(lambda x: x < 10, lambda x: 2 * x, x)

    with pytest.raises(mp.GradientError, match="use scan"):
        run(mp.grad(doubled))(mp.tensor(3.0))
    assert run(mp.grad(lambda y: doubled(mp.tensor(3.0, requires_grad=True)) * y))(1.0).item() == 12


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_and_its_gradients_under_many_layouts(sign):
    def ours(x, w):
        return mp.cond(x.sum() > 0, lambda x: mp.log(x) @ w, lambda x: mp.sqrt(-x[:, :2]) * x.max(), x)

    def numpys(x, w):
        return np.log(x) @ w if sign > 0 else np.sqrt(-x[:, :2]) * x.max()

    check_operator(ours, numpys, sign * distinct(5, 3, low=0.5), distinct(3, 2, seed=1), layouts=5, compiled=3)


@eagerly_and_compiled
def test_only_the_branch_that_is_taken_writes_or_fails(run):
    table, count = mp.arange(3.0), mp.zeros(())

    def look_up(index):
        mp.assign(count, count + 1)
        return table[index].sum()

    f = run(lambda take, index: mp.cond(take, look_up, lambda index: -1.0, index))
    good, bad = cut([0, 2, 2, 1]), cut([0, 2, 2, 9])
    assert [f(np.array(take), index).item() for take, index in ((True, good), (False, bad))] == [5, -1]
    with pytest.raises(mp.IndexingError, match="index 9"):
        f(np.array(True), bad)
    assert count.item() == 1


@eagerly_and_compiled
def test_a_bad_index_ends_a_loop_on_all_ranks(run):
    successor = mp.tensor(np.array([0, 2, 7]))
    walk = run(lambda at: mp.while_loop(lambda at: at.min() >= 0, lambda at: successor[at], at))
    with pytest.raises(mp.IndexingError, match="index 7"):
        walk(cut([0, 0, 0, 1]))


def test_a_scan_runs_inside_pipeline_stages():
    class Recurrent(mp.nn.Linear):
        def forward(self, x):
            return mp.scan(lambda h, _: (mp.tanh(h @ self.weight + self.bias), None), x, length=3)[0]

    def gradients(staged):
        mp.random.seed(1)
        model = mp.nn.Sequential(Recurrent(3, 3), Recurrent(3, 3))
        for layer, stage in zip(model, (0, -1) if staged else ()):
            mp.parallelize(layer, mp.make_mesh(pp=-1).select(pp=stage))
        loss = mp.microbatch(lambda x: model(x).sum(), 2, combine="sum", schedule="1f1b")
        (mp.jit if staged else lambda f: f)(lambda x: loss(x).backward())(distinct(4, 3, dtype=np.float32))
        return [p.grad.numpy() for p in model.parameters()]

    for found, expected in zip(gradients(True), gradients(False)):
        close(found, expected)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mp.scan(lambda c, x: (c, x), 0), "needs `length`"),
        (lambda: mp.scan(lambda c, x: (c, x), 0, (np.ones(2), np.ones(3))), "one size"),
        (lambda: mp.scan(lambda c, x: c, 0, np.ones(2)), "a pair"),
        (lambda: mp.scan(lambda c, x: (c + x, x), 0.0, np.ones((2, 3))), r"got the carry f64\[\], but gave f64\[3\]"),
        (lambda: mp.scan(lambda c, x: ((c, c), x), (0,), np.ones(2)), "nested"),
        (lambda: mp.while_loop(lambda x: x > 0, lambda x: x - 1, np.ones(2)), "must be a scalar"),
        (lambda: mp.cond(True, lambda: mp.ones(2), lambda: mp.ones(3)), r"f32\[2\] and f32\[3\]"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(mp.Error, match=message):
        call()


@mp.custom_vjp
def scaled_sine(x, scale):
    return {"y": mp.sin(x) * scale}


scaled_sine.defvjp(
    lambda x, scale: (scaled_sine(x, scale), (x, scale)),
    lambda saved, g: (3 * g["y"] * mp.cos(saved[0]) * saved[1], None),
)


@eagerly_and_compiled
def test_a_custom_rule_is_used_at_every_order_and_inside_loops(run):
    x, scale = distinct(5, 2), distinct(2, seed=1)
    placed = mp.shard_tensor(x, square_mesh(), [mp.Shard(0), mp.Shard(1)])

    def total(x, scale=scale):
        return scaled_sine(x, scale=scale)["y"].sum()

    close(run(total)(placed), (np.sin(x) * scale).sum())
    for_x, for_scale = run(mp.grad(total, (0, 1)))(placed, scale)
    close(for_x, 3 * np.cos(x) * scale), close(for_scale, np.zeros(2))
    close(run(mp.grad(lambda x: mp.grad(total)(x).sum()))(placed), -3 * np.sin(x) * scale)
    looped = mp.grad(lambda x: mp.scan(lambda c, row: (c + total(row), None), 0.0, x)[0])
    close(run(looped)(placed), 3 * np.cos(x) * scale)
    close(mp.grad(run(total))(placed), 3 * np.cos(x) * scale)


@eagerly_and_compiled
def test_a_custom_rule_with_static_arguments_and_a_closure(run):
    w, limit = mp.nn.Parameter(np.float64(2)), mp.tensor(0.5)
    clipped = mp.custom_vjp(lambda f, x: f(x), nondiff_argnums=(0,))
    clipped.defvjp(lambda f, x: (f(x), None), lambda f, _, g: (mp.clip(g, -limit, limit),))
    close(run(mp.grad(lambda x: (clipped(lambda x: x * w, x) ** 2).sum()))(cut([0.1, -3.0])), [0.4, -0.5])
    with pytest.raises(mp.GradientError, match="closes over"):
        run(lambda x: clipped(lambda x: x * w, x).backward())(mp.tensor(1.0, requires_grad=True))
    clipped.defvjp(lambda f, x: (f(x), None), lambda f, _, g: (g.sum(),))
    with pytest.raises(mp.ShapeError, match="backward rule"):
        run(mp.grad(lambda x: clipped(mp.sin, x).sum()))(cut([1.0, 2.0]))
