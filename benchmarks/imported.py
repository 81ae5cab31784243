"""A Llama's training step: imported from transformers, as models.Llama, and in PyTorch. Systems take turns.

    python benchmarks/imported.py [--rounds 3] [--rows 4] [--length 256]

Run it with a Python that has torch and transformers. mpipar has 2 ranks, and PyTorch one process on the same cores.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timing
import torch
import transformers

SYSTEMS = "imported", "native", "PyTorch", "torch.compile"
SIZES = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
RATE = 1e-3


def mpipar_step(system: str, folder: str, tokens: np.ndarray):
    import mpipar as mp

    mesh = mp.make_mesh(dp=-1)
    if system == "native":
        model = mp.models.Llama.from_pretrained(folder)
    else:
        model = mp.from_torch(transformers.AutoModelForCausalLM.from_pretrained(folder))
    optimizer = mp.optim.AdamW(mp.parallelize(model.train(), mesh).parameters(), RATE, shard_over="dp")
    following = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    batch = [mp.shard_tensor(x, mesh, [mp.Shard(0)]) for x in (tokens, following)]

    @mp.jit
    def step(x, y):
        loss = mp.cross_entropy(model(x), y) if system == "native" else model(input_ids=x, labels=x).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return lambda: step(*batch).item()


def pytorch_step(system: str, folder: str, tokens: np.ndarray):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False).train()
    optimizer, x = torch.optim.AdamW(model.parameters(), RATE, fused=True), torch.from_numpy(tokens)
    forward = torch.compile(model) if system == "torch.compile" else model

    def step():
        loss = forward(input_ids=x, labels=x).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measured(system: str, folder: str) -> dict:
    launcher = [str(Path(sys.executable).with_name("mpirun")), "-n", "2"] if system in SYSTEMS[:2] else []
    command = ["timeout", "900", *launcher, sys.executable, *sys.argv, "--worker", system, folder]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name, default in {"rounds": 3, "rows": 4, "length": 256}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
settings = parser.parse_args()
transformers.logging.disable_progress_bar()
if settings.worker:
    tokens = np.random.default_rng(0).integers(0, SIZES["vocab_size"], (settings.rows, settings.length))
    make = mpipar_step if settings.worker[0] in SYSTEMS[:2] else pytorch_step
    sys.stdout.write(timing.timed(make(*settings.worker, tokens), 8) + "\n")
    sys.exit()

with tempfile.TemporaryDirectory() as folder:
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)
    rounds = [{system: measured(system, folder) for system in SYSTEMS} for _ in range(settings.rounds)]
ms = {system: statistics.median(found[system]["ms"] for found in rounds) for system in SYSTEMS}
for system in SYSTEMS:
    np.testing.assert_allclose(rounds[0][system]["losses"], rounds[0]["PyTorch"]["losses"], 2e-3, err_msg=system)
    first = rounds[-1][system]["first"]
    print(
        f"{system:14}{ms[system]:7.0f} ms, {ms[system] / ms['imported']:.2f} times imported, first step {first:.1f} s"
    )
