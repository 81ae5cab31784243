"""Small models for `autoshard`, and a training step for its choices."""

import mpipar as mp


class Block(mp.nn.Module):
    def __init__(self, width, hidden):
        self.first, self.second = mp.nn.Linear(width, hidden), mp.nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.second(mp.gelu(self.first(x)))


class Residual(mp.nn.Module):
    def __init__(self, width, hidden, depth=2):
        self.blocks = [Block(width, hidden) for _ in range(depth)]

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return mp.square(x).mean()


def training_step(model, loss_fn, shard_over, optimizer=mp.optim.AdamW):
    updater = optimizer([x for x in model.parameters() if x.requires_grad], lr=1e-2, shard_over=shard_over)

    @mp.jit
    def step(*batch):
        (loss := loss_fn(*batch)).backward()
        updater.step()
        updater.zero_grad()
        return loss

    return step


def plan_of(choice, model, *batch):
    return training_step(model, choice.loss_fn, choice.shard_over).plan(*choice.shard(*batch))


def sizes(mesh):
    return dict(zip(mesh.dim_names, mesh.shape))


def cuts(model):
    """By path, the dim that each axis cuts."""
    found = {
        path: {axis: p.dim for axis, p in zip(x.mesh.dim_names, x.placements) if isinstance(p, mp.Shard)}
        for path, x in model.state_dict().items()
    }
    return {path: dims for path, dims in found.items() if dims}
