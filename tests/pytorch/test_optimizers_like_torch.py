import pytest
from oracles import close, distinct, eager, square_mesh

import mpipar as mp

torch = pytest.importorskip("torch")


@pytest.mark.mpi
@pytest.mark.parametrize(
    "name, settings, run",
    [
        ("Adam", {}, eager),
        ("Adam", {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True, "maximize": True}, mp.jit),
        ("Muon", {}, eager),
        ("Muon", {"nesterov": False, "momentum": 0.5, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}, eager),
    ],
)
def test_cut_and_split_updates_are_pytorchs(name, settings, run):
    if not hasattr(torch.optim, name):
        pytest.skip(f"this PyTorch has no {name}")
    arrays = distinct(7, 3), distinct(2, 5)
    ours = [mp.nn.Parameter(mp.shard_tensor(a, square_mesh(), {"x": mp.Shard(1)})) for a in arrays]
    theirs = [torch.tensor(a, requires_grad=True) for a in arrays]
    optimizer = getattr(mp.optim, name)(ours, 0.1, shard_over="y", **settings)
    reference, step = getattr(torch.optim, name)(theirs, 0.1, **settings), run(optimizer.step)
    for number in range(3):
        for p, q in zip(ours, theirs):
            gradient = distinct(*p.shape, seed=number + 1) / (1 + 3 * number)
            p.grad, q.grad = gradient, torch.tensor(gradient)
        step(), reference.step()
    for p, q, array in zip(ours, theirs, arrays):  # PyTorch's Muon iterates in bfloat16
        close(p - array, q.detach().numpy() - array, 0.05 if name == "Muon" else None)
