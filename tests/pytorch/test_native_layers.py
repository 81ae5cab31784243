"""mpipar's own norms, resizing and recurrent layers against PyTorch's."""

import itertools

import numpy as np
import pytest
from oracles import close, distinct, place, square_mesh

import mpipar as mp
from mpipar import Replicate, Shard
from mpipar._ops.recurrent import recurrent

torch = pytest.importorskip("torch")
F = torch.nn.functional


def leaves(tree):
    return [x for branch in tree for x in leaves(branch)] if isinstance(tree, tuple | list) else [tree]


def twins(name, *args, **options):
    """A layer of each library, with the same state in float64."""
    ours = getattr(mp.nn, name)(*args, **options, dtype=mp.float64)
    theirs = getattr(torch.nn, name)(*args, **options, dtype=torch.float64)
    shapes = [[(path, tuple(p.shape)) for path, p in layer.named_parameters()] for layer in (ours, theirs)]
    assert shapes[0] == shapes[1]
    for seed, (mine, other) in enumerate(zip(ours.parameters(), theirs.parameters())):
        values = distinct(*mine.shape, seed=seed) / 3
        other.data = torch.tensor(values)
        with mp.no_grad():
            mp.assign(mine, values)
    return ours, theirs


def check_layer(ours, theirs, arrays, placements, call=lambda layer, x: layer(x), compiled=False):
    """The results, and the gradients of the inputs and parameters. The first input is cut."""

    def step(layer, sin, inputs):
        results = leaves(call(layer, *inputs))
        sum(sin(y + at).sum() for at, y in enumerate(results)).backward()
        return results

    given, mesh = [torch.tensor(a, requires_grad=True) for a in arrays], square_mesh()
    inputs = [place(a, mesh, [Replicate()] * 2 if at else placements, True) for at, a in enumerate(arrays)]
    found = (mp.jit if compiled else lambda f: f)(lambda: step(ours, mp.sin, inputs))()
    for mine, other in zip(found, step(theirs, torch.sin, given), strict=True):
        close(mine, other.detach().numpy())
    for mine, other in zip([*inputs, *ours.parameters()], [*given, *theirs.parameters()], strict=True):
        close(mine.grad, other.grad.numpy())


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("GroupNorm", (2, 6), (3, 6, 5, 2)),
        ("GroupNorm", (3, 6, 0.1, False), (3, 6, 5)),
        ("BatchNorm1d", (3,), (5, 3)),
        ("BatchNorm1d", (3,), (2, 3, 4)),
        ("BatchNorm3d", (2,), (3, 2, 2, 3, 2)),
    ],
)
def test_norms(name, arguments, shape):
    ours, theirs = twins(name, *arguments)
    check_layer(ours, theirs, [distinct(*shape)], [Shard(0), Shard(1)])
    close(ours.eval()(distinct(*shape)), theirs.eval()(torch.tensor(distinct(*shape))).detach().numpy())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_element_is_rounded_as_pytorch_does(mode, dtype):
    sizes = [{"size": size} for size in (1, 7, 23, 46, 82, 94)]
    factors = [{"scale_factor": factor} for factor in (0.7, 1.2, 2, 2.1, 2.3, 3)]
    for lengths, options in itertools.product([(2,), (14,), (26,), (152,), (3, 4), (14, 76)], sizes + factors):
        x = distinct(1, 1, *lengths, dtype=dtype)
        expected = F.interpolate(torch.tensor(x), mode=mode, **options).numpy()
        np.testing.assert_array_equal(mp.interpolate(x, mode=mode, **options).numpy(), expected, f"{lengths} {options}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("mode", "lengths"),
    [("linear", (1,)), ("linear", (11,)), ("bilinear", (7, 9)), ("bicubic", (2, 9)), ("trilinear", (3, 2, 5))],
)
def test_filters(mode, lengths, dtype):
    x = distinct(2, 1, *lengths, dtype=dtype)
    targets = [{"size": 4}, {"size": (*[1] * (len(lengths) - 1), 13)}, *({"scale_factor": f} for f in (1.05, 2, 3, 9))]
    targets += [{"scale_factor": 1.7, "recompute_scale_factor": recomputes} for recomputes in (False, True)]
    for target, corners, antialias in itertools.product(targets, (False, True), {False, len(lengths) == 2}):
        options = {"mode": mode, "align_corners": corners, "antialias": antialias, **target}
        close(mp.interpolate(x, **options), F.interpolate(torch.tensor(x), **options).numpy())


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "options", "compiled"),
    [
        ("Upsample", {"scale_factor": (2, 3), "mode": "bicubic"}, False),
        ("Upsample", {"scale_factor": 2, "mode": "bilinear", "align_corners": True}, True),
        ("Upsample", {"size": (3, 11), "mode": "bicubic"}, True),
        ("Upsample", {"size": (3, 11), "mode": "area"}, False),
        ("Upsample", {"scale_factor": (0.3, 1.5), "mode": "nearest-exact"}, False),
        ("AdaptiveAvgPool2d", {"output_size": (None, 2)}, False),
        ("AdaptiveAvgPool3d", {"output_size": (1, 4, 2)}, False),
    ],
)
def test_resizing_layers_on_cut_images(name, options, compiled):
    layers = (getattr(library.nn, name)(**options) for library in (mp, torch))
    check_layer(*layers, [distinct(2, 2, 7, 4)], [Shard(2), Shard(3)], compiled=compiled)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "options", "shapes", "dim", "compiled"),
    [
        ("LSTM", {"num_layers": 2, "batch_first": True}, [(5, 3, 2)], 0, True),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}, [(3, 2, 2), (4, 2, 3), (4, 2, 4)], 1, False),
        ("LSTM", {"bias": False, "proj_size": 1, "batch_first": True}, [(3, 2), (1, 1), (1, 4)], 0, False),
        ("GRU", {"bidirectional": True}, [(4, 5, 2), (2, 5, 4)], 1, True),
        ("GRU", {"num_layers": 2, "bias": False, "dropout": 1.0}, [(3, 2), (2, 4)], 1, False),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(name, options, shapes, dim, compiled):
    def call(layer, x, *state):
        return layer(x, (state if name == "LSTM" else state[0]) if state else None)

    arrays = [distinct(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    check_layer(*twins(name, 2, 4, **options), arrays, [Replicate(), Shard(dim)], call, compiled)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_plain_recurrences(nonlinearity):
    torch.manual_seed(0)
    layer = torch.nn.RNN(2, 3, 2, nonlinearity, bidirectional=True, dtype=torch.float64)
    x, h, weights = distinct(4, 5, 2), distinct(4, 5, 3), [p.detach().numpy() for p in layer.parameters()]
    found = recurrent(f"rnn_{nonlinearity}", x, [h], weights, True, 2, 0.5, False, True, False)
    for mine, other in zip(found, layer(torch.tensor(x), torch.tensor(h)), strict=True):
        close(mine, other.detach().numpy())
