import queue
import tracemalloc

import numpy as np
import pytest
from oracles import close, distinct, kinds, square_mesh

import mpipar as mp
from mpipar import Shard

pytestmark = [pytest.mark.mpi, pytest.mark.quick]


def counting(function):
    def counted(*args, **kwargs):
        counted.traces += 1
        return function(*args, **kwargs)

    counted.traces = 0
    return counted


def rows(array, **options):
    return mp.shard_tensor(array, square_mesh(), {"y": Shard(0)}, **options)


def test_a_signature_is_traced_once_and_numbers_are_part_of_it():
    function = counting(lambda x, k: x * k)
    scaled, x = mp.jit(function), distinct(5, 2)
    for k in (2, 2, 3, 2):
        close(scaled(rows(x + k), k), (x + k) * k)
    assert function.traces == 2
    assert scaled(mp.arange(3), 2).dtype == mp.int64 and scaled(mp.arange(3), 2.0).dtype == mp.float32
    close(scaled(x, k=np.array(5.0)), 5 * x)


def test_state_is_read_and_written_in_program_order():
    a, b = rows(distinct(7, 3)), rows(distinct(7, 3, seed=1))
    expected = [a.numpy(), b.numpy()]

    @mp.jit
    def shuffle():
        before = a.detach()
        mp.assign(a, b[::-1] + 1)
        mp.assign(b, before * a)
        return before, b

    for _ in range(3):
        before, after = shuffle()
        close(before, expected[0])
        expected = [expected[1][::-1] + 1, expected[0] * (expected[1][::-1] + 1)]
        close(a, expected[0])
        close(after, expected[1])
    assert a.placements == [mp.Replicate(), Shard(0)]


def test_state_is_overwritten_in_place_unless_somebody_holds_it():
    state = rows(np.zeros((4000, 3)))
    bump = mp.jit(lambda: mp.assign(state, state + 1) is None)
    bump()
    address = state.local.ctypes.data
    bump()
    assert state.local.ctypes.data == address
    for hold in (
        lambda: state.local,
        lambda: state.local[1:],
        state.detach,
        lambda: state.T,
        lambda: mp.reshape(state, -1),
    ):
        held = hold()
        before = np.array(held)
        bump()
        np.testing.assert_array_equal(np.array(held), before)
    close(state, np.full((4000, 3), 7.0))


def test_results_never_change_later():
    double = mp.jit(lambda x: (x * 2, x.sum(), x))
    firsts = [double(rows(np.full((size, 3), 1.0))) for size in (2, 9000)]
    for size in (2, 9000):
        double(rows(np.full((size, 3), 5.0)))
    for (doubled, total, same), size in zip(firsts, (2, 9000)):
        assert (doubled.max().item(), total.item(), same.max().item()) == (2, 3 * size, 1)


def test_a_steady_step_allocates_only_its_result():
    w, x = mp.nn.Parameter(distinct(200, 300, dtype=np.float32)), rows(distinct(400, 200, dtype=np.float32))
    optimizer = mp.optim.AdamW([w])

    @mp.jit
    def step():
        loss = mp.gelu(x @ w).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step(), step()
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.size


def test_an_argument_that_is_also_reached_as_state_is_one_tensor():
    w, other = mp.nn.Parameter(np.ones(3)), mp.nn.Parameter(np.full(3, 5.0))
    optimizer = mp.optim.SGD([w], 0.25)

    @mp.jit
    def step(x):
        (x * w).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(other)
    close(w, np.full(3, -0.25))
    close(other.grad, np.ones(3))
    step(w)
    close(w, np.full(3, -0.125))
    step(other)
    close(w, np.full(3, -1.375))
    close(other.grad, np.full(3, 0.875))


def test_one_tensor_passed_twice_sees_its_own_writes():
    write = mp.jit(lambda a, b: (mp.assign(a, a + 1), b * 1)[1])
    a, b = mp.zeros(2), mp.zeros(2)
    assert (write(a, b).tolist(), write(a, a).tolist(), write(b, a).tolist()) == ([0, 0], [2, 2], [2, 2])


def test_gradients_accumulate_over_calls():
    w, x = mp.nn.Parameter(distinct(3)), distinct(5, 3)
    accumulate = mp.jit(lambda x: (x @ w).sum().backward())
    held = []
    for _ in range(4):
        accumulate(rows(x))
        held.append(w.grad)
    for count, gradient in enumerate(held, 1):
        close(gradient, count * x.sum(0))


def test_mode_learning_rate_and_random_stream_are_not_frozen():
    layer, w = mp.nn.Dropout(0.5), mp.nn.Parameter(np.zeros(1))
    optimizer = mp.optim.SGD([w], 1.0)

    def step():
        w.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return layer(mp.ones(64))

    compiled, masks = mp.jit(function := counting(step)), []
    for run in (compiled, step):
        mp.random.seed(3)
        for rate in (1.0, 10.0):
            optimizer.lr = rate
            masks.append(run().tolist())
    assert masks[0] != masks[1] and masks[:2] == masks[2:]
    assert (w.item(), function.traces) == (-22, 1)
    layer.eval()
    assert compiled().tolist() == [1] * 64


def test_plan_changes_nothing_and_lists_what_a_call_communicates():
    w, x = mp.nn.Parameter(distinct(3, 2)), rows(distinct(9, 3))
    optimizer = mp.optim.SGD([w], 0.5)

    @mp.jit
    def step(x):
        loss = mp.tanh(x @ w).sum()
        loss.backward()
        optimizer.step()
        return loss

    with mp.record_collectives() as log:
        plan = step.plan(x)
        assert not log and w.grad is None and np.array_equal(w.local, distinct(3, 2))
        loss = step(x)
        assert log == plan.collectives
        loss.item()
    assert kinds(log) == ["all_reduce"] * 2 * (mp.world_size() > 1)
    assert "dot" in str(plan) and "test_jit.py" in str(plan) and plan.peak_bytes > w.local.nbytes


def test_jit_nests_and_is_differentiable_to_second_order():
    x, w = distinct(5), mp.nn.Parameter(distinct(5, seed=1))
    inner = mp.jit(lambda x: (mp.sin(x * w), x * x))

    def total(x):
        a, b = inner(x)
        return (a + b).sum()

    v = w.numpy()
    close(mp.grad(total)(rows(x)), v * np.cos(x * v) + 2 * x)
    close(mp.jit(mp.grad(total))(rows(x)), v * np.cos(x * v) + 2 * x)
    close(mp.grad(lambda x: mp.grad(total)(x).sum())(rows(x)), 2 - v * v * np.sin(x * v))
    assert w.grad is None
    mp.jit(total)(rows(x)).backward()
    close(w.grad, x * np.cos(x * v))


def test_the_gradient_of_a_jitted_dropout_uses_the_same_mask():
    x = rows(np.ones(40), requires_grad=True)
    dropped = mp.jit(mp.dropout)(x, 0.5)
    dropped.sum().backward()
    close(x.grad, dropped.numpy())


def test_what_cannot_be_traced_says_so():
    with pytest.raises(mp.TraceError, match=r"test_jit.py:\d+.*control flow"):
        mp.jit(lambda x: x if x.sum() > 0 else -x)(np.ones(2))
    leaked = queue.SimpleQueue()
    mp.jit(lambda x: leaked.put(x * 2))(np.ones(2))
    with pytest.raises(mp.TraceError, match="return it from the jitted function"):
        leaked.get() + 1
    with pytest.raises(mp.TraceError, match="outlives the call"):
        mp.jit(lambda: leaked.put(mp.assign(mp.zeros(2), 1)))()
    with pytest.raises(mp.DTypeError, match="hashable"):
        mp.jit(lambda x: x)({1: 2}.keys())
    outside = mp.tensor(np.ones(2), requires_grad=True) * 2
    with pytest.raises(mp.GradientError, match="computed outside"):
        mp.jit(lambda x: x.sum().backward())(outside)


def test_a_failed_trace_leaves_state_as_it_was():
    state = mp.ones(2)

    def failing():
        mp.assign(state, 0)
        raise KeyError

    with pytest.raises(KeyError):
        mp.jit(failing)()
    assert state.tolist() == [1, 1]


def test_recompiling_again_and_again_warns_and_names_what_changed(recwarn):
    same = mp.jit(lambda x, step: x)
    for step in range(12):
        same(mp.ones(2), step)
    assert ["argument 1, from 8 to 9" in str(w.message) for w in recwarn] == [True] * (mp.rank() == 0)


def test_an_index_out_of_range_stops_a_plan_before_it_changes_state():
    table = mp.nn.Parameter(np.ones((3, 2)))
    optimizer = mp.optim.SGD([table], 1.0)

    @mp.jit
    def step(index):
        table[index].sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(IndexError, match=r"index 3 is out of range.*test_jit.py"):
        step(np.array([0, 3]))
    step(np.array([0, 0]))
    close(table, [[-1, -1], [1, 1], [1, 1]])


def test_a_jitted_function_that_calls_backward_passes_an_outer_gradient_on():
    w = mp.nn.Parameter(np.float32(2))

    def f(x):
        (w * w).backward()
        return (x * w * 3).sum()

    close(mp.grad(mp.jit(f))(rows(distinct(3))), np.full(3, 6.0))
    assert w.grad.item() == 4
