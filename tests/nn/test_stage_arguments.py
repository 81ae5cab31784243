"""A pipeline stage's arguments are the caller's own tensors, as they are on one process."""

import gc
import weakref

import numpy as np
import pytest
from oracles import eagerly_and_compiled

import mpipar as mp

pytestmark = pytest.mark.mpi


def last_stage(forward):
    module = mp.nn.Module()
    module.forward = forward
    return mp.parallelize(module, mp.make_mesh(pp=-1).select(pp=-1))


def cut(values):
    return mp.shard_tensor(np.float32(values), mp.make_mesh(pp=-1), [mp.Shard(0)])


@eagerly_and_compiled
@pytest.mark.parametrize("inner", [lambda f: f, mp.jit], ids=["plain", "jitted"])
def test_a_write_reaches_the_caller_in_its_own_layout(run, inner):
    stage = last_stage(inner(lambda state: mp.assign(state["total"], state["total"] * 2 + 1).sum()))
    total, step = cut([1, 2, 3]), run(lambda total: stage({"total": total}))
    layout = total.mesh, total.placements
    assert [step(total).item() for _ in range(2)] == [15, 33]
    assert total.tolist() == [7, 11, 15] and (total.mesh, total.placements) == layout


@eagerly_and_compiled
def test_a_write_under_one_name_is_read_under_another(run):
    x = cut([1, 2, 3])

    def forward(a, b):
        mp.assign(a, a + 10)
        mp.assign(x, b * 2)
        return a + b

    stage = last_stage(forward)
    assert run(lambda: stage(x, x))().tolist() == [44, 48, 52]
    assert x.tolist() == [22, 24, 26]


def test_an_argument_is_on_the_stage_only_during_the_call():
    x, meshes = cut([1, 2, 3]), []
    assert last_stage(lambda x: meshes.append(x.mesh) or x)(x) is x
    assert [*meshes, x.mesh] == [mp.make_mesh(pp=-1).select(pp=-1), mp.make_mesh(pp=-1)]


@eagerly_and_compiled
@pytest.mark.parametrize("leaf", [mp.nn.Parameter, lambda x: mp.Tensor(x, requires_grad=True)], ids=["weight", "input"])
def test_a_leaf_keeps_its_gradient_and_can_be_updated(run, leaf):
    def descend(w):
        (w * w).sum().backward()
        with mp.no_grad():
            w -= w.grad / 4

    w = leaf(cut([2, 4, 8]))
    run(last_stage(descend))(w)
    assert (w.tolist(), w.grad.tolist()) == ([1, 2, 4], [4, 8, 16])


def test_an_argument_may_be_made_a_leaf():
    def energy(x):
        x.requires_grad = True
        return (x * x).sum()

    x = cut([1, 2, 3])
    last_stage(energy)(x).backward()
    assert x.grad.tolist() == [2, 4, 6] and x.grad.mesh == x.mesh == mp.make_mesh(pp=-1)


def test_an_error_leaves_the_arguments_usable():
    def fail(written, kept):
        mp.assign(written, kept * 2)
        raise KeyError

    written, kept = cut([0, 0, 0]), cut([1, 2, 3])
    with pytest.raises(KeyError):
        last_stage(fail)(written, kept)
    assert written.tolist() == [2, 4, 6] and kept.mesh == mp.make_mesh(pp=-1)


@eagerly_and_compiled
def test_an_argument_is_freed_without_the_collector(run, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    seen = []
    stage = last_stage(lambda x: seen.append(weakref.ref(x)) or mp.assign(x, x + 1) * 2)
    assert run(lambda x: stage(x * 1))(cut([1, 2, 3])).tolist() == [4, 6, 8]
    assert seen[0]() is None


def test_a_computed_argument_keeps_its_gradient_under_no_grad():
    w = mp.nn.Parameter(cut([1, 2]))
    h = w * 3
    with mp.no_grad():
        last_stage(lambda h: setattr(h, "requires_grad", True))(h)
        with pytest.raises(mp.GradientError, match="would cut its gradient"):
            last_stage(lambda h: mp.assign(h, 0))(h)
    (h * w).sum().backward()
    assert w.grad.tolist() == [6, 12]


@eagerly_and_compiled
@pytest.mark.parametrize("inner", [lambda f: f, mp.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_leaf_is_sent_too_and_gets_its_gradient_once(run, inner, is_inside):
    def energy(w):
        assert w.mesh == mp.make_mesh(pp=-1).select(pp=-1)
        loss = (w * w).sum()
        return loss.backward() if is_inside else loss

    w, stage = mp.nn.Parameter(cut([1, 2, 3])), last_stage(inner(energy))
    step = run(lambda w: stage(w) if is_inside else stage(w).backward())
    for _ in range(2):
        step(w)
    assert w.grad.tolist() == [4, 8, 12] and w.grad.mesh == w.mesh == mp.make_mesh(pp=-1)
