"""A physics-informed network solves Poisson's equation on the unit square, at points that are cut over the ranks.

mpirun -n 4 python examples/pinn.py [--size 2000] [--iterations 600] [--picture pinn.png]
"""

import argparse

import numpy as np

import mpipar as mp

parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=2000)
parser.add_argument("--iterations", type=int, default=600)
parser.add_argument("--picture")
options = parser.parse_args()

mp.set_default_dtype(mp.float64)
net = mp.nn.Sequential(mp.nn.Linear(2, 24), mp.tanh, mp.nn.Linear(24, 24), mp.tanh, mp.nn.Linear(24, 1))
points = mp.random.uniform((options.size, 2), mesh=mp.make_mesh(points=-1), placements=[mp.Shard(0)])


def exact(point):
    return mp.sin(np.pi * point[0]) * mp.sin(2 * np.pi * point[1])


def solution(point):
    """The factor makes it 0 on the boundary."""
    return 16 * (point * (1 - point)).prod() * net(4 * point - 2)[0]


def residual(point):
    return mp.trace(mp.hessian(solution)(point)) + 5 * np.pi**2 * exact(point)


optimizer = mp.optim.LBFGS(net.parameters(), max_iter=options.iterations, line_search_fn="strong_wolfe")


@mp.jit
def closure():
    optimizer.zero_grad()
    loss = (mp.vmap(residual)(points) ** 2).mean()
    loss.backward()
    return loss


first, last = optimizer.step(closure).item(), closure().item()
grid = mp.stack(mp.meshgrid(*[mp.linspace(0, 1, 65)] * 2), -1)
found, wanted = (mp.vmap(mp.vmap(function))(grid).numpy() for function in (solution, exact))
mp.print(f"loss {first:.8f} -> {last:.8f}, largest error {abs(found - wanted).max():.8f}")
assert last < first / 3

if options.picture and mp.rank() == 0:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(7, 2.9), layout="constrained")
    for panel, title, field in zip(panels, ("the network's solution", "its error"), (found, found - wanted)):
        limit = abs(field).max()
        figure.colorbar(panel.imshow(field, "RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(0, 1, 0, 1)))
        panel.set_title(title)
    figure.savefig(options.picture)
