"""train.py on a tiny Llama, from JSON Lines to a folder that `transformers` opens."""

import json
import sys

import numpy as np
import pytest
from jobs import ROOT, run_job

import mpipar as mp
from mpipar import train as script

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<end>", "The", "cat", "dog", "sees", "bites", "a", "bird"]
TEXTS = [f"The {WORDS[2 + n % 2]} {WORDS[4 + n % 2]} a bird" for n in range(60)]
TEMPLATE = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
FLAGS = "--data data.jsonl --field text --sequence 6 --batch 4 --micro-batches 1 --steps 10 --lr 0.03"
LORA = f"{FLAGS} --pretrained base --lora 2 --log log"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "base")
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_attention_heads": 3, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    return folder


@pytest.fixture
def train(folder, monkeypatch):
    def train(flags):
        monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
        with mp.io.StopSignal():  # leaving it restores pytest's handlers
            script.train(script.arguments())

    monkeypatch.chdir(folder)
    return train


def logged(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


def held_out_loss_in_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template([{"content": text} for text in TEXTS], tokenize=False)
    rows = torch.tensor(tokenizer.encode(text))[-36:].unfold(0, 7, 1)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(rows, labels=rows.contiguous()).loss.item()


@pytest.mark.slow
def test_lora_resumes_on_another_mesh_and_is_exported_merged(folder, train):
    train(LORA)
    whole = logged(folder)
    train(f"{LORA} --checkpoint run --stop-after 4 --export tuned")
    assert not (folder / "tuned").exists()
    with pytest.raises(mp.ArgumentError, match="--lora 2, not .* --lora 3"):
        train(f"{LORA} --checkpoint run --resume --lora 3")
    flags = f"{LORA} --checkpoint run --resume --export tuned --tp 2".split()
    job = run_job(2, ROOT / "train.py", *flags, cwd=folder)
    assert job.returncode == 0, job.stderr
    assert logged(folder) == [pytest.approx(line, rel=1e-3) for line in whole]

    before, after = (held_out_loss_in_transformers(folder / name) for name in ("base", "tuned"))
    assert after == pytest.approx(whole[-1]["held_out_loss"], rel=1e-3) and after < before - 0.5
    base, tuned = (mp.models.from_pretrained(folder / name).state_dict() for name in ("base", "tuned"))
    changed = {key.split(".")[-2] for key in base if not np.array_equal(base[key].numpy(), tuned[key].numpy())}
    assert changed == {"query", "key", "value", "output", "gate", "up", "down"}
    with pytest.raises(mp.ArgumentError, match="tuned has a model in it"):
        train(f"{LORA} --export tuned")


def test_a_new_model_takes_a_tokenizer_and_multiplies_in_bfloat16(folder, train, capsys):
    for flag in "", "--bf16":
        train(f"{FLAGS} --tokenizer base --width 8 --heads 2 --layers 1 --plan {flag}")
        plan = capsys.readouterr().out
        assert ("bf16[" in plan) == bool(flag) and f"f32[{len(WORDS)}" in plan


def test_a_tokenizer_that_is_too_large_is_refused(folder, train):
    mp.models.Llama(5, width=8, layers=1).save_pretrained(folder / "small")
    with pytest.raises(mp.ArgumentError, match="base has 8 tokens, and small only 5"):
        train(f"{FLAGS} --pretrained small --tokenizer base")


def test_a_run_that_diverges_keeps_its_checkpoint_and_exports_nothing(folder, train):
    train(f"{LORA} --checkpoint good --stop-after 2")
    saved = (folder / "good").read_bytes()
    with pytest.raises(mp.ArgumentError, match="diverged at step"):
        train(f"{LORA} --checkpoint good --resume --lr 1e30 --export ruined")
    assert (folder / "good").read_bytes() == saved and not (folder / "ruined").exists()
