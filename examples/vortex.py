"""The Taylor-Green vortex in a periodic box, by a pseudo-spectral method on slabs or pencils.

mpirun -n 4 python examples/vortex.py [--size 64] [--time 10] [--picture vortex.png]
"""

import argparse

import numpy as np

import mpipar as mp

parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--time", type=float, default=10)
parser.add_argument("--picture")
options = parser.parse_args()

mp.set_default_dtype(mp.float64)
n, viscosity, dt, space = options.size, 1 / 400, 0.025, (1, 2, 3)
mesh = mp.make_mesh(x=-1, y=2 - mp.world_size() % 2)
line = 2 * np.pi * mp.arange(n) / n
x = mp.shard_tensor(line[:, None, None], mesh, {"x": mp.Shard(0)})
y, z = mp.shard_tensor(line[:, None], mesh, {"y": mp.Shard(0)}), line
waves = mp.fft.fftfreq(n, 1 / n)
kx, ky, kz = mp.meshgrid(waves, waves, mp.fft.rfftfreq(n, 1 / n), indexing="ij", sparse=True)


def curl(u):
    return 1j * mp.stack([ky * u[2] - kz * u[1], kz * u[0] - kx * u[2], kx * u[1] - ky * u[0]])


def in_space(spectrum):
    return mp.fft.irfftn(spectrum, (n, n, n), space)


def rate(u):
    """The Navier-Stokes equations in rotational form. The pressure takes out what has a divergence."""
    squared, is_resolved = kx**2 + ky**2 + kz**2, (abs(kx) < n / 3) & (abs(ky) < n / 3) & (kz < n / 3)
    force = mp.fft.rfftn(mp.cross(in_space(u), in_space(curl(u)), axis=0), axes=space) * is_resolved
    pressure = (kx * force[0] + ky * force[1] + kz * force[2]) / mp.maximum(squared, 1)
    return force - mp.stack([kx * pressure, ky * pressure, kz * pressure]) - viscosity * squared * u


@mp.jit
def advance(u):
    """A Runge-Kutta step, and the energy and its dissipation before it."""
    a = rate(u)
    b = rate(u + dt / 2 * a)
    c = rate(u + dt / 2 * b)
    energy, dissipation = 1.5 * (in_space(u) ** 2).mean(), 3 * viscosity * (in_space(curl(u)) ** 2).mean()
    return u + dt / 6 * (a + 2 * b + 2 * c + rate(u + dt * c)), energy, dissipation


velocity = mp.stack([mp.sin(x) * mp.cos(y), -mp.cos(x) * mp.sin(y), 0 * x * y]) * mp.cos(z)
u, history = mp.fft.rfftn(velocity, axes=space), []
for _ in range(round(options.time / dt) + 1):
    u, *figures = advance(u)
    history.append([figure.item() for figure in figures])
energies, dissipations = np.transpose(history)
mp.print(f"energy {energies[0]:.12f} -> {energies[-1]:.12f}, peak dissipation {dissipations.max():.12f}")
np.testing.assert_allclose(energies[0] - energies[-1], mp.trapezoid(dissipations, dx=dt).item(), rtol=1e-4)

if options.picture:
    cut = mp.linalg.norm(in_space(curl(u))[:, :, 0], axis=0).numpy()
    if mp.rank() == 0:
        from matplotlib import pyplot

        figure, (left, right) = pyplot.subplots(1, 2, figsize=(7, 2.9), layout="constrained")
        figure.colorbar(left.imshow(cut.T, "magma", interpolation="bicubic", extent=(0, 2 * np.pi) * 2))
        left.set_title(f"vorticity at y = 0, t = {options.time:g}")
        right.plot(dt * np.arange(len(history)), dissipations)
        right.set(title="dissipation", xlabel="t")
        figure.savefig(options.picture)
