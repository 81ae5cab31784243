"""Each rule, and decompositions, against PyTorch: values, dtypes and gradients."""

import pytest
from imported import Calling, check_module, torch
from oracles import distinct

import mpipar as mp

nn, F = torch.nn, torch.nn.functional


def floats(*shape, seed=0, **options):
    return torch.tensor(distinct(*shape, seed=seed, **options), requires_grad=True)


X, Y, IMAGES = floats(5, 6), floats(5, 6, seed=1), floats(3, 4, 7, 6)
CHANCES = floats(5, 6, low=0.05, high=0.95)
INTEGERS = torch.tensor([[3, -7, 0, 5, -2, 9]]) * torch.arange(1, 6)[:, None] - 4
PLACES = torch.tensor([[4, 0, 4], [1, 2, 3], [5, 5, 5], [0, 3, 1]])
LABELS = torch.tensor([1, 5, -100, 0, 3])
EDGES = torch.tensor([-1.0, 0.0, 1.0, 6.0, 3.0, -3.0, 800.0, -800.0], dtype=torch.float64, requires_grad=True)

# A case gives several results, so that one trace serves them.
CASES = {
    "arithmetic": (
        lambda x, y: [
            x + y, torch.sub(x, y, alpha=2), 3 - x, x * y, x / y, 2 / x, x**2, 2**x, x.abs() ** y, -x, x % y,
        ],
        X, Y,
    ),
    "more arithmetic": (
        lambda x, y: [
            x.fmod(y), x.addcmul(x, y, value=3), x.addcdiv(x, y), x.lerp(y, 0.3), x.maximum(y), x.min(y),
            x.clamp(-1, 1), x.clamp(min=y), x.clamp_max(0.5), x.frac(), x.reciprocal(), x.square(),
            torch.xlogy(x, y.abs()), torch.logaddexp(x, y), x.detach().div(y.detach(), rounding_mode="trunc"),
        ],
        X, Y,
    ),
    "integers": (
        lambda n: [
            n // 4, n / 4, n % -3, n.fmod(3), n.div(-4, rounding_mode="trunc"), n * 0.5, n**2, n & 6, n | 1, n ^ 5, ~n,
            n.abs(), n.sign(), n.float(), n.to(torch.uint8), n.bool(), n.sum(0), n.cumsum(1), n << 2, n >> 1,
        ],
        INTEGERS,
    ),
    "promotion": (
        lambda x, n: [
            x.float() * x.sum(), x.float() + n, (x > 0) * n, (x > 0) + (n > 0), n.int() + n.sum(), x.long(),
            x.float() == x[0, 0],
        ],
        X, INTEGERS,
    ),
    "logic": (
        lambda x, y: [
            x < y, x >= 0, x == y, (x > 0) & ~(y > 0), x.logical_xor(y), (x / 0).isinf(), x.log().isnan(),
            torch.where(x > y, x, 0.5), torch.where(x > 0, 1, 2), x.masked_fill(y > 0, 3), x.isclose(y),
        ],
        X.detach(), Y,
    ),
    "functions": (
        lambda x, p: [
            x.exp(), x.expm1(), x.exp2(), p.log(), p.log1p(), p.log2(), p.log10(), p.sqrt(), p.rsqrt(), x.sin(),
            x.cos(), p.tan(), x.sinh(), x.cosh(), x.tanh(), p.atanh(), x.erf(), x.sigmoid(), p.logit(), x.floor(),
            x.ceil(), x.round(), x.round(decimals=1), x.trunc(), x.sign(), x.nan_to_num(),
        ],
        X, CHANCES,
    ),
    "angles": (
        lambda x, p, edges: [
            (2 * p - 1).asin(), (2 * p - 1).acos(), x.atan(), x.atan2(x[0] - 1), x.asinh(), (1 / p).acosh(),
            edges.atan2(edges[:, None]), edges.asinh(), edges.detach().clamp(-1, 1).acos(), edges.fmod(4),
            x.copysign(p - 0.5), x.fmax((p - 0.5).detach().log()), x.fmin(p),
        ],
        X, CHANCES, EDGES,
    ),
    "order and distances": (
        lambda x, y: [
            *x.median(1), *x.median(0, True), x.median(), (x * 0).median(), *x.kthvalue(2), *x.cummax(1), *x.cummin(0),
            *(x * 0).cummax(-1), torch.cdist(x, x), torch.cdist(x[None], y, 1), torch.cdist(x, y.repeat(6, 1)),
        ],
        X, Y,
    ),
    "activations at their edges": (
        lambda x: [
            F.relu(x), F.relu6(x), F.leaky_relu(x, 0.2), F.elu(x, 0.7), F.selu(x), F.celu(x, 2), F.silu(x), F.gelu(x),
            F.gelu(x, approximate="tanh"), F.mish(x), F.hardtanh(x), F.hardsigmoid(x), F.hardswish(x), F.softplus(x, 2),
            F.logsigmoid(x), F.threshold(x, 1, 7), F.softsign(x), F.tanhshrink(x), F.glu(x), F.softshrink(x),
            F.hardshrink(x), x.clamp(0, 6), x.abs(),
        ],
        EDGES,
    ),
    "reductions": (
        lambda x: [
            x.sum(), x.mean((0, -1), keepdim=True), x.prod(1), x.amax(1), x.min(), *x.max(1), *x.min(0, True),
            x.argmax(), x.argmin(1), x.var(), x.var(1, False), x.std(0, correction=2), *torch.var_mean(x, 1),
            x.logsumexp(0), (x > 1).any(1), (x > -9).all(), x.sum().sum(0), x.sum(1, dtype=torch.float32),
        ],
        X,
    ),
    "ties": (
        lambda x: [
            x.round().detach().add(x - x.detach()).max(1)[0], (x * 0).amax(1), (x * 0).max(),
            (x - x.detach() + torch.ones_like(x).tril()).norm(torch.inf),
        ],
        X,
    ),
    "norms": (
        lambda x: [
            x.norm(), x.norm(1, 1), x.norm(3, (1, 2), True), x.norm(torch.inf, -1), torch.linalg.norm(x, dim=1),
            F.normalize(x), F.cosine_similarity(x, x.flip(0)), F.pairwise_distance(x[0], x[1]),
        ],
        IMAGES,
    ),
    "scans and sorting": (
        lambda x, y: [
            x.softmax(0), x.log_softmax(-1), x.cumsum(1), x.cumprod(1), x.diff(dim=0), *x.sort(1, True),
            *x.sort(dim=0, stable=True), x.argsort(), *x.topk(2), *x.topk(3, 0, False),
            torch.searchsorted(x.sort()[0], y), torch.bucketize(x, y[0].sort()[0], right=True),
            x.detach().histc(4, -1, 1),
        ],
        X, Y,
    ),
    "shapes": (
        lambda x: [
            x.view(3, -1), x.flatten(1, 2), x.unflatten(1, (2, 2)), x[:, None].squeeze(1), x.permute(3, 0, 2, 1),
            x.transpose(0, 2), x[0, 0].T, x.mT, x.movedim(0, 2), x[:, :1].expand(2, -1, 3, -1, -1), x[1:, ::2, -3:],
            x[-1, :, 2], x.narrow(2, 1, 4), *x.split(3, 2), *x.chunk(2, 1), *x.unbind(0), *x.tensor_split(2, 2),
        ],
        IMAGES,
    ),
    "assembly": (
        lambda x, y: [
            torch.cat([x, y, x.new_empty(0)], 1), torch.stack([x, y], -1), torch.vstack([x, y]), x.flip(0, 1),
            x.roll(2), x.roll((1, -2), (0, 1)), x.repeat(2, 1, 2), x.tile(2), x.repeat_interleave(2, 0), x.tril(1),
            x.triu(), x.diagonal(1), x[0].diag(), x.unfold(1, 3, 2), x[:, :5].trace(),
            *torch.meshgrid(x[0], y[:, 0], indexing="ij"),
        ],
        X, Y,
    ),
    "padding": (
        lambda x: [
            F.pad(x, (1, 2)), F.pad(x, (2, -1, -2, 1), value=3),
            *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")), F.pixel_shuffle(x, 2),
            F.unfold(x, 3, padding=1, stride=2), F.pad(x, (-1, 1, 2, -2), "circular"),
        ],
        IMAGES,
    ),
    "lookups": (
        lambda x, at: [
            x[at[:, 0] % 5], x[:, at], x[at % 5, at], x.gather(1, at), x.index_select(1, at[0]), x.take(at),
            F.one_hot(at, 6), F.embedding(at, x.T, padding_idx=4), x.take_along_dim(at[:1], 1),
            F.embedding(at, x.T, scale_grad_by_freq=True), F.embedding_bag(at, x.T, padding_idx=5),
            F.embedding_bag(at.ravel(), x.T, torch.tensor([0, 2, 2, 9]), mode="sum", per_sample_weights=x[:2].ravel()),
        ],
        X, PLACES,
    ),
    "scatters": (
        lambda x, y, at: [
            x.scatter(1, at, y.detach()), x.scatter(1, at, 2.5), x.scatter(1, at[1:2], y[:1, :3]),
            x.scatter_add(1, at, y[:4, :3]), x.scatter_reduce(1, at, y[:4, :3], "mean", include_self=False),
            x.index_add(1, at[0], y[:, :3], alpha=2), x.index_copy(1, at[1], y[:, :3]), x.index_fill(1, at[0], 3),
            x.index_put((at[0], at[1]), y[0, :3], True), x.masked_scatter(y > 0, y),
            x.scatter_reduce(1, at, y[:4, :3], "amax"), x.scatter_reduce(1, at, y[:4, :3], "amin", include_self=False),
        ],
        X, Y, PLACES,
    ),
    "new tensors": (
        lambda x: [
            x.new_zeros(2, 3), x.new_full((2,), 7), torch.ones_like(x, dtype=torch.int32), torch.full_like(x, 2),
            torch.arange(5), torch.arange(2, 9, 3), torch.arange(0, 1, 0.3), torch.linspace(-1, 2, 7), torch.eye(3, 4),
            torch.tensor([[1.5, 2]]), torch.tensor(3), torch.zeros(()), x * x[0, 0].item(), x.type_as(torch.ones(1)),
            torch.linspace(0, 4, 50, dtype=torch.int64),
        ],
        X,
    ),
    "products": (
        lambda x, y: [
            x @ y.T, x @ y[0], x[0].dot(y[0]), x[None].bmm(y.T[None]), F.linear(x, y, y[:, 0]), x[0].outer(y[1]),
            x[:, :5].addmm(x, y.T, beta=2, alpha=3), torch.einsum("ij,kj->ki", x, y), torch.einsum("...j->j", x),
            torch.tensordot(x, y), F.bilinear(x[:, :2], y[:, :3], x.view(5, 2, 3)), torch.kron(x[0], y[0]),
            x[0, :5].addbmm(x.view(2, 5, 3), y.view(2, 3, 5), alpha=2),
        ],
        X, Y,
    ),
    "attention": (
        lambda x: [
            F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True),
            F.scaled_dot_product_attention(x, x[:, :2, :5], x[:, 2:, :5], x[:, :1, :, :5], scale=2, enable_gqa=True),
            F.scaled_dot_product_attention(x, x, x, x[0, 0, :, :1] > 0),
        ],
        IMAGES,
    ),
    "convolutions": (
        lambda x, w: [
            F.conv2d(x, w, w[:, 0, 0, 0], 2, 1, groups=2), F.conv2d(x[0, :2], w, padding="same", dilation=(1, 2)),
            F.conv1d(x[:, :2, 0], w[:, :, 0], padding="valid"), F.conv3d(x[:, None], w[:, None]),
            F.conv_transpose2d(x, w, None, 2, 1, 1, 2), F.conv_transpose1d(x[..., 0], w[..., 0], stride=3),
            torch.convolution(x, w, None, [1, 1], [0, 1], [1, 1], True, [0, 0], 1),
        ],
        IMAGES, floats(4, 2, 3, 2),
    ),
    "pooling": (
        lambda x: [
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 2), F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool3d(x, 2), F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 2)),
            *F.adaptive_max_pool2d(x, (3, 4), True), F.adaptive_max_pool1d(x[0], 1), F.lp_pool2d(x, 2, 2),
        ],
        IMAGES,
    ),
    "resizing": (
        lambda x: [
            F.interpolate(x, scale_factor=1.5), F.interpolate(x, (4, 9), mode="bilinear"),
            F.interpolate(x, (9, 4), mode="bicubic", align_corners=True),
            F.interpolate(x, (5, 5), mode="nearest-exact"), F.interpolate(x[0], scale_factor=2.2, mode="linear"),
            F.interpolate(x, (2, 4), mode="area"), F.interpolate(x[None], (3, 8, 2), mode="trilinear"),
            F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
        ],
        IMAGES,
    ),
    "normalisation": (
        lambda x: [
            F.layer_norm(x, (7, 6)), F.layer_norm(x, (6,), x[0, 0, 0], x[1, 0, 0]), F.rms_norm(x, (7, 6)),
            F.rms_norm(x, (6,), x[0, 0, 0], 0.1), F.group_norm(x, 2, x[0, :, 0, 0]), F.instance_norm(x),
            F.batch_norm(x, None, None, training=True), F.local_response_norm(x, 2), F.prelu(x, x[0, :, 0, 0]),
        ],
        IMAGES,
    ),
    "classification losses": (
        lambda x, p, at: [
            F.cross_entropy(x, at), F.cross_entropy(x, at, p[0].detach(), label_smoothing=0.2),
            F.cross_entropy(x, p, p[0].detach(), label_smoothing=0.1), F.cross_entropy(x[0], at[0]),
            F.cross_entropy(x.T[None], at[None], reduction="none"), F.nll_loss(x, at, reduction="sum"),
            F.binary_cross_entropy(p, x.sigmoid()), F.kl_div(x, p, reduction="batchmean"),
            F.binary_cross_entropy_with_logits(x, p, pos_weight=p[0].detach()),
        ],
        X, CHANCES, LABELS,
    ),
    "other losses": (
        lambda x, y: [
            F.mse_loss(x, y), F.l1_loss(x, y, reduction="none"), F.huber_loss(x, y, delta=0.7),
            F.smooth_l1_loss(x, y, beta=2), F.triplet_margin_loss(x, y, x * y), F.margin_ranking_loss(x, y, y.sign()),
            F.cosine_embedding_loss(x, y, y[:, 0].sign().detach()),
        ],
        X, Y,
    ),
}  # fmt: skip
WITH_FLOAT32 = "promotion", "reductions", "new tensors"


def functional(function):
    return Calling(lambda _, *args: function(*args))


@pytest.mark.parametrize("name", CASES)
def test_operators_give_what_pytorch_gives(name):
    function, *args = CASES[name]
    check_module(functional(function), *args, tolerance=1e-5 if name in WITH_FLOAT32 else None)


def views_of_views(x, y):
    z = x * 1
    row, corner = z[1], z.T[1:4, :3]
    corner *= y[:3, :3].detach()
    z.view(-1)[::7] += 1
    z.diagonal().zero_()
    return z, row * 1, corner


def parts(x, y):
    z = (x + y).detach()
    left, right = z.chunk(2, 1)
    before = right * 2
    right.copy_(left.detach()).mul_(3)
    z.unbind(0)[2].fill_(1)
    return z, before, left


def masks(x, y):
    a, b, c = x * 1, x * 1, x * 1
    a[y > 0] = 0
    b[y[:, 0] > 0] = y[0]
    c[:, y[0] < 0] = y[:, :1]
    b[(y[:, 1] > 0).byte()] = y[1]
    return a, b, c.masked_fill_(y > 1, 2)


def copies_are_not_views(x, y):
    z = x * 1
    copied, reshaped, same = z.clone(), z.T.reshape(-1), z.contiguous()
    z += y
    return copied, reshaped, same


def unrecorded_writes(x, y):
    a, b, c = x * 2, x * 3, x * 4
    a.detach()[0] = 5
    b.data.clamp_(-1, 1)
    with torch.no_grad():
        c += y
        frozen, same = x.clone(), x.to(x.dtype)
    return a * y, b * y, c * y, frozen * y, same * y


def flags_and_out(x, y):
    mask, out = x > 0, torch.empty_like(x)
    mask &= y > 0
    mask |= y > 1.5
    torch.mul(x.detach(), y.detach(), out=out)
    return mask, out, (x * 1).unsqueeze_(0).transpose_(1, 2)


def recorded_writes_to_a_detached_tensor(x, y):
    a = x * 2
    b = a.detach()
    b[1] += y[0]
    a[0] = y[1]
    return a, b


def setting_data_leaves_the_views(x, y):
    a = x + y
    row, old = a[0], a.data
    a.data = old.sign()
    signs = a * 2
    a.data = old
    return signs, a * 3, row * 1


def rarer_writes(x, y):
    z, table = x * 1, y.detach().clone()
    z[x[:, 0].argmax()].mul_(2)
    F.dropout(z, training=False).add_(1)
    rows = F.embedding(torch.tensor([1, 3, 1]), table, max_norm=0.5)
    return z.fill_diagonal_(-9), y[x[0, :5].argmin()], rows, table


def literals_are_new(x, y):
    z = torch.tensor([1.0, 2.0], dtype=x.dtype)
    z[0] += x[0, 0]
    return z * y[0, :2]


@pytest.mark.mpi
@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize(
    "function",
    [
        *(views_of_views, parts, masks, copies_are_not_views, unrecorded_writes, flags_and_out),
        *(recorded_writes_to_a_detached_tensor, setting_data_leaves_the_views, literals_are_new, rarer_writes),
    ],
)
def test_writes_in_place_reach_every_view(function):
    check_module(functional(function), X, Y)


def test_integers_become_the_default_dtype():
    model = mp.from_torch(functional(lambda n: n / 3))
    assert model(INTEGERS).dtype == mp.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert model(INTEGERS).numpy().tolist() == (INTEGERS / 3).tolist()
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_decomposed_product_has_the_dtype_of_autocast():
    forward = torch.autocast("cpu", torch.bfloat16)(lambda x, y: torch.tensordot(x, y.T, 1))
    check_module(functional(forward), X.detach().float(), Y.detach().float(), tolerance=2e-2)


@pytest.mark.parametrize(
    ("draw", "mean", "std"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (torch.randn_like, 0, 1),
        (lambda x: torch.randn(x.shape), 0, 1),
        (lambda x: x.clone().uniform_(2, 5), 3.5, 3 * 12**-0.5),
        (lambda x: x.clone().normal_(1, 2), 1, 2),
        (lambda x: x.clone().exponential_(2), 0.5, 0.5),
        (lambda x: x.clone().bernoulli_(0.2), 0.2, 0.4),
        (lambda x: torch.bernoulli(x * 0.8), 0.8, 0.4),
        (lambda x: torch.randint(3, 5, x.shape).float(), 3.5, 0.5),
        (lambda x: torch.randperm(x.numel()) / x.numel(), 0.5, 12**-0.5),
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: F.dropout1d(x[..., None], 0.2), 1, 0.5),
    ],
)
def test_random_operators_draw_afresh_from_their_distributions(draw, mean, std):
    mp.random.seed(0)
    model = mp.from_torch(functional(draw))
    first, second = (model(mp.ones((100, 100))).numpy() for _ in range(2))
    assert (first != second).any()
    assert (first.mean(), first.std()) == pytest.approx((mean, std), abs=0.06 * std)


def test_all_operators_that_are_not_covered_are_listed_with_their_lines():
    def forward(x):
        y = torch.linalg.matrix_exp(x)
        return y.lgamma().sum() + x[x > 0].sum()

    with pytest.raises(mp.TraceError) as caught:
        mp.from_torch(functional(forward))(mp.ones((3, 3)))
    first, message = forward.__code__.co_firstlineno, str(caught.value)
    for name, line in ("matrix_exp", 1), ("lgamma", 2), ("depends on data", 2):
        assert any(name in row and f"{__file__}:{first + line}" in row for row in message.splitlines()), message
