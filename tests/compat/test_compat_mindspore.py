"""`mpipar.compat.mindspore`, against NumPy."""

import importlib
import sys

import numpy as np
import pytest
from oracles import close, distinct, kinds

import mpipar as mp
from mpipar.compat import NotCoveredError
from mpipar.compat import mindspore as ms
from mpipar.compat.mindspore import Tensor, context, nn, ops

pytestmark = pytest.mark.usefixtures("mindspore_defaults")


def parallel(**more):
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", **more)


class Calls(nn.Cell):
    def __init__(self, function, **parameters):
        super().__init__()
        self.function = function
        vars(self).update((name, ms.Parameter(value, name)) for name, value in parameters.items())

    def construct(self, *inputs):
        return self.function(*inputs, *self.trainable_params())


X, W = distinct(4, 3, 6), distinct(3, 6, seed=1)
IDS = np.array([[2, 0], [1, 1], [5, 3], [0, 4]])
IMAGES, FILTERS = distinct(2, 4, 5, 5), distinct(6, 2, 2, 2, seed=2)


def grouped_correlation():
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(IMAGES, [(0, 0), (0, 0), (0, 1), (0, 1)]), (2, 2), (2, 3))
    pairs = zip(np.split(windows[:, :, ::2, ::2], 2, 1), np.split(FILTERS, 2))
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


OPERATORS = {  # the operator, its inputs, a strategy in which n is the number of ranks, and the result
    "BatchMatMul": (ops.BatchMatMul(False, True), [X, W], "11n,1n", X @ W.T),
    "MatMul": (ops.MatMul(transpose_a=True), [W, W], "n1,n1", W.T @ W),
    "identical": (ops.MatMul(), [W, W.T], "n1,n1", W @ W.T),
    "ReduceMean": (ops.ReduceMean(keep_dims=True), [X, ()], "1n1", X.mean(keepdims=True)),
    "L2Normalize": (ops.L2Normalize(), [X], "n11", X / np.linalg.norm(X, axis=0)),
    "Tile": (ops.Tile(), [W, (2, 1, 3)], "11n", np.tile(W, (2, 1, 3))),
    "BroadcastTo": (ops.BroadcastTo((2, -1, 6)), [W], "1n", np.broadcast_to(W, (2, 3, 6))),
    "Gather": (ops.Gather(1), [X, IDS, -1], "11n,11", np.stack([x[:, i] for x, i in zip(X, IDS)])),
    "StridedSlice": (
        ops.StridedSlice(begin_mask=4, new_axis_mask=2, shrink_axis_mask=1),
        [X, (1, 0, 2, 1), (2, 0, 2, 6), (1, 1, 1, 2)],
        "11n",
        X[1, None, :2, 1:6:2],
    ),
    "Slice": (ops.Slice(), [W, (1, 2), (-1, 3)], "1n", W[1:, 2:5]),
    "Concat": (ops.Concat(1), [(W, W)], "1n,1n", np.hstack([W, W])),
    "Split": (ops.Split(1, 2), [W], "1n", (W[:, :3], W[:, 3:])),
    "BiasAdd": (ops.BiasAdd(), [X, W[:, 0]], "1n1,n", X + W[:, :1]),
    "OneHot": (ops.OneHot(0), [IDS, 6, 2.0, -1.0], "n1", np.where(np.arange(6)[:, None, None] == IDS, 2, -1)),
    "OneHot with scalars": (ops.OneHot(), [IDS[:, 0], 6, np.array(1.0), np.array(0.0)], "1n,,", np.eye(6)[IDS[:, 0]]),
    "TopK": (ops.TopK(), [W, 2], "n1", (-np.sort(-W)[:, :2], np.argsort(-W)[:, :2])),
    "LayerNorm": (
        ops.LayerNorm(2, 1, 0),
        [X, W, W],
        "11n,1n,1n",
        (
            (X - X.mean(2, keepdims=True)) / X.std(2, keepdims=True) * W + W,
            X.mean(2, keepdims=True),
            X.var(2, keepdims=True),
        ),
    ),
    "Conv2D": (
        ops.Conv2D(6, 2, pad_mode="same", stride=(1, 1, 2, 2), group=2),
        [IMAGES, FILTERS],
        "1n11,1n11",
        grouped_correlation(),
    ),
    "AvgPool": (ops.AvgPool(5), [IMAGES], "n111", IMAGES.mean((2, 3), keepdims=True)),
}


def tensors(x):
    return Tensor(x) if isinstance(x, np.ndarray) else tuple(map(tensors, x)) if isinstance(x, tuple) else x


@pytest.mark.mpi
@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    operator, inputs, spelled, expected = OPERATORS[name]
    parallel()
    operator.shard([[mp.world_size() if cut == "n" else 1 for cut in cuts] for cuts in spelled.split(",")])
    results = operator(*map(tensors, inputs))
    for result, wanted in zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]:
        close(result.asnumpy(), wanted)


def test_tensors_keep_their_class():
    x = Tensor(W, ms.float32)
    results = [1 / x, -x, x[0], x.T, x.mean((), True), x.astype(ms.float16), x > 0, ops.matmul(x, x.T), ops.Neg()(x)]
    assert {type(result) for result in results} == {Tensor}
    close((ms.Parameter(ms.initializer(2, [6]), "w") * x).asnumpy(), 2 * W)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: ms.train.SummaryCollector, "mindspore.SummaryCollector"),
        (lambda: ops.Svd, "mindspore.ops.Svd"),
        (lambda: ops.AllReduce(), "AllReduce, only strategies"),
        (lambda: ms.parallel._utils._get_groups(), r"mindspore.parallel._utils._get_groups"),
        (lambda: nn.LSTM, "mindspore.nn.LSTM"),
        (lambda: Tensor(W).svd, "mindspore.Tensor.svd"),
        (lambda: type("Net", (nn.Cell,), {"forward": print}), "named forward"),
        (lambda: type("Own", (nn.Optimizer,), {"construct": print}), "from scratch"),
        (lambda: Tensor(shape=[None, 2], dtype=ms.float32), "dynamic shapes"),
        (lambda: ops.MatMul(transpose_c=True), "transpose_c"),
        (lambda: ms.initializer("orthogonal", [2]), "orthogonal"),
        (lambda: context.set_auto_parallel_context(loss_repeated_mean=False), "loss_repeated_mean"),
        (lambda: context.set_auto_parallel_context(parallel_mode="data_parallel"), "data_parallel"),
    ],
)
def test_what_is_not_covered_is_named(use, name):
    with pytest.raises(NotCoveredError, match=name):
        use()


def test_compile_plans_for_another_world_in_which_a_call_cannot_run():
    net, x = Calls(ops.MatMul().shard(((4, 16), (16, 1))), w=W.T), Tensor(W)
    close(net(x), W @ W.T)  # strategies do not count in stand-alone mode
    parallel(device_num=64, global_rank=5)
    plan = ms._cell_graph_executor.compile(net, x)
    assert (plan.rank, plan.world_size, kinds(plan.collectives)) == (5, 64, ["all_reduce"])
    with pytest.raises(mp.ShardingError, match="mpirun -n 64"):
        net(x)
    parallel(device_num=24)
    with pytest.raises(mp.ShardingError, match=r"MatMul on shapes \(3, 6\), \(6, 3\)"):
        ms._cell_graph_executor.compile(net, x)


def test_identical_matmul_strategies_cut_the_result_and_need_untransposed_operands():
    parallel(device_num=8)
    with mp.dry_run(8):
        x = Tensor(np.ones((8, 8)))
        assert ops.MatMul().shard(((2, 4), (2, 4)))(x, x).local_shape == (4, 2)
        assert ops.Tile().shard(((4, 1, 2),))(x, (4, 1, 1)).local_shape == (1, 8, 4)
        for operator in ops.MatMul(transpose_b=True).shard(((2, 4), (2, 4))), ops.MatMul().shard(((4, 1), (4, 1))):
            with pytest.raises(mp.ShardingError):
                operator(x, x)


def test_the_forms_of_a_gradient():
    net, x, y = Calls(lambda x, y, w: x * y * w, w=W), Tensor(2 * W), Tensor(W + 1)
    weights, of_x, of_y, of_w = ms.ParameterTuple(net.trainable_params()), (W + 1) * W, 2 * W * W, 2 * W * (W + 1)
    close(ops.GradOperation()(net)(x, y), of_x)
    close(ops.GradOperation(get_all=True, sens_param=True)(net)(x, y, y)[1], of_y * (W + 1))
    close(ops.GradOperation(get_by_list=True)(net, weights)(x, y)[0], of_w)
    assert ops.GradOperation(get_by_list=True)(net, [ms.Parameter(W)])(x, y)[0].asnumpy().sum() == 0
    assert net.w.grad is None
    close(ops.GradOperation()(ops.GradOperation()(Calls(lambda x: x**3)))(y), 6 * (W + 1))
    inputs, listed = ops.GradOperation(get_all=True, get_by_list=True)(net, weights)(x, y)
    value, (second, again) = ms.value_and_grad(net, 1, weights)(x, y)
    for found, expected in zip([*inputs, *listed, second, *again, value], [of_x, of_y, of_w, of_y, of_w, of_w * W]):
        close(found.asnumpy(), expected)
    gradient, (aux,) = ms.grad(lambda x: (x * x, x + 1), has_aux=True)(y)
    close(gradient, 2 * (W + 1))
    close(aux, W + 2)


@pytest.mark.mpi
def test_gradients_mean_divides_by_the_ranks_that_hold_a_shard():
    ranks = mp.world_size()
    by_rows, by_columns = ops.Mul().shard(((ranks, 1), (1,))), ops.Mul().shard(((1, ranks), (ranks,)))
    net = Calls(lambda x, u, v: by_rows(x, u) + by_columns(x, ops.cast(v, ms.float64)), u=W[0], v=W[1])
    parallel(gradients_mean=True)
    everywhere, cut = ops.GradOperation(get_by_list=True)(net, net.trainable_params())(Tensor(W))
    close(everywhere, W.sum(0) / ranks)
    close(cut, W.sum(0))


@pytest.mark.mpi
def test_training_in_graph_mode():
    context.set_context(mode=ms.GRAPH_MODE)
    parallel()
    x, y, weight, bias, velocity = X[0], W[:, :2], W[:2].copy(), np.zeros(2), [0, 0]
    dense = nn.Dense(6, 2, Tensor(weight), "zeros", dtype=ms.float64)
    dense.matmul.shard(((1, mp.world_size()), (1, mp.world_size())))
    step = nn.TrainOneStepCell(nn.WithLossCell(dense, nn.MSELoss()), nn.Momentum(dense.trainable_params(), 0.05, 0.9))
    for _ in range(3):
        error = x @ weight.T + bias - y
        close(step(Tensor(x), Tensor(y)).asnumpy(), (error**2).mean())
        velocity = [0.9 * v + g / 3 for v, g in zip(velocity, (error.T @ x, error.sum(0)))]
        weight, bias = weight - 0.05 * velocity[0], bias - 0.05 * velocity[1]
    close(dense.weight.asnumpy(), weight)


@pytest.mark.mpi
@pytest.mark.parametrize("mode", [ms.PYNATIVE_MODE, ms.GRAPH_MODE])
def test_adam_adds_eps_before_the_bias_correction(mode):
    context.set_context(mode=mode)
    net = mp.parallelize(Calls(lambda x, w: x * w * w, w=W), mp.make_mesh(x=-1), {"w": [mp.Shard(1)]})
    step = nn.TrainOneStepCell(net, nn.Adam(net.trainable_params(), 0.1, 0.8, 0.9, eps=0.5, weight_decay=0.3))
    w, first, second = W, 0, 0
    for count in 1, 2, 3:
        step(Tensor(X[0]))
        gradient = 2 * X[0] * w + 0.3 * w
        first, second = 0.8 * first + 0.2 * gradient, 0.9 * second + 0.1 * gradient**2
        w = w - 0.1 * np.sqrt(1 - 0.9**count) / (1 - 0.8**count) * first / (np.sqrt(second) + 0.5)
    close(net.w, w)


@pytest.mark.parametrize("make", [nn.SGD, lambda params, rate, **more: nn.Momentum(params, rate, 0.9, **more)])
def test_names_decide_what_decays_unless_there_are_groups(make):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.gamma, self.w = ms.Parameter(Tensor([1.0])), ms.Parameter(Tensor([1.0]))
            self.beta_net = nn.Dense(1, 1, "ones", has_bias=False)

    def after_a_step(group):
        params = Net().trainable_params()
        assert [p.name for p in params] == ["gamma", "w", "beta_net.weight"]
        make(group(params), 0.5, weight_decay=0.5)([ops.zeros_like(p) for p in params])
        return [p.item() for p in params]

    assert after_a_step(list) == [1, 0.75, 1]
    assert after_a_step(lambda p: [{"params": p[:2]}, {"params": p[2:], "lr": 0.25, "weight_decay": 2}]) == [
        0.75,
        0.75,
        0.5,
    ]
    with pytest.raises(NotCoveredError, match="'grad_centralization' in a group"):
        after_a_step(lambda p: [{"params": p, "grad_centralization": True}])


def test_meanings_that_are_not_numpys():
    x, whole = Tensor(W), Tensor([[-7, 2], [7, 2]])
    for name in "sum", "prod", "max", "min", "var", "std", "all", "any":
        close(getattr(x, name)(()), getattr(W, name)())
    close(ops.squeeze(x[None], ()), W)
    close(ops.GatherD()(x, 1, Tensor([[5, 0]])), W[:1, [5, 0]])
    assert whole.mean(1).tolist() == ops.ReduceMean()(whole, 1).tolist() == [-2, 4]
    assert ops.RealDiv()(whole, -2).tolist() == [[3, -1], [-3, -1]]
    assert ops.RealDiv()(whole, 2.0).tolist() == [[-3.5, 1], [3.5, 1]]
    assert ms.grad(ops.ReLU6())(Tensor([0.0, 3, 6, 7])).tolist() == [0, 1, 1, 0]


def test_compiling_a_training_step_for_another_world_changes_nothing():
    context.set_context(mode=ms.GRAPH_MODE)
    net = Calls(lambda x, w: x * w, w=W)
    step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.5, 0.9))
    parallel(device_num=8)
    assert ms._cell_graph_executor.compile(step, Tensor(W)).world_size == 8
    context.reset_auto_parallel_context()
    step(Tensor(W))
    close(net.w, W / 2)


@pytest.mark.parametrize("optimizer", [nn.SGD, nn.Adam])
def test_a_net_of_the_standard_layers_learns(optimizer):
    ms.set_seed(0)
    features = [nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten(), nn.LayerNorm([12])]
    net = nn.SequentialCell([*features, nn.Dropout(p=0.1), nn.Dense(12, 2)])
    loss = nn.WithLossCell(net, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"))
    step = nn.TrainOneStepCell(loss, optimizer(net.trainable_params(), 0.1)).set_train()
    losses = [step(Tensor(IMAGES, ms.float32), Tensor([1, 0])).item() for _ in range(10)]
    assert losses[-1] < losses[0] / 4
    assert net[1].moving_mean.asnumpy().all()


def test_the_gelu_gradient_is_one_kernel_and_save_graphs_writes_it(tmp_path):
    context.set_context(mode=ms.GRAPH_MODE, save_graphs=True, save_graphs_path=tmp_path)
    net, x = Calls(ops.GradOperation(get_all=True, sens_param=True)(nn.GELU())), Tensor(W, ms.float32)
    ends = [mp.gelu(W + step).numpy() for step in (1e-6, -1e-6)]
    close(net(x, x)[0].asnumpy(), W * (ends[0] - ends[1]) / 2e-6)
    assert "1 kernels" in (tmp_path / "rank_0/Calls.txt").read_text()
    assert "EXP(" in (tmp_path / "rank_0/Calls.c").read_text()


def test_a_composite_with_fix_precision_and_inplace_assign():
    class Accumulate(nn.Composite):
        def construct(self, x, total):
            doubled = ops.Add().add_prim_attr("fix_precision", "float16")(x, x)
            return ops.InplaceAssign()(total, total + x, doubled)

    net, x, total = Accumulate(), Tensor([1.0, 40000.0]), ms.Parameter(ms.initializer("ones", 2))
    for _ in range(2):
        result = net(x, total)
    assert (result.dtype, result.asnumpy().tolist(), total.tolist()) == (ms.float32, [2, np.inf], [3, 80001])


@pytest.mark.mpi
def test_assign_with_a_strategy():
    parallel()
    variable, strategy = ms.Parameter(W), ((1, mp.world_size()),) * 2
    ops.Assign().shard(strategy)(variable, Tensor(X[0]))
    close(ops.AssignSub().shard(strategy)(variable, Tensor(W)), X[0] - W)
    assert variable.requires_grad


def test_micro_batches_are_summed():
    net = nn.MicroBatchInterleaved(Calls(lambda x: x.mean(0, keep_dims=True)), 2)
    close(net(Tensor(X)).asnumpy(), X[:2].mean(0, keepdims=True) + X[2:].mean(0, keepdims=True))


def test_a_missing_device_warns_once():
    with pytest.warns(RuntimeWarning, match="no GPU back end") as caught:
        context.set_context(device_target="GPU")
        context.set_context(device_target="GPU")
    assert [warning.filename for warning in caught] == [__file__]


def test_item_takes_a_flat_index_or_one_for_each_dim():
    x = Tensor(W)
    assert (x.item(1, 0), x.item((2, 3)), x.item(7)) == (W[1, 0], W[2, 3], W[1, 1])
    with pytest.raises(mp.IndexingError, match="one for each dim"):
        x.item(1, 0, 0)


def test_an_alias_in_sys_modules_gives_mindspores_import_paths(monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspore", ms)
    try:
        module = importlib.import_module("mindspore.common.initializer")
        assert module.initializer("ones", [2]).tolist() == module("ones", [2]).tolist() == [1, 1]
        assert importlib.import_module("mindspore.ops.operations.comm_ops").MatMul is ops.MatMul
        assert importlib.import_module("mindspore.nn.wrap.cell_wrapper").PipelineCell is nn.PipelineCell
        assert importlib.import_module("mindspore.common.dtype").float32 is ms.float32
        assert callable(importlib.import_module("mindspore.parallel._utils")._never_used)
        with pytest.raises(ModuleNotFoundError, match=r"mindspore\.nn\.probability"):
            importlib.import_module("mindspore.nn.probability")
    finally:
        for name in [name for name in sys.modules if name.startswith("mindspore.")]:
            del sys.modules[name]


def test_compile_unpacks_as_a_pair():
    plan, is_new = ms._cell_graph_executor.compile(nn.ReLU(), Tensor(W))
    assert isinstance(plan, mp.Plan) and is_new


def test_knobs_are_stored_and_bad_settings_are_refused():
    context.set_auto_parallel_context(enable_alltoall=True)
    assert context.get_auto_parallel_context("enable_alltoall") is True
    for bad in {"enable_alltoall": "yes"}, {"search_mode": "guess"}, {"pipeline_stages": 0}:
        with pytest.raises(mp.Error, match=next(iter(bad))):
            context.set_auto_parallel_context(**bad)
    with pytest.raises(mp.ArgumentError, match=r"only \(1, 1\) may precede"):
        ops.MaxPool(2, (2, 2, 1, 1))(Tensor(IMAGES))


@pytest.mark.parametrize("of_weights", [False, True])
def test_a_gradient_for_weights_inside_another_gradient_is_refused(of_weights):
    net, x = Calls(lambda x, w: (x * w) ** 2, w=W), Tensor(W + 1)
    weights = net.trainable_params()
    wanted = (None, weights) if of_weights else (0,)
    with pytest.raises(NotCoveredError, match="inside another gradient"):
        ms.grad(lambda x: ms.grad(net, None, weights)(x)[0], *wanted)(x)
    close(ms.grad(ms.grad(net), None, weights)(x)[0], 4 * W * (W + 1))


def test_members_of_a_parameter_tuple_keep_the_names_that_exempt_them_from_decay():
    inner, middle, outer = nn.Cell(), nn.Cell(), nn.Cell()
    inner.scales = ms.ParameterTuple(ms.Parameter(W, name) for name in ("gamma", "w", None))
    middle.inner = inner
    outer.middle = middle
    weights = outer.trainable_params()
    assert [p.name for p in weights] == ["middle.inner.gamma", "middle.inner.w", "middle.inner.scales.2"]
    nn.Momentum(weights, 1.0, 0.9, weight_decay=0.5)([Tensor(0 * W)] * 3)
    close(weights[0], W)
    close(weights[1], W / 2)


@pytest.mark.parametrize("has_weights", [False, True])
def test_with_has_aux_all_members_of_the_first_result_count(has_weights):
    weights = [ms.Parameter(W)] if has_weights else None
    gradient, _ = ms.grad(lambda x: ((x * x, 3 * x), x), 0, weights, has_aux=True)(Tensor(W))
    close(gradient[0] if weights else gradient, 2 * W + 3)
