"""`op.precision` and `nn.Composite`."""

import copy

import numpy as np
import pytest
from oracles import close, distinct

import mpipar as mp


@pytest.mark.parametrize("dtype", [mp.float16, mp.bfloat16])
def test_operands_are_rounded_before_the_operator_and_the_result_after(dtype):
    x, w = distinct(5, 7, dtype=np.float32), distinct(7, 3, dtype=np.float32, seed=1)
    rounded_x, rounded_w = (a.astype(dtype).astype(np.float64) for a in (x, w))
    result, pullback = mp.vjp(mp.matmul.precision(dtype), x, w)
    np.testing.assert_array_equal(result.numpy(), (rounded_x @ rounded_w).astype(np.float32).astype(dtype))
    gradient = pullback(np.ones((5, 3)))[1]
    assert gradient.dtype == mp.float32
    close(gradient, x.T @ np.ones((5, 3)), 1e-2)


def test_precision_widens_too():
    halves = np.float16([40000, 40000])
    assert np.isinf(mp.sum(halves).item())
    assert mp.sum.precision("float32")(halves).item() == 80000


def test_indices_and_results_that_are_no_floats_keep_their_dtypes():
    table, index = np.arange(4000, dtype=np.float32)[::-1] % 7, np.array([3001, 2049])  # float16 would round both
    close(mp.take.precision(mp.float16)(table, index), table[index], 0)
    assert mp.argmax.precision(mp.float16)(table).dtype == mp.int64
    assert mp.add.precision(mp.float16)(index, index).dtype == mp.float16


def test_a_precision_is_a_float():
    with pytest.raises(mp.DTypeError, match="float dtype"):
        mp.add.precision(mp.int32)
    with pytest.raises(mp.DTypeError, match="not a dtype"):
        mp.add.precision("half precision")


def test_shard_and_precision_chain_in_either_order_and_halves_travel_as_such():
    strategy, seen = ((1, 4), (4, 1)), []
    with mp.dry_run(4):
        for operator in (
            mp.matmul.shard(strategy),
            mp.matmul.shard(strategy).precision(mp.bfloat16),
            mp.matmul.precision(mp.bfloat16).shard(strategy),
        ):
            with mp.record_collectives() as log:
                seen.append((operator(mp.ones((8, 8)), mp.ones((8, 8))).dtype, log[0].bytes_received))
    assert seen == [(mp.float32, 768), (mp.bfloat16, 384), (mp.bfloat16, 384)]


class Gate(mp.nn.Composite):
    def __init__(self):
        self.weight, self.calls = mp.nn.Parameter(np.float32([0.5, 2, -1])), mp.zeros((), mp.int32)

    def forward(self, x, mean):
        mp.assign(self.calls, self.calls + 1)
        mp.assign(mean, x.mean(0))
        gated = mp.tanh.precision(mp.float16)(mp.multiply.precision(mp.float16)(x, self.weight))
        return gated, gated > 0


@pytest.mark.mpi
def test_a_composite_has_values_state_and_gradients():
    gate, array, mean = Gate(), distinct(7, 3, dtype=np.float32), mp.zeros(3)
    x = mp.shard_tensor(array, mp.make_mesh(dp=-1), [mp.Shard(0)], requires_grad=True)
    for _ in range(2):
        result, positive = gate(x, mean)
    result.sum().backward()
    weight = np.float32([0.5, 2, -1])
    assert (result.dtype, positive.dtype, gate.calls.item()) == (mp.float32, mp.bool_, 2)
    np.testing.assert_array_equal(result.numpy(), result.numpy().astype(np.float16))
    close(result, np.tanh(array * weight), 2e-3)
    close(mean, array.mean(0))
    close(x.grad, weight / np.cosh(array * weight) ** 2, 5e-3)
    close(gate.weight.grad, (array / np.cosh(array * weight) ** 2).sum(0), 2e-2)


TRACES = []


class Root(mp.nn.Composite):
    def __init__(self, dtype):
        self.add, self.sqrt = mp.add.precision(dtype), mp.sqrt.precision(dtype)

    def forward(self, x, y):
        TRACES.append(x.shape)
        return self.sqrt(self.add(x, y))


def test_a_composite_is_one_kernel_that_rounds_inside():
    x, y = np.float16([40000, 9]), np.float32([40000, 16])
    narrow, wide = Root(mp.float16), Root(mp.float32)
    assert narrow(x, y).tolist() == narrow(x, y).tolist() == [np.inf, 5]
    assert len(TRACES) == 1
    assert (narrow(x, y).dtype, wide(x, x).dtype) == (mp.float32, mp.float16)
    close(wide(x, x), np.sqrt([80000, 18]), 1e-3)
    assert len(mp.jit(narrow).plan(x, y).kernels) == 1


def test_a_copy_of_a_composite_runs_itself():
    first, x = Root(mp.float16), np.float32([40000])
    assert np.isinf(first(x, x).item())
    second = copy.copy(first)
    second.add, second.sqrt = mp.add, mp.sqrt
    close(second(x, x), np.sqrt([80000]))
