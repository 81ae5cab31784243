import tracemalloc

import numpy as np
import pytest
from oracles import check_operator, close, distinct, kinds, square_mesh

import mpipar as mp
from mpipar import Replicate, Shard

pytestmark = [pytest.mark.mpi, pytest.mark.quick]


def test_a_gradient_is_reduced_and_has_its_tensors_placements():
    mesh, x, w = square_mesh(), distinct(7, 3), distinct(3, 5, seed=1)
    weight = mp.shard_tensor(w, mesh, [Shard(1), Replicate()], requires_grad=True)
    loss = mp.tanh(mp.shard_tensor(x, mesh, [Replicate(), Shard(0)]) @ weight).sum()
    loss.backward()
    expected = x.T @ (1 - np.tanh(x @ w) ** 2)
    assert weight.grad.placements == weight.placements
    close(weight.grad.local, expected[weight.local_slices])
    loss.backward()
    close(weight.grad, 2 * expected)


def test_a_weight_used_many_times_is_reduced_once():
    w, x = mp.nn.Parameter(distinct(3, 3)), mp.shard_tensor(distinct(9, 3), mp.make_mesh(dp=-1), [Shard(0)])
    loss = mp.tanh(mp.tanh(x @ w) @ (2 * w).T + w[0]).sum()
    with mp.record_collectives() as log:
        loss.backward()
    assert kinds(log) == ["all_reduce"] * (mp.world_size() > 1)


def test_functional_gradients_take_trees_and_never_write_grad():
    w = mp.nn.Parameter(np.float64([1, 2]))
    tree = {"a": [w, np.float64(3)], "n": (mp.arange(2), "label"), "unused": np.ones(3)}
    (value, extra), found = mp.value_and_grad(lambda t: ((t["a"][0] * t["n"][0]).sum() * t["a"][1], 7), has_aux=True)(
        tree
    )
    assert (value.item(), extra, found["a"][0].tolist(), found["a"][1].item()) == (6, 7, [0, 3], 2)
    assert (found["n"], found["unused"].tolist(), w.grad) == ((None, None), [0, 0, 0], None)


def test_nested_gradients_do_not_confuse_their_variables():
    assert mp.grad(lambda x: x * mp.grad(lambda y: x + y)(x))(2.0).item() == 1
    assert mp.grad(lambda x: x * mp.grad(lambda y: x * y)(1.0))(3.0).item() == 6
    assert mp.grad(mp.grad(mp.grad(lambda x: x**4)))(2.0).item() == 48


@pytest.mark.parametrize("function", [mp.gelu, mp.softmax, mp.layer_norm])
def test_compositions_with_their_own_gradient_have_a_second_one(function):
    weights = distinct(3, 4, seed=3)

    def first(x):
        return mp.grad(lambda x: (function(x) * weights).sum())(x)

    check_operator(first, lambda x: first(x).numpy(), distinct(3, 4), layouts=3, compiled=0)


def test_a_gradient_penalty_reaches_the_parameters():
    w = mp.nn.Parameter(np.float64([1, -2]))
    (mp.grad(lambda x: (x * w).sum())(np.zeros(2)) ** 2).sum().backward()
    close(w.grad, [2, -4])


def test_no_grad_and_detach_cut_the_tape():
    x = mp.tensor(np.float64([1, 2]), requires_grad=True)
    with mp.no_grad():
        frozen = x * 3
    (x * frozen * x.detach()).sum().backward()
    close(x.grad, [3, 12])
    with pytest.raises(mp.GradientError, match="no_grad"):
        frozen.sum().backward()
    with pytest.raises(mp.GradientError, match="pass a cotangent"):
        (x * 2).backward()
    with pytest.raises(mp.ShapeError, match="cotangent has shape"):
        (x * 2).backward(np.ones(3))


def test_the_tape_keeps_the_values_that_it_saw():
    w = mp.nn.Parameter(np.float64([3]))
    loss = (w * w).sum()
    mp.assign(w, 10)
    loss.backward()
    close(w.grad, [6])


@pytest.mark.parametrize("compiled", [False, True])
def test_recompute_gives_the_same_gradients_with_the_same_dropout(compiled):
    mesh, found = square_mesh(), []
    x = mp.shard_tensor(distinct(7, 4), mesh, {"y": Shard(0)})
    for wrapper in (lambda f: f, mp.recompute):
        w = mp.shard_tensor(distinct(4, 4, seed=1), mesh, {"x": Shard(0)}, requires_grad=True)

        def block(h, w=w):
            inner = mp.dropout(mp.gelu(h @ w), 0.3)
            return mp.layer_norm(inner @ w) + h, inner.sum()

        def step(wrapper=wrapper, block=block):
            h, extra = wrapper(block)(x)
            (mp.sin(wrapper(block)(h)[0]).sum() + extra).backward()

        mp.random.seed(1)
        (mp.jit(step) if compiled else step)()
        found.append(w.grad.numpy())
    close(*found)


def test_eager_recompute_keeps_only_its_result():
    x = mp.tensor(distinct(200, 200), requires_grad=True)
    block = mp.recompute(lambda h: mp.softmax(mp.dropout(mp.gelu(mp.layer_norm(h @ x)), 0.1)))
    block(x)
    tracemalloc.start()
    result = block(x)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert result.local.nbytes < kept < 1.5 * result.local.nbytes


def test_recompute_takes_jitted_calls():
    x = distinct(4)
    block = mp.recompute(lambda h: mp.exp(mp.jit(mp.sin)(2 * h)))
    close(mp.grad(lambda h: block(h).sum())(x), 2 * np.cos(2 * x) * np.exp(np.sin(2 * x)))
