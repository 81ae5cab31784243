"""Models of `transformers`, imported."""

import numpy as np
import pytest
from architectures import built, check_architecture, hf
from imported import Calling, check_module, cut_everywhere, torch, values
from oracles import close, distinct, square_mesh

import mpipar as mp
from mpipar._runtime.session import session

F = torch.nn.functional


@pytest.fixture
def folder(tmp_path):
    return session().world.share(tmp_path, "a folder for all ranks")[0]


@pytest.mark.mpi
@pytest.mark.parametrize(
    "name", ["MixtralForCausalLM", "T5ForConditionalGeneration", "Wav2Vec2ForSequenceClassification"]
)
def test_an_architecture(name):
    check_architecture(name)


@pytest.mark.mpi
def test_a_compiled_llama():
    check_architecture("LlamaForCausalLM", mp.jit)


def test_dropout_differs_between_calls_and_stops_in_eval_mode():
    module, batch = built("BertForMaskedLM")
    model = mp.from_torch(module).train()
    assert model(**batch).loss.item() != model(**batch).loss.item()
    close(model.eval()(**batch).loss, values(module(**batch).loss))


def test_a_llama_makes_no_mask_and_no_cache_for_a_long_sequence():
    module = built("LlamaForCausalLM", num_hidden_layers=1)[0]
    model, length = mp.from_torch(module), 4096
    plan = mp.jit(lambda x: model(input_ids=x).logits.sum()).plan(np.ones((1, length), np.int64))
    assert plan.peak_bytes < length**2 / 2 and model.config.use_cache


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: torch.ones(5, 5, dtype=torch.bool).tril(),
        lambda x: torch.ones(5, 5, dtype=torch.bool).tril(1),
        lambda x: torch.full((5, 5), -torch.inf, dtype=x.dtype).triu(1),
        lambda x: torch.full((5, 5), -2.0, dtype=x.dtype).triu(1),
        lambda x: torch.ones(5, 5, dtype=torch.bool).tril_(-1),
        lambda x: torch.ones(5, 5, dtype=torch.bool).tril() & (x[0, 0, :, 0] > 0),
        lambda x: torch.arange(5)[None] >= 0,
    ],
)
def test_only_a_mask_that_is_causal_or_full_is_dropped(mask):
    def forward(_, x):
        keys = x[:, :2, None].expand(-1, -1, 2, -1, -1).reshape(x.shape)
        return F.scaled_dot_product_attention(x, keys, keys, mask(x))

    check_module(Calling(forward), torch.tensor(distinct(2, 4, 5, 3), requires_grad=True))


@pytest.mark.mpi
def test_layers_as_stages_with_a_tied_head_and_hidden_states():
    def staged(model, _):
        mesh = mp.make_mesh(pp=-1)
        for at, part in enumerate([model.model.embed_tokens, *model.model.layers, model.lm_head]):
            mp.parallelize(part, mesh.select(pp=at % mp.world_size()))

    module, batch = built("LlamaForCausalLM")
    check_module(module, prepare=staged, tolerance=2e-4, output_hidden_states=True, **batch)


@pytest.mark.mpi
def test_a_meta_model_is_filled_from_a_folder_and_saved_for_transformers(folder):
    module, batch = built("LlamaForCausalLM")
    mp.from_torch(module).save_pretrained(folder)
    mp.save(folder / "model.safetensors", mp.from_torch(module))
    with torch.device("meta"):
        model = mp.from_torch(built("LlamaForCausalLM")[0])
    mp.load(folder, cut_everywhere(model, square_mesh()))
    close(model(**batch).logits, values(module(**batch).logits))
    close(values(hf.AutoModelForCausalLM.from_pretrained(folder)(**batch).logits), values(module(**batch).logits))


@pytest.mark.mpi
@pytest.mark.parametrize(("name", "pattern"), [("LlamaForCausalLM", "**.v_proj"), ("GPT2LMHeadModel", "**.c_attn")])
def test_lora_trains_and_merges_into_a_folder_that_transformers_opens(name, pattern, folder):
    module, batch = built(name)
    model = mp.nn.lora(cut_everywhere(mp.from_torch(module), square_mesh()), pattern, rank=2, alpha=8)
    optimizer, losses = mp.optim.AdamW(model.parameters(), 0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((loss := model(**batch).loss).item())
        loss.backward()
        optimizer.step()
    close(np.float32(losses[0]), values(module(**batch).loss))
    trained = model(**batch)
    mp.nn.merge_lora(model).save_pretrained(folder)
    assert trained.loss.item() < losses[0]
    close(trained.logits, values(hf.AutoModelForCausalLM.from_pretrained(folder)(**batch).logits), 1e-4)
