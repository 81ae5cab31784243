"""The job that `mpipar doctor` starts. With the argument `library` it only names the MPI library.

With `machine FILE` it measures the machine, and saves that.
"""

import sys

import numpy as np

import mpipar as mp
from mpipar._report.installation import mpi_library


def main() -> None:
    """Multiply matrices whose inner dim is cut, eagerly and compiled, and compare with NumPy."""
    if sys.argv[1:] == ["library"]:
        print("answer:", mpi_library())
        return
    if sys.argv[1:2] == ["machine"]:
        machine = mp.Machine.measure()
        machine.save(sys.argv[2])
        rates = machine.flops_per_second / 1e9, machine.memory_bytes_per_second / 1e9
        mp.print("answer: each of {} ranks has {:.0f} GFLOP/s and {:.1f} GB/s".format(mp.world_size(), *rates))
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
