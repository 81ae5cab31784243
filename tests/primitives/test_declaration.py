"""What adding a primitive takes."""

import numpy as np
import pytest
from oracles import check_operator, distinct

import mpipar as mp
from mpipar._ir.primitive import PRIMITIVES
from mpipar._primitives import elementwise as e
from mpipar._tensor.tensor import read, wrap

pytestmark = pytest.mark.quick


@pytest.mark.mpi
def test_an_element_wise_primitive_is_one_declaration(monkeypatch):
    monkeypatch.setitem(PRIMITIVES, "cube_root", None)
    cube_root = e.elementwise(
        "cube_root", np.cbrt, "LIBM(cbrt, {0})", lambda g, y, x: e.multiply(g, e.divide(y, e.multiply(x, 3)))
    )

    def ours(x):
        return wrap(cube_root(read(x + 3))) * 2

    check_operator(ours, lambda x: np.cbrt(x + 3) * 2, distinct(5, 3), compiled=2)
    (kernel,) = mp.jit(ours).plan(np.ones(4)).kernels
    assert "cbrt" in kernel.source
