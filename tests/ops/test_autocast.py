"""`autocast` against the same roundings written out in NumPy."""

import numpy as np
import pytest
from convolutions import correlated, gradients_by_definition
from kernel_checks import only_c
from oracles import close, distinct, eagerly_and_compiled, place, square_mesh

import mpipar as mp
from mpipar._backends.c.backend import CBackend

pytestmark = pytest.mark.mpi

X, W = distinct(7, 10, dtype=np.float32), distinct(10, 5, dtype=np.float32, seed=1)


def rounded(array, dtype=mp.bfloat16):
    return array.astype(np.float32).astype(dtype).astype(np.float64)


@eagerly_and_compiled
@pytest.mark.parametrize("half", [mp.bfloat16, mp.float16])
def test_products_round_their_operands_and_their_result(run, half):
    @mp.autocast(half)
    def products(x, w):
        return x @ w, mp.einsum("ik,kj->ij", x, w), mp.tensordot(x, w, 1), mp.dot(x, w), x.astype(half) @ w

    for result in run(products)(X, W):
        assert result.dtype == half
        close(result.astype(mp.float32), rounded(rounded(X, half) @ rounded(W, half), half))


@eagerly_and_compiled
def test_a_convolution_rounds_its_operands_and_gives_its_filters_a_float32_gradient(run):
    images, filters = distinct(5, 4, 6, 3, dtype=np.float32), distinct(7, 4, 3, 2, dtype=np.float32, seed=1)

    def convolved(x, w):
        with mp.autocast():
            result, pullback = mp.vjp(lambda w: mp.conv2d(x, w, padding=1), w)
        return result, *pullback(mp.ones_like(result))

    result, gradient = run(convolved)(mp.shard_tensor(images, mp.make_mesh(dp=-1), [mp.Shard(0)]), filters)
    assert (result.dtype, gradient.dtype) == (mp.bfloat16, mp.float32)
    factors = rounded(images), rounded(filters)
    close(result.astype(mp.float32), rounded(correlated(*factors, padding=1)))
    close(gradient, gradients_by_definition(*factors, np.ones(result.shape), padding=1)[1])


@eagerly_and_compiled
def test_what_keeps_or_regains_a_wide_dtype(run):
    def dtypes(x, w):
        with mp.autocast():
            h = x @ w
            with mp.autocast(enabled=False):
                off = x @ w
            wide = [off, x + 1, mp.matmul.precision(mp.float32)(x, w), mp.layer_norm(h), mp.rms_norm(h)]
            wide += [mp.batch_norm(h), mp.mse_loss(h, h), mp.cross_entropy(h, np.zeros(7, int)), mp.einsum("ij->i", x)]
            others = [mp.gelu(h), x.astype(mp.float64) @ w, x.astype(mp.int32) @ w.astype(mp.int32)]
        return [*wide, x @ w], others

    wide, others = run(dtypes)(X, W)
    assert {x.dtype for x in wide} == {mp.float32}
    assert [x.dtype for x in others] == [mp.bfloat16, mp.float64, mp.int32]
    close(wide[2], X.astype(np.float64) @ W)


def test_a_function_is_traced_again_when_autocast_changes():
    product = mp.jit(mp.matmul)
    with mp.autocast():
        inside = product(X, W)
    assert (inside.dtype, product(X, W).dtype) == (mp.bfloat16, mp.float32)


@eagerly_and_compiled
@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_weight_gradient_is_not_rounded_before_or_after_its_sum_over_ranks(run, backward_inside):
    mesh, seed = square_mesh(), distinct(7, 5, dtype=np.float32, seed=2)
    w = mp.nn.Parameter(mp.shard_tensor(W, mesh, {}))

    def gradient(x):
        with mp.autocast():
            loss = ((x @ w) * seed).sum()
        with mp.autocast(enabled=backward_inside):
            loss.backward()
        return w.grad

    found = run(gradient)(place(X, mesh, [mp.Shard(0), mp.Shard(0)]))
    assert found.dtype == mp.float32
    close(found, rounded(X).T @ rounded(seed))


@eagerly_and_compiled
def test_a_backward_rule_runs_without_autocast(run):
    @mp.custom_vjp
    def product(x):
        return x @ W

    product.defvjp(lambda x: (product(x), None), lambda _, g: (g.astype(mp.float32) @ W.T,))
    with mp.autocast():
        found = run(mp.grad(lambda x: product(x).astype(mp.float32).sum()))(X)
    close(found, np.ones((7, 5)) @ W.T)


def test_activations_are_multiplied_and_sent_in_bfloat16():
    with mp.dry_run(2):
        mesh = mp.make_mesh(tp=2)
        up = mp.nn.Parameter(mp.zeros((64, 256), mesh=mesh, placements=[mp.Shard(1)]))
        down = mp.nn.Parameter(mp.zeros((256, 64), mesh=mesh, placements=[mp.Shard(0)]))

        def plan(enabled):
            step = mp.jit(mp.autocast(enabled=enabled)(lambda x: mp.tanh(mp.relu(x @ up) @ down)))
            return step.plan(mp.zeros((512, 64), mesh=mesh))

        (half,), (full,) = (plan(enabled).collectives for enabled in (True, False))
    assert 2 * half.bytes_received == full.bytes_received > 0


def test_every_product_of_a_step_reads_bfloat16():
    model = mp.nn.Sequential(mp.nn.Linear(10, 12), mp.nn.GELU(), mp.nn.Linear(12, 3))

    @mp.jit
    def step(x):
        with mp.autocast():
            loss = mp.cross_entropy(model(x), np.arange(7) % 3)
        loss.backward()

    with only_c(CBackend.patterns[0]) as steps:
        step(X)
    products = [step.nodes[0].op for step in steps if step.nodes[0].op.name == "dot"]
    assert len(products) == 5 and {type.dtype for op in products for type in op.operands} == {mp.bfloat16}


def test_another_dtype_is_refused():
    with pytest.raises(mp.DTypeError, match="enabled=False"), mp.autocast(mp.float32):
        pass
