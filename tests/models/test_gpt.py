import json
import math

import numpy as np
import pytest
from files import common, on_rank_zero
from oracles import close
from safetensors.numpy import load_file, save_file

import mpipar as mp
from mpipar.models._activations import ACTIVATIONS

VOCAB, CONTEXT, WIDTH, LAYERS, HEADS = 13, 8, 12, 2, 3
CONFIG = {"model_type": "gpt2", "vocab_size": VOCAB, "n_positions": CONTEXT, "n_embd": WIDTH, "n_layer": LAYERS}
CONFIG |= {"n_head": HEADS, "layer_norm_epsilon": 0.01, "eos_token_id": 12}
DISTILGPT2 = "distilbert/distilgpt2"


def random_weights(inner=4 * WIDTH):
    shapes = {"wte.weight": (VOCAB, WIDTH), "wpe.weight": (CONTEXT, WIDTH), "ln_f.weight": WIDTH, "ln_f.bias": WIDTH}
    linear = {"attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    linear |= {"mlp.c_fc": (WIDTH, inner), "mlp.c_proj": (inner, WIDTH)}
    for layer in range(LAYERS):
        for name, shape in (linear | {"ln_1": (WIDTH,), "ln_2": (WIDTH,)}).items():
            shapes[f"h.{layer}.{name}.weight"], shapes[f"h.{layer}.{name}.bias"] = shape, shape[-1]
    rng = np.random.default_rng(0)
    return {key: rng.normal(0, 0.7, shape).astype(np.float32) for key, shape in shapes.items()}


WEIGHTS = random_weights()
TABLE = WEIGHTS["wte.weight"]
UNTIED = WEIGHTS | {"lm_head.weight": np.cos(TABLE)}
WITHOUT_TABLE = {key: array for key, array in WEIGHTS.items() if key != "wte.weight"}
TOKENS = [3, 1, 4, 1, 5, 12]


def tanh_gelu(u):
    return u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))


def normal_cdf(u):
    return np.vectorize(math.erfc)(-u / np.sqrt(2)) / 2


def numpy_gpt2(tokens, weights=WEIGHTS, heads=HEADS, activation=tanh_gelu, scales=None):
    """The logits of one sequence. `scales` multiply the attention scores of each layer."""

    def norm(x, name):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 0.01) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    w, n = {key: array.astype(np.float64) for key, array in weights.items()}, len(tokens)
    x = w["wte.weight"][tokens] + w["wpe.weight"][:n]
    for layer, scale in enumerate(scales or [np.sqrt(heads / WIDTH)] * LAYERS):
        h = f"h.{layer}"
        q, k, v = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(n, 3, heads, -1).transpose(1, 2, 0, 3)
        scores = np.tril(np.exp(q @ k.swapaxes(1, 2) * scale))
        x = x + linear((scores / scores.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(n, -1), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(activation(u), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T


def write_model(folder, weights=WEIGHTS, **changes):
    on_rank_zero(lambda: (folder / "config.json").write_text(json.dumps(CONFIG | changes)))
    on_rank_zero(lambda: save_file(weights | {"h.0.attn.bias": np.ones((1, 1, 8, 8))}, folder / "model.safetensors"))


@pytest.fixture
def folder(tmp_path):
    write_model(folder := common(tmp_path))
    return folder


def mesh():
    return mp.make_mesh(pp=2 if mp.world_size() > 3 else 1, tp=-1)


@pytest.mark.mpi
@pytest.mark.quick
def test_a_pretrained_model_computes_gpt2_and_is_saved_as_it_came(folder):
    with mp.record_collectives() as log:
        model = mp.models.GPT.from_pretrained(folder, mesh())
        model.save_pretrained(folder / "again")
    assert log == [] and not model.training and model.blocks[0].key.weight.placements[-1] == mp.Shard(1)
    close(model([[3, 1, 4, 1, 5, 12]])[0], numpy_gpt2([3, 1, 4, 1, 5, 12]))
    saved = load_file(folder / "again" / "model.safetensors")
    assert {k: a.tolist() for k, a in saved.items()} == {f"transformer.{k}": a.tolist() for k, a in WEIGHTS.items()}
    assert CONFIG.items() <= json.loads((folder / "again" / "config.json").read_text()).items()
    close(mp.models.GPT.from_pretrained(folder / "again")([[2, 7]])[0], numpy_gpt2([2, 7]))


ALIASES = {"hidden_size": WIDTH, "max_position_embeddings": CONTEXT, "num_hidden_layers": LAYERS}
ALIASES |= {"num_attention_heads": 2}
NARROW = random_weights(inner=7)
VARIANTS = {  # the changes to config.json, the file's weights, and the oracle's arguments
    "aliases win": (ALIASES | {"n_embd": 6, "n_positions": 3, "n_layer": 1}, WEIGHTS, {"heads": 2}),
    "untied": ({"tie_word_embeddings": False}, UNTIED, {"weights": UNTIED}),
    "untied by its weights": ({}, UNTIED, {"weights": UNTIED}),
    "table as the head only": ({}, WITHOUT_TABLE | {"lm_head.weight": TABLE}, {}),
    "table twice": ({}, WEIGHTS | {"lm_head.weight": TABLE.astype(np.float64)}, {}),
    "n_inner": ({"n_inner": 7}, NARROW, {"weights": NARROW}),
    "unscaled": ({"scale_attn_weights": False}, WEIGHTS, {"scales": [1, 1]}),
    "scaled by layer": ({"scale_attn_by_inverse_layer_idx": True}, WEIGHTS, {"scales": [1 / 2, 1 / 4]}),
    "exact GELU": ({"activation_function": "gelu"}, WEIGHTS, {"activation": lambda u: u * normal_cdf(u)}),
    "no effect": ({"reorder_and_upcast_attn": True, "n_ctx": 2, "pruned_heads": {}, "dtype": "float16"}, WEIGHTS, {}),
}  # fmt: skip


@pytest.mark.mpi
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_computed_and_survives_saving(folder, name):
    changes, weights, arguments = VARIANTS[name]
    write_model(folder, weights, **changes)
    model = mp.models.GPT.from_pretrained(folder, mesh())
    model.save_pretrained(folder / "again")
    for loaded in model, mp.models.GPT.from_pretrained(folder / "again"):
        close(loaded([TOKENS])[0], numpy_gpt2(TOKENS, **arguments))
        assert (loaded.head.weight is loaded.embed.tokens.weight) == (weights is not UNTIED)
    assert model.head.weight.placements[-1] == mp.Shard(0)
    assert ("lm_head.weight" in load_file(folder / "again" / "model.safetensors")) == (weights is UNTIED)
    assert json.loads((folder / "again" / "config.json").read_text())["tie_word_embeddings"] == (weights is not UNTIED)


def test_tables_that_differ_only_in_their_last_number_are_untied(folder, monkeypatch):
    monkeypatch.setattr("mpipar.models._pretrained._COMPARED_BYTES", 100)
    head = TABLE.copy()
    for count in 0, 1:
        head[-1, -1] += count
        write_model(folder, WEIGHTS | {"lm_head.weight": head})
        model = mp.models.GPT.from_pretrained(folder)
        assert (
            len(model.parameters()) == len(WEIGHTS) + 4 * LAYERS + count and model.head.weight.tolist() == head.tolist()
        )


def test_each_activation_is_that_of_its_name():
    u = np.linspace(-12, 12, 49)
    logistic, softplus, relu = 1 / (1 + np.exp(-u)), np.logaddexp(u, 0), np.maximum(u, 0)
    expected = {
        "gelu_new gelu_fast gelu_accurate gelu_pytorch_tanh gelu_python_tanh": tanh_gelu(u),
        "gelu gelu_python": u * normal_cdf(u),
        "gelu_10": np.minimum(u * normal_cdf(u), 10),
        "quick_gelu": u / (1 + np.exp(-1.702 * u)),
        "silu swish": u * logistic,
        "hardswish": u * np.interp(u, [-3, 3], [0, 1]),
        "laplace": normal_cdf((u - 0.707107) / 0.282095),
        "leaky_relu": np.maximum(u, u / 100),
        "linear": u,
        "mish": u * np.tanh(softplus),
        "relu": relu,
        "relu2": relu**2,
        "relu6": np.minimum(relu, 6),
        "sigmoid": logistic,
        "sqrtsoftplus": np.sqrt(softplus),
        "tanh": np.tanh(u),
    }
    by_name = {name: values for names, values in expected.items() for name in names.split()}
    for name, activation in ACTIVATIONS.items():
        close(activation(mp.tensor(u)), by_name[name])


@pytest.mark.parametrize(
    ("field", "silenced"), [("embd_pdrop", ("wte", "wpe")), ("attn_pdrop", ("c_attn",)), ("resid_pdrop", ("c_proj",))]
)
def test_each_dropout_acts_in_its_own_place(folder, field, silenced):
    """Dropping nearly everything at one place is like zeroing the weights that feed it."""
    rates = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, field: 1 - 1e-9}
    write_model(folder, UNTIED, **rates)
    mp.models.GPT.from_pretrained(folder).save_pretrained(folder / "again")
    assert rates.items() <= json.loads((folder / "again" / "config.json").read_text()).items()
    zeroed = {key: array * (key.split(".")[-2] not in silenced) for key, array in UNTIED.items()}
    close(mp.models.GPT.from_pretrained(folder / "again").train()([TOKENS])[0], numpy_gpt2(TOKENS, zeroed))
    close(mp.models.GPT.from_pretrained(folder, dropout=0).train()([TOKENS])[0], numpy_gpt2(TOKENS, UNTIED))


def test_settings_that_differ_between_blocks_are_named_on_saving(tmp_path):
    model = mp.models.GPT(VOCAB, CONTEXT, WIDTH, LAYERS, HEADS)
    model.blocks[1].dropout.p = 0.5
    with pytest.warns(UserWarning, match="one resid_pdrop"):
        model.save_pretrained(tmp_path / "first")
    assert json.loads((tmp_path / "first" / "config.json").read_text())["resid_pdrop"] == 0
    model.blocks[1].attention_norm.eps = 0.5
    with pytest.raises(mp.FormatError, match="one layer_norm_epsilon"):
        model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_unwanted_tensors_are_skipped_whatever_their_dtype(folder):
    def write_with_unknown_dtype(key):
        write_model(folder, WEIGHTS | {key: np.zeros(5, np.uint8)})
        (path := folder / "model.safetensors").write_bytes(path.read_bytes().replace(b'"U8"', b'"F4"', 1))

    write_with_unknown_dtype("h.1.attn.masked_bias")
    close(mp.models.GPT.from_pretrained(folder)([TOKENS])[0], numpy_gpt2(TOKENS))
    write_with_unknown_dtype("score.weight")
    with pytest.warns(UserWarning, match="does not use: 'score.weight'"):
        close(mp.models.GPT.from_pretrained(folder)([TOKENS])[0], numpy_gpt2(TOKENS))
    for key in "ln_f.bias", "lm_head.weight":
        write_with_unknown_dtype(key)
        with pytest.raises(mp.FormatError, match=f"{key}.*F4"):
            mp.models.GPT.from_pretrained(folder)


def test_the_config_may_name_the_file_of_weights(folder):
    write_model(folder, transformers_weights="tuned.safetensors")
    save_file(UNTIED, folder / "tuned.safetensors")
    mp.models.GPT.from_pretrained(folder).save_pretrained(folder / "again")
    close(mp.models.GPT.from_pretrained(folder / "again")([TOKENS])[0], numpy_gpt2(TOKENS, UNTIED))


def test_weights_in_several_files(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(mp.FileError, match="no model.safetensors"):
        mp.models.GPT.from_pretrained(folder)
    names = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(WEIGHTS)}
    for name in set(names.values()):
        save_file({key: array for key, array in WEIGHTS.items() if names[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    close(mp.models.GPT.from_pretrained(folder)([[2, 7]])[0], numpy_gpt2([2, 7]))


@pytest.mark.mpi
def test_other_models_are_refused(folder):
    for changes, message in [
        ({"model_type": "bert"}, "model_type='bert'"),
        ({"activation_function": "prelu", "n_inner": 0}, "activation_function='prelu' .* n_inner=0"),
        ({"num_attention_heads": 5}, "num_attention_heads=5, which does not divide n_embd=12"),
        ({"hidden_size": "12", "attn_pdrop": 2, "is_causal": False}, "hidden_size='12' .* attn_pdrop=2 .* is_causal="),
        ({"add_cross_attention": True, "pruned_heads": {"0": [1]}}, "add_cross_attention=True .* pruned_heads="),
        ({"quantization_config": {"bits": 4}, "sliding_window": 2}, "quantization_config=.* sliding_window=2"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map="),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights="),
        ({"tie_word_embeddings": False}, "missing in the file: 'lm_head.weight'"),
        ({"n_layer": 1}, "surplus in the file: 'h.1."),
        ({"n_layer": 10**9}, "n_layer"),
        ({"n_layer": 3}, "missing in the file: 'h.2.ln_1.weight'"),
        ({"vocab_size": 14}, "wrong shape of 'wte.weight'"),
    ]:
        write_model(folder, **changes)
        with pytest.raises(mp.FormatError, match=message):
            mp.models.GPT.from_pretrained(folder)
    write_model(folder, WEIGHTS | {"transformer.wte.weight": TABLE})
    with pytest.raises(mp.FormatError, match="'wte.weight' is stored twice"):
        mp.models.GPT.from_pretrained(folder)
    on_rank_zero((folder / "adapter_config.json").touch)
    with pytest.raises(mp.FormatError, match="merge the adapter"):
        mp.models.GPT.from_pretrained(folder)
    with pytest.raises(mp.FileError, match="no folder"):
        mp.models.GPT.from_pretrained(folder / "absent")


@pytest.mark.mpi
def test_greedy_generation_of_a_ragged_batch_past_the_context(folder):
    model = mp.models.GPT.from_pretrained(folder, mesh(), dropout=0.5).train()
    prompts = [[3], [1, 5, 9, 2, 6]]
    found = model.generate(prompts, 6, temperature=0)
    assert [row.tolist() for row in model.generate(prompts, 6, 50.0, top_k=1)] == [row.tolist() for row in found]
    for prompt, row in zip(prompts, found):
        for _ in range(6):
            prompt.append(numpy_gpt2(prompt[-CONTEXT:])[-1].argmax())
        assert row.tolist() == prompt
    assert model.training and model.blocks[0].dropout.training and model._next_logits._cache.traces == 1


def test_sampling_follows_temperature_and_top_k(folder):
    model, logits = mp.models.GPT.from_pretrained(folder), numpy_gpt2([4, 2])[-1]
    for top_k in (None, 3):
        chances = np.exp(logits / 2) * (logits >= np.sort(logits)[-(top_k or VOCAB)])
        mp.random.seed(0)
        shares = np.bincount(model.generate(np.tile([4, 2], (2000, 1)), 1, 2.0, top_k)[:, 2], minlength=VOCAB) / 2000
        assert np.abs(shares - chances / chances.sum()).max() < 0.04 and not shares[chances == 0].any()
    assert model.generate(b"\1\2", 0).tolist() == [1, 2]
    for arguments in [([], 1), ("text", 1), ([VOCAB], 1), ([[1], []], 1), ([1], -1), ([1], 1, -1.0), ([1], 1, 1.0, 0)]:
        with pytest.raises(mp.ArgumentError):
            model.generate(*arguments)


def from_hub(load, *arguments):
    try:
        return load(DISTILGPT2, *arguments)
    except (mp.FileError, ImportError) as error:
        pytest.skip(f"needs the extra `hub` and the network: {error}")


@pytest.mark.mpi
def test_distilgpt2_gives_the_losses_of_transformers():
    model = from_hub(mp.models.GPT.from_pretrained, mp.ProcessMesh(range(min(4, mp.world_size())), ["tp"]))
    ids = "29571 7767 2648 530 2746 11 290 1123 286 606 6622 691 663 898 636 286 262 19590 13"
    ids, optimizer = np.array([list(map(int, ids.split()))]), mp.optim.SGD(model.parameters(), 1e-3)
    for expected in (4.7634, 3.93177, 3.37738):
        loss = mp.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        assert loss.item() == pytest.approx(expected, abs=2e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch):
    from_hub(mp.io.Tokenizer.from_pretrained).save_pretrained(tmp_path)
    tokenizer, text = mp.io.Tokenizer.from_pretrained(tmp_path), "It's a café,  isn't it?\n\n    Yes 😀\n" * 20
    assert tokenizer.vocab_size == 50257 and tokenizer.encode("Hello world").tolist() == [15496, 995]
    (tmp_path / "text").write_text(text, "utf-16", newline="\r\n")
    monkeypatch.setattr("mpipar.io._decoding._PIECE_CHARACTERS", 23)
    tokens = mp.io.load_text(tmp_path / "text", tokenizer)
    assert tokens.tolist() == tokenizer.encode(text).tolist() and tokenizer.decode(tokens) == text
