"""How much of a tensor-parallel step's time on a 1 Gbit/s wire is hidden. Needs root, iproute2 and MPICH.

The step runs between two network namespaces, with the link at full speed and then limited. What it loses is
compared with the time that its bytes need at that rate.
"""

import json
import sys
import time

from link import across_link

WAYS = ("sequential", "messages"), ("interleave", "mpi"), ("interleave", "messages")
"""Schedules, each with a setting for collectives."""


def on_each_host(schedule: str, collectives: str) -> None:
    import mpipar as mp

    mp.init(collectives=collectives)
    pairs = [mp.nn.Sequential(mp.nn.Linear(512, 2048, False), mp.gelu, mp.nn.Linear(2048, 512, False)) for _ in "1234"]
    model = mp.nn.Sequential(*pairs)
    mp.parallelize(model, mp.make_mesh(tp=2), {"*.0.weight": [mp.Shard(1)], "*.2.weight": [mp.Shard(0)]})
    optimizer, rows = mp.optim.SGD(model.parameters()), mp.random.normal((512, 512))

    def loss_of(h):
        for pair in pairs:
            h = h + pair(h)
        return mp.square(h).mean()

    @mp.jit
    def step():
        mp.microbatch(loss_of, 2, combine="mean", schedule=schedule)(rows).backward()
        optimizer.step()
        optimizer.zero_grad()

    marks = []
    for _ in range(20):
        step()
        marks.append(time.perf_counter())
    wire = sum(entry.bytes_received for entry in step.plan().collectives) * 8e-9
    mp.print(json.dumps([min(b - a for a, b in zip(marks, marks[1:])), wire]))


def measure(rate: str, way: tuple[str, str]) -> list[float]:
    return json.loads(across_link(rate, __file__, *way).splitlines()[-1])


if sys.argv[1:]:
    on_each_host(*sys.argv[1:])
else:
    print(
        "\n| Schedule | collectives | free link, ms | 1 Gbit/s, ms | on the wire, ms | hidden |"
        + "\n"
        + "|---" * 6
        + "|"
    )
    for way in WAYS:
        rounds = [[measure(rate, way) for rate in ("100gbit", "1gbit")] for _ in range(3)]
        (free, wire), (limited, _) = map(min, zip(*rounds))
        times = " | ".join(f"{1e3 * seconds:.0f}" for seconds in (free, limited, wire))
        print(f"| {' | '.join(way)} | {times} | {1 - (limited - free) / wire:.0%} |")
