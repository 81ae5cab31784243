"""A small cluster on this machine: hosts that are network namespaces, and a Slurm of one node."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

SYSTEM_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def need_root_and(*programs):
    if os.geteuid():
        pytest.skip("needs root")
    if missing := [name for name in programs if not shutil.which(name, path=SYSTEM_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")


def wait_until(condition, describe, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.2)


def ip(words):
    done = subprocess.run([shutil.which("ip", path=SYSTEM_PATH), *words.split()], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


class Host:
    def __init__(self, namespace, address):
        self.namespace, self.address = namespace, address

    def enter(self, name=None):
        """The words that run a command on this host, under a host name of its own."""
        inside = [shutil.which("ip", path=SYSTEM_PATH), "netns", "exec", self.namespace, "unshare", "--uts"]
        return [*inside, "sh", "-c", f'hostname {name or self.namespace} && exec "$@"', "sh"]

    def bytes_received(self):
        counter = [*self.enter(), "cat", "/sys/class/net/wire/statistics/rx_bytes"]
        return int(subprocess.check_output(counter))


@contextmanager
def two_hosts():
    """Two hosts with one cable between them, and no other network."""
    need_root_and("ip", "unshare", "hostname")
    hosts = [Host(f"mpipar{os.getpid()}{letter}", f"192.0.2.{number}") for number, letter in enumerate("ab", 1)]
    with ExitStack() as undo:
        for host in hosts:
            try:
                ip(f"netns add {host.namespace}")
            except AssertionError as refusal:
                pytest.skip(f"cannot make a network namespace: {refusal}")
            undo.callback(ip, f"netns delete {host.namespace}")
        ip(f"-n {hosts[0].namespace} link add wire type veth peer name wire netns {hosts[1].namespace}")
        for host in hosts:
            for words in f"address add {host.address}/24 dev wire", "link set wire up", "link set lo up":
                ip(f"-n {host.namespace} {words}")
        wait_until(lambda: all("state UP" in ip(f"-n {h.namespace} link show wire") for h in hosts), lambda: "no link")
        yield hosts


def remote_shell(hosts, path):
    """Write a stand-in for ssh, which also starts its command in an empty environment."""
    cases = "".join(f"  {host.address}) namespace={host.namespace};;\n" for host in hosts)
    path.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        f"case $1 in\n{cases}  *) exit 255;;\nesac\nshift\n"
        f'exec env -i HOME="$HOME" PATH=/usr/bin:/bin:/usr/sbin:/sbin ip netns exec $namespace unshare --uts '
        'sh -c "hostname $namespace; $*"\n'
    )
    path.chmod(0o755)
    return path


SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=localhost Default=YES
"""


@contextmanager
def slurm_on(host, environment):
    """Start Slurm inside `host`, whose ports nobody else sees. Gives a function that runs one of its commands."""
    need_root_and("munged", "slurmctld", "slurmd", "sbatch")
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # short, for the sockets
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 wants systemd, even when unused
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        environment = environment | {"SLURM_CONF": str(folder / "slurm.conf")}
        log = undo.enter_context((folder / "daemons.log").open("w"))

        def start(program, *arguments):
            command = [*host.enter("localhost"), shutil.which(program, path=SYSTEM_PATH), *arguments]
            daemon = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            undo.callback(daemon.wait, 30)
            undo.callback(daemon.terminate)

        def run(*words, cwd=None):
            command = [*host.enter("localhost"), *map(str, words)]
            done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=60)
            assert not done.returncode, done.stderr + logged()
            return done.stdout.strip()

        logged = (folder / "daemons.log").read_text
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start("munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.socket").exists, logged, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: run("sinfo", "--noheader", "--format=%T") == "idle", logged, 30)
        undo.callback(wait_until, lambda: not run("squeue", "--noheader"), logged, 30)
        undo.callback(run, "scancel", "--partition=all")
        yield run
