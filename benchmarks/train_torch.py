"""PyTorch trains a model in one process, or over Gloo: DDP across `dp`, and Megatron's two all-reduces across `tp`.

Plain tensors with functional collectives avoid DTensor's cost for each call, and `--variant compile` can trace them.
"""

import os
from functools import partial, reduce
from types import SimpleNamespace

import models
import timing
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh

run = timing.options()
model = models.Model(run.model, run.depth, run.rows)
is_alone = run.dp * run.tp == 1
if not is_alone:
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


def attention(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=k.shape[1] < q.shape[1])


functions = SimpleNamespace(
    **{name: getattr(F, name) for name in ("relu", "silu", "sigmoid", "tanh", "conv2d", "max_pool2d")},
    array=torch.from_numpy,
    concatenate=torch.cat,
    dense=lambda x, matrix, bias=None: F.linear(x, matrix.T, bias),
    exact_gelu=F.gelu,
    rms_norm=lambda x, gain: F.rms_norm(x, gain.shape, gain, eps=1e-6),
    batch_norm=lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, True),
    fold=lambda advance, state, xs: reduce(advance, xs.unbind(), state),
    gelu=partial(F.gelu, approximate="tanh"),
    layer_norm=lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
    cross_entropy=lambda logits, labels: F.cross_entropy(logits.flatten(0, -2), labels.flatten()),
    attention=attention,
    lookup=lambda table, index: F.embedding(index, table),
    enter=lambda x: Sum.apply(x, False) if run.tp > 1 else x,
    leave=lambda x: Sum.apply(x, True) if run.tp > 1 else x,
)


def block(array, axis, dim):
    whole = torch.tensor(array)
    own = whole if dim is None or is_alone else whole.chunk(mesh[axis].size(), dim)[mesh.get_local_rank(axis)]
    is_image = own.ndim == 4 and own.is_floating_point()
    return own.contiguous(memory_format=torch.channels_last if is_image else torch.contiguous_format)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterDict({k: block(a, "tp", model.cut.get(k)) for k, a in model.weights.items()})

    def forward(self, *batch):
        with torch.autocast("cpu", enabled=run.autocast):
            return model.loss(functions, self.weights, *batch)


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


report = timing.timed(step, run.steps)
if is_alone or not dist.get_rank():
    print(report, flush=True)
if not is_alone:
    dist.barrier()
    os._exit(0)  # Gloo's threads now and then abort a process that exits in the usual way
