"""Complex numbers in operators, kernels, collectives, gradients and files."""

import numpy as np
import pytest
from everyday_cases import CASES
from oracles import check_operator, close, distinct, distinct_complex, place, square_mesh
from safetensors.numpy import load_file

import mpipar as mp

Z, W, X = distinct_complex(3, 5), distinct_complex(5, seed=1), distinct(3, 5, seed=2)
ANALYTIC = "exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"
PROGRAMS = {
    "arithmetic": lambda xp, z, w: (z * w - 2j) / (w + 3) - z**3 + 2**w * -z + z**w,
    "parts": lambda xp, z, w: z.real * w.imag + xp.angle(z) * abs(w) + xp.conj(z),
    "with reals": lambda xp, z, w: (z.real + 1j) * w / z.imag + xp.exp(1j * z.real),
    "sums": lambda xp, z, w: z.sum(0) * z.mean() + xp.cumsum(z, 1)[1] + z.var(0) + xp.prod(z, 0) + xp.linalg.norm(w),
    "products": lambda xp, z, w: xp.einsum("ij,kj->ik", z, z.conj()) @ (z @ w),
    "movement": lambda xp, z, w: xp.concatenate([xp.roll(z, 2, 1), z[::-1] * w, z[[2, 0, 2]]]).T,
    "selection": lambda xp, z, w: xp.where(abs(z) > 1.5, z, w) + xp.pad(z[:, 1:], ((0, 0), (0, 1))),
    "analytic": lambda xp, z, w: sum(n * getattr(xp, name)(z) for n, name in enumerate(ANALYTIC.split(), 1)),
}


@pytest.mark.mpi
@pytest.mark.meshes
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    check_operator(lambda *x: PROGRAMS[name](mp, *x), lambda *x: PROGRAMS[name](np, *x), Z, W, layouts=3)


@pytest.mark.parametrize("name", PROGRAMS)
def test_single_precision_kernels_stay_single(name):
    result = mp.jit(lambda *x: PROGRAMS[name](mp, *x))(Z.astype(np.complex64), W.astype(np.complex64))
    assert result.dtype == mp.complex64
    close(result, PROGRAMS[name](np, Z, W))


def test_every_operator_agrees_with_numpy_on_complex_numbers_or_refuses_them():
    agreed = set()
    for case in CASES:
        if case.is_smooth and any(a.dtype.kind == "f" for a in case.arrays):
            arrays = [a + 0.3j * np.cos(5 * a) if a.dtype.kind == "f" else a for a in case.arrays]
            try:
                result = case.ours(*map(mp.tensor, arrays))
            except mp.DTypeError:
                continue
            # NumPy's bincount takes no complex weights, and NumPy 1 has another sign.
            if hasattr(np, case.name) and case.name not in ("bincount", "sign" if np.__version__ < "2" else ""):
                with np.errstate(all="ignore"):
                    expected = np.asarray(case.numpys(*arrays))
                assert result.dtype == expected.dtype, case
                close(result, expected)
            agreed.add(case.name)
    own = {"getitem", "rsqrt", "sigmoid", "dropout", "norm", "flatten", "interpolate", "unstack", "astype"}
    own |= {"adaptive_avg_pool1d", "logsumexp"}
    assert len(agreed) > 80 and {name for name in agreed if not hasattr(np, name) and "." not in name} <= own


def test_a_loop_of_complex_arithmetic_is_one_kernel():
    plan = mp.jit(lambda z, x: abs(z * mp.exp(1j * x) / (z.conj() + 1)).sum(1, keepdims=True)).plan(Z, X)
    assert len(plan.kernels) == 1 and "c128" in plan.kernels[0].source


def test_long_sums_do_not_drift():
    z = np.full((2, 300_000), 0.1 + 0.7j, np.complex64)
    for run in (lambda f: f), mp.jit:
        for result in run(lambda z: (z.sum(1), z.T.sum(0), z @ mp.ones_like(z[0]), z.cumsum(1)[:, -1]))(mp.tensor(z)):
            close(result, z.astype(complex).sum(1), 2e-5)


def test_a_quotient_does_not_overflow():
    z = np.array([3e200 + 4e200j, 1e-200 - 2e-200j, 2j])
    close(mp.jit(mp.divide)(z[[0, 1, 2]] * 2j, z), np.full(3, 2j))


def test_a_factor_may_be_larger_than_any_float():
    assert (mp.ones(1, mp.complex128) * (huge := complex(1.7e308, 1.7e308))).item() == huge


def test_promotion():
    f32, f64, i32, c64 = (mp.ones(2, dtype) for dtype in (mp.float32, mp.float64, mp.int32, mp.complex64))
    for single in f32 * 1j, i32 * 1j, c64 * 2.5, c64 + f32, c64 * i32, c64 * np.complex128(2), mp.tensor([1j]):
        assert single.dtype == mp.complex64
    for double in f64 * 1j, c64 * f64, f32 + np.ones(2, complex), mp.tensor([np.complex128(1j)]):
        assert double.dtype == mp.complex128
    assert abs(c64).dtype == c64.real.dtype == mp.float32 and complex(c64[0] * 2j) == 2j


def test_a_loss_must_be_real():
    with pytest.raises(mp.GradientError, match="real"):
        mp.grad(lambda z: z.sum())(Z)
    with pytest.raises(mp.GradientError, match="real"):
        mp.tensor(Z, requires_grad=True).sum().backward()


@pytest.mark.mpi
def test_loops_carry_complex_numbers():
    def turned(xp, z):
        if xp is np:
            return (z[0] + 1j * z[1] * z[0]) * 1j * z[2] + z[2] * 0 + z[0]
        return mp.scan(lambda carry, row: (1j * carry * row + z[0], None), z[0], z[1:])[0]

    check_operator(lambda z: turned(mp, z), lambda z: turned(np, z), Z, layouts=2)


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_files_keep_complex_numbers_and_open_elsewhere(dtype, mpi_tmp_path):
    z, mesh, path = Z.astype(dtype), square_mesh(), mpi_tmp_path / "z.safetensors"
    saved = place(z, mesh, [mp.Shard(0), mp.Shard(1)])
    mp.save(path, {"z": saved, "scalar": saved[1, 1]})
    state = {"z": place(0 * z, mesh, [mp.Shard(1), mp.Shard(0)]), "scalar": mp.zeros((), dtype)}
    mp.load(path, state)
    assert (state["z"].numpy() == z).all() and state["scalar"].item() == z[1, 1]
    assert (load_file(path)["z"] == np.stack([z.real, z.imag], -1)).all()
    with pytest.raises(mp.Error, match="dtype"):
        mp.load(path, {"z": mp.zeros(z.shape), "scalar": state["scalar"]})
    mp.io.save_npy(mpi_tmp_path / "z.npy", saved, byteorder=">")
    assert (np.load(mpi_tmp_path / "z.npy") == z).all()
    assert (mp.io.load_npy(mpi_tmp_path / "z.npy", mesh, [mp.Shard(1), mp.Shard(0)]).numpy() == z).all()


@pytest.mark.mpi
@pytest.mark.parametrize("wrap", [lambda f: f, mp.jit], ids=["eager", "jit"])
def test_an_optimizer_takes_a_complex_parameter_as_two_real_ones(wrap):
    def trained(*arrays):
        parts = [mp.nn.Parameter(mp.shard_tensor(a, mp.make_mesh(x=-1), [mp.Shard(1)])) for a in arrays]
        optimizer = mp.optim.AdamW(parts, 0.1)

        def step():
            (abs(joined(parts) * W - 1j) ** 3).sum().backward()
            mp.optim.clip_grad_norm(parts, 2.0)
            optimizer.step()
            optimizer.zero_grad()

        def joined(parts):
            return parts[0] + 1j * parts[1] if parts[1:] else parts[0]

        for run in [wrap(step)] * 3:
            run()
        return joined(parts)

    close(trained(Z), trained(Z.real, Z.imag).numpy())


def test_lbfgs_fits_complex_numbers():
    z = mp.nn.Parameter(Z)
    optimizer = mp.optim.LBFGS([z], max_iter=60, line_search_fn="strong_wolfe", tolerance_change=1e-20, history_size=10)

    def closure():
        optimizer.zero_grad()
        (loss := (abs(z * W - 1j) ** 2).sum()).backward()
        return loss

    optimizer.step(closure)
    close(z, np.broadcast_to(1j / W, Z.shape), 1e-6)


@pytest.mark.mpi
def test_complex_layers_start_with_both_parts_and_are_checked_against_one_process():
    layer, z = mp.nn.Linear(5, 40, dtype=mp.complex128), mp.shard_tensor(Z, mp.make_mesh(x=-1), [mp.Shard(0)])
    weight, table = layer.weight.numpy(), mp.nn.Embedding(50, 20, dtype=mp.complex64).weight.numpy()
    assert abs(np.corrcoef(weight.real.ravel(), weight.imag.ravel())[0, 1]) < 0.3 and 0.9 < table.std() < 1.1
    close(mp.testing.assert_matches_serial(lambda z: layer(z).sum(0), z), (Z @ weight + layer.bias.numpy()).sum(0))
    shifts = iter([0, 1e-3j])
    with pytest.raises(AssertionError, match="differs"):
        mp.testing.assert_matches_serial(lambda z: z + next(shifts), z)


def test_the_variance_of_a_list():
    assert mp.var([1j, -1j]).item() == 1 and mp.std([mp.tensor(2j), mp.tensor(-2j)]).item() == 2
