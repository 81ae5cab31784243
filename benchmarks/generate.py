"""Milliseconds for a generated token in mpipar and in transformers, both in float32: `python benchmarks/generate.py`.

The two take turns in one process, on the same number of threads. Each continues one prompt greedily until the same
token stops it, so that `max_new_tokens`, which sets the capacity of mpipar's cache, changes nothing else. The time of
a call that makes one token is subtracted, which leaves the prompt out.
"""

import argparse
import os
import statistics
import time
from functools import partial

import torch
import transformers

import mpipar as mp

PROMPT = "The history of parallel computing, from its first machines to the clusters of today, begins"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=64, help="about how many are timed in a call")
parser.add_argument("--capacities", type=int, nargs="+", default=[256, 8192])
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
args = parser.parse_args()

mp.init(threads=args.threads)
torch.set_num_threads(args.threads)
prompt = mp.io.Tokenizer.from_pretrained(args.model).encode(PROMPT).tolist()
ours = mp.models.from_pretrained(args.model)
theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)


def with_mpipar(most: int, eos: int) -> list[int]:
    return ours.generate(prompt, most, temperature=0, eos=eos).tolist()[len(prompt) :]


def with_transformers(most: int, eos: int) -> list[int]:
    tokens = torch.tensor([prompt])
    options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": eos, "pad_token_id": eos}
    return theirs.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()


def seconds(generate, expected: list[int]) -> float:
    time.sleep(0.3)  # until the other system's threads have stopped spinning
    before = time.perf_counter()
    found = generate(expected[-1])
    after = time.perf_counter()
    if found != expected:
        raise SystemExit(f"the tokens differ: {found} and {expected}")
    return after - before


text = ours.generate(prompt, args.tokens, temperature=0).tolist()[len(prompt) :]
text = text[: max(map(text.index, text)) + 1]  # it ends in a token that it has only once
if len(text) < 2 or len(prompt) + len(text) > min(args.capacities):
    raise SystemExit("--tokens must be at least 2, and fit into each capacity beside the prompt")
print(f"{args.model}, {args.threads} threads, {len(text) - 1} tokens after {len(prompt) + 1}, median of {args.rounds}")
print("| Capacity | mpipar, ms a token | transformers, ms a token | transformers / mpipar |\n|---|---|---|---|")
for capacity in args.capacities:
    times = {with_mpipar: [], with_transformers: []}
    for _ in range(1 + args.rounds):
        for system, found in times.items():
            first, whole = (seconds(partial(system, capacity - len(prompt)), part) for part in (text[:1], text))
            found.append(1e3 * (whole - first) / (len(text) - 1))
    mine, rival = (statistics.median(found[1:]) for found in times.values())  # the first round compiles
    print(f"| {capacity} | {mine:.1f} | {rival:.1f} | {rival / mine:.2f} |", flush=True)
