"""Runs a script on two hosts that are network namespaces, a rank on each. Needs root, iproute2 and MPICH."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MPIRUN = "timeout", "900", Path(sys.executable).with_name("mpirun")


def across_link(rate: str, *arguments: str) -> str:
    """The output of `python arguments...`, when the link carries a `rate` such as `1gbit` each way."""
    sys.path.insert(0, str(ROOT / "tests" / "helpers"))
    from cluster import remote_shell, two_hosts

    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        for host in hosts:
            shape = f"ip link set wire mtu 9000 && tc qdisc add dev wire root tbf rate {rate} burst 64kb latency 100ms"
            subprocess.run([*host.enter(), "sh", "-c", shape], check=True)
        launcher = ["-launcher", "ssh", "-launcher-exec", remote_shell(hosts, Path(folder, "ssh"))]
        places = ["-localhost", hosts[0].address, "-hosts", ",".join(host.address for host in hosts), "-n", "2"]
        environment = os.environ | {"UCX_TLS": "tcp,self", "OMP_NUM_THREADS": "1"}
        command = [*hosts[0].enter(), *MPIRUN, *launcher, *places, sys.executable, *arguments]
        return subprocess.check_output(command, env=environment, text=True)
