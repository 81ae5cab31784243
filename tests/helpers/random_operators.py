"""The instructions of random programs. A maker returns mpipar's function, NumPy's, and the operands' numbers."""

import math

import numpy as np
from convolutions import correlated, spread_out

import mpipar as mp

MAKERS = []


class Unsuitable(Exception):
    """The program so far has no value that the instruction could take."""


def maker(function):
    """Declare a maker; twice, to have it chosen twice as often."""
    MAKERS.append(function)
    return function


def random_shape(rng, ndim=None):
    ndim = rng.choice([0, 1, 2, 2, 2, 3, 3, 4]) if ndim is None else ndim
    return tuple(int(n) for n in rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 12], ndim))


def both(function, *operands):
    """For a `function(library, *operands)` that is spelled alike in mpipar and NumPy."""
    return lambda *xs: function(mp, *xs), lambda *xs: function(np, *xs), list(operands)


def partner(b, x):
    """An earlier value or a new input that broadcasts against value `x`."""
    shape = b.values[x].shape
    if b.rng.random() < 0.5:
        return b.choice([n for n, v in enumerate(b.values) if v.shape == shape and v.dtype.kind == "f"])
    sizes = [b.choice([n, n, 1]) if n != 1 else b.choice([1, 3]) for n in shape]
    return b.new(tuple(sizes[b.rng.integers(len(sizes) + 1) :]))


def with_axis(b, least=0):
    x = b.recent(lambda v: v.ndim and min(v.shape) >= least)
    return x, int(b.rng.integers(-b.values[x].ndim, b.values[x].ndim)), b.values[x].shape


def some_axes(b, ndim):
    return b.choice([None, tuple(d for d in range(ndim) if b.rng.random() < 0.5), *range(-ndim, ndim)])


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


@maker
def unary(b):
    functions = [
        lambda m, x: m.tanh(x),
        lambda m, x: m.exp(m.sin(x)),
        lambda m, x: m.log(x * x + 0.5),
        lambda m, x: m.sqrt(x**2 + 1),
        lambda m, x: 1 - x / 3,
        lambda m, x: -2 * x,
        lambda m, x: x + 10,
    ]
    return both(b.choice(functions + [lambda m, x: abs(x), lambda m, x: m.clip(x, -0.7, 0.6)] * b.is_exact), b.recent())


@maker
def gelu(b):
    return mp.gelu, lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), [b.recent()]


@maker
@maker
def binary(b):
    smooth = [lambda m, x, y: x + y, lambda m, x, y: y - x, lambda m, x, y: x * y, lambda m, x, y: x / (y * y + 1)]
    rough = [lambda m, x, y: m.maximum(x, y), lambda m, x, y: m.where(x > 0.123, y, x * 2)]
    return both(b.choice(smooth + rough * b.is_exact), x := b.recent(), partner(b, x))


@maker
def with_integers(b):
    x = b.recent()
    return both(lambda m, x, n: x * (n % 3 - n // 2 % 2 * (n % 3)) + (n > 2), x, b.new(b.values[x].shape, 5))


@maker
@maker
def reduction(b):
    name = b.choice(["sum", "sum", "mean", "var"] + ["max", "min"] * b.is_exact)
    x = b.recent(lambda v: v.size or name == "sum")
    axis, keepdims = some_axes(b, b.values[x].ndim), b.choice([False, True])
    return both(lambda m, x: getattr(m, name)(x, axis=axis, keepdims=keepdims), x)


@maker
def argmax(b):
    x, axis, _ = with_axis(b, least=1)
    if not b.is_exact or b.instructions[x]:  # computed values may tie, and rounding would decide
        raise Unsuitable
    return both(lambda m, x: x * m.argmax(x, axis=axis, keepdims=True), x)


@maker
def reshape(b):
    x = b.recent()
    shape = b.factors(b.values[x].size, b.rng.integers(1, 5)) if b.values[x].size else (2, 0, 3)
    return both(lambda m, x: x.reshape(shape), x)


@maker
def transpose(b):
    x = b.recent()
    axes = tuple(b.rng.permutation(b.values[x].ndim).tolist())
    return both(lambda m, x: m.transpose(x, axes), x)


@maker
def broadcast(b):
    x = b.recent()
    shape = (*random_shape(b.rng, b.choice([0, 1])), *(b.choice([1, 3]) if n == 1 else n for n in b.values[x].shape))
    return both(lambda m, x: m.broadcast_to(x, shape), x)


@maker
def slicing(b):
    x, key = b.recent(), []
    for size in b.values[x].shape:
        start, stop = (b.choice([None, None, int(b.rng.integers(-size - 1, size + 2))]) for _ in range(2))
        key += [None] * (b.rng.random() < 0.1)
        key.append(b.choice([slice(None), slice(start, stop, b.choice([1, 1, 2, -1, -3])), *[-1] * (size > 0)]))
    return both(lambda m, x: x[tuple(key)], x)


@maker
def concatenate(b):
    x, axis, shape = with_axis(b)
    other = list(shape)
    other[axis] = int(b.rng.integers(4))
    return both(lambda m, x, y: m.concatenate([x, y, x], axis), x, b.new(tuple(other)))


@maker
@maker
def matmul(b):
    x = b.recent(lambda v: v.ndim)
    shape = b.values[x].shape
    if b.rng.random() < 0.2 and len(shape) > 1:
        return both(lambda m, x: x @ x.swapaxes(-1, -2), x)
    batch = tuple(b.choice([n, 1]) for n in shape[:-2])[b.rng.integers(len(shape)) :]
    y = b.new(b.choice([(shape[-1],), *[(*batch, shape[-1], *random_shape(b.rng, 1))] * 3]))
    return both(lambda m, x, y: x @ y, x, y)


@maker
def take(b):
    x, axis, shape = with_axis(b, least=1)
    index = b.new(random_shape(b.rng, b.rng.integers(3)), min(shape[axis], 200))
    return both(lambda m, x, i: m.take(x, i, axis), x, index)


@maker
def softmaxes(b):
    x, axis, _ = with_axis(b)
    return b.choice(
        [
            (lambda x: mp.softmax(x, axis), lambda x: softmax(x, axis), [x]),
            (lambda x: mp.log_softmax(x, axis), lambda x: np.log(softmax(x, axis)), [x]),
        ]
    )


@maker
def layer_norm(b):
    x = b.recent(lambda v: v.ndim and v.size)
    scale, shift = (b.new(b.values[x].shape[-1:]) for _ in range(2))

    def numpys(x, scale, shift):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1) * scale + shift

    return lambda *xs: mp.layer_norm(*xs, eps=0.1), numpys, [x, scale, shift]


@maker
def cross_entropy(b):
    x = b.recent(lambda v: v.ndim and v.size)
    *rows, classes = b.values[x].shape

    def numpys(x, labels):
        return -np.take_along_axis(np.log(softmax(x)), labels[..., None], -1).mean()

    return mp.cross_entropy, numpys, [x, b.new(tuple(rows), min(classes, 200))]


@maker
def attention(b):
    q, causal = b.recent(lambda v: v.ndim > 1 and v.size), b.choice([False, True])
    *batch, queries, width = b.values[q].shape
    keys = b.choice([queries, 3])

    def numpys(q, k, v):
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(width)
        return softmax(np.where(np.tri(queries, keys, dtype=bool) | (not causal), scores, -np.inf)) @ v

    k, v = b.new((*batch, keys, width)), b.new((*batch, keys, b.choice([width, 2])))
    return lambda *xs: mp.attention(*xs, causal=causal), numpys, [q, k, v]


@maker
@maker
def reshard(b):
    x = b.recent()
    layout = b.layout(b.values[x].ndim, True)
    return lambda x: mp.reshard(x, *layout), lambda x: x, [x]


@maker
def with_strategy(b):
    x = b.recent(lambda v: v.ndim)
    shape, world = b.values[x].shape, mp.world_size()
    *cuts, columns, _ = b.factors(world, len(shape) + 2)
    cuts, kind = tuple(cuts), b.choice(["tanh", "softmax", "sum", "matmul"])
    if kind == "matmul":
        y = b.new((shape[-1], *random_shape(b.rng, 1)))
        return mp.matmul.shard((cuts, (cuts[-1], columns))), np.matmul, [x, y]
    operator, arguments = getattr(mp, kind).shard((cuts,)), {} if kind == "tanh" else {"axis": -1}
    return lambda x: operator(x, **arguments), lambda x: getattr(np, kind, softmax)(x, **arguments), [x]


@maker
def micro_batches(b):
    x = b.recent(lambda v: v.ndim > 1 and v.size)
    w, pieces = b.new((b.values[x].shape[-1], 3)), int(b.rng.integers(1, min(4, len(b.values[x])) + 1))
    combine, split = b.choice(["sum", "mean", "concat"]), b.choice(["contiguous", "strided"])
    schedule = b.choice(["sequential", "interleave", "gpipe", "1f1b", "zero_bubble"])

    def body(m, x, w):
        return m.tanh(x @ w) if combine == "concat" else getattr(m, combine)(m.tanh(x @ w), axis=0)

    ours = mp.microbatch(lambda x, w: body(mp, x, w), pieces, combine=combine, schedule=schedule, split=split)
    return lambda x, w: ours(x, w=w), lambda x, w: body(np, x, w), [x, w]


@maker
def recomputed(b):
    ours, numpys, operands = b.choice([gelu, binary, layer_norm, softmaxes, matmul, attention])(b)
    return mp.recompute(lambda *xs: mp.sin(ours(*xs))), lambda *xs: np.sin(numpys(*xs)), operands


@maker
@maker
def assembly(b):
    x, axis, shape = with_axis(b)
    widths, reps = b.rng.integers(0, 3, (len(shape), 2)).tolist(), b.rng.integers(1, 3, len(shape)).tolist()
    shift = int(b.rng.integers(-4, 5))
    functions = [
        lambda m, x: m.pad(x, widths, constant_values=0.5),
        lambda m, x: m.tile(x, reps),
        lambda m, x: m.roll(x, shift, axis),
        lambda m, x: m.flip(x, axis),
        lambda m, x: m.repeat(x, 2, axis),
        lambda m, x: m.stack([x, 2 * x], axis),
        lambda m, x: m.split(x, [1, 3], axis)[1],
        lambda m, x: m.cumsum(x, axis),
        lambda m, x: m.tril(x, shift) if x.ndim > 1 else m.prod(x),
    ]
    return both(b.choice(functions + [lambda m, x: m.sort(x, axis)] * b.is_exact), x)


def cut_everywhere(b, made):
    """An instruction whose first operand is mostly first cut over all axes, so that it reads across cuts."""
    ours, numpys, operands = made
    mesh, ndim = b.choice(b.meshes), b.values[operands[0]].ndim
    cuts = [mp.Shard(ndim - 1 - int(b.rng.integers(min(ndim, 3)))) for _ in mesh.shape]
    return made if b.rng.random() < 0.3 else (lambda x, *xs: ours(mp.reshard(x, mesh, cuts), *xs), numpys, operands)


def random_slice(b, size):
    start, stop = (b.choice([None, int(b.rng.integers(-size - 1, size + 2))]) for _ in range(2))
    return slice(start, stop, b.choice([1, 1, 1, 2, 3, -1, -2]))


@maker
@maker
def stencil(b):
    """Rows are sometimes long enough for a fused loop to read the pieces where they lie."""
    x = b.recent(lambda v: v.ndim and v.size)
    if b.rng.random() < 0.6:
        x = b.new((*random_shape(b.rng, b.rng.integers(3)), int(b.rng.integers(16, 70))))
    shape = b.values[x].shape
    axis, axes = int(b.rng.integers(len(shape))), tuple(range(len(shape)))
    shifts, widths = b.rng.integers(-5, 6, len(shape)).tolist(), b.rng.integers(0, 4, (len(shape), 2)).tolist()
    key, order = tuple(random_slice(b, size) for size in shape), int(b.rng.integers(1, 3))
    mode = b.choice(["edge", "reflect", "symmetric", "wrap"]) if all(shape) else "constant"
    functions = [
        lambda m, x: x * m.roll(x, shifts, axes) - m.roll(x, shifts[0], axis),
        lambda m, x: (m.roll(x, shifts[0], axis) * x).sum(axis),
        lambda m, x: m.roll(x.sum(0, keepdims=True), shifts[0], axis) * x,
        lambda m, x: m.sin(m.pad(x, widths)),
        lambda m, x: m.sin(m.pad(x, widths, mode)),
        lambda m, x: m.sin(x[key]),
        lambda m, x: m.diff(x, order, axis),
        lambda m, x: m.cumsum(x, axis) / 4,
        lambda m, x: m.cos(m.concatenate([x, m.flip(x, axis)], axis)),
    ]
    return cut_everywhere(b, both(b.choice(functions), x))


@maker
def slice_update(b):
    x, adds = b.recent(lambda v: v.ndim), b.choice([False, True])
    key = tuple(random_slice(b, size) for size in b.values[x].shape)

    def numpys(x, values):
        x = x.copy()
        x[key] = values + (x[key] if adds else 0)
        return x

    operands = [x, b.new(b.values[x][key].shape)]
    return cut_everywhere(b, (lambda x, values: getattr(x.at[key], "add" if adds else "set")(values), numpys, operands))


@maker
@maker
def windows(b):
    dims = int(b.rng.integers(1, 4))
    sizes, stride, dilation = (tuple(b.rng.integers(1, top, dims).tolist()) for top in (4, 4, 3))
    padding = tuple(int(b.rng.integers(size)) for size in sizes)
    lengths = [(size - 1) * gap + int(b.rng.integers(1, 12 // dims + 1)) for size, gap in zip(sizes, dilation)]
    x, kind = b.new((b.choice([1, 2]), 2, *lengths)), b.choice(["conv", "conv_transpose", "avg_pool", "max_pool"])
    if kind == "max_pool" and not b.is_exact:
        raise Unsuitable
    function, axes = getattr(mp, f"{kind}{dims}d"), tuple(range(2, 2 + dims))

    def pooled(x):
        margins = [(0, 0), (0, 0), *zip(padding, padding)]
        padded = np.pad(x, margins, constant_values=-np.inf if kind == "max_pool" else 0)
        seen = np.lib.stride_tricks.sliding_window_view(padded, sizes, axes)
        seen = seen[tuple(slice(0, None, n) for n in (1, 1, *stride))]
        return (np.max if kind == "max_pool" else np.mean)(seen, tuple(range(-dims, 0)))

    if kind.endswith("pool"):
        return cut_everywhere(b, (lambda x: function(x, sizes, stride, padding), pooled, [x]))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": b.choice([1, 2])}
    if kind == "conv_transpose":
        options["padding"] = tuple(min(margin, (size - 1) // 2) for margin, size in zip(padding, sizes))
    numpys, w = correlated if kind == "conv" else spread_out, b.new((2, 2 // options["groups"], *sizes))
    return cut_everywhere(b, (lambda x, w: function(x, w, **options), lambda x, w: numpys(x, w, **options), [x, w]))


@maker
def einsum(b):
    x = b.recent()
    sizes = dict(zip("abcde", b.values[x].shape)) | {"z": 2}
    other = [label for label in b.rng.permutation(list(sizes)) if b.rng.random() < 0.6]
    own = list(sizes)[:-1]
    out = [label for label in b.rng.permutation(sorted({*own, *other})) if b.rng.random() < 0.6]
    subscripts = f"{''.join(own)},{''.join(other)}->{''.join(out)}"
    return both(lambda m, x, y: m.einsum(subscripts, x, y), x, b.new(tuple(sizes[label] for label in other)))


@maker
def advanced_indexing(b):
    x = b.recent(lambda v: v.ndim > 1 and v.size)
    shape, count = b.values[x].shape, random_shape(b.rng, 1)
    first, last = b.new(count, min(shape[0], 200)), b.new(count, min(shape[-1], 200))
    along = b.new((*shape[:-1], 2), min(shape[-1], 200))
    return b.choice(
        [
            both(lambda m, x, i, j: x[i, ..., j], x, first, last),
            both(lambda m, x, i: m.take_along_axis(x, i, -1), x, along),
        ]
    )


@maker
def update(b):
    x, adds = b.recent(lambda v: v.ndim and v.size), b.choice([False, True])
    rows, *rest = b.values[x].shape

    def numpys(x, index, values):
        x = x.copy()
        for row, value in zip(index, values):
            x[row] = value + (x[row] if adds else 0)
        return x

    operands = [x, b.new((3,), min(rows, 200)), b.new((3, *rest))]
    return lambda x, index, values: getattr(x.at[index], "add" if adds else "set")(values), numpys, operands


@maker
def convolution(b):
    batch, channels, side, stride, padding = (int(n) for n in b.rng.integers([1, 1, 3, 1, 0], [4, 4, 6, 3, 2]))

    def numpys(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2), (2, 3), (2, 3)
        )
        return np.einsum("nchwij,ocij->nohw", windows[:, :, ::stride, ::stride], w)

    operands = [b.new((batch, channels, side, 4)), b.new((3, channels, 2, 3))]
    return lambda x, w: mp.conv2d(x, w, stride=stride, padding=padding), numpys, operands
