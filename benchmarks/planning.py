"""Seconds to trace and plan a training step of the default GPT for one rank: `planning.py RANKS [DEPTH [ROWS]]`."""

import json
import sys
import time

import mpipar as mp

ranks, depth, rows = [*map(int, sys.argv[1:]), 1, 1][:3]
began = time.perf_counter()
with mp.dry_run(ranks, ranks - 1):
    mesh = mp.make_mesh(dp=-1, tp=2)
    model = mp.models.GPT(layers=2 * depth, mesh=mesh)
    optimizer = mp.optim.AdamW(model.parameters(), shard_over="dp")
    loss_of = mp.microbatch(lambda x, y: mp.cross_entropy(model(x), y), 2, combine="mean", split="strided")

    @mp.jit
    def step(x, y):
        loss_of(x, y).backward()
        mp.optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    tokens = (mp.zeros((4 * ranks * rows, 64), mp.int64, mesh=mesh, placements={"dp": mp.Shard(0)}) for _ in "xy")
    lines = len(str(step.plan(*tokens)).splitlines())
print(json.dumps({"seconds": time.perf_counter() - began, "lines": lines}))
