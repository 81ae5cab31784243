import copy

import numpy as np
import pytest
from oracles import close, distinct, eagerly_and_compiled

import mpipar as mp
from mpipar import nn

X = distinct(3, 2, dtype=np.float32)


class Affine(nn.Module):
    def forward(self, x, shift=0):
        return 2 * x + shift


@eagerly_and_compiled
def test_hooks_run_in_order_and_can_be_added_and_removed_between_calls(run):
    layer = Affine()
    call = run(lambda x: layer(x, shift=1))
    close(call(X), 2 * X + 1)
    square = layer.register_forward_hook(lambda module, args, output: output * output)
    layer.register_forward_hook(lambda module, args, output: None)
    close(call(X), (2 * X + 1) ** 2)
    with layer.register_forward_hook(lambda m, args, kw, y: y + args[0] * kw["shift"], prepend=True, with_kwargs=True):
        close(call(X), (3 * X + 1) ** 2)
    square.remove(), square.remove()
    layer.register_forward_pre_hook(lambda module, args: -args[0])
    layer.register_forward_pre_hook(lambda m, args, kw: ((args[0] + 3,), {"shift": 5}), prepend=True, with_kwargs=True)
    close(call(X), -2 * (X + 3) + 5)


@eagerly_and_compiled
def test_a_hook_keeps_activations_on_every_call(run):
    net, seen = nn.Sequential(Affine(), nn.ReLU()), {}
    net[0].register_forward_hook(lambda module, args, output: seen.update(first=output))
    call = run(net)
    for x in X, X + 1, X + 2:
        call(x)
        close(seen["first"], 2 * x)


def test_each_registration_is_removed_alone_and_a_copy_has_its_own():
    layer, double = Affine(), lambda module, args, output: 2 * output
    first, second = layer.register_forward_hook(double), layer.register_forward_hook(double)
    twin = copy.deepcopy(layer)
    first.remove()
    close(layer(X), 4 * X)
    second.remove()
    assert layer._hooks == ()
    close(twin(X), 8 * X)


def test_a_module_that_is_a_hook_is_no_member():
    class Probe(nn.Linear):
        def forward(self, module, args, output):
            return super().forward(output)

    layer, probe = Affine(), Probe(2, 4, bias=False)
    layer.register_forward_hook(probe)
    assert layer.modules() == [layer] and not layer.state_dict()
    close(mp.jit(layer)(X), 2 * X @ probe.weight.numpy())


def test_hooks_run_inside_the_stage():
    with mp.dry_run(4):
        mesh, seen = mp.make_mesh(pp=2, dp=2), []
        layer = mp.parallelize(Affine(), mesh.select(pp=1))
        layer.register_forward_pre_hook(lambda module, args: seen.append(args[0].mesh))
        layer.register_forward_hook(lambda module, args, output: seen.append((mp.tensor(X) + 1).mesh))
        layer(mp.shard_tensor(X, mesh.select(pp=0), [mp.Shard(0)]))
        assert seen == [mesh.select(pp=1)] * 2


def test_a_subclass_may_have_a_list_of_its_own_called_hooks():
    layer = Affine()
    layer._hooks = [nn.Linear(2, 2, bias=False)]
    close(layer(X), 2 * X)
    assert list(layer.state_dict()) == ["_hooks.0.weight"]


def test_bad_hooks_are_refused():
    layer = Affine()
    with pytest.raises(mp.DTypeError, match="a hook is a function"):
        layer.register_forward_hook("relu")
    layer.register_forward_pre_hook(lambda module, args, kwargs: args, with_kwargs=True)
    with pytest.raises(mp.DTypeError, match=r"returns None or \(args, kwargs\)"):
        layer(X)
