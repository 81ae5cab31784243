"""Every public operator against NumPy and finite differences, under many layouts, compiled, and in half precision."""

import math

import numpy as np
import pytest
from everyday_cases import CASES, EVERYDAY_CASES, NOT_IN_NUMPY
from oracles import all_placements, check_operator, close, distinct, kinds, place, square_mesh

import mpipar as mp
from mpipar._tensor.registry import OPERATORS

# The names in mp.fft and mp.linalg have their cases in tests/science.
ELSEWHERE = {
    "attention",
    "dropout",
    "apply_along_axis",
    *(name for name in OPERATORS if "." in name),
}


@pytest.mark.quick
def test_every_operator_has_a_case():
    assert set(OPERATORS) - {case.name for case in CASES} == ELSEWHERE | NOT_IN_NUMPY


def tiered(case):
    """The everyday functions are compositions of the others, so the quick tier does without them."""
    return pytest.param(case, marks=() if any(case is other for other in EVERYDAY_CASES) else pytest.mark.quick)


@pytest.mark.mpi
@pytest.mark.parametrize("case", [tiered(case) for case in CASES if case.is_smooth], ids=str)
def test_values_and_gradients(case):
    layouts = {1: 1, 2: 2, 8: 2}.get(mp.world_size(), 4)
    with np.errstate(all="ignore"):
        check_operator(case.ours, case.numpys, *case.arrays, layouts=layouts, compiled=0)


@pytest.mark.mpi
@pytest.mark.parametrize("case", [case for case in CASES if not case.is_smooth], ids=str)
def test_ties_infinities_and_nans(case):
    mesh = square_mesh()
    with np.errstate(all="ignore"):
        expected = case.numpys(*case.arrays)
    for placements in [mp.Shard(0), mp.Shard(-1)], [mp.Shard(-1), mp.Shard(0)]:
        close(case.ours(*(place(a, mesh, placements) for a in case.arrays)), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_dtypes_are_numpys(case):
    with np.errstate(all="ignore"):
        expected = np.asarray(case.numpys(*case.arrays)).dtype
    if expected.kind == "f" and all(a.dtype.kind != "f" for a in case.arrays):
        expected = mp.float32
    assert case.ours(*map(mp.tensor, case.arrays)).dtype == expected


def with_gradients(case, tensors):
    result, pullback = mp.vjp(case.ours, *tensors)
    if result.dtype.kind != "f":
        return [result]
    return [result, *(g for g in pullback(result * 0.5 + 1) if g is not None)]


@pytest.mark.mpi
@pytest.mark.parametrize(
    "name", ["conv2d", "max_pool2d", "pad", "getitem", "einsum", "top_k", "cumsum", "batch_norm", "bincount"]
)
def test_compiled_plans_agree_with_eager_calls(name):
    if mp.world_size() not in (1, 3):
        pytest.skip("compiling for one whole and one uneven mesh is enough")
    mesh, rng = square_mesh(), np.random.default_rng(1)
    cases = [case for case in CASES if case.name == name][:3]

    def placed(array):
        choices = all_placements(mesh, array.ndim, partial=False)
        return place(
            array.astype(np.float32) if array.dtype.kind == "f" else array, mesh, choices[rng.integers(len(choices))]
        )

    def run(operands):
        return [x for case, tensors in zip(cases, operands) for x in with_gradients(case, tensors)]

    operands = [list(map(placed, case.arrays)) for case in cases]
    for compiled, eager in zip(mp.jit(run)(operands), run(operands), strict=True):
        close(compiled, eager.numpy())


@pytest.mark.parametrize("half", [mp.float16, mp.bfloat16], ids=str)
def test_half_precision_is_computed_in_float32_and_rounded_once(half):
    for case in CASES:
        if case.name in ("astype", "nextafter", "spacing") or all(a.dtype.kind != "f" for a in case.arrays):
            continue
        narrow = [mp.tensor(a, half if a.dtype.kind == "f" else None) for a in case.arrays]
        wide = [x.astype(mp.float32) if x.dtype == half else x for x in narrow]
        (result, pullback), expected = mp.vjp(case.ours, *narrow), case.ours(*wide)
        expected = expected.astype(half) if expected.dtype == mp.float32 else expected
        assert result.dtype == expected.dtype, case
        np.testing.assert_array_equal(result.astype(float).numpy(), expected.astype(float).numpy(), str(case))
        if result.dtype == half:
            assert {g.dtype for g in pullback(mp.ones_like(result)) if g is not None} == {half}, case


@pytest.mark.mpi
def test_dropout_ignores_the_layout_and_keeps_the_mean():
    mesh, x = square_mesh(), distinct(40, 25, low=1, high=2)
    mp.random.seed(3)
    whole = mp.dropout(x, 0.25).numpy()
    mp.random.seed(3)
    result, pullback = mp.vjp(lambda x: mp.dropout(x, 0.25), place(x, mesh, [mp.Shard(1), mp.Shard(0)]))
    close(result, np.where(whole != 0, x / 0.75, 0))
    close(pullback(np.ones(x.shape))[0], (whole != 0) / 0.75)
    assert 0.2 < (whole == 0).mean() < 0.3


@pytest.mark.mpi
def test_top_k_of_an_evenly_cut_dim_sends_only_candidates():
    ranks = mp.world_size()
    x = np.floor(distinct(3, 50 * ranks, low=0, high=30))  # with ties between ranks
    cut = mp.shard_tensor(x, mp.make_mesh(tp=-1), [mp.Shard(1)])
    with mp.record_collectives() as log:
        values, places = mp.top_k(cut, 4)
    order = np.argsort(-x, kind="stable")[:, :4]
    close(places, order)
    close(values, np.take_along_axis(x, order, 1))
    assert sum(entry.bytes_received for entry in log) == 2 * 3 * 4 * 8 * (ranks - 1)


@pytest.mark.mpi
def test_the_parts_of_a_split_keep_the_cut_and_only_rows_that_change_rank_travel():
    x = mp.shard_tensor(distinct(24, 2), mp.make_mesh(dp=-1), [mp.Shard(0)])
    with mp.record_collectives() as log:
        parts = mp.split(x, 3)
    rows = np.arange(24)
    needed = {row for part, own in zip(parts, np.split(rows, 3)) for row in own[part.local_slices[0]]}
    assert all(part.placements == x.placements for part in parts) and set(kinds(log)) <= {"halo"}
    assert sum(entry.bytes_received for entry in log) == 2 * 8 * len(needed - set(rows[x.local_slices[0]]))


@pytest.mark.mpi
def test_bincount_finds_its_length_eagerly_and_checks_it_under_jit():
    x = mp.shard_tensor(np.array([1, 6, 1, 0, 3]), mp.make_mesh(dp=-1), [mp.Shard(0)])
    close(mp.bincount(x, minlength=2), [1, 2, 0, 1, 0, 0, 1])
    with pytest.raises(mp.TraceError, match="minlength"):
        mp.jit(mp.bincount)(x)
    with pytest.raises(mp.IndexingError, match="-1"):
        mp.bincount(x - 1)


@pytest.mark.mpi
def test_eye_is_made_in_blocks():
    with mp.record_collectives() as log:
        x = mp.eye(5, 7, k=1, mesh=square_mesh(), placements=[mp.Shard(0), mp.Shard(1)])
    assert not log and x.dtype == mp.float32 and x.placements == [mp.Shard(0), mp.Shard(1)]
    close(x, np.eye(5, 7, k=1))
    close(mp.eye(1, dtype=int), [[1]])


def test_gradients_at_kinks_and_extremes_are_finite():
    zeros = np.zeros(3)
    for function in mp.linalg.norm, mp.std, lambda x: mp.linalg.norm(x, 3):
        close(mp.grad(function)(zeros), zeros)
    close(mp.grad(mp.prod)(np.array([2.0, 0.0, 3.0])), [0, 6, 0])
    close(mp.grad(lambda x: mp.softplus(x).sum())(np.array([-1e4, 0, 1e4])), [0, 0.5, 1])
    close(mp.grad(mp.grad(mp.softplus))(np.float64(0)), 0.25)
    close(mp.grad(mp.logsumexp)(np.array([1e4, -math.inf, 1e4])), [0.5, 0, 0.5])
    close(mp.binary_cross_entropy_with_logits(np.array([1e4, -1e4]), np.array([0.0, 0.0]), reduction="none"), [1e4, 0])


def test_methods_and_python_operators_are_the_operators():
    a, n = distinct(2, 3, low=1), np.array([5, -3, 2])
    x, i = mp.tensor(a), mp.tensor(n)
    for name in [
        "sum",
        "mean",
        "var",
        "std",
        "prod",
        "max",
        "min",
        "argmax",
        "argmin",
        "cumsum",
        "any",
        "all",
        "argsort",
        "ravel",
        "flatten",
        "round",
    ]:
        close(getattr(x, name)(), getattr(a, name)())
    for name in "abs", "exp", "log", "sqrt", "tanh":
        close(getattr(x, name)(), getattr(np, name)(a))
    for function in (
        lambda x, i: (+x - 2 / x) ** 2 + 2**x - abs(-x) * (x @ x.T).sum() + x.dot(i).repeat(3).reshape(2, 3),
        lambda x, i: divmod(x, 0.3)[1] + divmod(i, 2)[0] + 7 % i + 7 // i,
        lambda x, i: (~i & 6) | (3 ^ i),
        lambda x, i: (x > 1.5) ^ (x <= 1.2) ^ (i != 2) ^ (x <= 1.7),
    ):
        close(function(x, i), function(a, n))
    close(x.mT, a.T)
    assert "abc"[i[2]] == "c" and 5 in i and 4 not in i


def test_lists_of_tensors_keep_their_gradients():
    close(mp.grad(lambda x: mp.mean([[x[0] * x[1], 1.0], [x[1], x[1]]]))(np.array([3.0, 5.0])), [5 / 4, 5 / 4])


def test_integer_scalars_stand_for_sizes_and_axes():
    x, two = mp.arange(6), mp.tensor(2)
    assert x.reshape(two, -1).sum(two - 1).tolist() == [3, 12] and mp.zeros(np.array(2)).shape == (2,)
    assert len(mp.split(x, two)) == 2 and x not in (None, "x")


@pytest.mark.parametrize("wrapper", [lambda function: function, mp.jit], ids=["eager", "jit"])
def test_logarithms_of_powers_of_the_base_are_whole(wrapper):
    powers = np.arange(22.0)
    twos, tens = wrapper(lambda x, y: (mp.log2(x), mp.log10(y)))(2 ** (powers + 20), 10**powers)
    assert twos.tolist() == list(powers + 20) and tens.tolist() == list(powers)


ones = np.ones


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mp.add(ones(2), ones(3)), mp.ShapeError, "broadcast"),
        (lambda: mp.subtract(ones(2, bool), ones(2, bool)), mp.DTypeError, "astype"),
        (lambda: mp.sum(ones(2), 1), mp.ShapeError, "from -1 to 0"),
        (lambda: mp.max(ones(0)), mp.ShapeError, "size 0"),
        (lambda: mp.round(ones(2), 0.5), mp.ArgumentError, "decimals"),
        (lambda: mp.reshape(ones(6), (4, -1)), mp.ShapeError, "6 elements"),
        (lambda: mp.flatten(ones((2, 3)), 1, 0), mp.ShapeError, "comes after"),
        (lambda: mp.moveaxis(ones((2, 3)), (0, 1), 0), mp.ShapeError, "for each source"),
        (lambda: mp.stack([]), mp.ShapeError, "at least one"),
        (lambda: mp.stack([ones(2), ones(3)]), mp.ShapeError, "one shape"),
        (lambda: mp.split(ones(5), 2), mp.ShapeError, "equal parts"),
        (lambda: mp.split(ones(5), 0), mp.ArgumentError, "at least 1"),
        (lambda: mp.pad(ones(2), -1), mp.ArgumentError, "at least 0"),
        (lambda: mp.pad(ones(2), [(1, 1), (1, 1)]), mp.ShapeError, "each of 1 dims"),
        (lambda: mp.pad(ones(2), 1, "mean"), mp.ArgumentError, "no mode"),
        (lambda: mp.pad(ones(0), 1, "edge"), mp.ShapeError, "no elements"),
        (lambda: mp.pad(ones(2, np.uint8), 1, constant_values=-1), mp.DTypeError, "uint8 cannot hold -1"),
        (lambda: mp.pad(ones(2), 1, constant_values=mp.tensor(1.0)), mp.ArgumentError, "not a tensor"),
        (lambda: mp.tile(ones(2), -1), mp.ShapeError, "at least 0"),
        (lambda: mp.repeat(ones(3), [1, 2]), mp.ShapeError, "one for each"),
        (lambda: mp.roll(ones((2, 2)), (1, 2, 3), (0, 1)), mp.ShapeError, "one shift"),
        (lambda: mp.tril(ones(3)), mp.ShapeError, "last two dims"),
        (lambda: mp.take(ones(3), [3]), mp.IndexingError, "index 3"),
        (lambda: mp.take_along_axis(ones((2, 3)), [0], 1), mp.ShapeError, "as many dims"),
        (lambda: mp.take_along_axis(ones((2, 3)), ones((3, 1), int), 1), mp.ShapeError, "other dims"),
        (lambda: mp.one_hot([-1], 3), mp.IndexingError, "0 to 2"),
        (lambda: mp.bincount([0.5]), mp.IndexingError, "integers"),
        (lambda: mp.bincount([0], ones(2)), mp.ShapeError, "weights"),
        (lambda: mp.top_k(ones(3), 4), mp.ShapeError, "at most 3"),
        (lambda: mp.matmul(ones((2, 3)), ones((2, 3))), mp.ShapeError, "columns"),
        (lambda: mp.dot(ones(2), ones(3)), mp.ShapeError, "equal sizes"),
        (lambda: mp.tensordot(ones(2), ones(2), -1), mp.ArgumentError, "pair of lists"),
        (lambda: mp.einsum("i,j", ones(2)), mp.ArgumentError, "2 operands"),
        (lambda: mp.einsum("i->ii", ones(2)), mp.ArgumentError, "once"),
        (lambda: mp.einsum("i->j", ones(2)), mp.ArgumentError, "labels"),
        (lambda: mp.einsum("i1", ones(2)), mp.ArgumentError, "letters"),
        (lambda: mp.einsum("ij", ones(2)), mp.ShapeError, "each dim"),
        (lambda: mp.einsum("i,i", ones(2), ones(3)), mp.ShapeError, "'i' has different sizes"),
        (lambda: mp.einsum("ii", ones((1, 3))), mp.ShapeError, "'i' has different sizes"),
        (lambda: mp.linalg.norm(ones((2, 2)), 3), mp.ArgumentError, "fro"),
        (lambda: mp.linalg.norm(ones((2, 2, 2)), 1), mp.ShapeError, "axis="),
        (lambda: mp.rms_norm(ones((2, 3)), ones(2)), mp.ShapeError, "last dims"),
        (lambda: mp.batch_norm(ones((2, 3)), ones(2)), mp.ShapeError, "each channel"),
        (lambda: mp.batch_norm(ones((2, 3)), training=False), mp.ArgumentError, "running_mean"),
        (lambda: mp.mse_loss(ones((3, 1)), ones(3)), mp.ShapeError, "do not fit"),
        (lambda: mp.l1_loss(ones(3), ones(3), "max"), mp.ArgumentError, "no reduction"),
        (lambda: mp.nll_loss(ones((1, 3)), [3]), mp.IndexingError, "index 3"),
        (lambda: mp.conv2d(ones((1, 2, 3, 3)), ones((1, 3, 1, 1))), mp.ShapeError, "channels / groups"),
        (lambda: mp.conv2d(ones((1, 1, 3, 3)), ones((1, 1, 4, 1))), mp.ShapeError, "does not fit"),
        (lambda: mp.conv2d(ones((1, 1, 3, 3)), ones((1, 1, 1, 1)), ones(2)), mp.ShapeError, "bias"),
        (lambda: mp.conv2d(ones((1, 1, 3, 3)), ones((1, 1, 1, 1)), stride=0), mp.ArgumentError, "stride"),
        (lambda: mp.conv2d(ones((1, 1, 3, 3)), ones((1, 1, 1, 1)), padding="full"), mp.ArgumentError, "same"),
        (lambda: mp.max_pool2d(ones((1, 1, 4, 4)), 2, padding=2), mp.ArgumentError, "only padding"),
        (lambda: mp.avg_pool2d(ones((4, 4)), 2), mp.ShapeError, "height, width"),
        (lambda: [1, 2][mp.tensor(1.0)], mp.DTypeError, "integer scalar"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_integers_are_not_rounded_to_be_compared_with_floats():
    x = mp.tensor(np.int64([2**24 + 1, 2049]))
    assert (x > float(2**24)).tolist() == [True, False]
    assert (x == np.float16([1, 2048])).tolist() == [False, False]
