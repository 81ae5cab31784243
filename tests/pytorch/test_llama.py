"""models.Llama against `transformers`, on tiny random models."""

import copy
import json
import warnings

import numpy as np
import pytest
from files import common, on_rank_zero
from oracles import close

import mpipar as mp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 37, "hidden_size": 36, "intermediate_size": 22, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 32, "rms_norm_eps": 0.01}
TOKENS = np.random.default_rng(0).integers(37, size=(2, 11))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 24}
WINDOWED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


def write_model(folder, family="llama", fields=None, spelled=None, dtype=torch.float32, **saving):
    """`spelled` goes into config.json as it is, in place of the settings of the rotation."""

    def write():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | (fields or {}))
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            torch.nn.init.normal_(parameter, "norm" in name, 0.3)
        model.to(dtype).save_pretrained(folder, **saving)
        if spelled:
            written = json.loads((folder / "config.json").read_text())
            del written["rope_parameters"]
            (folder / "config.json").write_text(json.dumps(written | spelled))

    on_rank_zero(write)
    return folder


def theirs(folder):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values())
    return model


def their_logits(folder):
    return on_rank_zero(lambda: theirs(folder)(torch.tensor(TOKENS)).logits.detach().numpy())


def mesh():
    return mp.make_mesh(pp=2 if mp.world_size() > 3 else 1, tp=-1)


VARIANTS = {
    "tied, bfloat16, several files": {
        "fields": {"tie_word_embeddings": True},
        "dtype": torch.bfloat16,
        "max_shard_size": "8KB",
    },
    "biases and head_dim": {"fields": {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "hidden_act": "gelu"}},
    "old theta": {"spelled": {"rope_theta": 50, "rope_scaling": None, "num_key_value_heads": 3, "head_dim": None}},
    "old linear": {"spelled": {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}},
    "old llama3": {"fields": {"head_dim": 16}, "spelled": {"rope_theta": 50.0, "rope_scaling": LLAMA3}},
    "new llama3": {"fields": {"head_dim": 16, "rope_parameters": LLAMA3 | {"rope_theta": 90.0}}},
    "mistral": {"family": "mistral", "fields": {"sliding_window": 4, "num_key_value_heads": 1}},
    "qwen2": {"family": "qwen2", "spelled": {"sliding_window": 2, "max_window_layers": 0, "layer_types": None}},
    "qwen2 with a window": {"family": "qwen2", "fields": WINDOWED | {"num_key_value_heads": 9}},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_logits_of_transformers_and_opens_there_again(tmp_path, name):
    folder = write_model(tmp_path / "model", **VARIANTS[name])
    model, expected = mp.models.from_pretrained(folder), their_logits(folder)
    close(model(TOKENS), expected)
    model.save_pretrained(again := tmp_path / "again")
    close(their_logits(again), expected)
    close(mp.models.Llama.from_pretrained(again)(TOKENS), expected)
    assert type(theirs(again)) is type(theirs(folder))
    assert (again / "generation_config.json").read_text() == (folder / "generation_config.json").read_text()


@pytest.mark.parametrize(
    ("options", "family"),
    [({}, "llama"), ({"window": 3}, "mistral"), ({"window": [3, None], "biases": ["query", "key", "value"]}, "qwen2")],
)
def test_a_new_model_is_saved_as_a_family_that_has_its_features(tmp_path, options, family):
    model = mp.models.Llama(37, 16, 12, 2, 3, key_heads=1, rope_theta=30, **options)
    model.load_state_dict({key: mp.random.normal(x.shape, std=0.5) for key, x in model.state_dict().items()})
    model.save_pretrained(tmp_path)
    close(model(TOKENS), their_logits(tmp_path))
    assert theirs(tmp_path).config.model_type == family


@pytest.mark.mpi
@pytest.mark.parametrize("cut", ["heads", "sequence"])
def test_a_training_step_on_a_mesh_is_that_of_pytorch(tmp_path, cut):
    folder = write_model(common(tmp_path) / "model", "qwen2", WINDOWED | {"tie_word_embeddings": True})
    labels = TOKENS[::-1].copy()

    def stepped():
        model = theirs(folder)
        logits = model(torch.tensor(TOKENS)).logits
        torch.nn.functional.cross_entropy(logits.swapaxes(1, 2), torch.tensor(labels)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return model(torch.tensor(TOKENS)).logits.detach().numpy()

    grid = mesh() if cut == "heads" else mp.make_mesh(sp=-1)
    with mp.record_collectives() as log:
        model = mp.models.Llama.from_pretrained(folder, grid)
    assert log == []
    tokens = TOKENS if cut == "heads" else mp.shard_tensor(TOKENS, grid, {"sp": mp.Shard(1)})
    optimizer = mp.optim.SGD(model.parameters(), 0.1)

    @mp.jit
    def step(tokens):
        mp.cross_entropy(model(tokens), labels).backward()
        optimizer.step()

    step(tokens)
    model.save_pretrained(folder.parent / "again")
    close(model(tokens), expected := on_rank_zero(stepped), 1e-4)
    close(their_logits(folder.parent / "again"), expected, 1e-4)


@pytest.mark.mpi
def test_greedy_tokens_are_those_of_transformers(tmp_path):
    folder = write_model(common(tmp_path), "qwen2", WINDOWED | {"rope_parameters": {"rope_theta": 50.0}})
    prompts = [[3], TOKENS[0].tolist(), [5, 6, 7, 8]]

    def continued():
        model = theirs(folder)
        return [model.generate(torch.tensor([row]), max_new_tokens=15, do_sample=False)[0].tolist() for row in prompts]

    found = mp.models.Llama.from_pretrained(folder, mesh()).generate(prompts, 15, temperature=0)
    assert [row.tolist() for row in found] == on_rank_zero(continued)


def test_the_nucleus_is_that_of_transformers(tmp_path):
    model = mp.models.Llama.from_pretrained(write_model(tmp_path))
    scores = torch.tensor(their_logits(tmp_path)[:1, 1]) / 2
    scores = transformers.TopPLogitsWarper(0.7)(None, transformers.TopKLogitsWarper(12)(None, scores))
    chances = scores.softmax(1)[0].numpy()
    mp.random.seed(0)
    shares = np.bincount(model.generate(np.tile(TOKENS[0, :2], (1000, 1)), 1, 2.0, 12, 0.7)[:, 2], minlength=37) / 1000
    assert 2 < (chances > 0).sum() < 12 and ((shares > 0) == (chances > 0)).all() and abs(shares - chances).max() < 0.05


def test_a_field_that_cannot_be_computed_is_named(tmp_path):
    config = json.loads((write_model(tmp_path) / "config.json").read_text())
    for changes, message in [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"model_type": ["llama"]}, "model_type="),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "rope_parameters.rope_type='yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type='dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor=None"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "rope_scaling.high_freq_factor=1 "),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor=0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters.full_attention="),
        ({"rope_scaling": "linear", "rope_theta": 0}, "rope_scaling='linear' .* rope_theta=0"),
        ({"quantization_config": {"bits": 4}, "sliding_window": 2}, "quantization_config=.* sliding_window=2"),
        ({"num_key_value_heads": 2}, "num_key_value_heads=2, which does not divide num_attention_heads=9"),
        ({"head_dim": 5}, "head_dim=5"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "layer_types="),
        ({"model_type": "qwen2"}, "missing in the file: 'layers.0.self_attn.q_proj.bias'"),
        ({"intermediate_size": 5}, r"'layers.0.mlp.gate_proj.weight' \(\[22, 36\] in the file, \[5, 36\] here\)"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        for load in mp.models.Llama.from_pretrained, mp.models.from_pretrained:
            with pytest.raises(mp.FormatError, match=message):
                load(tmp_path)


def test_stored_frequencies_are_skipped_in_silence(tmp_path):
    from safetensors.numpy import load_file, save_file

    expected, path = their_logits(write_model(tmp_path)), tmp_path / "model.safetensors"
    save_file(load_file(path) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2)}, path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        close(mp.models.Llama.from_pretrained(tmp_path)(TOKENS), expected)


def test_prompts_may_be_tensors_of_either_library(tmp_path):
    model = mp.models.Llama.from_pretrained(write_model(tmp_path))
    expected = model.generate(TOKENS, 2, 0)
    for prompts in torch.tensor(TOKENS), [*torch.tensor(TOKENS)], [*mp.tensor(TOKENS)]:
        assert model.generate(prompts, 2, 0).tolist() == expected.tolist()
    found = model.generate(torch.tensor(TOKENS[0]), 2, 0, eos=torch.tensor(expected[:1, -2]))
    assert found.tolist() == expected[0, :-1].tolist()


@pytest.mark.parametrize("family", [mp.models.GPT, mp.models.Llama])
def test_a_model_that_was_rebuilt_opens_as_it_is_or_is_not_saved(tmp_path, family):
    model = family(30, 8, 12, 2, 3)
    model.embed.tokens = mp.nn.Embedding(37, 12)
    model.head.weight = model.embed.tokens.weight
    if family is mp.models.GPT:
        model.embed.positions, model.context = mp.nn.Embedding(11, 12), 11
    model.blocks.append(model.blocks[0])
    model.load_state_dict({key: mp.random.normal(x.shape, std=0.5) for key, x in model.state_dict().items()})
    model.save_pretrained(tmp_path)
    close(model(TOKENS), their_logits(tmp_path))

    def refused(changed, message):
        with pytest.raises(mp.FormatError, match=message):
            changed.save_pretrained(tmp_path)

    for pattern in "blocks.1.up", "**.up":
        refused(mp.nn.lora(copy.deepcopy(model), pattern, 1, 1), "call nn.merge_lora first")
    model.blocks[1].up = mp.nn.Linear(12, 5, bias=family is mp.models.GPT)
    refused(model, "0 and 1 differ in 'up.")
    model.head.weight = mp.nn.Embedding(3, 12).weight
    refused(model, r"not \(37, 12\) and \(3, 12\)")


def test_a_gpt_block_that_is_scaled_by_its_place_is_not_saved_in_another(tmp_path):
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_head=2, n_layer=2, scale_attn_by_inverse_layer_idx=True)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    model = mp.models.from_pretrained(tmp_path)
    del model.blocks[0]
    with pytest.raises(mp.FormatError, match="block 0 scales its attention"):
        model.save_pretrained(tmp_path)
