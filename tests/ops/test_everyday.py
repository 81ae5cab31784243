"""NumPy's everyday functions on tensors: under jit, at the edges, on the wire, through NumPy, and their errors."""

import warnings

import numpy as np
import pytest
from everyday_cases import EVERYDAY_CASES, GAPS
from operator_cases import BOOLS, INTS, ODD, X, Y
from oracles import close, distinct, eagerly_and_compiled, place, square_mesh

import mpipar as mp
from mpipar._ops import dispatch
from mpipar._tensor.registry import OPERATORS

pytestmark = pytest.mark.mpi
EAGER_ONLY = (
    "nonzero",
    "flatnonzero",
    "argwhere",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
)
needs_numpy_2 = pytest.mark.skipif(not hasattr(np, "vecdot"), reason="NumPy 1 lacks this spelling")


def cut(array, dim=0, requires_grad=False):
    array = np.asarray(array)
    return place(array, mp.make_mesh(dp=-1), [mp.Shard(dim) if array.ndim else mp.Replicate()], requires_grad)


def quietly(function, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return function(*args)


def all_close(found, expected):
    pairs = zip(found, expected, strict=True) if isinstance(expected, tuple | list) else [(found, expected)]
    for ours, numpys in pairs:
        assert isinstance(ours, mp.Tensor)
        close(ours, numpys)


def test_every_case_compiles_to_what_numpy_gives():
    if mp.world_size() not in (1, 3):
        pytest.skip("compiling for one whole and one uneven mesh is enough")
    cases = [*{case.name: case for case in EVERYDAY_CASES if case.name not in (*EAGER_ONLY, "ix_")}.values()]
    operands = [[cut(array, -1) for array in case.arrays] for case in cases]
    results = mp.jit(lambda operands: [case.ours(*tensors) for case, tensors in zip(cases, operands)])(operands)
    for case, result in zip(cases, results, strict=True):
        close(result, quietly(case.numpys, *case.arrays))


@pytest.mark.parametrize("name", EAGER_ONLY)
def test_shapes_that_depend_on_values_are_refused_under_jit(name):
    with pytest.raises(mp.TraceError, match=r"test_everyday.py.* depends on data.*use mp\."):
        mp.jit(lambda x: OPERATORS[name](x))(cut(INTS))


@eagerly_and_compiled
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_histogram_puts_values_on_edges_where_numpy_does(run, dtype):
    if dtype is np.float32 and np.__version__ < "2":
        pytest.skip("NumPy 1 rounds the edges of float32 bins otherwise")
    values = (np.arange(3, 74) / (1 if dtype is np.int64 else 10)).astype(dtype)
    options = [{"bins": 70}, {"bins": 14}, {"bins": 30, "range": (0.3, 6.3)}, {"bins": [0.3, 0.7, 0.7, 4, 7.3]}]
    found = run(lambda x: [np.histogram(x, **option) for option in options])(cut(values))
    for (counts, edges), option in zip(found, options):
        expected = np.histogram(values, **option)
        close(edges, expected[1])
        assert counts.tolist() == expected[0].tolist()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.histogram(x, 3),
        lambda x: np.unique(x, True, True, True)[::3],
        lambda x: np.nonzero(x),
        lambda x: np.argwhere(x),
        lambda x: np.median(x, 0),
        lambda x: np.median(x, 1),
        lambda x: np.nanmean(x, 0),
        lambda x: np.nansum(x),
        lambda x: np.searchsorted(x.ravel(), [1.0, 2.0]),
        lambda x: np.searchsorted([1.0, 2.0], x),
        lambda x: np.isin([1.0], x),
        lambda x: np.isin(x, [1.0]),
        lambda x: np.digitize([1.0], x.ravel()),
        lambda x: np.interp(x, [0, 1], [2, 3]),
        lambda x: np.diag(x),
        lambda x: np.diag(x.ravel(), 1),
        lambda x: np.trace(x),
        lambda x: np.kron(x, np.ones((2, 2))),
        lambda x: np.resize(x, (2, 2)),
        lambda x: np.insert(x, 0, 5.0, 0),
        lambda x: np.delete(x, [], 0),
        lambda x: np.append(x, [0.1]),
        lambda x: np.array_split(x, 2),
        lambda x: np.unwrap(x, axis=0),
        lambda x: np.polyval([1, 2], x),
        lambda x: np.count_nonzero(x, 0),
    ],
)
def test_empty_tensors(call):
    all_close(call(cut(np.zeros((0, 3)))), quietly(call, np.zeros((0, 3))))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.add.reduce(x),
        lambda x: np.multiply.reduce(x, 1, keepdims=True, initial=2),
        lambda x: np.maximum.reduce(x, axis=None),
        lambda x: np.logical_or.reduce(x > 1),
        lambda x: np.add.accumulate(x),
        lambda x: np.multiply.accumulate(x, 1),
        lambda x: np.maximum.accumulate(x, axis=1),
        lambda x: np.subtract.outer(x, Y[0]),
        lambda x: np.sum(x, 0, None, None, True, 5, BOOLS),
        lambda x: x.mean(where=BOOLS),
        lambda x: np.median(x, 0, None, False, True),
        lambda x: np.quantile(a=x, q=0.3, overwrite_input=False, method="nearest"),
        lambda x: np.quantile(x, x[0] * x[0] / 4, 1),
        lambda x: np.append(arr=x, values=[0.1]),
        lambda x: np.kron(a=x, b=x),
        lambda x: np.vstack(tup=[x, x]),
        lambda x: np.cov(m=x, y=x),
        lambda x: np.reshape(x, -1, order="C"),
        lambda x: np.copy(x, order="F"),
        lambda x: np.mod(np.true_divide(x, 3), 0.2),
        lambda x: np.polyval([0.1, 0.2], x),
        lambda x: np.histogram(x[0, 0], 2),
        lambda x: np.nanmax(x, 1, initial=0, where=BOOLS),
        lambda x: np.insert(x, slice(0, 3, 2), [[0.1], [0.2]], 0),
        lambda x: np.insert(x, [1], [[1], [2], [3]], 1),
        lambda x: np.delete(x, x[0] > 0, 1),
        pytest.param(lambda x: np.concat([np.permute_dims(x), np.acos(x.T / 2)]), marks=needs_numpy_2),
        pytest.param(lambda x: np.std(x, correction=1), marks=needs_numpy_2),
        pytest.param(lambda x: np.linalg.vecdot(x, x, axis=0), marks=needs_numpy_2),
    ],
)
def test_numpys_spellings(call):
    all_close(call(cut(X)), call(X))


def test_questions_about_dtypes_send_nothing():
    x = cut(X.astype(np.float32))
    with mp.record_collectives() as log:
        assert np.isrealobj(x) and not np.iscomplexobj(x)
        assert np.can_cast(x, np.float64) and not np.can_cast(x, np.int64, casting="same_kind")
        assert np.result_type(x, 1.0, np.int64) == mp.float32 and np.result_type(x, "float64") == mp.float64
        blank = np.empty_like(x, dtype=np.int8)
    assert not log and (blank.shape, blank.dtype, blank.placements) == (x.shape, mp.int8, x.placements)


@pytest.mark.parametrize("name", ["linalg.det", "fft.fftshift"])
def test_submodules_of_numpy_go_to_the_operators_with_dotted_names(monkeypatch, name):
    module, _, function = name.partition(".")
    monkeypatch.setitem(OPERATORS, name, lambda x: name)
    monkeypatch.setattr(dispatch, "_counterpart", dispatch._counterpart.__wrapped__)
    assert getattr(getattr(np, module), function)(cut(X)) == name


@pytest.mark.parametrize("name", ["assert_allclose", "assert_equal", "assert_array_equal", "assert_almost_equal"])
def test_numpys_assertions_compare_tensors_with_arrays(name):
    check = getattr(np.testing, name)
    check(cut(X), X)
    check(X, cut(X))
    with pytest.raises(AssertionError):
        check(cut(X), Y)


@eagerly_and_compiled
def test_a_ufunc_gives_0_and_no_gradient_where_it_is_masked(run):
    a = np.array([4.0, 0, -1, 0.5])
    value, slopes = run(mp.value_and_grad(lambda x: np.log(x, where=x > 0, out=None).sum()))(cut(a))
    close(value, np.log(2))
    close(slopes, [0.25, 0, 0, 2])


def test_nan_gets_no_gradient_and_spoils_none():
    for function in np.nansum, np.nanprod, np.nanmean, np.nanstd, np.nanmax, np.nanmedian:
        slopes, is_number = mp.grad(function)(cut(GAPS)).numpy(), ~np.isnan(GAPS)
        close(slopes[is_number], mp.grad(function)(GAPS[is_number]).numpy())
        assert not slopes[~is_number].any()


def test_slices_of_only_nan():
    for function in np.nanmean, np.nanvar, np.nanmin, np.nanmedian, lambda x, axis: np.nanstd(x, axis, ddof=2):
        close(function(cut(GAPS), 0), quietly(function, GAPS, 0))
    with pytest.raises(mp.ArgumentError, match="only NaN"):
        np.nanargmax(cut(GAPS), 0)
    assert mp.jit(lambda x: np.nanargmax(x, 0))(cut(GAPS))[1].item() == -1


def test_infinities_and_overflow():
    close(np.cumprod(cut(np.arange(300.0))), np.zeros(300))
    close(np.nan_to_num(cut(ODD.astype(np.float32))), np.nan_to_num(ODD.astype(np.float32)))
    close(np.quantile(cut([1, 2, np.inf, np.inf]), [1 / 3, 0.5, 0.9]), [2, np.inf, np.inf])
    points = [0, 1, 1, 2, 3], [5, 1, 2, np.inf, np.inf]
    x = np.array([-np.inf, 0.5, 1, 1.5, 2.5, np.nan, np.inf])
    close(np.interp(cut(x), *points), np.interp(x, *points))


def test_a_copy_keeps_its_values_when_a_plan_updates_the_original():
    weight = mp.nn.Parameter(cut(X))
    kept = np.copy(weight)
    mp.jit(lambda: mp.assign(weight, weight.detach() + 1))()
    close(kept, X)
    close(weight, X + 1)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.histogram(x, 8)[0],
        lambda x: np.trace(x),
        lambda x: np.vdot(x, x),
        lambda x: np.nanstd(x),
        lambda x: np.nanargmax(x),
        lambda x: np.average(x, weights=x * x),
        lambda x: np.interp(x, [-1, 0, 1], [3, 1, 2]).sum(),
        lambda x: np.isin(x, [0.5, 1]).sum(),
        lambda x: np.digitize(x, [0.5, 1]).sum(),
        lambda x: np.kron(x, np.ones((2, 2))).sum(),
        lambda x: np.gradient(x)[0].std(),
        lambda x: np.unwrap(x, axis=0).sum(),
    ],
)
def test_little_of_a_cut_matrix_travels(call, dim):
    whole = distinct(48 * mp.world_size(), 48 * mp.world_size())
    x = cut(whole, dim)
    with mp.record_collectives() as log:
        close(call(x), call(whole))
    assert sum(entry.bytes_received for entry in log) <= x.local.nbytes / 4


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.searchsorted(x, [0.1, 0.7]),
        lambda x: np.interp([0.1, 0.7], x, x * x),
        lambda x: np.flatnonzero(abs(x) < 0.002),
        lambda x: np.convolve(x, [1, 2, 3], "same").sum(),
        lambda x: np.cov(x, x * x),
        lambda x: np.delete(x, [3, 500]).std(),
        lambda x: np.insert(x, 500, 1).std(),
    ],
)
def test_little_of_a_cut_vector_travels(call):
    whole = np.linspace(-1, 2, 1000 * mp.world_size() + 1)
    x = cut(whole)
    with mp.record_collectives() as log:
        close(call(x), call(whole))
    assert sum(entry.bytes_received for entry in log) <= 8000 / 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.cumprod(x, 0),
        lambda x: np.append(x, x),
        lambda x: np.resize(x, 1000),
        lambda x: np.diag(x[:, 0]),
        lambda x: np.median(x, 1),
    ],
)
def test_results_stay_cut(call):
    whole = distinct(24, 24, low=0.9, high=1.1)
    x = place(whole, square_mesh(), [mp.Shard(0), mp.Shard(0)])
    with mp.record_collectives() as log:
        result = call(x)
    close(result, call(whole))
    assert result.placements == x.placements
    assert all(entry.bytes_received < whole.nbytes / 2 for entry in log if entry.kind == "all_gather")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: np.fill_diagonal(x, 0), mp.DTypeError, r"\.at\["),
        (lambda x: np.put_along_axis(x, INTS, 0, 1), mp.DTypeError, r"\.at\["),
        (lambda x: np.add.at(x, [0], 1), mp.DTypeError, r"add\.at .*\.at\["),
        (lambda x: np.add(x, 1, out=x, where=BOOLS), mp.DTypeError, r"np\.where\(mask"),
        (lambda x: np.sum(x, 0, None, np.zeros(5)), mp.DTypeError, "cannot write"),
        (lambda x: np.reshape(x, -1, order="F"), mp.DTypeError, "order"),
        (lambda x: np.nan_to_num(x, copy=False), mp.ArgumentError, "in place"),
        (lambda x: x.max(where=BOOLS), mp.ArgumentError, "needs initial"),
        (lambda x: x[0].sum(where=BOOLS), mp.ShapeError, "where= must broadcast"),
        (lambda x: x.sum(initial=[1, 2]), mp.ShapeError, "one number"),
        (lambda x: x.var(ddof=1, correction=1), mp.ArgumentError, "only one"),
        (lambda x: np.block([[x], x]), mp.ArgumentError, "equally deep"),
        (lambda x: np.delete(x, 3, 0), mp.IndexingError, "-3 to 2"),
        (lambda x: np.delete(x, [True], 0), mp.IndexingError, "mask of 3"),
        (lambda x: np.insert(x, [[1]], 0), mp.ShapeError, "one place or a vector"),
        (lambda x: np.meshgrid(x, indexing="yx"), mp.ArgumentError, "'xy' or 'ij'"),
        (lambda x: np.ix_(x), mp.ShapeError, "vector"),
        (lambda x: np.unravel_index(x.argmax() + 15, x.shape), mp.IndexingError, "0 to 14"),
        (lambda x: np.diag(x[None]), mp.ShapeError, "vector or a matrix"),
        (lambda x: np.trace(x[0]), mp.ShapeError, "two dims"),
        (lambda x: np.vdot(x, x[0]), mp.ShapeError, "equally many"),
        (lambda x: OPERATORS["vecdot"](x, x[:, :1]), mp.ShapeError, "one length"),
        (lambda x: np.cross(x, x), mp.ShapeError, "3 entries"),
        (lambda x: OPERATORS["cumulative_sum"](x), mp.ShapeError, "use cumsum"),
        (lambda x: np.quantile(x, 50), mp.ArgumentError, "from 0 to 1;"),
        (lambda x: np.percentile(x, x[0] - 9), mp.ArgumentError, "from 0 to 100"),
        (lambda x: np.quantile(x, 0.5, method="hazen"), mp.ArgumentError, "no method"),
        (lambda x: np.searchsorted(x, 1), mp.ShapeError, "vector"),
        (lambda x: np.searchsorted(x[0], 1, "middle"), mp.ArgumentError, "'left' or 'right'"),
        (lambda x: np.searchsorted(x[0], 1, sorter=[0]), mp.ShapeError, "sorter"),
        (lambda x: np.digitize(x, [0, 2, 1]), mp.ArgumentError, "only rise"),
        (lambda x: np.interp(x, [0, 1], [1]), mp.ShapeError, "each of 2"),
        (lambda x: np.interp(x, [0], [1], period=0), mp.ArgumentError, "cannot be 0"),
        (lambda x: np.select([x > 0], [x, x]), mp.ArgumentError, "choice for each"),
        (lambda x: np.nonzero(x.sum()), mp.ShapeError, "atleast_1d"),
        (lambda x: np.average(x, weights=[1, 2]), mp.ShapeError, "weights need"),
        (lambda x: np.cov(x[None]), mp.ShapeError, "vectors or matrices"),
        (lambda x: np.cov(x, aweights=[1, 1, -1, 1, 1]), mp.ArgumentError, "negative"),
        (lambda x: np.histogram(x, "auto"), mp.ArgumentError, "number or their edges"),
        (lambda x: np.histogram(x, [1, 0]), mp.ArgumentError, "must rise"),
        (lambda x: np.histogram(x, 3, (1, 0)), mp.ArgumentError, "smaller first"),
        (lambda x: np.histogram(x + ODD), mp.ArgumentError, "give histogram a range"),
        (lambda x: np.convolve(x[0], []), mp.ShapeError, "at least 1"),
        (lambda x: np.correlate(x[0], [1], "most"), mp.ArgumentError, "no mode"),
        (lambda x: np.gradient(x[:1]), mp.ShapeError, "more than 1 samples"),
        (lambda x: np.gradient(x, 1, 2, 3), mp.ArgumentError, "2 spacings"),
        (lambda x: OPERATORS["trapezoid"](x, [0, 1]), mp.ShapeError, "each sample"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(cut(X))
