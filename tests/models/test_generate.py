"""The cache of keys and values, against the same model without one."""

import copy

import numpy as np
import pytest
from attending import formula, operands
from oracles import close

import mpipar as mp
from mpipar.models._cache import Cache, self_attention
from mpipar.models._sampling import Sampler

VOCAB = 29


def llama(mesh=None, context=32):
    mp.random.seed(0)
    model = mp.models.Llama(VOCAB, context, 18, 2, 9, mesh=mesh, key_heads=3, head_width=4, tied=False)
    return enlarged(model)


def enlarged(model):
    """With weights for which the tokens depend on all that the model sees."""
    model.load_state_dict({key: mp.random.normal(x.shape, "norm" in key, 0.5) for key, x in model.state_dict().items()})
    return model


def assert_greedy(model, row, prompt_length):
    likeliest = model(np.array([row[:-1]])).numpy()[0].argmax(-1)
    assert list(row[prompt_length:]) == likeliest[prompt_length - 1 :].tolist()


def mesh():
    return mp.make_mesh(pp=2 if mp.world_size() > 3 else 1, tp=-1)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("heads", "width", "window"), [(6, 16, None), (14, 6, 131)])
def test_a_token_reads_only_its_span_of_the_cache(heads, width, window, compiled):
    q, k, v, g = operands(3, heads, 2, 1, 300, width, width)
    at, slot = np.array([[0], [299], [141]]), np.arange(300)
    seen = (slot <= at) & (slot > at - (window or 300))
    earlier = (np.where((seen & (slot < at))[:, None, :, None], x, np.nan) for x in (k, v))
    cache = Cache(*(mp.tensor(x.swapaxes(0, 1).reshape(2, -1, width)) for x in earlier))
    new = [mp.tensor(np.take_along_axis(x, at[:, :, None, None], 2)) for x in (k, v)]
    run = mp.jit(self_attention) if compiled else self_attention
    close(run(mp.tensor(q), *new, cache, mp.tensor(at), window=window), formula(q, k, v, g, seen[:, None, None])[0])


@pytest.mark.mpi
def test_every_mesh_draws_the_same_tokens_with_one_trace():
    def drawn(model):
        rows = model.generate([[1, 2, 3], [4]], 4, 2.0, top_p=0.9), model.generate([[5] * 6, [6, 7]], 9, 2.0, 20, 0.9)
        assert model._cached_logits._cache.traces == model._next_logits._cache.traces == 1
        return [row.tolist() for batch in rows for row in batch]

    assert drawn(llama(mesh())) == drawn(llama())


@pytest.mark.parametrize("sizes", [{"tp": 1}, {"tp": 2}, {"pp": 2, "tp": 3}])
@pytest.mark.parametrize("family", [mp.models.GPT, mp.models.Llama])
def test_a_step_neither_copies_nor_sends_a_cache(family, sizes):
    with mp.dry_run(int(np.prod(list(sizes.values())))), mp.no_grad():
        options = {"key_heads": 3} if family is mp.models.Llama else {}
        model = family(VOCAB, 8, 36, 2, 9, mesh=mp.make_mesh(**sizes), **options).eval()
        token = np.zeros((2, 1), np.int64)
        small, large = (model._cached_logits.plan(token, token, model._new_caches(slots)) for slots in (512, 8192))
    for rank in 0, large.world_size - 1:
        lines = [line for line in str(large.for_rank(rank)).splitlines() if "8192" in line or "4096" in line]
        assert len(lines) == 4 // sizes.get("pp", 1) and all(" put " in line for line in lines)
    assert [x.bytes_received for x in small.collectives] == [x.bytes_received for x in large.collectives]
    assert large._program.arena_bytes == small._program.arena_bytes


def test_a_row_ends_with_its_first_eos():
    model, prompts = llama(), [[1, 2], [3, 4]]
    first, second = model.generate(prompts, 12, 0).tolist()
    for stops in [first[4]], [first[7], second[3]]:
        ends = [next((at for at in range(2, 14) if row[at] in stops), 13) + 1 for row in (first, second)]
        found = model.generate(prompts, 12, 0, eos=stops if len(stops) > 1 else stops[0])
        assert [row.tolist() for row in found] == [first[: ends[0]], second[: ends[1]]]
    assert model.generate(prompts, 10**9, 0, eos=range(VOCAB)).tolist() == [first[:3], second[:3]]
    assert model.generate(prompts, 12, 9.0, top_p=0).tolist() == [first, second]
    for options in {"eos": VOCAB}, {"eos": "end"}, {"eos": 1.0}, {"top_p": 1.5}, {"top_p": "1"}:
        with pytest.raises(mp.ArgumentError, match=next(iter(options))):
            model.generate([1], 1, **options)


def test_llama_sees_more_than_its_context_and_a_copy_has_its_own_weights(monkeypatch):
    monkeypatch.setattr("mpipar.models._generate._LEAST_CAPACITY", 16)
    assert_greedy(model := llama(context=8), row := model.generate([1, 2, 3], 12, 0), 3)
    twin = enlarged(copy.deepcopy(model))
    assert_greedy(twin, other := twin.generate([1, 2, 3], 4, 0), 3)
    assert other.tolist() != row[:7].tolist()


def test_blocks_that_the_user_wrapped_or_replaced_still_generate():
    model = enlarged(mp.models.GPT(VOCAB, 16, 8, 2, 2, tied=False))
    model.blocks[0] = mp.recompute(model.blocks[0])
    assert_greedy(model, model.generate([1, 2], 6, 0), 2)
    assert model._cached_logits._cache.traces == 1
    model.blocks[1] = mp.nn.Sequential(model.blocks[1], mp.tanh)
    assert_greedy(model, model.generate([1, 2], 6, 0), 2)


@pytest.mark.parametrize("dtype", [mp.bfloat16, mp.float16])
@pytest.mark.slow
def test_a_step_under_autocast_is_near_that_in_float32(dtype):
    model, tokens = llama().eval(), np.array([[1, 2, 3, 4]])
    with mp.no_grad(), mp.autocast(dtype):
        caches = model._new_caches(8)
        model._next_logits(tokens[:, :3], np.array([2]), caches)
        found = model._cached_logits(tokens[:, 3:], np.array([[3]]), caches)
    close(found, model(tokens).numpy()[:, 3], 0.1)


def test_sizes_that_make_no_llama_are_refused(tmp_path):
    for options in {"key_heads": 3}, {"head_width": 5}, {"window": 0}, {"window": [2]}, {"biases": True}:
        with pytest.raises(mp.ArgumentError, match=next(iter(options))):
            mp.models.Llama(**options)
    with pytest.raises(mp.FormatError, match="biases on .'up'"):
        mp.models.Llama(biases=["up"]).save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("dtype", [mp.float32, mp.bfloat16])
def test_no_token_is_made_of_logits_that_are_no_numbers(dtype):
    for bad in np.nan, np.inf:
        logits = np.array([[1, 2, -np.inf], [3, bad, 4]], dtype)
        for temperature in 0, 1:
            with pytest.raises(mp.ArgumentError, match="NaN or infinite"):
                Sampler(temperature, None, None)(logits)
    assert Sampler(0, None, None)(logits[:1]) == [1]
