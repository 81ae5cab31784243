"""Cases for the compositions that stand for NumPy's everyday functions. Importing this adds them to `CASES`."""

import numpy as np
from operator_cases import BOOLS, CASES, CUBE, DIVISORS, EMPTY, INTS, ODD, POSITIVE, ROW, SCALAR, TIES, X, Y, case
from oracles import distinct

SQUARE, TRIPLES, LONG, TAPS = distinct(2, 2, seed=3), distinct(2, 3, seed=4), distinct(7, seed=5), distinct(4, seed=6)
RISING, WITH_ZEROS = np.sort(ROW), np.array([[2.0, 0, 3, -1, 0.5], [1.5, -2, 0, 0, 4]])
GAPS = np.where([[0, 1, 0, 0, 0], [1, 1, 0, 1, 0], [0, 1, 0, 0, 0]], np.nan, X)
REPEATS = np.array([[3, 1, 3, 0, 7], [1, 1, -2, 3, 0], [3, 1, 3, 0, 7]])


def joined(name, *arrays, **options):
    """A case of a function of one list."""
    case(name, *arrays, call=lambda f, *parts: f(list(parts), **options))


def several(name, *arrays, call=None, **options):
    """A case of a function with several results, which are compared end to end."""
    call = call or (lambda f, *operands: f(*operands, **options))
    case(name, *arrays, call=lambda f, *operands: np.concatenate([np.ravel(x) for x in call(f, *operands)]))


def newer(name, *arrays, add=case, **options):
    """A case of a function that NumPy 1 lacks. There the operator is listed in `NOT_IN_NUMPY` instead."""
    if hasattr(np, name):
        add(name, *arrays, **options)
    else:
        NOT_IN_NUMPY.add(name)


NOT_IN_NUMPY, FIRST = set(), len(CASES)

for name in "sum", "prod", "max", "min":
    case(name, X, BOOLS, call=lambda f, x, mask: f(x, 0, initial=0.25, where=mask))
for name in "mean", "var", "std":
    case(name, X, BOOLS, call=lambda f, x, mask: f(x, axis=1, where=mask))
case("var", CUBE, call=lambda f, x: f(x, (0, 2), ddof=1, keepdims=True, where=np.array([True, False, True, True])))
case("max", EMPTY, axis=0, initial=3)
case("min", INTS, initial=-20)
for name in "any", "all":
    case(name, INTS, BOOLS, call=lambda f, x, mask: f(x > 4, axis=0, where=mask))

case("atleast_1d", SCALAR)
case("atleast_2d", ROW)
case("atleast_3d", ROW)
several("atleast_3d", SQUARE, SCALAR)
joined("vstack", X, ROW)
joined("hstack", SQUARE, TRIPLES)
joined("hstack", ROW, SCALAR)
joined("dstack", ROW, RISING)
joined("column_stack", X.T, ROW)
case("block", SQUARE, TRIPLES, ROW, call=lambda f, a, b, c: f([[a, b], [c]]))
case("append", SQUARE, ROW)
case("append", SQUARE, TRIPLES, axis=1)
case("insert", X, TRIPLES[0], call=lambda f, x, v: f(x, -1, v, axis=1))
case("insert", X, TAPS, call=lambda f, x, v: f(x, [15, 2, 2, -9], v))
case("delete", X, obj=[3, 0, -2], axis=1)
case("delete", np.arange(150), obj=slice(1, None, 2))
case("resize", TRIPLES, new_shape=(4, 4))
several("array_split", X, indices_or_sections=3, axis=1)
newer("unstack", TRIPLES, add=several, axis=1)
several("meshgrid", ROW, TAPS)
several("meshgrid", ROW, TAPS, indexing="ij", sparse=True)
several("broadcast_arrays", X[:, :1], ROW)
case("ix_", X, REPEATS[0, :2] - 1, DIVISORS > 0, call=lambda f, x, rows, mask: x[f(rows, mask)])
several("unravel_index", REPEATS + 2, shape=(2, 3, 2))
several("unravel_index", REPEATS + 2, shape=(2, 5), order="F")
case("copy", X)
case("ascontiguousarray", SCALAR)
newer("matrix_transpose", CUBE)

case("diag", TAPS, k=-1)
case("diag", X, k=3)
case("diagonal", CUBE, offset=-1, axis1=2, axis2=1)
case("diagonal", X, offset=5)
case("trace", X, offset=1)
case("kron", SQUARE, TRIPLES)
case("kron", DIVISORS, INTS)
case("inner", X, Y)
case("vdot", X, Y.T)
newer("vecdot", X, ROW)
case("cross", TRIPLES, X.T[:2])
case("cross", X, TRIPLES[0], axisa=0, axisc=0)

case("cumprod", WITH_ZEROS, axis=1)
case("cumprod", DIVISORS)
case("cumprod", ODD, axis=1)
case("cumprod", EMPTY, axis=0)
newer("cumulative_sum", X, axis=1, include_initial=True)
newer("cumulative_prod", ROW, include_initial=True)

for name in "nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nanmin", "nanmax", "nanmedian":
    case(name, TRIPLES, axis=1)
    case(name, GAPS, axis=1, keepdims=True)
for name in "nanargmin", "nanargmax":
    case(name, GAPS, axis=1)
    case(name, ODD)
case("nan_to_num", ODD, nan=7, posinf=8, neginf=-9)

case("median", X)
case("median", CUBE, axis=(2, 0), keepdims=True)
case("median", ODD, axis=0)
case("median", INTS, axis=0)
case("quantile", X, q=[0, 0.1, 0.7, 1], axis=1)
for method in "lower", "higher", "nearest", "midpoint":
    case("percentile", X, q=[12.5, 37.5, 50, 80], axis=1, method=method)
case("nanquantile", GAPS, q=[0.3, 0.9], axis=1)
case("nanpercentile", GAPS, q=35)

case("searchsorted", RISING, X)
case("searchsorted", np.sort(ODD, None), ODD)
case("searchsorted", np.sort(ODD, None), ODD, side="right")
case("searchsorted", DIVISORS, INTS, np.argsort(DIVISORS), call=lambda f, x, v, sorter: f(x, v, "right", sorter))
case("digitize", INTS, np.sort(DIVISORS))
case("digitize", INTS, bins=[9, 4, 4, 0], right=True)
case("isin", INTS, DIVISORS)
case("isin", ODD, ODD[1], invert=True)
case("interp", X, RISING, ROW)
case("interp", X, RISING, ROW, left=5, right=-5)
case("interp", X, RISING, ROW, period=1.7)
case("select", X, Y, call=lambda f, x, y: f([x > 1, y > 0], [x, 2 * y], 0.1))

case("flatnonzero", BOOLS)
several("nonzero", REPEATS)
case("argwhere", CUBE > 0)
case("unique", TRIPLES)
case("unique", ODD)
several("unique", REPEATS, return_index=True, return_inverse=True, return_counts=True)
several("unique", REPEATS, return_index=True, return_inverse=True, return_counts=True, axis=0)
newer("unique_values", TIES, call=lambda f, x: np.sort(f(x)))
for name in "unique_all", "unique_counts", "unique_inverse":
    newer(name, ODD, add=several)

case("ptp", X, axis=0)
case("count_nonzero", REPEATS, axis=1)
case("average", X, POSITIVE[0], call=lambda f, x, w: f(x, 1, w))
several("average", X, POSITIVE, call=lambda f, x, w: f(x, 0, w, True))
case("cov", X, ROW)
case("cov", X.T, POSITIVE[0], call=lambda f, x, w: f(x, rowvar=False, fweights=[1, 2, 1, 3, 1], aweights=w))
case("corrcoef", X)
case("histogram", X, call=lambda f, x: f(x, 3)[0])  # a pending sum would round a value across the middle edge of 4
case("histogram", X, call=lambda f, x: f(x, 4)[1])
case("histogram", X, POSITIVE, call=lambda f, x, w: f(x, [-1, 0.1, 0.5, 1.5], density=True, weights=w)[0])
case("histogram", ODD, call=lambda f, x: f(x, 4, (0, 4))[0])

case("polyval", TAPS, TRIPLES)
for mode in "full", "same", "valid":
    case("convolve", LONG, TAPS, mode=mode)
    case("correlate", TAPS, LONG, mode=mode)
case("convolve", DIVISORS[:2], INTS[0], mode="same")
case("correlate", LONG, TAPS, mode="same")
case("unwrap", 4 * X)
case("unwrap", INTS, period=4, axis=0)
several("gradient", X, call=lambda f, x: f(x, 0.5))
case("gradient", X, RISING, call=lambda f, x, at: f(x, at, axis=1, edge_order=2))
newer("trapezoid", X, RISING)
newer("trapezoid", X, dx=0.1, axis=0)

EVERYDAY_CASES = CASES[FIRST:]
