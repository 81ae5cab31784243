"""Fourier transforms against NumPy's, and what they send and hold."""

import numpy as np
import pytest
from oracles import all_placements, check_operator, close, distinct, distinct_complex, kinds, place, square_mesh

import mpipar as mp
from mpipar._primitives import fourier

X, Z = distinct(3, 4, 5), distinct_complex(3, 4, 3)
CALLS = [
    ("fft", Z, {"n": 6, "axis": 1, "norm": "ortho"}),
    ("ifft", X[0], {"n": 2, "axis": 0}),
    ("fft", Z[0, 0], {}),
    ("rfft", X, {"axis": 1, "norm": "forward"}),
    ("irfft", Z, {"n": 7}),
    ("irfft", Z[0], {"n": 1, "axis": 0}),
    ("hfft", Z[0], {"norm": "forward"}),
    ("ihfft", X[0], {}),
    ("fft2", X, {"s": (3, 6)}),
    ("ifft2", Z, {"axes": (2, 0)}),
    ("rfft2", X[0], {}),
    ("irfft2", Z[0], {"s": (4, 5), "norm": "ortho"}),
    ("fftn", Z, {}),
    ("ifftn", Z, {"norm": "forward"}),
    ("rfftn", X, {"axes": (2, 0, 1)}),
    ("irfftn", Z, {}),
    ("fftshift", X, {}),
    ("ifftshift", X, {"axes": -1}),
]


def test_every_transform_is_called():
    assert {name for name, _, _ in CALLS} | {"fftfreq", "rfftfreq"} == set(mp.fft.__all__)


@pytest.mark.mpi
@pytest.mark.meshes
@pytest.mark.parametrize("name, array, options", CALLS)
def test_values_and_gradients(name, array, options):
    ours, numpys = (lambda x, module=module: getattr(module, name)(x, **options) for module in (mp.fft, np.fft))
    check_operator(ours, numpys, array, layouts=4, compiled=int(name.endswith("n")))


@pytest.mark.mpi
@pytest.mark.meshes
def test_a_real_transform_and_its_inverse_under_every_layout():
    mesh, x = square_mesh(), distinct(5, 2, 7)
    for placements in all_placements(mesh, 3):
        spectrum = mp.fft.rfftn(place(x, mesh, placements))
        close(spectrum, np.fft.rfftn(x))
        close(mp.fft.irfftn(spectrum, x.shape), x)


@pytest.mark.quick
@pytest.mark.parametrize("forward, inverse", [("rfftn", "irfftn"), ("fftn", "ifftn")])
@pytest.mark.parametrize("mesh, each_way", [({"x": 8}, 1), ({"x": 4, "y": 2}, 2)], ids=["slabs", "pencils"])
def test_a_cut_costs_one_all_to_all_each_way_and_comes_back(forward, inverse, mesh, each_way):
    with mp.dry_run(8, rank=5):
        placements = [mp.Shard(1 + dim) for dim in range(len(mesh))]
        u = mp.zeros((3, 64, 64, 64), mp.float64, mesh=mp.make_mesh(**mesh), placements=placements)
        with mp.record_collectives() as there:
            spectrum = getattr(mp.fft, forward)(u, axes=(1, 2, 3))
        with mp.record_collectives() as back:
            again = getattr(mp.fft, inverse)(spectrum, axes=(1, 2, 3))
        assert kinds(there) == kinds(back) == ["all_to_all"] * each_way and again.placements == placements
        assert 8 * np.prod(spectrum.local_shape) <= 1.15 * spectrum.size


@pytest.mark.parametrize("dim", range(3))
def test_a_complex_transform_takes_one_all_to_all_whichever_dim_is_cut(dim):
    with mp.dry_run(4):
        z = mp.zeros((16, 16, 16), mp.complex64, mesh=mp.make_mesh(x=4), placements=[mp.Shard(dim)])
        for function in mp.fft.fftn, mp.fft.ifftn, mp.vmap(mp.fft.fft2):
            with mp.record_collectives() as log:
                function(z)
            assert kinds(log) == ["all_to_all"] * (dim > 0 or function in (mp.fft.fftn, mp.fft.ifftn))


def test_frequencies_and_dtypes():
    for n in 1, 6, 7:
        close(mp.fft.fftfreq(n, 0.3, dtype=mp.float64), np.fft.fftfreq(n, 0.3))
        close(mp.fft.rfftfreq(n, 0.3), np.fft.rfftfreq(n, 0.3))
    for dtype in mp.float32, mp.bfloat16, mp.int32:
        assert (
            mp.fft.rfft(mp.ones(4, dtype)).dtype == mp.complex64 and mp.fft.irfft(mp.ones(4, dtype)).dtype == mp.float32
        )


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: mp.fft.rfft(Z), mp.DTypeError, "real signal"),
        (lambda: mp.fft.fft(X, 0), mp.ArgumentError, "at least 1"),
        (lambda: mp.fft.fft(X, norm="unit"), mp.ArgumentError, "ortho"),
        (lambda: mp.fft.fft2(X, (2, 2, 2)), mp.ShapeError, "one size for each"),
        (lambda: mp.fft.fftn(X, axes=(0, 0)), mp.ShapeError, "twice"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    "name, axes", [("fftn", (0,)), ("ifftn", (1, 2)), ("rfftn", (2, 1)), ("irfftn", (0,)), ("fftn", (2,))]
)
def test_large_blocks_go_a_slab_at_a_time(name, axes, monkeypatch):
    monkeypatch.setattr(fourier, "_SLAB_BYTES", 3000)
    x = distinct(5, 3, 160) if name == "rfftn" else distinct_complex(5, 3, 160)
    for function in getattr(mp.fft, name), mp.jit(getattr(mp.fft, name)):
        close(function(operand := mp.tensor(x), None, axes), getattr(np.fft, name)(x, None, axes))
        close(operand, x)


@pytest.mark.mpi
def test_a_transform_in_place_spoils_nothing_that_is_still_needed():
    def step(xp, z, total):
        doubled = xp.fft.ifft(2 * z, axis=0) + 1
        middle = xp.fft.fft(doubled * 3, axis=1)
        return xp.fft.fft(doubled + 1j, axis=1), total + (middle * z[::-1]).sum()

    def kept_late(xp, z):
        half = z / 2
        size = abs(xp.fft.fft(z, axis=1)).max()
        return xp.fft.fft(half, axis=1), size

    z = distinct_complex(48, 45)
    cut = mp.shard_tensor(z, mp.make_mesh(x=-1), [mp.Shard(0)])
    found = mp.jit(lambda z: mp.scan(lambda c, _: (step(mp, *c), None), (z, 0j), length=2)[0])(cut)
    for ours, expected in zip(found, step(np, *step(np, z, 0))):
        close(ours, expected)
    last, sizes = mp.jit(lambda z: mp.scan(lambda c, _: kept_late(mp, c), z, length=2))(cut)
    first = kept_late(np, z)
    close(last, kept_late(np, first[0])[0])
    close(sizes, [first[1], kept_late(np, first[0])[1]])


def test_a_spectrum_arrives_in_the_memory_of_the_result():
    with mp.dry_run(4):
        z = mp.zeros((64, 64, 64), mp.complex128, mesh=mp.make_mesh(x=4), placements=[mp.Shard(0)])
        assert mp.jit(mp.fft.fftn).plan(z).peak_bytes < 4 * 16 * z.size / 4
