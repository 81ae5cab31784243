"""Compares mpipar with NumPy and with finite differences, under many layouts."""

import itertools

import numpy as np
import pytest

import mpipar as mp


def eager(function):
    """`function`, which gets arrays as tensors, as it would under `jit`."""
    return lambda *args, **kwargs: function(*(mp.tensor(x) if type(x) is np.ndarray else x for x in args), **kwargs)


eagerly_and_compiled = pytest.mark.parametrize("run", [eager, mp.jit])


def square_mesh():
    """All ranks on two axes, as evenly as their number allows."""
    ranks = mp.world_size()
    return mp.make_mesh(x=max(n for n in range(1, int(ranks**0.5) + 1) if ranks % n == 0), y=-1)


def all_placements(mesh, ndim, partial=True):
    choices = [mp.Replicate(), *map(mp.Shard, range(ndim)), *[mp.Partial()] * partial]
    return [list(p) for p in itertools.product(choices, repeat=mesh.ndim)]


def distinct(*shape, dtype=np.float64, seed=0, low=-2.0, high=2.0):
    """Values that all differ, by enough for a finite difference not to step over a tie."""
    size = int(np.prod(shape))
    order = np.random.default_rng([seed, size]).permutation(size)
    return np.asarray(low + (high - low) * (order + 0.3 + 0.01 * seed) / max(size, 1), dtype).reshape(shape)


def distinct_complex(*shape, seed=0):
    return distinct(*shape, seed=seed) + 1j * distinct(*shape, seed=seed + 13)


def place(array, mesh, placements, requires_grad=False):
    """`array` on a mesh. A pending sum gets addends that are no multiples of it, so that a non-linear use shows."""
    x = mp.shard_tensor(array, mesh, [mp.Replicate() if p == mp.Partial() else p for p in placements], check=False)
    if mp.Partial() in placements:
        block = x.local
        for placement, size, index in zip(placements, mesh.shape, mesh.coordinate or ()):
            if placement == mp.Partial():
                noise = np.rint(3 * np.cos(9 * np.nan_to_num(block.real.astype(np.float64), posinf=0, neginf=0))) * (
                    2 * index - size + 1
                )
                block = (block * (index == 0) + noise).astype(array.dtype)
        x = mp.from_local(block, mesh, placements, shape=array.shape)
    x.requires_grad = requires_grad
    return x


def close(actual, expected, tolerance=None):
    """Equal in shape and, to a tolerance that suits the dtype, in value."""
    actual = actual.numpy() if isinstance(actual, mp.Tensor) else np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or {8: 1e-9, 4: 2e-5, 2: 2e-2}[actual.real.dtype.itemsize]
    wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def finite_difference(function, arrays, index, cotangent, step=1e-6):
    """The gradient of `(function(*arrays) * cotangent.conj()).real.sum()` for one argument, element by element."""
    is_complex = arrays[index].dtype.kind == "c"
    gradient = np.zeros(arrays[index].shape, complex if is_complex else float)
    for position, unit in itertools.product(np.ndindex(gradient.shape), [1, 1j] if is_complex else [1]):
        ends = []
        for sign in (1, -1):
            moved = arrays[index].astype(gradient.dtype)
            moved[position] += sign * step * unit
            ends.append(np.sum(function(*arrays[:index], moved, *arrays[index + 1 :]) * np.conj(cotangent)).real)
        gradient[position] += unit * (ends[0] - ends[1]) / (2 * step)
    return gradient


def check_operator(ours, numpys, *arrays, gradients=True, layouts=8, compiled=1):
    """Check the value and the gradients of `ours` against `numpys`, on float64, complex128 or integer `arrays`.

    `layouts` is how many seeded combinations of placements are tried, or None for every placement of every operand.
    The first `compiled` of them also run under jit.
    """
    mesh, expected = square_mesh(), np.asarray(numpys(*arrays))
    floats = [i for i, a in enumerate(arrays) if gradients and a.dtype.kind in "fc" and expected.dtype.kind in "fc"]
    cotangent = (distinct_complex if expected.dtype.kind == "c" else distinct)(*expected.shape, seed=9)
    wanted = [finite_difference(numpys, arrays, i, cotangent) for i in floats]
    choices = [all_placements(mesh, a.ndim, a.dtype.kind in "fc") for a in arrays]
    rng, count = np.random.default_rng(0), layouts or max(map(len, choices))

    def run(*tensors):
        if not floats:
            return ours(*tensors), []
        result, pullback = mp.vjp(ours, *tensors)
        found = pullback(cotangent)
        return result, [found[i] for i in floats]

    orders = [np.resize(rng.permutation(len(options)), count) for options in choices]
    for number in range(count):
        placements = [options[order[number]] for options, order in zip(choices, orders)]
        for function in [run, mp.jit(run)] if number < compiled else [run]:
            result, found = function(*(place(a, mesh, p) for a, p in zip(arrays, placements)))
            try:
                close(result, expected)
                for gradient, reference in zip(found, wanted):
                    close(gradient, reference, 1e-5)
            except AssertionError as error:
                raise AssertionError(f"under {placements} on {mesh}, {function}: {error}") from None


def kinds(log):
    return [entry.kind for entry in log]
