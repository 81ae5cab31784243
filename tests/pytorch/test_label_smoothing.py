import numpy as np
import pytest
from oracles import close, distinct, eagerly_and_compiled, kinds, square_mesh

import mpipar as mp
from mpipar import Shard

torch = pytest.importorskip("torch")

LOGITS, LABELS, WEIGHT = distinct(5, 7), np.array([6, 0, 3, 2, 3]), distinct(7, seed=1, low=0.2)


@pytest.mark.mpi
@eagerly_and_compiled
@pytest.mark.parametrize(
    "weight, reduction, share", [(None, "mean", 0.1), (WEIGHT, "mean", 0.3), (WEIGHT, "none", 1), (WEIGHT, "sum", 0)]
)
def test_the_loss_and_its_gradient_are_pytorchs_with_the_classes_cut(run, weight, reduction, share):
    options = {"ignore_index": 3, "reduction": reduction, "label_smoothing": share}
    theirs = torch.tensor(LOGITS, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        theirs, torch.tensor(LABELS), None if weight is None else torch.tensor(weight), **options
    )
    (expected**2).sum().backward()

    def both(x):
        loss, pullback = mp.vjp(lambda x: mp.cross_entropy(x, LABELS, weight, **options), x)
        return loss, pullback(2 * loss)[0]

    loss, gradient = run(both)(mp.shard_tensor(LOGITS, square_mesh(), [Shard(0), Shard(1)]))
    close(loss, expected.detach().numpy())
    close(gradient, theirs.grad.numpy())


def test_smoothing_adds_no_collective_and_none_of_it_no_work():
    def plan(**options):
        with mp.dry_run(4):
            x = mp.zeros((5, 7), mesh=mp.make_mesh(tp=4), placements=[Shard(1)])
            return mp.jit(mp.grad(lambda x: mp.cross_entropy(x, LABELS, WEIGHT, **options))).plan(x)

    plain = plan()
    assert [k.source for k in plan(label_smoothing=0.0).kernels] == [k.source for k in plain.kernels]
    assert kinds(plan(label_smoothing=0.1).collectives) == kinds(plain.collectives)


def test_half_precision_is_smoothed_in_float32():
    x = mp.tensor(LOGITS, mp.bfloat16)
    wide = torch.tensor(x.numpy().astype(np.float32))
    loss = mp.jit(lambda x: mp.cross_entropy(x, LABELS, label_smoothing=0.2))(x)
    assert loss.dtype == mp.bfloat16
    close(loss, torch.nn.functional.cross_entropy(wide, torch.tensor(LABELS), label_smoothing=0.2).item(), 4e-3)


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan"), None])
def test_a_share_outside_the_unit_interval_is_refused(share):
    with pytest.raises(mp.ArgumentError, match="label_smoothing is a number from 0 to 1"):
        mp.cross_entropy(LOGITS, LABELS, label_smoothing=share)
