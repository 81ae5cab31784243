"""Tells horizontal stripes from vertical ones, with convolutions in bfloat16 and batch norm over all ranks.

mpirun -n 4 python examples/convnet.py
"""

import numpy as np

import mpipar as mp


class Block(mp.nn.Module):
    """The filters are stored and updated in float32, and the activations are bfloat16."""

    def __init__(self, channels, filters):
        self.filters = mp.nn.Parameter(mp.random.normal((filters, channels, 3, 3), std=0.3))
        self.norm = mp.nn.BatchNorm2d(filters)  # its statistics are those of the global batch, however that is cut

    def forward(self, images):
        features = mp.conv2d.precision(mp.bfloat16)(images, self.filters, padding="same")
        return mp.max_pool2d(mp.relu(self.norm(features)), 2)


def stripes(rng, count):
    labels = rng.integers(0, 2, count)
    waves = np.sin(2 * np.arange(8) + rng.uniform(0, 2 * np.pi, (count, 1)))
    images = np.where(labels[:, None, None], waves[:, :, None], waves[:, None, :]) + rng.normal(1, 0.5, (count, 8, 8))
    return images[:, None].astype(np.float32), labels


mesh = mp.make_mesh(dp=-1)
net = mp.parallelize(mp.nn.Sequential(Block(1, 4), Block(4, 8), mp.nn.Flatten(), mp.nn.Linear(32, 2)), mesh)
optimizer = mp.optim.AdamW(net.parameters(), lr=0.02)
rng = np.random.default_rng(0)


def cut(array):
    return mp.shard_tensor(array, mesh, {"dp": mp.Shard(0)})


@mp.jit
def step(images, labels):
    loss = mp.cross_entropy(net(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


# The first step moves the running mean a tenth of the way to the mean of all 50 images, not of this rank's share.
images, labels = stripes(rng, 50)
batch_mean = mp.conv2d(images, net[0].filters, padding="same").numpy().mean((0, 2, 3))
first_loss = step(cut(images), cut(labels)).item()
np.testing.assert_allclose(net[0].norm.running_mean.numpy(), 0.1 * batch_mean, atol=1e-3)

for _ in range(30):
    loss = step(*map(cut, stripes(rng, 50))).item()

images, labels = stripes(rng, 200)
accuracy = (net.eval()(cut(images)).argmax(-1) == labels).mean().item()
mp.print(f"loss {first_loss:.3f} -> {loss:.3f}, accuracy {accuracy:.0%}")
assert accuracy > 0.95
