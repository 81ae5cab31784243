"""The job that `mpipar doctor` starts. With the argument `library` it only names the MPI library."""

import sys

import numpy as np

import mpipar as mp
from mpipar._report.installation import mpi_library


def main() -> None:
    """Multiply matrices whose inner dim is cut, eagerly and compiled, and compare with NumPy."""
    if sys.argv[1:] == ["library"]:
        print("answer:", mpi_library())
        return
    mesh, rng = mp.make_mesh(tp=-1), np.random.default_rng(0)
    a, b = rng.normal(size=(300, 7)).astype(np.float32), rng.normal(size=(7, 200)).astype(np.float32)
    x, w = mp.shard_tensor(a, mesh, [mp.Shard(1)]), mp.shard_tensor(b, mesh, [mp.Shard(0)])

    def layer(x: mp.Tensor) -> mp.Tensor:
        return mp.tanh(x @ w)

    for function in layer, mp.jit(layer):
        np.testing.assert_allclose(function(x).numpy(), np.tanh(a @ b), atol=1e-4)
    mp.print("answer:", mp.world_size())


if __name__ == "__main__":
    main()
