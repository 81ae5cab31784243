"""The C of every primitive in the registry, against its NumPy evaluation."""

import ml_dtypes
import numpy as np
import pytest

import mpipar as mp
from mpipar._base import dtypes
from mpipar._ir.primitive import PRIMITIVES
from mpipar._tensor.tensor import read, wrap

FLOATS = [0, -0.0, 1e-9, -1e-4, 0.3, 0.5, -0.5, 1, 1.5, 2.5, -2.5, 3.7, -7.1, 20, 100, 1e4, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 3, 5, -7, 31, 64, 100, -128, 127]
DTYPES = mp.float32, mp.float64, mp.float16, mp.bfloat16, mp.int8, mp.int64, mp.uint64
PARAMS = {
    "cast": [{"dtype": dtype} for dtype in (mp.float32, mp.float16, mp.bfloat16, mp.float64, mp.bool_)],
    "logarithm": [{"base": 2}, {"base": 10}],
    "broadcast": [{"shape": (2, 400)}],
}
BINARY = (
    "add subtract multiply divide floor_divide remainder power maximum minimum equal less less_equal "
    "bitwise_and bitwise_or bitwise_xor right_shift threefry"
)
ARITY = {"where": 3} | dict.fromkeys(BINARY.split(), 2)
WITHOUT_C = {"floor_divide", "remainder"}


def operands(name, dtype):
    """Every pair of the special values."""
    values = np.array(FLOATS if dtype in dtypes.FLOATS else INTEGERS).astype(dtype)
    arrays = [np.resize(side, 400) for side in np.meshgrid(values, values)][: ARITY.get(name, 1)]
    return [mp.tensor(x) for x in [np.arange(400) % 3 == 0] * (name == "where") + arrays]


def takes(name, dtype):
    if name in ("threefry", "logarithm"):
        return dtype == mp.uint64 if name == "threefry" else dtype in dtypes.FLOATS
    return dtype not in dtypes.FLOATS or not name.startswith(("bitwise", "right"))


@pytest.mark.parametrize(
    "name", sorted({name for name, p in PRIMITIVES.items() if p.expression and p.rule} - {"iota"} - WITHOUT_C)
)
def test_c_agrees_with_numpy(name):
    def apply(calls):
        return [wrap(PRIMITIVES[name](*map(read, tensors), **params)) for tensors, params in calls]

    variants = [(dtype, params) for dtype in DTYPES if takes(name, dtype) for params in PARAMS.get(name, [{}])]
    calls = [(operands(name, dtype), params) for dtype, params in variants]
    calls = [call for call in calls if mp.jit(apply).plan([call]).kernels[0].source]
    assert calls
    for (tensors, params), compiled, eager in zip(calls, mp.jit(apply)(calls), apply(calls)):
        rtol = 4 * float(ml_dtypes.finfo(eager.dtype).eps) if eager.dtype in dtypes.FLOATS else 0
        found, expected = (x.numpy().astype(np.float64) if rtol else x.numpy() for x in (compiled, eager))
        np.testing.assert_allclose(found, expected, rtol, 1e-37 * bool(rtol), err_msg=f"{tensors[-1].dtype} {params}")
