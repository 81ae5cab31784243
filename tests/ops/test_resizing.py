"""What resizing and group norms send, and what they refuse."""

import numpy as np
import pytest
from operator_cases import interpolated
from oracles import close, distinct, eagerly_and_compiled, kinds

import mpipar as mp
from mpipar import Shard

IMAGES = distinct(2, 4, 5, 3)
ROW_BYTES = 2 * 4 * 8 * 4


def sent(function, dim=2, shape=(2, 4, 64, 8)):
    """The collectives of the forward pass and of the backward pass, on an inner one of 4 ranks."""
    with mp.dry_run(4, rank=1):
        x = mp.zeros(shape, mesh=mp.make_mesh(ranks=4), placements=[Shard(dim)])
        with mp.record_collectives() as forward:
            y, pullback = mp.vjp(function, x)
        with mp.record_collectives() as backward:
            (gradient,) = pullback(y)
        assert y.placements == gradient.placements == [Shard(dim)]
        return forward, backward


@pytest.mark.parametrize(
    ("size", "options", "rows"),
    [
        (128, {}, 0),
        (32, {}, 0),
        (96, {}, 0),
        (128, {"mode": "bilinear"}, 2),
        (192, {"mode": "bilinear", "align_corners": True}, 2),
        (128, {"mode": "bicubic"}, 6),
        (100, {"mode": "bilinear"}, 2),
        (16, {"mode": "bilinear", "antialias": True}, 4),
        (23, {"mode": "area"}, 2),
    ],
)
def test_a_cut_length_costs_only_a_halo(size, options, rows):
    forward, backward = sent(lambda x: mp.interpolate(x, (size, 8), **options))
    assert set(kinds(forward)) | set(kinds(backward)) <= {"halo"}
    assert sum(entry.bytes_received for entry in forward) == rows * ROW_BYTES
    assert sum(entry.bytes_received for entry in backward) <= 2 * rows * ROW_BYTES


@pytest.mark.parametrize("groups", [1, 2, 3, 12])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_group_norm_sends_only_statistics(dim, groups):
    forward, backward = sent(lambda x: mp.group_norm(x, groups), dim, (4, 12, 64, 8))
    assert all(entry.bytes_received <= 3 * 4 * 12 * 4 for entry in (*forward, *backward))
    assert bool(forward) == bool(backward) == (dim == 2 or (dim == 1 and groups != 12))


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear"}, {"mode": "bicubic", "align_corners": True}])
def test_whole_upscaling_looks_nothing_up(options, monkeypatch):
    monkeypatch.delattr("mpipar._ops.resizing.banded_dot")
    assert mp.interpolate(IMAGES, scale_factor=(2, 3), **options).shape == (2, 4, 10, 9)


@eagerly_and_compiled
def test_autocast_does_not_lower_resizing_and_widens_a_group_norm(run):
    @mp.autocast(mp.bfloat16)
    def both(x):
        return mp.interpolate(x, (10, 4), mode="bilinear"), mp.group_norm(x.astype(mp.bfloat16), 2)

    resized, normalized = run(both)(IMAGES.astype(np.float32))
    assert resized.dtype == normalized.dtype == mp.float32
    close(resized, interpolated(IMAGES, (10, 4), "bilinear"))


@pytest.mark.parametrize("size", [10, 11])
def test_an_infinity_reaches_only_the_samples_that_weigh_it(size):
    x = np.array([[[1, 2, np.inf, 3, 4]]])
    weights = interpolated(1.0 * np.isinf(x), (size,), "linear", True)
    close(mp.isfinite(mp.interpolate(x, size, mode="linear", align_corners=True)), weights == 0)


def test_second_derivatives_and_empty_batches():
    def resize(x):
        return mp.interpolate(x, (10, 4), mode="bilinear")

    def energy(x):
        return (resize(x) ** 2).sum() / 2

    direction = distinct(*IMAGES.shape, seed=1)
    curvature = mp.grad(lambda x: (mp.grad(energy)(x) * direction).sum())(IMAGES)
    close((curvature * direction).sum(), (interpolated(direction, (10, 4), "bilinear") ** 2).sum())
    assert resize(IMAGES[:0]).shape == (0, 4, 10, 4) and mp.group_norm(IMAGES[:0], 2).shape == (0, 4, 5, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mp.interpolate(x), mp.ArgumentError, "exactly one"),
        (lambda x: mp.interpolate(x, 2, 2), mp.ArgumentError, "exactly one"),
        (lambda x: mp.interpolate(x, (2, 2, 2)), mp.ArgumentError, "a pair"),
        (lambda x: mp.interpolate(x, scale_factor=-1), mp.ArgumentError, "above 0"),
        (lambda x: mp.interpolate(x, scale_factor=0.1), mp.ShapeError, "leaves nothing"),
        (lambda x: mp.interpolate(x, 2, mode="cubic"), mp.ArgumentError, "no mode 'cubic'"),
        (lambda x: mp.interpolate(x, 2, mode="linear"), mp.ShapeError, "use 'bilinear'"),
        (lambda x: mp.interpolate(x, 2, align_corners=False), mp.ArgumentError, "align_corners is for"),
        (lambda x: mp.interpolate(x, 2, antialias=True), mp.ArgumentError, "antialias is for"),
        (lambda x: mp.interpolate(x, 2, recompute_scale_factor=True), mp.ArgumentError, "no meaning with a size"),
        (lambda x: mp.interpolate(x[0, 0], 2), mp.ShapeError, "1 to 3 lengths"),
        (lambda x: mp.adaptive_avg_pool1d(x, 2), mp.ShapeError, "channels, length"),
        (lambda x: mp.adaptive_avg_pool2d(x, (1, 2, 3)), mp.ArgumentError, "a pair"),
        (lambda x: mp.group_norm(x, 3), mp.ShapeError, "that 3 divides"),
        (lambda x: mp.group_norm(x, 2, np.ones(2)), mp.ShapeError, "each channel"),
        (lambda x: mp.nn.GroupNorm(3, 4), mp.ArgumentError, "must divide"),
        (lambda x: mp.nn.BatchNorm1d(4)(x), mp.ShapeError, r"or \[batch, channels\]"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(IMAGES)


def test_a_strategy_cuts_the_result_alike():
    with mp.dry_run(6):
        resized = mp.interpolate.shard(((1, 1, 2, 3),))(mp.ones((2, 4, 6, 6)), (12, 9), mode="bilinear")
        assert resized.local_slices[2:] == (slice(0, 6), slice(0, 3))
