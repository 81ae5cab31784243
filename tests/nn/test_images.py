"""Layers for images: their state, and what they communicate."""

import numpy as np
import pytest
from convolutions import correlated, pooled_window_by_window, spread_out
from operator_cases import convolution, patches
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar import Partial, Replicate, Shard, nn

IMAGES = distinct(5, 2, 4, 4)


def cut(array, placement):
    return mp.shard_tensor(array, mp.make_mesh(dp=-1), [placement])


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("images", "filters", "result"),
    [(Shard(0), Replicate(), Shard(0)), (Replicate(), Shard(0), Shard(1)), (Shard(1), Shard(1), Partial())],
)
def test_batch_and_channel_cuts_of_a_convolution_are_free(images, filters, result):
    weight = distinct(7, 2, 3, 3)
    x, w = cut(IMAGES, images), cut(weight, filters)
    with mp.record_collectives() as log:
        y = mp.conv2d(x, w, padding="same")
    assert not log and y.placements == [result]
    close(y, convolution(padding=((1, 1), (1, 1)))(IMAGES, weight))


@pytest.mark.mpi
def test_pooling_keeps_a_cut_of_the_height_that_no_window_crosses():
    array = distinct(1, 1, 4 * mp.world_size(), 2)
    with mp.record_collectives() as log:
        y, pullback = mp.vjp(nn.AvgPool2d(2), cut(array, Shard(2)))
        (gradient,) = pullback(y)
    assert not log and y.placements == gradient.placements == [Shard(2)]
    means = patches(array, (2, 2), (2, 2), ((0, 0), (0, 0))).mean((4, 5))
    close(gradient, means.repeat(2, 2).repeat(2, 3) / 4)


@pytest.mark.mpi
@pytest.mark.parametrize("compiled", [False, True])
def test_batch_norm_keeps_statistics_of_the_global_batch(compiled):
    layer = nn.BatchNorm2d(2, momentum=0.25, dtype=mp.float64)
    run, mean, variance = mp.jit(layer) if compiled else layer, np.zeros(2), np.ones(2)
    for batch in IMAGES, IMAGES**2:
        with mp.record_collectives() as log:
            result = run(cut(batch, Shard(0)))
        assert kinds(log) == ["all_reduce"] * 2 * (mp.world_size() > 1)
        close(result.mean((0, 2, 3)) + 1, np.ones(2))
        mean += 0.25 * (batch.mean((0, 2, 3)) - mean)
        variance += 0.25 * (batch.var((0, 2, 3), ddof=1) - variance)
    layer.eval()
    close(run(cut(IMAGES, Shard(0))), (IMAGES - mean[:, None, None]) / np.sqrt(variance + 1e-5)[:, None, None])
    close(layer.running_mean, mean)
    close(layer.running_var, variance)
    assert list(layer.state_dict()) == ["weight", "bias", "running_mean", "running_var"]
    assert len(layer.parameters()) == 2 and not layer.running_mean.requires_grad


@pytest.mark.mpi
def test_a_small_net_trains_alike_on_a_cut_batch():
    def train(x):
        mp.random.seed(0)
        net = nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 3, (1, 2), bias=False), nn.GELU(), nn.Flatten(), nn.RMSNorm(6)),
        )
        optimizer, losses = mp.optim.SGD(net.parameters(), 0.1), []
        for _ in range(3):
            loss = mp.cross_entropy(net(x), np.arange(5))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    losses = train(cut(IMAGES, Shard(0)))
    close(losses, train(IMAGES), 1e-5)
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.mpi
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_layers_pass_their_options_on_in_any_number_of_dims(dims):
    array = distinct(3, 4, *(6, 5, 4)[:dims])
    x, window = cut(array, Shard(0)), {"stride": 2, "padding": 1}
    for name, definition, options in (
        ("Conv", correlated, {"dilation": 2, "groups": 2}),
        ("ConvTranspose", spread_out, {"dilation": 3, "groups": 2, "output_padding": 1}),
    ):
        layer = getattr(nn, f"{name}{dims}d")(4, 6, 3, **window, **options, dtype=mp.float64)
        close(layer(x), definition(array, layer.weight.numpy(), layer.bias.numpy(), **window, **options))
    for name, reduce, options in ("Max", np.max, {"dilation": 2}), ("Avg", np.mean, {"count_include_pad": False}):
        layer = getattr(nn, f"{name}Pool{dims}d")(3, **window, **options, ceil_mode=True)
        close(layer(x), pooled_window_by_window(array, reduce, 3, **window, **options, ceil_mode=True))


def test_bad_layers_and_inputs_are_named():
    with pytest.raises(mp.ArgumentError, match="groups=2"):
        nn.Conv2d(3, 4, 1, groups=2)
    with pytest.raises(mp.ShapeError, match="height, width"):
        nn.BatchNorm2d(2)(np.ones((3, 2)))
    layer = nn.BatchNorm2d(2)
    with pytest.raises(mp.ShapeError, match="eval mode"):
        layer(np.ones((1, 2, 1, 1)))
    close(layer.running_var, np.ones(2))
