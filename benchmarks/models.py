"""The models that every system trains, written once against the functions `f` that each system supplies.

Matrices are [in, out]. `f.enter` and `f.leave` bracket the tensor-parallel parts, for a system that needs it.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

RATE, DECAY = 1e-3, 0.01


class Model:
    """Seeded float32 weights, one batch, and `loss(f, weights, *batch)`."""

    batch: tuple[np.ndarray, ...]
    loss: Callable

    def __init__(self, name: str, depth: int = 1, rows: int = 1) -> None:
        """With `depth` times the layers of the model called `name`, and `rows` times its batch."""
        self.depth, self.rows, self.rng = depth, rows, np.random.default_rng(1)
        self.weights: dict[str, np.ndarray] = {}
        self.cut: dict[str, int] = {}
        """The dim of a weight that tensor parallelism splits."""
        self.loss = BUILDERS[name](self)

    def draw(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def add(self, key: str, *shape: int, cut: int | None = None, std: float = 0.02) -> None:
        self.weights[key] = std * self.draw(*shape)
        if cut is not None:
            self.cut[key] = cut

    def add_pair(self, layer: int, width: int, hidden: int, out: int, std: float = 0.02) -> None:
        self.add(f"up{layer}", width, hidden, cut=1, std=std)
        self.add(f"down{layer}", hidden, out, cut=0, std=std)

    def add_norms(self, count: int, width: int, biased: bool = True) -> None:
        for number in range(count):
            self.weights[f"gain{number}"] = np.ones(width, np.float32)
            if biased:
                self.weights[f"bias{number}"] = np.zeros(width, np.float32)

    def add_biased(self, key: str, inputs: int, outputs: int) -> None:
        self.add(key, inputs, outputs)
        self.add(f"{key}_bias", outputs)

    def add_filters(self, key: str, inputs: int, outputs: int, side: int) -> None:
        """A convolution, and the batch norm after it."""
        self.add(key, outputs, inputs, side, side, std=1 / math.sqrt(inputs * side**2))
        self.weights |= {f"{key}_gain": np.ones(outputs, np.float32), f"{key}_bias": np.zeros(outputs, np.float32)}


def feed_forward(f, w, h, layer):
    return f.leave(f.dense(f.gelu(f.dense(f.enter(h), w[f"up{layer}"])), w[f"down{layer}"]))


def normed(f, w, h, number):
    return f.layer_norm(h, w[f"gain{number}"], w[f"bias{number}"])


def biased(f, w, h, key):
    return f.dense(h, w[key], w[f"{key}_bias"])


def filtered(f, w, x, key, stride=1, groups=1):
    features = f.conv2d(x, w[key], stride=stride, padding=w[key].shape[2] // 2, groups=groups)
    return f.batch_norm(features, w[f"{key}_gain"], w[f"{key}_bias"])


def split_heads(x, head_width):
    return x.reshape((*x.shape[:2], -1, head_width)).swapaxes(1, 2)


def merge_heads(x):
    return x.swapaxes(1, 2).reshape((len(x), x.shape[2], -1))


def tiny(model):
    model.add_pair(0, 32, 64, 64, std=0.2)
    model.batch = (model.draw(128 * model.rows, 32),)
    return lambda f, w, x: f.relu(f.leave(x @ w["up0"] @ w["down0"])).mean()


def mlp(model):
    layers = range(4 * model.depth)
    for layer in layers:
        model.add_pair(layer, 512, 2048, 512)
    model.batch = model.draw(256 * model.rows, 512), model.draw(256 * model.rows, 512)

    def loss(f, w, x, target):
        for layer in layers:
            x = x + feed_forward(f, w, x, layer)
        return ((x - target) ** 2).mean()

    return loss


def gpt(model):
    layers = range(4 * model.depth)
    for key, size in {"tokens": 256, "positions": 128, "head": 256}.items():
        model.add(key, size, 256)
    for layer in layers:
        model.add_pair(layer, 256, 1024, 256)
        for key in "query", "key", "value", "mix":
            model.add(f"{key}{layer}", 256, 256, cut=int(key != "mix"))
    model.add_norms(2 * len(layers) + 1, 256)
    model.batch = tuple(model.rng.integers(0, 256, (2, 16 * model.rows, 128)))

    def loss(f, w, tokens, following):
        x = f.lookup(w["tokens"], tokens) + w["positions"]
        for layer in layers:
            h = f.enter(normed(f, w, x, 2 * layer))
            heads = (split_heads(f.dense(h, w[f"{key}{layer}"]), 32) for key in ("query", "key", "value"))
            x = x + f.leave(f.dense(merge_heads(f.attention(*heads)), w[f"mix{layer}"]))
            x = x + feed_forward(f, w, normed(f, w, x, 2 * layer + 1), layer)
        return f.cross_entropy(f.dense(normed(f, w, x, 2 * len(layers)), w["head"]), following)

    return loss


def llama(model, blocks, width, hidden, vocabulary, sequences, length):
    """Heads of width 64, with rotary positions. Two heads of keys serve all heads of queries."""
    layers = range(blocks * model.depth)
    model.add("tokens", vocabulary, width)
    for layer in layers:
        for key, outputs in ("query", width), ("key", 128), ("value", 128), ("mix", width), ("gate", hidden):
            model.add(f"{key}{layer}", width, outputs)
        model.add(f"up{layer}", width, hidden)
        model.add(f"down{layer}", hidden, width)
    model.add_norms(2 * len(layers) + 1, width, biased=False)
    model.batch = tuple(model.rng.integers(0, vocabulary, (2, sequences * model.rows, length)))
    turns = np.exp(1j * np.outer(np.arange(length), 10_000 ** (np.arange(32) / -32))).astype(np.complex64)
    tables = turns.real.copy(), turns.imag.copy()

    def loss(f, w, tokens, following):
        cosines, sines = map(f.array, tables)

        def turned(x):
            real, imaginary = x[..., :32], x[..., 32:]
            return f.concatenate([cosines * real - sines * imaginary, sines * real + cosines * imaginary], -1)

        x = f.lookup(w["tokens"], tokens)
        for layer in layers:
            h = f.rms_norm(x, w[f"gain{2 * layer}"])
            q, k, v = (split_heads(f.dense(h, w[f"{key}{layer}"]), 64) for key in ("query", "key", "value"))
            x = x + f.dense(merge_heads(f.attention(turned(q), turned(k), v)), w[f"mix{layer}"])
            h = f.rms_norm(x, w[f"gain{2 * layer + 1}"])
            gate, up = (f.dense(h, w[f"{key}{layer}"]) for key in ("gate", "up"))
            x = x + f.dense(f.silu(gate) * up, w[f"down{layer}"])
        return f.cross_entropy(f.dense(f.rms_norm(x, w[f"gain{2 * len(layers)}"]), w["tokens"].T), following)

    return loss


def bert(model):
    """Sorts padded sentences into two classes."""
    layers, sentences = range(4 * model.depth), 8 * model.rows
    model.add("tokens", 30_522, 384)
    model.add("positions", 256, 384)
    for layer in layers:
        for key in "query", "key", "value", "mix":
            model.add_biased(f"{key}{layer}", 384, 384)
        model.add_biased(f"up{layer}", 384, 1536)
        model.add_biased(f"down{layer}", 1536, 384)
    model.add_biased("classes", 384, 2)
    model.add_norms(2 * len(layers), 384)
    is_word = model.rng.integers(128, 257, (sentences, 1, 1, 1)) > np.arange(256)
    model.batch = model.rng.integers(0, 30_522, (sentences, 256)), is_word, model.rng.integers(0, 2, sentences)

    def loss(f, w, tokens, is_word, classes):
        x = f.lookup(w["tokens"], tokens) + w["positions"]
        for layer in layers:
            heads = (split_heads(biased(f, w, x, f"{key}{layer}"), 32) for key in ("query", "key", "value"))
            x = normed(f, w, x + biased(f, w, merge_heads(f.attention(*heads, is_word)), f"mix{layer}"), 2 * layer)
            h = f.exact_gelu(biased(f, w, x, f"up{layer}"))
            x = normed(f, w, x + biased(f, w, h, f"down{layer}"), 2 * layer + 1)
        return f.cross_entropy(biased(f, w, x[:, 0], "classes"), classes)

    return loss


def image_classifier(model, channels, features):
    model.add_biased("classes", channels, 10)
    model.batch = model.draw(32 * model.rows, 3, 64, 64), model.rng.integers(0, 10, 32 * model.rows)
    return lambda f, w, x, classes: f.cross_entropy(biased(f, w, features(f, w, x).mean((2, 3)), "classes"), classes)


def resnet(model):
    """The first three stages of ResNet-18."""
    channels = [64, *np.repeat([64, 128, 256], 2 * model.depth).tolist()]
    model.add_filters("stem", 3, 64, 7)
    for block, outputs in enumerate(channels[1:]):
        model.add_filters(f"first{block}", channels[block], outputs, 3)
        model.add_filters(f"second{block}", outputs, outputs, 3)
        if outputs > channels[block]:
            model.add_filters(f"shortcut{block}", channels[block], outputs, 1)

    def features(f, w, x):
        x = f.max_pool2d(f.relu(filtered(f, w, x, "stem", 2)), 3, 2, 1)
        for block in range(len(channels) - 1):
            halves = f"shortcut{block}" in w
            h = filtered(f, w, f.relu(filtered(f, w, x, f"first{block}", 2 if halves else 1)), f"second{block}")
            x = f.relu(h + (filtered(f, w, x, f"shortcut{block}", 2) if halves else x))
        return x

    return image_classifier(model, 256, features)


def mobilenet(model):
    """Inverted residual blocks: a 1 by 1 convolution widens, a depthwise one filters, and a third narrows."""
    channels = [32, *np.repeat([32, 64, 96], 2 * model.depth).tolist()]
    model.add_filters("stem", 3, 32, 3)
    for block, outputs in enumerate(channels[1:]):
        model.add_filters(f"widen{block}", channels[block], 4 * channels[block], 1)
        model.add_filters(f"filter{block}", 1, 4 * channels[block], 3)
        model.add_filters(f"narrow{block}", 4 * channels[block], outputs, 1)

    def features(f, w, x):
        x = f.relu(filtered(f, w, x, "stem", 2))
        for block, outputs in enumerate(channels[1:]):
            halves = outputs > channels[block]
            h = f.relu(filtered(f, w, x, f"widen{block}"))
            h = f.relu(filtered(f, w, h, f"filter{block}", 2 if halves else 1, h.shape[1]))
            h = filtered(f, w, h, f"narrow{block}")
            x = h if halves else x + h
        return x

    return image_classifier(model, 96, features)


def lstm(model):
    """Sorts series of 100 steps into ten classes. The cell is written out, so no system has a kernel for all of it."""
    series = 32 * model.rows
    model.add_biased("input", 64, 1024)
    model.add("feedback", 256, 1024)
    model.add_biased("classes", 256, 10)
    model.batch = model.draw(series, 100, 64), np.zeros((series, 256), np.float32), model.rng.integers(0, 10, series)

    def loss(f, w, x, blank, classes):
        def advance(state, drive):
            total = f.dense(state[0], w["feedback"]) + drive
            write, keep, show = (f.sigmoid(total[:, at : at + 256]) for at in (0, 256, 512))
            memory = keep * state[1] + write * f.tanh(total[:, 768:])
            return show * f.tanh(memory), memory

        output, _ = f.fold(advance, (blank, blank), biased(f, w, x, "input").swapaxes(0, 1))
        return f.cross_entropy(biased(f, w, output, "classes"), classes)

    return loss


BUILDERS = {builder.__name__: builder for builder in (tiny, mlp, gpt, bert, resnet, mobilenet, lstm)} | {
    "llama": partial(llama, blocks=3, width=512, hidden=1408, vocabulary=8192, sequences=4, length=256),
    "llama-long": partial(llama, blocks=2, width=256, hidden=704, vocabulary=1024, sequences=2, length=2048),
}
