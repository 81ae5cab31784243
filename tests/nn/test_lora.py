import copy

import numpy as np
import pytest
from oracles import close, distinct, eager, eagerly_and_compiled, finite_difference, square_mesh

import mpipar as mp
from mpipar import Replicate, Shard, nn
from mpipar._ir.graph import initializer_of

X = distinct(5, 4)
PLAN = {"up.weight": {"y": Shard(1)}, "up.bias": {"y": Shard(0)}, "down.weight": {"y": Shard(1)}}
ADAPTERS = ["up.lora_a", "up.lora_b", "down.lora_a", "down.lora_b"]


class Transposed(nn.Module):
    """A linear layer with PyTorch's [out, in]."""

    _input_dim = 1

    def __init__(self, inputs, outputs, dtype):
        self.weight = nn.Parameter(mp.tensor(distinct(outputs, inputs), dtype))

    def forward(self, input):
        return input @ self.weight.T


class Net(nn.Module):
    def __init__(self, dtype=mp.float64):
        mp.random.seed(0)
        self.up, self.down = nn.Linear(4, 7, dtype=dtype), Transposed(7, 2, dtype)

    def forward(self, x):
        return self.down(input=mp.tanh(self.up(x)))


def trainable(net):
    return [path for path, parameter in net.named_parameters() if parameter.requires_grad]


def with_trained_adapters(net):
    for layer in net.up, net.down:
        mp.assign(layer.lora_b, distinct(*layer.lora_b.shape, seed=3) / 4)
    return net


def reference(net):
    """`net(X)` in NumPy as a function of the four adapters, for rank 3 and alpha 6."""
    up, bias, down = (x.numpy().astype(np.float64) for x in (net.up.weight, net.up.bias, net.down.weight))
    return lambda a, b, c, d: np.tanh(X @ (up + 2 * a @ b) + bias) @ (down + 2 * d @ c).T


def adapters(net):
    return [net.state_dict()[path].numpy() for path in ADAPTERS]


@pytest.mark.mpi
@pytest.mark.parametrize(
    "run, order",
    [(mp.jit, "cut first"), (eager, "cut later"), (eager, "zero first"), (mp.jit, "zero later"), (eager, "stages")],
)
def test_adapters_train_and_merge_as_in_numpy_under_any_layout(run, order):
    mesh, first, net = square_mesh(), adapters(nn.lora(Net(), ["down", "up"], 3, 6)), Net()

    def lay_out():
        if order == "stages":
            stages = mp.make_mesh(pp=mp.world_size(), dp=1)
            mp.parallelize(net.up, stages.select(pp=0))
            mp.parallelize(net.down, stages.select(pp=mp.world_size() - 1))
        else:
            mp.parallelize(net, mesh, PLAN if "cut" in order else {})
            mp.shard_parameters(net, "x" if "cut" in order else "y")

    steps = [lay_out, lambda: nn.lora(net, "*", 3, 6)]
    for step in steps[::-1] if "later" in order else steps:
        step()
    for found, expected in zip(adapters(net), first):
        np.testing.assert_array_equal(found, expected)
    assert first[0].std() > 0.2 and not first[1].any() and trainable(net) == ADAPTERS

    x = mp.shard_tensor(X, mesh, {"y" if "zero" in order else "x": Shard(0)})
    numpys, values, cotangent = reference(net), adapters(with_trained_adapters(net)), distinct(5, 2)
    run(lambda x: net(x).backward(cotangent))(x)
    for index, path in enumerate(ADAPTERS):
        close(net.state_dict()[path].grad, finite_difference(numpys, values, index, cotangent), 1e-6)
    assert net.up.weight.grad is None
    forward, placements = run(net), net.up.weight.placements
    close(forward(x), numpys(*values))
    assert nn.merge_lora(net) is net and net.up.weight.placements == placements and not net.up._hooks
    close(forward(x), numpys(*values))
    assert trainable(net) == list(net.state_dict()) == ["up.weight", "up.bias", "down.weight"]


@pytest.mark.parametrize("later", [False, True])
def test_adapters_are_cut_as_their_weight_is(later):
    with mp.dry_run(8):
        stage, net = mp.make_mesh(pp=2, x=2, y=2).select(pp=1), Net()
        if later:
            mp.parallelize(nn.lora(net, "**", 3, 6), stage, PLAN)
        else:
            nn.lora(mp.parallelize(net, stage, PLAN), "**", 3, 6)
        found = [net.state_dict()[path] for path in ADAPTERS]
        assert [x.placements[1] for x in found] == [Replicate(), Shard(1), Shard(1), Replicate()]
        assert all(x.mesh == stage for x in found)


def test_a_step_has_no_product_and_no_state_of_a_frozen_weights_size():
    def plan(adapt):
        with mp.dry_run(1):
            layer = adapt(nn.Linear(1024, 1024))
            optimizer = mp.optim.AdamW(layer.parameters())
            step = mp.jit(lambda x: (mp.tanh(layer(x)).sum().backward(), optimizer.step(), optimizer.zero_grad()))
            return step.plan(mp.zeros((8, 1024))), sum(x.size for x in optimizer.state_dict().values())

    matrix, (adapted, state) = 4 * 1024 * 1024, plan(lambda layer: nn.lora(layer, "**", 2, 2))
    assert adapted.peak_bytes < 1.2 * matrix < 3 * matrix < plan(lambda layer: layer)[0].peak_bytes
    assert adapted.simulate(lambda work: work.flops).duration < 1.2 * 2 * 8 * 1024 * 1024
    assert state < 9000


@eagerly_and_compiled
def test_a_half_precision_layer_gets_float32_adapters_and_keeps_its_dtype(run):
    net = nn.lora(Net(mp.bfloat16), "*", 3, 6)
    assert initializer_of(net.up.weight._value) and initializer_of(net.up.lora_a._value)
    assert net.up.lora_a.dtype == net.down.lora_b.dtype == mp.float32
    expected = reference(net)(*adapters(with_trained_adapters(net)))
    for model in net, nn.merge_lora(copy.deepcopy(net)):
        result = run(model)(mp.tensor(X, mp.bfloat16))
        assert result.dtype == model.up.weight.dtype == mp.bfloat16
        close(result, expected)


def test_a_second_call_adds_to_the_first_and_merging_restores_what_was_trainable():
    net = Net()
    net.up.bias.requires_grad = False
    net(X).sum().backward()
    nn.lora(nn.lora(net, "up", 3, 6), "down", 3, 6)
    assert trainable(net) == ADAPTERS and net.up.weight.grad is None
    assert trainable(nn.merge_lora(copy.deepcopy(net))) == ["up.weight", "down.weight"]
    assert trainable(net) == ADAPTERS


def test_adapters_are_saved_and_other_hooks_see_them(tmp_path):
    net, other, seen = with_trained_adapters(nn.lora(Net(), "*", 3, 6)), Net(), []
    mp.save(tmp_path / "net.safetensors", net)
    other.down.register_forward_hook(lambda module, args, output: seen.append(output))
    mp.load(tmp_path / "net.safetensors", nn.lora(other, "*", 3, 6))
    other.down.register_forward_hook(lambda module, args, output: seen.append(output), prepend=True)
    other(X)
    close(mp.stack(seen), np.stack([reference(net)(*adapters(net))] * 2))


def test_every_linear_layer_of_gpt_is_adapted():
    model = nn.lora(mp.models.GPT(11, 4, 8, 1, 2), "blocks.**", 2, 2)
    mp.cross_entropy(model(np.array([[1, 5, 2]])), np.array([[5, 2, 7]])).backward()
    moved = [path for path, p in model.named_parameters() if p.grad is not None and p.grad.numpy().any()]
    assert moved == [f"blocks.0.{name}.lora_b" for name in ("query", "key", "value", "output", "up", "down")]


@pytest.mark.parametrize(
    "arguments, words",
    [
        ((["down", "upp"], 2, 2), "'upp' matches no linear layer.*'up'"),
        (("down.weight", 2, 2), "matches no linear layer"),
        (("*", 2, 2), "'up' has adapters already"),
        (([], 2, 2), "at least one pattern"),
        ((None, 2, 2), "a pattern is a dotted path"),
        (("down", 0, 2), "rank is a whole number"),
        (("down", 2, None), "alpha a number"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(arguments, words):
    net = nn.lora(Net(), "up", 2, 2)
    with pytest.raises(mp.Error, match=words):
        nn.lora(net, *arguments)
    assert trainable(net) == ADAPTERS[:2]


def test_a_tied_weight_is_not_merged_but_a_shared_layer_is():
    net = with_trained_adapters(nn.lora(Net(), "*", 3, 6))
    expected, net.again, net.table = net(X).numpy(), net.up, net.down.weight
    with pytest.raises(mp.ArgumentError, match="'down.weight' is tied to 'table'"):
        nn.merge_lora(net)
    assert trainable(net) == ADAPTERS
    net.down.weight = copy.copy(net.down.weight)
    close(nn.merge_lora(net)(X), expected)
    close(net.table, distinct(2, 7))
    with pytest.raises(mp.ArgumentError, match="no adapters"):
        nn.merge_lora(net)
