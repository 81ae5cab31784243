"""`op.shard`: values and gradients on real ranks, and layouts, collectives and errors in dry runs."""

import ast
import inspect
import re

import numpy as np
import pytest
from oracles import close, distinct, finite_difference, kinds

import mpipar as mp

pytestmark = pytest.mark.meshes


def two_cuts():
    """Two numbers whose product is the number of ranks."""
    first = 2 if mp.world_size() % 2 == 0 else 1
    return first, mp.world_size() // first


def cuts_of(x):
    counts = [1] * x.ndim
    for placement, size in zip(x.placements, x.mesh.shape):
        assert placement != mp.Partial()
        if isinstance(placement, mp.Shard):
            counts[placement.dim] *= size
    return tuple(counts)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def correlate(x, w):
    return np.einsum("nchwij,ocij->nohw", np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3)), w)


INDEX = np.array([[4, 0, 2], [2, 2, 1]])
CASES = {  # shapes, ours from two cuts, NumPy's
    "contraction": ([(5, 7), (7, 3)], lambda a, b: mp.matmul.shard(((a, b), (b, 1))), np.matmul),
    "scattered": ([(5, 7), (7, 3)], lambda a, b: mp.matmul.shard(((a, b), (b, 1)), ((a * b, 1),)), np.matmul),
    "recut": ([(5, 7), (7, 3)], lambda a, b: mp.matmul.shard(((a, b), (b, 1)), ((1, b),)), np.matmul),
    "batches": ([(1, 3, 2), (5, 2, 3)], lambda a, b: mp.matmul.shard(((1, 1, a), (b, a, 1))), np.matmul),
    "repeated": ([(5, 3), (3,)], lambda a, b: mp.multiply.shard(((1, b), (b,))), np.multiply),
    "broadcast": ([(5, 1), (1, 3)], lambda a, b: mp.subtract.shard(((a, b), (a, b))), np.subtract),
    "number": ([(5, 3)], lambda a, b: lambda x: mp.power.shard(((a, b), ()))(x, 2.0), np.square),
    "softmax": ([(5, 3)], lambda a, b: lambda x: mp.softmax.shard(((b, a),))(x, 0), lambda x: softmax(x, 0)),
    "max": ([(5, 3)], lambda a, b: lambda x: mp.max.shard(((b, a),))(x, axis=0), lambda x: x.max(0)),
    "take": ([(5, 3)], lambda a, b: lambda x: mp.take.shard(((b, 1), (a, 1)))(x, INDEX, 0), lambda x: x[INDEX]),
    "list": (
        [(5, 3), (2, 3)],
        lambda a, b: lambda *xs: mp.concatenate.shard(((b, a), (b, a)))(xs),
        lambda *xs: np.concatenate(xs),
    ),
    "several results": (
        [(6, 3)],
        lambda a, b: lambda x: mp.multiply(*mp.split.shard(((b, a),), ((1, a), (b, 1)))(x, 2)),
        lambda x: x[:3] * x[3:],
    ),
    "keywords": (
        [(3, 5), (5,)],
        lambda a, b: lambda x, w: mp.rms_norm.shard(((a, b), (b,)))(eps=0, scale=w, x=x),
        lambda x, w: x * w / np.sqrt((x * x).mean(1, keepdims=True)),
    ),
    "conv2d": ([(2, 3, 3, 2), (3, 3, 2, 2)], lambda a, b: mp.conv2d.shard(((1, a, 1, 1), (b, a, 1, 1))), correlate),
    "one operand under two grids": (
        [(5, 5)],
        lambda a, b: lambda x: mp.matmul.shard(((b, a), (a, 1)))(mp.tanh.shard(((a, b),))(x), x),
        lambda x: np.tanh(x) @ x,
    ),
}


@pytest.mark.mpi
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    shapes, make, numpys = CASES[name]
    arrays = [distinct(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    cotangent = distinct(*numpys(*arrays).shape, seed=9)

    def run(*operands):
        result, pullback = mp.vjp(make(*two_cuts()), *operands)
        return result, pullback(cotangent)

    for function in [run, mp.jit(run)] if name == "one operand under two grids" else [run]:
        result, gradients = function(*arrays)
        close(result, numpys(*arrays))
        assert mp.Partial() not in result.placements
        for index, gradient in enumerate(gradients):
            close(gradient, finite_difference(numpys, arrays, index, cotangent), 1e-5)


@pytest.mark.mpi
def test_state_that_an_operator_writes_reaches_the_callers_tensor():
    (a, b), x = two_cuts(), distinct(5, 3)
    mean, variance = mp.zeros(3, mp.float64), mp.ones(3, mp.float64)
    norm = mp.batch_norm.shard(((b, a), (a,), (a,)))
    close(norm(x, eps=0, running_var=variance, running_mean=mean), (x - x.mean(0)) / x.std(0))
    close(mean, 0.1 * x.mean(0))
    close(variance, 0.9 + 0.1 * x.var(0, ddof=1))
    assert mean.local_shape == (3,)


@pytest.mark.mpi
def test_a_strategy_does_not_change_the_random_stream():
    x = distinct(5, 7)
    mp.random.seed(3)
    expected = mp.dropout(x).numpy()
    mp.random.seed(3)
    close(mp.dropout.shard((two_cuts(),))(x), expected)


@pytest.mark.mpi
def test_operators_whose_shapes_depend_on_data():
    numbers, weights, cut = np.array([3, 1, 3, 0, 3]), distinct(5), (mp.world_size(),)
    close(mp.bincount.shard((cut, cut))(numbers, weights), np.bincount(numbers, weights))


@pytest.mark.mpi
def test_a_users_composition_may_close_over_state():
    (a, b), x, w = two_cuts(), distinct(5, 4), distinct(4, seed=1)
    weight = mp.nn.Parameter(w)

    @mp.jit
    def gradient(x):
        doubled = weight * 2
        mp.Operator(lambda x: mp.tanh(x * doubled)).shard(((a, b),))(x).sum().backward()

    gradient(x)
    close(weight.grad, (2 * x / np.cosh(2 * x * w) ** 2).sum(0))


def test_every_operator_of_one_or_two_tensors_takes_a_strategy():
    tried, others = 0, ("matmul", "dot", "tensordot", "outer", "bincount", "interpolate")
    others += "cumulative_prod", "cumulative_sum", "cross", "inner", "kron", "unstack", "histogram"
    others += (
        "argwhere",
        "flatnonzero",
        "nonzero",
        *(name for name in vars(mp) if name.startswith("unique")),
    )  # need data
    with mp.dry_run(6):
        for name, operator in vars(mp).items():
            if isinstance(operator, mp.Operator):
                needed = [p.name for p in inspect.signature(operator).parameters.values() if p.default is p.empty]
                if needed in (["x"], ["x", "y"]) and name not in others:
                    operands = [mp.ones((4, 5), mp.int32)] * len(needed)
                    result, plain = operator.shard(((2, 3),) * len(needed))(*operands), operator(*operands)
                    assert (result.shape, result.dtype) == (plain.shape, plain.dtype), name
                    assert cuts_of(result)[:1] in ((), (2,), (3,)) or name == "cumsum", name
                    tried += 1
    assert tried > 70


@pytest.mark.parametrize("rank", range(8))
def test_ranks_fill_the_grid_row_major_and_neighbours_repeat(rank):
    with mp.dry_run(8, rank):
        assert mp.relu.shard(((4,),))(mp.ones(8)).local_slices == (slice(rank // 2 * 2, rank // 2 * 2 + 2),)
        m, n = slice(rank // 4, rank // 4 + 1), slice(rank % 2, rank % 2 + 1)
        ones, transposed = mp.ones((2, 2)), mp.Operator(lambda x, y: x.T @ y.T)
        assert mp.matmul.shard(((2, 2), (2, 2)))(ones, ones).local_slices == (m, n)
        assert transposed.shard(((2, 2), (2, 2)))(ones, ones).local_slices == (m, n)
        assert mp.add.shard(((4,), (2, 4)))(mp.ones(4), mp.ones((2, 4))).local_slices == (
            m,
            slice(rank % 4, rank % 4 + 1),
        )
        batched = mp.matmul.shard(((2, 1), (2, 1, 2)))(ones, mp.ones((2, 2, 2)))
        assert batched.local_slices == (m, slice(rank // 2 % 2, rank // 2 % 2 + 1), n)


@pytest.mark.parametrize(
    ("strategy", "out_strategy", "cuts", "collectives"),
    [
        (((4, 1), (1, 2)), None, (4, 2), []),
        (((2, 2), (2, 2)), None, (2, 2), ["all_reduce"]),
        (((2, 2), (2, 2)), ((2, 2),), (2, 2), ["all_reduce"]),
        (((2, 2), (2, 2)), ((4, 2),), (4, 2), ["reduce_scatter"]),
        (((2, 2), (2, 2)), ((2, 4),), (2, 4), ["reduce_scatter"]),
        (((2, 2), (2, 1)), ((4, 1),), (4, 1), ["reduce_scatter"]),
        (((1, 8), (8, 1)), ((2, 4),), (2, 4), ["reduce_scatter"]),
        (((4, 1), (1, 1)), ((8, 1),), (8, 1), []),
    ],
)
def test_collectives_of_a_product(strategy, out_strategy, cuts, collectives):
    with mp.dry_run(8), mp.record_collectives() as log:
        result = mp.matmul.shard(strategy, out_strategy)(mp.ones((256, 64)), mp.ones((64, 256)))
    assert (cuts_of(result), kinds(log)) == (cuts, collectives)


def test_only_neighbours_whose_grids_differ_communicate():
    with mp.dry_run(8), mp.record_collectives() as log:
        x = mp.exp.shard(((8, 1),))(mp.relu.shard(((8, 1),))(mp.ones((16, 16))))
        x = mp.matmul.shard(((8, 1), (1, 1)))(x, mp.ones((16, 16)))
        assert not log
        mp.tanh.shard(((1, 8),))(x)
    assert [(entry.kind, entry.why) for entry in log] == [("all_to_all", "the strategy of tanh")]


def test_inside_a_pipeline_stage_a_strategy_uses_the_stages_ranks():
    class Stage(mp.nn.Module):
        def forward(self, x):
            return mp.relu.shard(((2, 2),))(x)

    with mp.dry_run(8, 5):
        stage = mp.parallelize(Stage(), mp.make_mesh(pp=2, dp=4).select(pp=1))
        result = stage(mp.ones((4, 4)))
        assert result.mesh.ranks.tolist() == [[4, 5], [6, 7]]
        assert result.local_slices == (slice(0, 2), slice(2, 4))


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        (((4, 2),), "it lists 1 operands, but the call has 2"),
        (((4, 2), (2, 1), (1,)), "it lists 3 operands"),
        (((4, 2, 1), (2, 1)), r"operand 0 has 2 dims, but \(4, 2, 1\) cuts 3"),
        (((4, 2), ()), "operand 1 has 2 dims"),
        (((0, 2), (2, 1)), "at least 1"),
        (((-2, 2), (2, -2)), "at least 1"),
        (((2.5, 2), (2, 1)), "whole number"),
        ((4, 2), "a tuple of cuts for each operand"),
        ({"dp": 8}, "a tuple of cuts for each operand"),
        (((2, 4), (2, 1)), "dim 1 of operand 0 is cut in 4 and dim 0 of operand 1 is cut in 2"),
        (((4, 2), (2, 2)), "4 x 2 x 2 needs a multiple of 16 ranks, and there are 8"),
        (((3, 1), (1, 1)), "needs a multiple of 3 ranks"),
    ],
)
def test_a_bad_strategy_names_one_that_works(strategy, cause):
    with mp.dry_run(8):
        x, w = mp.ones((12, 6)), mp.ones((6, 5))
        with pytest.raises(mp.ShardingError, match=cause) as caught:
            mp.matmul.shard(strategy)(x, w)
        message = str(caught.value)
        assert message.startswith("matmul on shapes (12, 6), (6, 5) ")
        assert message.endswith(f"(at {__file__}:{caught.tb.tb_lineno})")
        suggested = ast.literal_eval(re.search(r"; (\(\([^;]*\)) would work", message)[1])
        assert mp.matmul.shard(suggested)(x, w).shape == (12, 5)
        assert max(map(max, suggested)) > 1


@pytest.mark.parametrize("out_strategy", [((4,),), ((4, 4),), ((2, 2), (2, 2)), ((0, 1),), (4, 2)])
def test_a_bad_out_strategy_names_one_that_works(out_strategy):
    with mp.dry_run(8), pytest.raises(mp.ShardingError, match=r"out_strategy \(\(2, 2\),\) would work"):
        mp.matmul.shard(((2, 2), (2, 2)), out_strategy)(mp.ones((8, 8)), mp.ones((8, 8)))


def test_an_out_strategy_needs_a_strategy():
    with pytest.raises(mp.ShardingError, match="needs a strategy too"):
        mp.matmul.shard(None, ((2, 2),))


def test_shard_leaves_the_operator_as_it_was_and_replaces_an_earlier_strategy():
    with mp.dry_run(8):
        x, by_rows = mp.ones((8, 8)), mp.relu.shard([[8, 1]])
        results = [operator(x) for operator in (by_rows.shard(((2, 4),)), by_rows.shard(None), by_rows, mp.relu)]
    assert list(map(cuts_of, results)) == [(2, 4), (1, 1), (8, 1), (1, 1)]


def test_declared_factors():
    with mp.dry_run(8):
        x = mp.ones((4, 4))
        assert cuts_of(mp.Operator(mp.cumsum, "ij->ij").shard(((2, 4),))(x, 0)) == (2, 4)
        with pytest.raises(mp.ShapeError, match="each dim of the operands"):
            mp.Operator(mp.exp, "i->i").shard(((2, 4),))(x)
        with pytest.raises(mp.ShapeError, match="each dim of the results"):
            mp.Operator(mp.exp, "ij->i").shard(((2, 4),))(x)
        with pytest.raises(mp.ArgumentError, match="a letter for each dim"):
            mp.Operator(mp.exp, "ij")


def test_a_composition_is_traced_once_for_all_its_strategies():
    calls = []
    double = mp.Operator(lambda x: calls.append(x.shape) or 2 * x)
    with mp.dry_run(4):
        for strategy in ((4, 1),), ((2, 2),), ((4, 1),):
            double.shard(strategy)(mp.ones((4, 4)))
    assert len(calls) == 1 + 3


def test_a_composition_may_hold_an_array():
    weights = distinct(4)
    scale = mp.Operator(lambda x: x * weights)
    close(scale.shard(((1, 1),))(mp.ones((2, 4), mp.float64)), np.tile(weights, (2, 1)))
    with mp.dry_run(4):
        assert cuts_of(scale.shard(((2, 2),))(mp.ones((2, 4)))) == (2, 2)
