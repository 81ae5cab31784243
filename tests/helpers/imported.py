"""Compares an imported module with PyTorch's own run of it."""

import copy

import numpy as np
import pytest
from oracles import close, square_mesh

import mpipar as mp

torch = pytest.importorskip("torch")
nn, pytree = torch.nn, torch.utils._pytree
both_ways = pytest.mark.parametrize("run", [lambda f: f, mp.jit], ids=["eager", "jit"])


class Calling(torch.nn.Module):
    """`function(self, *args)`, with some attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, x in attributes.items():
            self.register_buffer(name, x) if type(x) is torch.Tensor else setattr(self, name, x)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def chain():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Linear(6, 6), nn.Linear(6, 3))


def values(x):
    return x.detach().double().numpy() if x.dtype == torch.bfloat16 else x.detach().numpy()


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor | mp.Tensor)]


def cut_everywhere(model, mesh):
    """Cuts each matrix and filter along one of its first two dims, in turn."""
    matrices = [name for name, p in model.named_parameters() if p.ndim > 1]
    return mp.parallelize(model, mesh, {name: {"y": mp.Shard(at % 2)} for at, name in enumerate(matrices)})


def check_module(module, *args, run=lambda f: f, prepare=cut_everywhere, steps=1, tolerance=None, **kwargs):
    """Results, the gradients of parameters and of arguments, and the state must be PyTorch's after each call."""
    mesh, module = square_mesh(), copy.deepcopy(module)
    model = mp.from_torch(module)
    prepare(model, mesh)

    def placed(x):
        if not isinstance(x, torch.Tensor):
            return x
        return mp.shard_tensor(x, mesh, {"y": mp.Shard(0)} if x.ndim else {}, requires_grad=x.requires_grad)

    def call(model, convert, args, kwargs):
        results = tensors_in(model(*args, **kwargs))
        weighed = [(x * convert(weights(x.shape))).sum() for x in results if x.requires_grad]
        if weighed:
            sum(weighed).backward()
        return results

    def weights(shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(1)) + 0.5

    theirs = copy.deepcopy((args, kwargs))
    ours, step = pytree.tree_map(placed, theirs), run(lambda *given: call(model, lambda x: x.numpy(), *given))
    for _ in range(steps):
        results = step(*ours), call(module, lambda x: x, *theirs)
        assert list(model.state_dict()) == list(module.state_dict())
        pairs = dict(enumerate(zip(*results, strict=True)))
        for got, wanted in pairs.values():
            assert str(wanted.dtype) == f"torch.{got.dtype}"
        leaves = {f"argument {at}": pair for at, pair in enumerate(zip(tensors_in(ours), tensors_in(theirs)))}
        leaves |= {name: (model.state_dict()[name], x) for name, x in module.state_dict(keep_vars=True).items()}
        gradients = {
            name: [0 * values(wanted) if x.grad is None else x.grad.numpy() for x in (got, wanted)]
            for name, (got, wanted) in leaves.items()
            if wanted.is_floating_point()
        }
        # A gradient that should vanish is only rounding errors. `close` measures against no less than 0.01.
        largest = max((np.abs(wanted).max(initial=0) for _, wanted in gradients.values()), default=0) or 1
        pairs = {name: (got, values(wanted)) for name, (got, wanted) in (pairs | leaves).items()}
        pairs |= {f"gradient of {name}": [g / largest for g in both] for name, both in gradients.items()}
        for name, (got, wanted) in pairs.items():
            try:
                close(got, wanted, tolerance)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
    return model
