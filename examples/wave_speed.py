"""Recovers a wave speed from what a ring of receivers has recorded, through 1,000 time steps on a cut grid.

mpirun -n 4 python examples/wave_speed.py [--size 64] [--iterations 40] [--picture wave_speed.png]
"""

import argparse

import numpy as np

import mpipar as mp

parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--iterations", type=int, default=40)
parser.add_argument("--picture")
options = parser.parse_args()

mp.set_default_dtype(mp.float64)
n, steps, dt = options.size, 1000, 0.002
y = mp.linspace(0, 1, n, mesh=mp.make_mesh(rows=-1), placements=[mp.Shard(0)])[:, None]
x = mp.linspace(0, 1, n)


def bump(across, down, width):
    return mp.exp(-((x - across) ** 2 + (y - down) ** 2) / width**2)


radius = mp.hypot(x - 0.5, y - 0.5)
sponge, receivers = 1 - dt * 300 * mp.relu(radius - 0.42), mp.exp(-(((radius - 0.4) / 0.03) ** 2))
shots = mp.stack([bump(0.5 + 0.38 * np.cos(a), 0.5 + 0.38 * np.sin(a), 0.03) for a in np.arange(6) * np.pi / 3])
phase = (2 * np.pi * (mp.arange(steps) * dt - 0.3) * 2) ** 2
pulse = (1 - 2 * phase) * mp.exp(-phase)


def record(speed):
    """The field at the receivers after every 20th step, for each shot."""

    def advance(fields, push):
        u, old = fields
        curvature = sum(mp.roll(u, shift, axis) for shift in (1, -1) for axis in (1, 2)) - 4 * u
        return (sponge * (2 * u - sponge * old + (speed * dt * (n - 1)) ** 2 * curvature) + push * shots, u), None

    def until_next_sample(fields, pushes):
        fields, _ = mp.scan(advance, fields, pushes)
        return fields, fields[0] * receivers

    return mp.scan(until_next_sample, (0 * shots, 0 * shots), pulse.reshape(-1, 20), checkpoint_every=5)[1]


true = 1 + 0.15 * bump(0.4, 0.42, 0.1) - 0.12 * bump(0.62, 0.6, 0.08)
observed = mp.jit(record)(true)
speed = mp.nn.Parameter(mp.ones_like(true))
optimizer = mp.optim.LBFGS([speed], max_iter=options.iterations, history_size=20, line_search_fn="strong_wolfe")


@mp.jit
def misfit():
    optimizer.zero_grad()
    loss = ((record(speed) - observed) ** 2).sum() / (observed**2).sum()
    loss.backward()
    return loss


first, last = optimizer.step(misfit).item(), misfit().item()
error = (mp.linalg.norm((speed - true) * (radius < 0.35)) / mp.linalg.norm(true - 1)).item()
mp.print(f"loss {first:.10f} -> {last:.10f}, error of the anomaly {error:.8f}")
assert last < first / 3

if options.picture:
    pictures = {"true speed": true.numpy(), "recovered": speed.numpy()}
    if mp.rank() == 0:
        from matplotlib import pyplot

        figure, panels = pyplot.subplots(1, 2, figsize=(7, 2.9), layout="constrained")
        for panel, (title, field) in zip(panels, pictures.items()):
            shown = panel.imshow(field, "RdBu_r", vmin=0.85, vmax=1.15, extent=(0, 1, 1, 0))
            panel.set_title(title)
        figure.colorbar(shown)
        figure.savefig(options.picture)
