"""Fine-tunes a sentence encoder from the Hugging Face Hub to tell praise from complaints, on padded batches.

pip install ".[torch]" transformers
mpirun -n 2 python examples/hub_classifier.py
"""

import itertools
from functools import partial

import numpy as np
import torch
import transformers

import mpipar as mp

NAME = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = "soup", "hotel room", "film", "new keyboard that I bought last week", "train to the coast", "lecture"
OPINIONS = (
    ("awful", "a waste of money", "so dull that I gave up", "worse than I had feared", "terrible"),
    ("great", "worth every penny", "a joy from start to finish", "better than I had hoped", "wonderful"),
)

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)  # for the new classifier head
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
mesh = mp.make_mesh(dp=-1)
model = mp.parallelize(mp.from_torch(transformers.AutoModelForSequenceClassification.from_pretrained(NAME)), mesh)
optimizer = mp.optim.AdamW(model.parameters(), lr=1e-4, shard_over="dp")


def batches(things, **options):
    examples = [
        {**tokenizer(f"The {thing} was {opinion}."), "labels": label}
        for label, opinions in enumerate(OPINIONS)
        for thing, opinion in itertools.product(things, opinions)
    ]
    # Each new length is traced and compiled once, so lengths are rounded up. The mask is padded with 0 too.
    padded = partial(mp.io.pad_batch, multiple=32)
    return mp.io.DataLoader(examples, 10, mesh=mesh, placements={"dp": mp.Shard(0)}, collate_fn=padded, **options)


@mp.jit
def step(batch):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


model.train()
training = batches(THINGS[:-1], shuffle=True)
losses = [step(batch).item() for _ in range(3) for batch in training]

model.eval()
with mp.no_grad():
    hits = [(model(**batch).logits.argmax(-1) == batch["labels"]).mean().item() for batch in batches(THINGS[-1:])]
mp.print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, held-out accuracy {np.mean(hits):.0%}")
assert np.mean(hits) >= 0.9
