"""What the table of differences from NumPy and PyTorch says about mpipar is true."""

import inspect
import re
from operator import attrgetter

import numpy as np
import pytest
from jobs import ROOT, run_script
from oracles import close, distinct

import mpipar as mp

SECTION = (ROOT / "docs/operators.md").read_text().split("## Differences from NumPy and PyTorch")[1].split("\n## ")[0]
ROWS = [line.split(" | ") for line in SECTION.splitlines() if line.startswith("| `")]
HERE = {tuple(re.findall(r"`([\w.]+)`", names)): here for names, here, _ in ROWS}
X, CUBE, NAN = distinct(4, 6), distinct(2, 3, 4), np.array([1, np.nan, 0, 1])


def fails(error, function, *arguments):
    with pytest.raises(error):
        function(*arguments)
    return True


def gradient(function, array):
    return mp.grad(lambda x: function(x).sum())(mp.tensor(array))


def left_and_taken_up_again():
    loader = mp.io.DataLoader(np.arange(6), 2)
    return [next(iter(loader)).tolist() for _ in range(2)]


def batch_norm_of_a_cut_batch():
    images, layer = X.reshape(4, 1, 2, 3), mp.nn.BatchNorm2d(1, eps=0, dtype=mp.float64)
    result = layer(mp.shard_tensor(images, mp.make_mesh(dp=-1), [mp.Shard(0)]))
    return [(result, (images - X.mean()) / X.std()), ("num_batches_tracked" in layer.state_dict(), False)]


BEHAVIOUR = {  # by the first two names of a row, pairs of what mpipar gives and what the row says
    "nn.Linear": lambda: [(mp.nn.Linear(2, 3).weight.shape, (2, 3))],
    "l2_normalize": lambda: [(mp.l2_normalize(np.array([1e-8])), [1e-2])],
    "layer_norm": lambda: [
        (mp.layer_norm(X, np.ones((4, 6)), eps=0), (X - X.mean()) / X.std()),
        (mp.layer_norm(X, eps=0).std(1), np.ones(4)),
    ],
    "nn.BatchNorm2d": batch_norm_of_a_cut_batch,
    "cross_entropy nll_loss": lambda: [
        (mp.nll_loss(CUBE, np.ones((2, 3), int), None, -100, "none"), -CUBE[..., 1]),
        (mp.cross_entropy(CUBE, np.ones((2, 3), int)), (np.log(np.exp(CUBE).sum(2)) - CUBE[..., 1]).mean()),
    ],
    "mse_loss l1_loss": lambda: [
        (mp.l1_loss(X, X[0], "sum"), abs(X - X[0]).sum()),
        (fails(mp.ShapeError, mp.mse_loss, X[0], X), True),
    ],
    "one_hot": lambda: [(mp.one_hot([1], 2).dtype == mp.float32, True), (fails(TypeError, mp.one_hot, [1]), True)],
    "max min": lambda: [
        (gradient(lambda x: x.max(0), [1.0, 1, 0]), [0.5, 0.5, 0]),
        (gradient(lambda x: mp.minimum(x, 1), [1.0, 0]), [0.5, 1]),
        (gradient(lambda x: mp.max_pool2d(x, 2), np.ones((1, 1, 2, 2))), np.full((1, 1, 2, 2), 0.25)),
    ],
    "sort argsort": lambda: [(mp.argsort(NAN), [2, 0, 3, 1]), (mp.top_k(NAN, 3)[1], [1, 0, 3])],
    "min max": lambda: [(mp.min(X, 1), X.min(1)), (mp.sort(X), np.sort(X))],
    "split": lambda: [(mp.split(X, 3, 1)[0], X[:, :2]), (mp.split(X, [2, 3], 1)[1], X[:, 2:3])],
    "transpose": lambda: [(mp.tensor(X).transpose(0, 1), X)],
    "repeat": lambda: [(mp.tensor([1, 2]).repeat(2), [1, 1, 2, 2])],
    "pad": lambda: [(mp.pad(X, (1, 2)).shape, (7, 9)), (fails(mp.Error, mp.pad, X, 1, "mean"), True)],
    "squeeze": lambda: [(fails(mp.ShapeError, mp.squeeze, X, 0), True)],
    "equal": lambda: [(mp.equal([1, 2], [1, 3]), [True, False])],
    "mean sum": lambda: [(mp.sum(X, ()), X), (mp.mean(X, ()), X)],
    "sign": lambda: [(mp.sign(NAN), NAN)],
    "Tensor": lambda: [(mp.tensor(CUBE)[0, :, [3, 1]], CUBE[0][:, [3, 1]].T), (mp.tensor(X).size, 24)],
    "tensor zeros": lambda: [
        (x.dtype == mp.float32, True)
        for x in (mp.tensor(1.0), mp.zeros(1), mp.ones(1), mp.full(1, 1.0), mp.eye(1), mp.arange(1.0), mp.arange(1) / 2)
    ],
    "add subtract": lambda: [
        ((mp.ones(2) + mp.arange(2)).dtype == mp.float32, True),
        ((mp.ones(2, mp.float16) * mp.ones(())).dtype == mp.float32, True),
        (mp.ones(1, mp.int8) + 300, [301]),
    ],
    "linalg.qr": lambda: [(mp.linalg.qr(X).R[0, 0] > 0, True), (mp.linalg.qr(-X).R[0, 0] > 0, True)],
    "linalg.eig linalg.eigvals": lambda: [(mp.linalg.eigvals(np.eye(2)).dtype == mp.complex128, True)],
    "linalg.lstsq": lambda: [(mp.linalg.lstsq(np.ones((3, 2)), np.array([0.0, 0, 3]))[1], [6])],
    "linalg.cholesky linalg.eigh": lambda: [(mp.grad(lambda a: mp.linalg.cholesky(a).sum())(np.eye(2))[0, 1], 0)],
    "unique nonzero": lambda: [(mp.unique(np.array([2, 1, 2])), [1, 2]), (fails(mp.Error, mp.jit(mp.unique), X), True)],
    "random.normal random.uniform": lambda: [(mp.random.normal(1).dtype == mp.random.uniform(1).dtype == "f4", True)],
    "io.DataLoader": lambda: [(left_and_taken_up_again(), [[0, 1], [2, 3]])],
}


def signatures_in(names):
    return [(name, text) for name, text in re.findall(r"`([\w.]+)\(([^`]*)\)`", HERE[names]) if name in names]


def test_each_row_names_what_exists_and_is_checked():
    keys = {" ".join(names[:2]): names for names in HERE}
    assert len(keys) == len(ROWS) and BEHAVIOUR.keys() <= keys.keys()
    assert all(callable(attrgetter(name)(mp)) for names in HERE for name in names)
    assert [key for key, names in keys.items() if key not in BEHAVIOUR and not signatures_in(names)] == ["random.seed"]


@pytest.mark.parametrize(("name", "text"), [pair for names in HERE for pair in signatures_in(names)])
def test_a_signature_starts_as_the_table_says(name, text):
    parameters = inspect.signature(attrgetter(name)(mp)).parameters.values()
    actual = str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
    assert actual.startswith((f"({text})", f"({text}, "))


@pytest.mark.mpi
def test_behaviour_is_as_the_table_says():
    for row, pairs in BEHAVIOUR.items():
        for actual, expected in pairs():
            try:
                close(actual, expected)
            except AssertionError as error:
                raise AssertionError(f"the row of {row}: {error}") from None


def test_a_program_starts_from_seed_0(tmp_path):
    mp.random.seed(0)
    job = run_script(
        2, tmp_path, f"assert mp.random.integers(4, 10**9).tolist() == {mp.random.integers(4, 10**9).tolist()}"
    )
    assert job.returncode == 0, job.stderr
