import json

import numpy as np
import pytest
from files import common, on_rank_zero
from oracles import close
from safetensors.numpy import load_file, save_file

import mpipar as mp

VOCAB, CONTEXT, WIDTH, LAYERS, HEADS = 13, 8, 12, 2, 3
CONFIG = {"model_type": "gpt2", "vocab_size": VOCAB, "n_positions": CONTEXT, "n_embd": WIDTH, "n_layer": LAYERS}
CONFIG |= {"n_head": HEADS, "layer_norm_epsilon": 0.01, "eos_token_id": 12}
DISTILGPT2 = "distilbert/distilgpt2"


def random_weights():
    shapes = {"wte.weight": (VOCAB, WIDTH), "wpe.weight": (CONTEXT, WIDTH), "ln_f.weight": WIDTH, "ln_f.bias": WIDTH}
    linear = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(LAYERS):
        for name, factors in (linear | {"ln_1": (1,), "ln_2": (1,)}).items():
            shapes[f"h.{layer}.{name}.weight"] = tuple(WIDTH * factor for factor in factors)
            shapes[f"h.{layer}.{name}.bias"] = WIDTH * factors[-1]
    rng = np.random.default_rng(0)
    return {key: rng.normal(0, 0.7, shape).astype(np.float32) for key, shape in shapes.items()}


WEIGHTS = random_weights()


def numpy_gpt2(tokens):
    """The logits of one sequence."""

    def norm(x, name):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 0.01) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    w, n = {key: array.astype(np.float64) for key, array in WEIGHTS.items()}, len(tokens)
    x = w["wte.weight"][tokens] + w["wpe.weight"][:n]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        q, k, v = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(n, 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(WIDTH / HEADS)))
        x = x + linear((scores / scores.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(n, -1), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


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
        ({"activation_function": "relu", "n_inner": 7}, "activation_function='relu', n_inner=7"),
        ({"n_layer": 10**9}, "n_layer"),
        ({"n_layer": 3}, "missing in the file: 'h.2.ln_1.weight'"),
        ({"vocab_size": 14}, "wrong shape of 'wte.weight'"),
    ]:
        write_model(folder, **changes)
        with pytest.raises(mp.FormatError, match=message):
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
    assert model.training and model.blocks[0].dropout.training and model._next_logits._traces == 1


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
