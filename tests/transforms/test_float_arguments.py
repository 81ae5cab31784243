"""A float argument that changes is an input of one plan, unless the function looks at its value."""

import copy
import dataclasses
import json
import math
from collections.abc import Iterable

import numpy as np
import pytest
from oracles import close, distinct

import mpipar as mp
from mpipar._transforms import compiled

TIMES = 0.25, 0.5, -1.75, 2.0, 1e-3, 3.0
X, WAVES = distinct(5, 3), np.array([1.0, 2, 3])
ROWS = [mp.Shard(0)]


@pytest.fixture
def plans(monkeypatch):
    """Gets an entry for each plan that is compiled."""
    made, load = [], compiled.Compiled.load
    monkeypatch.setattr(compiled.Compiled, "load", lambda self, agreed: (made.append(self.name), load(self, agreed)))
    return made


def agrees_with_eager_calls(function, dtype=np.float64, make=float):
    x, jitted = mp.shard_tensor(X.astype(dtype), mp.make_mesh(x=-1), ROWS), mp.jit(function)
    for t in TIMES:
        found, expected = jitted(x, make(t)), function(x, make(t))
        assert found.dtype == expected.dtype
        close(found, expected.numpy())


ARITHMETIC = {
    "operators": lambda x, t: (t * x - t / x + 2**t) * abs(x) ** t + (x > t) - (-t) ** 2 % 3,
    "numpy": lambda x, t: np.sin(2 * np.pi * t) * x + np.exp(-WAVES * t) * x + np.maximum(x, t),
    "functions": lambda x, t: mp.where(x < t, t, x) + mp.sin(mp.tensor(t)) + mp.full_like(x, t) + mp.clip(x, None, t),
    "complex": lambda x, t: mp.exp(1j * t * x),
    "loop": lambda x, t: mp.scan(lambda u, _: (u + (t + 1) * mp.sin(u), None), x, length=3)[0],
    "gradient": lambda x, t: mp.grad(lambda t: mp.sin(t * x).sum())(t) + mp.vmap(lambda row: row * t)(x),
    "isinstance": lambda x, t: x * t if isinstance(t, float) else x,
}


@pytest.mark.mpi
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_compiles_twice(name, plans):
    agrees_with_eager_calls(ARITHMETIC[name])
    assert len(plans) == 2


@pytest.mark.parametrize("dtype, make", [(np.float32, float), (np.int32, float), (np.float32, np.float64)])
def test_it_takes_the_dtype_of_the_tensor(dtype, make, plans):
    agrees_with_eager_calls(lambda x, t: x * (t + 1), dtype, make)
    assert len(plans) == 2


def swallowed(x, t):
    try:
        return x * math.floor(t)
    except BaseException:
        return x


def halved_in_place(x, t):
    arrays = [WAVES * t, WAVES + t]
    for array in arrays:
        array /= 2
    arrays[1].fill(4)
    return x * arrays[0] + arrays[1]


def reciprocal_or_one(x, t):
    try:
        return x * (1 / (t - 2))
    except ZeroDivisionError:
        return x


LOOKS = {
    "branch": lambda x, t: x + t if t > 1 else x - t,
    "math": lambda x, t: x * math.sin(t + 1),
    "truth": lambda x, t: x * ((t - 2) or 7),
    "key": lambda x, t: x * {0.5: 4}.get(t, 3),
    "array": lambda x, t: x * np.array([t, 1, 2]),
    "text": lambda x, t: x * len(f"{t}"),
    "option": lambda x, t: mp.leaky_relu(x.astype(mp.bfloat16), t),
    "half precision": lambda x, t: x.astype(mp.bfloat16) * t,
    "swallowed": swallowed,
    "closure": lambda x, t: mp.local_map(lambda block: block * t, ROWS, ROWS, X.shape)(x),
    "writes to an array": halved_in_place,
    "handled": reciprocal_or_one,
    "type": lambda x, t: x * t if type(t) is float else x,
    "iterable": lambda x, t: x * (1 if np.iterable(t) or isinstance(t, Iterable) else t),
    "weak": lambda x, t: x.astype(mp.float32) * np.where(WAVES > 1, WAVES.astype("f4"), t),
    "copy": lambda x, t: x * copy.deepcopy([t])[0],
    "type changes": lambda x, t: x * t**0.5,
}


@pytest.mark.parametrize("name", LOOKS)
def test_a_value_that_matters_is_never_stale(name):
    agrees_with_eager_calls(LOOKS[name])


def test_it_is_returned_and_stored_and_others_may_stay_constants(plans):
    @dataclasses.dataclass
    class Clock:
        t: float
        last: float = 0.0

    @mp.jit
    def step(u, clock, dt, limit):
        clock.last, clock.t = clock.t, clock.t + dt
        return u + dt * mp.cos(u * clock.t) if limit > 1 else u, dt / 2

    u, expected, clock, dt = mp.tensor(X), X, Clock(0.0), 1.0
    for turn in range(5):
        expected = expected + dt * np.cos(expected * (2 - 0.5**turn))
        u, dt = step(u, clock, dt, 3.0)
    close(u, expected)
    assert (clock, dt, type(dt), len(plans)) == (Clock(1.9375, 1.875), 1 / 32, float, 2)


def test_gradients_from_outside_use_the_value_of_their_call():
    scaled = mp.jit(lambda x, t: (mp.sin(t * x) + mp.leaky_relu(x, t) + mp.layer_norm(x, eps=t * t)).sum())
    for t in TIMES:
        close(mp.grad(scaled)(X, t), mp.grad(scaled.__wrapped__)(X, t).numpy())


def test_errors_of_python_are_raised_as_without_jit():
    divided = mp.jit(lambda x, t: x * (1 / t))
    assert [divided(X, t)[0, 0].item() for t in (1.0, 2.0, 4.0)] == [X[0, 0] / t for t in (1, 2, 4)]
    with pytest.raises(ZeroDivisionError):
        divided(X, 0.0)


@pytest.mark.mpi
@pytest.mark.parametrize(
    "show", [str, lambda t: str(WAVES * t), lambda t: json.dumps(t)], ids=["number", "array", "raises"]
)
def test_one_rank_may_log_the_value_on_every_call(show):
    log = []

    def step(x, t):
        scale = WAVES * t
        if mp.rank() == 0:
            log.append(show(t) if show is str else show(t) + str(scale))
        return (x * scale * t).sum(0)

    jitted, x = mp.jit(step), mp.shard_tensor(X, mp.make_mesh(x=-1), ROWS)
    for t in TIMES:
        close(jitted(x, t), (X * WAVES * t * t).sum(0))
    assert mp.rank() or len(set(log)) == len(TIMES)
    assert mp.rank() or show is not str or log == [*map(str, TIMES)]


@pytest.mark.mpi
def test_a_large_factor_meets_a_sum_and_not_its_addends():
    terms = mp.shard_tensor(np.float32([[1e4], [-1e4], [1]]), mp.make_mesh(x=-1), ROWS)
    scaled = mp.jit(lambda terms, t: terms.sum(0) * t)
    close(mp.concatenate([scaled(terms, t) for t in (1.0, 2.0, 1e35)]), [1, 2, 1e35])


@pytest.mark.mpi
@pytest.mark.parametrize("is_used", [False, True])
def test_ranks_stay_together_when_one_logs_now_and_then_and_shapes_change(is_used):
    log, mesh = [], mp.make_mesh(x=-1)

    @mp.jit
    def total(x, t, elapsed, shows):
        scale = WAVES * t
        if shows:
            log.append(f"{scale} {elapsed}")
        return (x * scale).sum() if is_used else x.sum()

    for turn, (rows, t) in enumerate([(5, 1.0), (4, 2.0), (5, 1.0), (5, 3.0), (3, 4.0), (5, 5.0), (2, 1.0)]):
        elapsed, shows = float(turn * (mp.rank() == 0)), mp.rank() == 0 and turn in (2, 5)
        found = total(mp.shard_tensor(X[:rows], mesh, ROWS), t, elapsed, shows)
        close(found, (X[:rows] * (WAVES * t if is_used else 1)).sum())
    assert log == ["[1. 2. 3.] 2.0", "[ 5. 10. 15.] 5.0"] * (mp.rank() == 0)


def test_a_log_gets_real_floats():
    log = []
    logged = mp.jit(lambda x, t: log.append((t, 2 * t)) or x * t)
    for t in TIMES:
        close(logged(X, t), X * t)
    assert json.dumps(log) == json.dumps([(t, 2 * t) for t in TIMES])
