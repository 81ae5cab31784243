"""How much of a tensor-parallel step's time on a 1 Gbit/s wire is hidden. Needs root, iproute2 and MPICH.

The step runs between two network namespaces, with the link at full speed and then limited. What it loses is
compared with the time that its bytes need at that rate.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WAYS = "sequential", "interleave with Iallreduce", "interleave"


class LibraryAllReduce:
    """Takes the place of mpipar's transfers, to show what MPI's own collective would hide when polled as often."""

    def __init__(self, world, bucket, scratch, sources, targets):
        self.comm, self.pairs = world.comm, list(zip(sources, targets))

    def start(self, tag):
        self.requests = [self.comm.Iallreduce(source, target) for source, target in self.pairs]

    def test(self):
        return all([request.Test() for request in self.requests])

    def peers(self):
        return range(self.comm.size)


def on_each_host() -> None:
    import mpipar as mp
    from mpipar._runtime import mirror

    pairs = [mp.nn.Sequential(mp.nn.Linear(512, 2048, False), mp.gelu, mp.nn.Linear(2048, 512, False)) for _ in "1234"]
    model, own, found = mp.nn.Sequential(*pairs), mirror.Transfer, {}
    mp.parallelize(model, mp.make_mesh(tp=2), {"*.0.weight": [mp.Shard(1)], "*.2.weight": [mp.Shard(0)]})
    optimizer, rows = mp.optim.SGD(model.parameters()), mp.random.normal((512, 512))

    def loss_of(h):
        for pair in pairs:
            h = h + pair(h)
        return mp.square(h).mean()

    @mp.jit
    def step(way):
        mp.microbatch(loss_of, 2, combine="mean", schedule=way.split()[0])(rows).backward()
        optimizer.step()
        optimizer.zero_grad()

    for way in WAYS:
        mirror.Transfer, marks = LibraryAllReduce if "Iallreduce" in way else own, []
        for _ in range(20):
            step(way)
            marks.append(time.perf_counter())
        wire = sum(entry.bytes_received for entry in step.plan(way).collectives) * 8e-9
        found[way] = min(b - a for a, b in zip(marks, marks[1:])), wire
    mp.print(json.dumps(found))


def measure(rate: str) -> dict:
    sys.path.insert(0, str(ROOT / "tests"))
    from cluster import remote_shell, two_hosts

    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        for host in hosts:
            shape = f"ip link set wire mtu 9000 && tc qdisc add dev wire root tbf rate {rate} burst 64kb latency 100ms"
            subprocess.run([*host.enter(), "sh", "-c", shape], check=True)
        launcher = ["-launcher", "ssh", "-launcher-exec", remote_shell(hosts, Path(folder, "ssh"))]
        places = ["-localhost", hosts[0].address, "-hosts", ",".join(host.address for host in hosts), "-n", "2"]
        mpirun = ["timeout", "300", Path(sys.executable).with_name("mpirun"), *launcher, *places]
        environment = os.environ | {"UCX_TLS": "tcp,self", "OMP_NUM_THREADS": "1"}
        output = subprocess.check_output(
            [*hosts[0].enter(), *mpirun, sys.executable, __file__, "rank"], env=environment
        )
    return json.loads(output.splitlines()[-1])


if sys.argv[1:] == ["rank"]:
    on_each_host()
else:
    rounds = [[measure(rate) for rate in ("100gbit", "1gbit")] for _ in range(3)]
    print("\n| Schedule | free link, ms | 1 Gbit/s, ms | on the wire, ms | hidden |\n|---|---|---|---|---|")
    for way in WAYS:
        (free, wire), (limited, _) = (min(found[way] for found in side) for side in zip(*rounds))
        print(
            f"| {way} | {1e3 * free:.0f} | {1e3 * limited:.0f} | {1e3 * wire:.0f} | {1 - (limited - free) / wire:.0%} |"
        )
