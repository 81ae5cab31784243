"""PyTorch trains a model over Gloo: DDP across `dp`, and Megatron's two all-reduces across `tp`.

Plain tensors with functional collectives avoid DTensor's cost for each call, and `--variant compile` can trace them.
"""

from functools import partial
from types import SimpleNamespace

import models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh

run = models.options()
model = models.build(run.model, run.depth, run.rows)
mesh = init_device_mesh("cpu", (run.dp, run.tp), mesh_dim_names=("dp", "tp"))
tp_group = mesh.get_group("tp")


class Sum(torch.autograd.Function):
    """An all-reduce over `tp` in one direction, and nothing in the other."""

    @staticmethod
    def forward(context, x, forwards):
        context.forwards = forwards
        return collectives.wait_tensor(collectives.all_reduce(x, "sum", tp_group)) if forwards else x.view_as(x)

    @staticmethod
    def backward(context, g):
        return g if context.forwards else collectives.wait_tensor(collectives.all_reduce(g, "sum", tp_group)), None


functions = SimpleNamespace(
    relu=F.relu,
    gelu=partial(F.gelu, approximate="tanh"),
    layer_norm=lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
    cross_entropy=lambda logits, labels: F.cross_entropy(logits.flatten(0, -2), labels.flatten()),
    attention=partial(F.scaled_dot_product_attention, is_causal=True),
    lookup=lambda table, index: F.embedding(index, table),
    enter=lambda x: Sum.apply(x, False) if run.tp > 1 else x,
    leave=lambda x: Sum.apply(x, True) if run.tp > 1 else x,
)


def block(array, axis, dim):
    whole = torch.tensor(array)
    return whole if dim is None else whole.chunk(mesh[axis].size(), dim)[mesh.get_local_rank(axis)].contiguous()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterDict({k: block(a, "tp", model.cut.get(k)) for k, a in model.weights.items()})

    def forward(self, *batch):
        return models.loss(functions, model, self.weights, *batch)


net, batch = Net(), [block(array, "dp", 0) for array in model.batch]
if run.model == "tiny":
    optimizer = torch.optim.SGD(net.parameters(), models.RATE)
else:
    optimizer = torch.optim.AdamW(net.parameters(), models.RATE, weight_decay=models.DECAY, fused=True)
if run.dp > 1:
    net = torch.nn.parallel.DistributedDataParallel(
        net, process_group=mesh.get_group("dp"), gradient_as_bucket_view=True
    )
if run.variant == "compile":
    net = torch.compile(net)


def step() -> float:
    loss = net(*batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach()
    if run.dp > 1:
        dist.all_reduce(total, group=mesh.get_group("dp"))
    return total.item() / run.dp


report = models.timed(step, run.steps)
if not dist.get_rank():
    print(report)
dist.destroy_process_group()
