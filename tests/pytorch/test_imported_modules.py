"""An imported module's state, modes and errors."""

import copy
import gc
import random
import subprocess
import sys
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from imported import Calling, both_ways, chain, check_module, torch, values
from oracles import close, eagerly_and_compiled

import mpipar as mp

nn, F = torch.nn, torch.nn.functional
SCALE = 2.0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def count_exports(monkeypatch):
    calls, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: calls.append(1) or export(*args, **kwargs))
    return calls


def test_importing_mpipar_leaves_pytorch_alone():
    subprocess.run([sys.executable, "-c", "import mpipar, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["float64", "float16", "bfloat16", "int8", "uint16", "int64", "bool"])
def test_tensors_go_both_ways(name):
    original = (torch.arange(12).reshape(3, 4).T * 1.37).to(getattr(torch, name))
    x = mp.tensor(original.requires_grad_(original.is_floating_point()))
    assert x.dtype.name == name
    for back in mp.to_torch({"x": [x]})["x"][0], torch.from_dlpack(x):
        assert back.dtype == original.dtype and back.tolist() == original.tolist()


def test_names_ties_and_frozen_weights_are_kept_and_the_original_is_not():
    module = Calling(lambda self, x: self.b(self.a(x)) + self.shift + self.plain, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    module.b.weight, module.plain = module.a.weight, torch.ones(4)
    module.a.bias.requires_grad = False
    module.register_buffer("shift", torch.arange(4.0), persistent=False)
    check_module(module, torch.randn(5, 4))
    model = mp.from_torch(module)
    assert model.a.weight is model.b.weight
    assert [(k, p.requires_grad) for k, p in model.named_parameters()] == [
        (k, p.requires_grad) for k, p in module.named_parameters()
    ]
    module.load_state_dict(mp.to_torch(model))
    before, original = model.a.weight.numpy(), weakref.ref(module.a.weight)
    module.a.weight.data.zero_()
    del module
    gc.collect()
    assert original() is None and (model.a.weight.numpy() == before).all()


@pytest.mark.mpi
def test_ranks_that_drew_other_weights_get_those_of_rank_0():
    expected = nn.Linear(3, 5)
    torch.manual_seed(mp.rank())
    assert (mp.from_torch(nn.Linear(3, 5)).weight.local == values(expected.weight)).all()


@pytest.mark.mpi
@both_ways
@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_move_only_in_train_mode(run, training):
    norms = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True))
    check_module(norms.train(training).double(), torch.randn(5, 2, 6).double(), run=run, steps=2)


@both_ways
def test_buffers_and_attributes_that_forward_changes(run):
    def forward(self, x):
        self.total += x.detach().sum(0)
        self.total[0] = 0
        self.average = 0.5 * self.average + x.detach().mean()
        self.weight.data = self.weight.data.clamp(-0.5, 0.5)
        self.penalty = self.weight.square().sum()
        return x * self.weight + self.total + self.average + self.penalty

    module = Calling(forward, total=torch.ones(4), average=torch.tensor(1.0), weight=nn.Parameter(torch.randn(4)))
    model = check_module(module, torch.randn(5, 4, requires_grad=True), run=run, steps=3)
    close(model.penalty, values(module.weight.clamp(-0.5, 0.5).square().sum()))


@both_ways
def test_writes_to_arguments_reach_the_caller(run):
    def forward(self, labels, features):
        labels[labels == 2] = -100
        features["doubled"] = features["x"] * 2
        return labels + 1

    model, labels, features = mp.from_torch(Calling(forward)), mp.arange(4), {"x": mp.ones(2)}
    close(run(model)(labels, features), [1, 2, -99, 4])
    close(labels, [0, 1, -100, 3])
    close(features["doubled"], [2, 2])


@both_ways
def test_a_trace_serves_until_something_that_it_read_changes(run, monkeypatch):
    @dataclass
    class Settings:
        shift: float

    module = Calling(lambda self, x: x * self.gain * SCALE + self.settings.shift + self.training, gain=1)
    module.settings = Settings(0)
    model, exports = mp.from_torch(module), count_exports(monkeypatch)
    call = run(model)
    changes = [
        (lambda: None, 3),
        (lambda: setattr(model, "gain", 5), 11),
        (lambda: setattr(model.settings, "shift", 100), 111),
        (lambda: monkeypatch.setitem(globals(), "SCALE", 3.0), 116),
        (model.eval, 115),
    ]
    for count, (change, expected) in enumerate(changes, 1):
        change()
        assert [call(mp.ones(())).item() for _ in range(2)] == [expected] * 2
        assert len(exports) == count
    close(call(mp.ones(3)), [115] * 3)


@both_ways
def test_data_and_buffers_that_are_written_in_place_pass_gradients_on(run):
    def forward(self, x):
        x += self.weight
        return x, self.last.copy_(x[0] * self.weight)

    module, x = Calling(forward, weight=nn.Parameter(torch.randn(4)), last=torch.zeros(4)), torch.randn(5, 4)
    model = mp.from_torch(module)
    run(lambda x: sum(y.sum() for y in model(x)).backward())(mp.tensor(x))
    sum(y.sum() for y in module(x)).backward()
    close(model.weight.grad, values(module.weight.grad))


def test_inference_mode_inside_a_module_stops_gradients():
    def forward(self, x):
        with torch.inference_mode():
            target = self.net(x)
        return self.net(x * 2) - target

    check_module(Calling(forward, net=nn.Linear(4, 3)), torch.randn(5, 4))


def test_settings_in_classes_python_modules_and_bound_methods_are_followed():
    class Scaled(torch.autograd.Function):
        strength = 1

        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return g * Scaled.strength

    settings, outside, constant = types.ModuleType("settings"), nn.LeakyReLU(1), torch.ones(())
    settings.__file__, settings.gain, slope = __file__, 1, outside.forward
    model = mp.from_torch(Calling(lambda _, x: Scaled.apply(slope(x)) * settings.gain * constant))
    changes = [
        (lambda: None, 1),
        (lambda: setattr(Scaled, "strength", 2), 2),
        (lambda: setattr(settings, "gain", 3), 6),
        (lambda: setattr(outside, "negative_slope", 5), 30),
        (lambda: constant.data.fill_(7), 210),
    ]
    for change, expected in changes:
        change()
        assert mp.grad(model)(-mp.ones(())).item() == expected


def test_an_object_that_forward_changes_is_changed_by_every_call():
    def forward(self, x):
        self.turn.x = not self.turn.x
        return x * self.turn.x

    model = mp.from_torch(Calling(forward, turn=Box(False)))
    assert [model(mp.ones(())).item() for _ in range(4)] == [1, 0, 1, 0]


def test_closures_follow_the_copy_and_deep_copies_are_independent():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)
            self.both = lambda x: self.layer(x) + self.training

        def forward(self, x):
            return self.both(x)

    module, x = Net(), torch.randn(2, 3)
    close(mp.from_torch(module).eval()(x), values(module.eval()(x)))
    first = mp.from_torch(chain()).eval()
    second, before = copy.deepcopy(first), first(mp.ones((2, 4))).numpy()
    mp.assign(second[4].bias, second[4].bias + 1)
    close(second(mp.ones((2, 4))), before + 1)
    close(first(mp.ones((2, 4))), before)


def test_children_methods_and_properties_can_be_used():
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.heads = chain().eval(), nn.ModuleDict({"a": nn.Linear(3, 2)})

        def encode(self, x, head):
            return self.heads[head](self.layers(x))

        @property
        def last(self):
            return self.layers[-1]

    module, x = Coder(), torch.randn(5, 4)
    model = mp.from_torch(module)
    close(model.encode(x, head="a"), values(module.encode(x, "a")))
    close(model.layers[:2](mp.tensor(x)), values(module.layers[:2](x)))
    assert model.last is model.layers[4] and len(model.layers) == 5 and list(model.heads) == ["a"]


@pytest.mark.mpi
@both_ways
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
        lambda: nn.GRU(4, 5, batch_first=True, bias=False),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 7, 0, batch_first=True), 1).eval(),
    ],
    ids=["lstm", "gru", "encoder"],
)
@pytest.mark.slow
def test_sequence_layers(make, run):
    check_module(make().double(), torch.randn(5, 3, 4).double().requires_grad_(), run=run)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNN(4, 5, nonlinearity="relu"),
        lambda: Calling(lambda self, x: self.cell(x[0]), cell=nn.LSTMCell(4, 3)),
        lambda: Calling(lambda self, x: self.cell(x[0], x[1]), cell=nn.GRUCell(4, 4)),
        lambda: Calling(lambda self, x: self.net(x, x, x, x[..., 0].T > 1), net=nn.MultiheadAttention(4, 2)),
        lambda: Calling(lambda self, x: self.net(x, x[:2]), net=nn.Transformer(4, 2, 1, 1, 6, 0)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
        lambda: Calling(
            lambda self, x: torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=True), net=nn.Linear(4, 2)
        ),
        lambda: Calling(
            lambda self, x: torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False), net=nn.Linear(4, 2)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_other_layers(make):
    check_module(make().double(), torch.randn(5, 3, 4).double().requires_grad_(), steps=2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, strength):
        ctx.save_for_backward(x)
        ctx.strength = strength
        ctx.mark_non_differentiable(signs := x.sign())
        return x.round() * weight, signs

    @staticmethod
    def backward(ctx, g, _):
        return -ctx.strength * g, g * ctx.saved_tensors[0], None


reverse = Reversed.apply


@pytest.mark.mpi
@both_ways
def test_an_autograd_function_keeps_its_backward_pass(run):
    module = Calling(lambda self, x: reverse(x * 3, self.weight, 0.5), weight=nn.Parameter(torch.randn(4)))
    check_module(module, torch.randn(5, 4, requires_grad=True), run=run)


@pytest.mark.mpi
@eagerly_and_compiled
def test_assertions_are_kept(run):
    model = run(mp.from_torch(Calling(lambda _, x: [torch._assert_async((x > 0).all(), "not positive"), x + 1][1])))
    close(model(np.ones(3)), [2, 2, 2])
    with pytest.raises(mp.ArgumentError, match="not positive"):
        model(np.array([1.0, 1.0, -1.0]))


def test_layer_drop_of_0_needs_no_data():
    check_module(Calling(lambda _, x: x if torch.rand([]) < 0.0 else x * 2), torch.ones(2))


OUTSIDE, COUNTER = nn.Linear(3, 3), torch.zeros(())


class Box:
    def __init__(self, x):
        self.x = x


def stage_with_a_setting(self, x):
    self.inner.gain = 2
    return self.inner(x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "needs the values of a tensor at .*test_imported_modules.py"),
        (lambda _, x: x * random.random(), "draws from NumPy or Python"),
        (lambda _, x: x * np.random.rand(), "draws from NumPy or Python"),
        (lambda _, x: OUTSIDE(x), "none of its parameters"),
        (lambda _, x: x + COUNTER.add_(1), "not its own"),
        (lambda _, x: Box(x + 1), "leaves tensors .* in a Box"),
        (lambda self, x: torch.autograd.grad(self.inner(x).sum(), x), "mp.grad"),
        (lambda self, x: (x * self.weight).register_hook(lambda g: -g), "hook of a tensor"),
        (lambda _, x: x @ x[:2], "PyTorch raised a RuntimeError at .*test_imported_modules.py"),
        (lambda self, x: x * self.weight.requires_grad_(False), "changes requires_grad"),
        (lambda self, x: x if self.weight.grad is None else -x, "reads the .grad"),
        (lambda self, x: setattr(self.weight, "original", x * 1), "keeps a tensor in .original"),
        (lambda _, x: [torch.manual_seed(0), torch.rand(3)][1], "mp.random.seed"),
        (stage_with_a_setting, "sets 'gain'"),
        (lambda self, x: self.inner(x) + self.inner.kept, "let it return the tensor"),
    ],
)
def test_what_cannot_be_traced_is_refused(forward, message):
    inner = Calling(lambda self, x: [setattr(self, "kept", x * 2), x + 1][1])
    model = mp.from_torch(Calling(forward, inner=inner, weight=nn.Parameter(torch.ones(3))))
    model.inner.register_forward_hook(lambda *_: None)
    with pytest.raises(mp.TraceError, match=message):
        model(mp.ones(3))


def test_what_cannot_be_imported_is_refused():
    hooked = nn.Linear(2, 2)
    hooked.register_full_backward_hook(lambda *_: None)
    tied = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3))
    tied[1].weight = nn.Parameter(tied[0].weight.T)
    for module, message in (
        (tied, "0.weight and 1.weight .* same memory"),
        (hooked, "backward hook"),
        (nn.LazyLinear(2), "call the lazy module"),
        (torch.ones(2), "mp.tensor"),
    ):
        with pytest.raises(mp.Error, match=message):
            mp.from_torch(module)
    with pytest.raises(mp.DTypeError, match="from_torch"):
        mp.from_torch(chain())[0] = nn.Linear(4, 6)
