"""Trains two matrix products that are cut in different ways, on two interleaved micro-batches.

mpirun -n 8 python examples/two_matmuls.py
"""

import numpy as np

import mpipar as mp

ranks = mp.world_size()
few = 2 if ranks % 2 == 0 else 1
many = ranks // few


class Net(mp.nn.Module):
    def __init__(self, first, second):
        self.first, self.second = mp.nn.Parameter(first), mp.nn.Parameter(second)
        self.matmul1 = mp.matmul.shard(((many, few), (few, 1)))  # on 8 ranks: rows in 4, the contraction in 2
        self.matmul2 = mp.matmul.shard(((few, many), (many, 1)))  # rows in 2, the contraction in 4

    def forward(self, x, y):
        prediction = self.matmul2(mp.tanh(self.matmul1(x, self.first)), self.second)
        return mp.mse_loss(prediction, y, reduction="sum")


rng = np.random.default_rng(0)
x, first, second = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(128, 32), (32, 64), (64, 16)])
y = np.sin(x[:, :16])

net = mp.nn.MicroBatchInterleaved(Net(first, second), 2)  # one half computes while the other communicates
optimizer = mp.optim.AdamW(net.parameters(), lr=0.02)


@mp.jit
def step(x, y):
    loss = net(x, y) / y.size
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


mp.print(step.plan(x, y))
losses = [step(x, y).item() for _ in range(30)]
mp.print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")

np.testing.assert_allclose(losses[0], np.mean((np.tanh(x @ first) @ second - y) ** 2), rtol=1e-4)
assert losses[-1] < losses[0] / 20
