"""`scan`, `while_loop`, `cond` and `custom_vjp`, against Python loops in NumPy and finite differences."""

import dataclasses
import gc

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
    with pytest.raises(mp.IndexingError, match="index 9"):
        run(lambda index: mp.cond(True, lambda: (table[index], None)[1], lambda: None))(bad)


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
        (lambda: mp.cond(True, mp.ones(2), mp.ones(2)), "needs a function"),
        (lambda: mp.scan(lambda c, x: (x > 0, c), 2, np.ones(2)), r"got the carry i64\[\], but gave bool"),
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


@eagerly_and_compiled
@pytest.mark.parametrize("wrapped", [lambda f: f, mp.recompute], ids=["plain", "recomputed"])
def test_higher_derivatives_use_the_rule_for_residuals_made_from_the_result(run, wrapped):
    opaque_exp = mp.custom_vjp(lambda x: mp.exp(x.detach()))

    def forward(x):
        y = opaque_exp(x)
        return y, (y, y * x)

    opaque_exp.defvjp(forward, lambda saved, g: (g * (saved[0] + saved[1]),))
    x = distinct(5)
    first = mp.grad(lambda x: wrapped(opaque_exp)(x).sum())
    close(run(mp.grad(lambda x: first(x).sum()))(cut(x)), np.exp(x) * ((1 + x) ** 2 + 1))
    assert not run(first)(cut(x)).requires_grad


def test_nondiff_argnums_count_from_either_end():
    scaled = mp.custom_vjp(lambda x, k: x * k, nondiff_argnums=(-1,))
    scaled.defvjp(lambda x, k: (x * k, None), lambda k, _, g: (g * k * k,))
    assert mp.grad(lambda x: scaled(x, 3))(1.0).item() == 9
    with pytest.raises(mp.ArgumentError, match="nondiff_argnums"):
        mp.custom_vjp(mp.sin, nondiff_argnums=(1,))(mp.ones(2))


@eagerly_and_compiled
def test_recomputed_operands_of_control_flow_get_their_gradients(run):
    def total(x):
        y, z = mp.sin(x), mp.cos(x)
        looped = mp.scan(lambda c, entry: (c + entry * z.sum(), None), 0.0, y)[0]
        return looped + mp.cond(x.sum() > 0, lambda y: (y * z).sum(), lambda y: y.sum(), y)

    x = distinct(5, low=0.5)
    expected = np.cos(x) * np.cos(x).sum() - np.sin(x) * np.sin(x).sum() + np.cos(2 * x)
    close(run(mp.grad(mp.recompute(total)))(cut(x)), expected)


@eagerly_and_compiled
def test_carries_off_the_gradients_path_are_not_differentiated(run):
    def power(w):
        def step(carry, _):
            product, delayed, unused, scale = carry
            scale = mp.while_loop(lambda s: s < 5, lambda s: s * w.detach(), scale)
            return (delayed * scale, product * w, mp.sqrt(w - 2), scale), None

        one = mp.ones((), mp.float64)
        return mp.scan(step, (one, one, w, one), length=4)[0][0]

    assert run(mp.grad(power))(np.array(2.0)).item() == 64 * 2 * 2


@eagerly_and_compiled
def test_a_body_that_calls_backward_has_a_gradient_or_says_why_not(run):
    w = mp.nn.Parameter(np.float64(2))

    def slope(trains):
        def step(c, _):
            (w * w).backward()
            if trains:
                mp.assign(w, w - w.grad)
            w.grad = None
            return c * 3, None

        return run(mp.grad(lambda x: mp.scan(step, x, length=2)[0]))(np.array(1.0)).item()

    assert slope(trains=False) == 9
    with pytest.raises(mp.GradientError, match="put that tensor in the carry"):
        slope(trains=True)


@eagerly_and_compiled
def test_a_body_that_changes_python_state_is_refused_and_undone(run):
    class Counting(mp.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    module, best, total = Counting(), {"x": mp.zeros(())}, mp.zeros(())

    def add(c):
        nonlocal total
        total = total + c
        return c + 1

    for program, name in [
        (lambda x: mp.scan(lambda c, _: (module(c), None), x, length=3)[0], "Counting.calls"),
        (lambda x: mp.while_loop(lambda c: c < 3, add, x), "the variable total"),
        (lambda x: mp.cond(x > 9, lambda: best.update(x=x), lambda: None), "a dict"),
    ]:
        with pytest.raises(mp.TraceError, match=f"changes {name}"):
            run(program)(mp.ones(()))
    assert (module.calls, best["x"].item(), total.item()) == (0, 0, 0)


def test_jit_follows_the_attributes_that_only_a_body_reads():
    layer = mp.nn.Module()
    layer.scale, layer.shift = 2, mp.zeros(())
    f = mp.jit(lambda x: mp.scan(lambda c, _: (c * layer.scale + layer.shift, None), x, length=2)[0])
    assert f(mp.ones(())).item() == 4
    layer.shift = mp.ones(())
    assert f(mp.ones(())).item() == 7
    layer.scale = 3
    assert f(mp.ones(())).item() == 13


def test_a_body_may_assign_to_a_tensor_made_under_jit():
    def total(x):
        found = mp.zeros((), mp.float64)
        mp.scan(lambda _, entry: (None, mp.assign(found, found + entry)), None, x)
        return found + 0

    gc.disable()
    try:
        close(mp.jit(total)(cut(distinct(4))), distinct(4).sum())
    finally:
        gc.enable()


@eagerly_and_compiled
def test_numbers_take_the_dtype_of_their_counterparts_and_dicts_match_by_key(run):
    def chosen(x):
        return mp.cond(x > 0, lambda: {"a": x, "b": 0.1}, lambda: {"b": 2 * x, "a": 0})

    found = [[(y := run(chosen)(np.array(x)))["a"].item(), y["b"].item()] for x in (3.0, -3.0)]
    assert found == [[3, 0.1], [0, -6]]
    shifted = run(lambda xs: mp.scan(lambda c, x: ((x, c[0], c[1] + c[2], 0.5), None), (0, 0, 0, xs[0]), xs)[0])
    last = shifted(cut(np.float16([1.5, 2, 3])))
    assert [(x.item(), x.dtype) for x in last] == [(x, mp.float16) for x in (3, 2, 1.5, 0.5)]
    _, pullback = mp.vjp(lambda x: {"a": x, "b": 2 * x}, 1.0)
    assert pullback({"b": 1.0, "a": 0.0})[0].item() == 2


@pytest.mark.parametrize("dtype", [mp.float16, mp.bfloat16], ids=str)
def test_half_precision_is_scaled_by_a_number_inside_control_flow(dtype):
    def decayed(x):
        scanned, _ = mp.scan(lambda h, _: (h * 0.9, None), x, None, length=2)
        chosen = mp.cond(x.sum() > 0, lambda h: h / 0.3, lambda h: h, x)
        return scanned, chosen, mp.while_loop(lambda h: h.max() > 1, lambda h: h * 0.1, x)

    x = np.array([1, 2, 7], dtype)
    for found, factor in zip(mp.jit(decayed)(cut(x)), [0.81, 1 / 0.3, 0.1]):
        close(found, factor * np.float64(x))
