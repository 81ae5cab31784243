import numpy as np
import pytest
from oracles import close, distinct, square_mesh

import mpipar as mp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.mpi


def rosenbrock(w, v, convert):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum() + (v**2).sum()


def least_squares(w, v, convert):
    return ((convert(np.random.default_rng(0).normal(size=(11, 5))) @ w + v - convert(distinct(11, 2))) ** 2).mean()


def iterates(optimizer, parameters, loss, convert):
    """The parameters at each call of the closure, and the losses that the steps return."""
    seen = []

    def closure():
        seen.append(np.concatenate([np.ravel(p.tolist()) for p in parameters]))
        optimizer.zero_grad()
        value = loss(*parameters, convert)
        value.backward()
        return value

    losses = [optimizer.step(closure).item() for _ in range(3)]
    return seen, losses


@pytest.mark.parametrize(
    "loss, settings",
    [
        (rosenbrock, {"lr": 0.5, "max_iter": 6, "history_size": 4}),
        (least_squares, {}),
        (least_squares, {"max_iter": 1, "lr": 0.3}),
        (least_squares, {"max_eval": 4, "history_size": 1}),
        (least_squares, {"tolerance_grad": 0.02}),
        (least_squares, {"tolerance_change": 0.01}),
    ],
)
def test_without_a_line_search_the_iterates_are_pytorchs(loss, settings):
    arrays, mesh = (distinct(5, 2, low=0.5, high=1.2), distinct(2)), square_mesh()
    ours = [mp.nn.Parameter(mp.shard_tensor(a, mesh, {axis: mp.Shard(0)})) for a, axis in zip(arrays, "yx")]
    theirs = [torch.tensor(a, requires_grad=True) for a in arrays]
    found = iterates(mp.optim.LBFGS(ours, **settings), ours, loss, mp.tensor)
    expected = iterates(torch.optim.LBFGS(theirs, **settings), theirs, loss, torch.tensor)
    for actual, wanted in zip((*found, *ours), (*expected, *(p.tolist() for p in theirs))):
        close(actual, wanted, 1e-8)
