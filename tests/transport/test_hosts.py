"""Real jobs whose collectives go in stages between hosts, or through MPI's own calls."""

import json
import subprocess
import sys

import pytest
from cluster import remote_shell, two_hosts
from jobs import MPIRUN, job_environment, run_script
from watched import assert_one_message, line, run_watched

TRANSFERS_IN_FLIGHT = """
    import time
    mesh, rng, r = mp.make_mesh(x=-1), np.random.default_rng(0), mp.rank()
    addends = [rng.integers(-99, 99, (5, size, 3)).astype("f4") for size in (40_000, 1, 9, 2_000, 0, 40_001)]
    cuts = [mp.Replicate(), mp.Shard(0), mp.Shard(1)]

    @mp.jit
    def settled(pending):
        return [mp.reshard(mp.reshard(x, mesh, [cuts[n % 3]]), mesh, [cuts[n // 3]]) for n, x in enumerate(pending)]

    pending = [mp.from_local(x[r], mesh, [mp.Partial()]) for x in addends]
    for turn in range(6):
        time.sleep(0.02 * (r == turn))
        for ours, parts in zip(settled(pending), addends):
            np.testing.assert_array_equal(ours.local, parts.sum(0)[ours.local_slices])
    stages = [stage for entry in settled.plan(pending).collectives for stage in entry.stages]
    mp.print(sorted({(stage.call == "Isend", stage.leaves_host) for stage in stages}))
"""


@pytest.mark.parametrize("way", ["mpi", "messages"], ids=["library", "messages"])
def test_transfers_of_all_sizes_overtake_each_other_on_hosts_of_three_and_two_ranks(way, tmp_path):
    job = run_script(5, tmp_path, TRANSFERS_IN_FLIGHT, MPIR_CVAR_NUM_CLIQUES=2, MPIPAR_COLLECTIVES=way)
    assert job.returncode == 0, job.stderr
    assert job.stdout.strip() == str([(way == "messages", False), (way == "messages", True)])


@pytest.mark.parametrize("before", ["", "x.numpy()"], ids=["first", "later"])
@pytest.mark.parametrize("other", ["y", "mp.concatenate([y[:, None]] * 99, 1)"], ids=["alike", "longer"])
def test_collectives_of_the_library_do_not_pair_up_when_ranks_disagree(before, other, tmp_path):
    source = f"{before}\nif r: print('got', (x).numpy())\nelse: print('got', {other}.numpy(), 'too')"
    job = run_watched(3, tmp_path, source, MPIPAR_COLLECTIVES="mpi")
    assert_one_message(job, "ranks disagree", "rank 0:", line(tmp_path, "too"), "ranks 1, 2:", line(tmp_path, "(x)."))
    assert "got" not in job.stdout


BLOCKING_BEHIND_A_TICKET = """
    import time
    world, host, cut = mp.make_mesh(x=-1), mp.ProcessMesh([0, 2, 4], ["h"]), [mp.Shard(0)]
    comm = world.comm()

    @mp.jit
    def f(x, pending):
        whole = mp.reshard(x, world, [mp.Replicate()])
        total = mp.tanh(mp.reshard(pending, host, [mp.Replicate()]))
        return mp.local_map(comm.allreduce, [cut], cut, (6,))(x), whole * 2, total

    x = mp.shard_tensor(np.ones(6), world, cut)
    pending = mp.from_local(np.ones(3000), host, [mp.Partial()], shape=(3000,))
    for _ in range(3):
        time.sleep(0.3 * (mp.rank() == 0))
        assert f(x, pending)[0].tolist() == [6] * 6
"""

BLOCKING_WITH_A_MESSAGE_OWED = """
    from mpipar._runtime.session import session
    from mpipar._sharding.network import Network
    session().network = Network(np.array([0, 0, 0, 1]), 2)  # as on hosts of 9 ranks and 1: the last has only messages
    mesh, cut = mp.make_mesh(x=-1), [mp.Shard(0)]
    comm = mesh.comm()

    @mp.jit
    def f(x, pending):
        total = mp.reshard(pending, mesh, [mp.Replicate()])
        return mp.local_map(comm.allreduce, [cut], cut, (4,))(x), total * 2

    x, pending = mp.shard_tensor(np.ones(4), mesh, cut), mp.from_local(np.ones(3), mesh, [mp.Partial()], shape=(3,))
    for _ in range(3):
        assert [y.tolist() for y in f(x, pending)] == [[4] * 4, [8] * 3]
"""

AFTER_AN_INTERRUPT = """
    import signal
    x = mp.shard_tensor(np.arange(12.0), mp.make_mesh(x=-1), [mp.Shard(0)])
    endless = mp.jit(lambda x: mp.while_loop(lambda c: c.sum() > -1, lambda c: (c + c.mean()) / 2, x))
    endless(x - 100)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        mp.barrier()
        signal.setitimer(signal.ITIMER_REAL, 1 + 0.1 * mp.rank())
        endless(x)
    except KeyboardInterrupt:
        assert x.numpy().sum() == 66
"""

AFTER_RUNNING_OUT = """
    import contextlib
    from mpi4py import MPI
    mesh, kept = mp.make_mesh(x=-1), []
    x = mp.shard_tensor(np.arange(12.0), mesh, [mp.Shard(0)])
    x.numpy()
    with contextlib.suppress(MPI.Exception):
        while len(kept) < 5000:
            kept.append(MPI.COMM_SELF.Dup())
    with contextlib.suppress(mp.CommunicationError):
        mp.from_local(np.ones(3000), mesh, [mp.Partial()], shape=(3000,)).numpy()
    assert x.sum().item() == 66
"""


@pytest.mark.parametrize(
    "ranks, source",
    [(6, BLOCKING_BEHIND_A_TICKET), (4, BLOCKING_WITH_A_MESSAGE_OWED), (3, AFTER_AN_INTERRUPT), (3, AFTER_RUNNING_OUT)],
    ids=["blocking local_map", "owed message", "interrupt", "no communicators"],
)
def test_no_ticket_holds_up_its_channel_for_ever(ranks, source, tmp_path):
    settings = {"MPIR_CVAR_NUM_CLIQUES": ranks // 3, "MPIPAR_COLLECTIVES": "mpi", "MPIPAR_TIMEOUT": 10}
    job = run_script(ranks, tmp_path, source, **settings)
    assert job.returncode == 0, job.stderr


INTERRUPTED_ON_ONE_RANK = """
    import contextlib, signal
    first = mp.ProcessMesh([0], ["stage"])

    @mp.jit
    def long_on_the_first(x):
        many = mp.ones((100_000, 7), mesh=first) * mp.reshard(x, first, [mp.Replicate()])
        return mp.scan(lambda c, _: (mp.sin(c), None), many, None, length=10_000)[0]

    x.numpy()
    signal.signal(signal.SIGUSR2, signal.default_int_handler)
    pids = mesh.comm().allgather(os.getpid())
    with contextlib.suppress(KeyboardInterrupt):
        long_on_the_first(x)
        time.sleep(0.5)
        os.kill(pids[0], signal.SIGUSR2)
    mp.cumsum(x).numpy()
"""


def test_an_interrupt_of_a_call_that_others_have_finished_is_reported(tmp_path):
    job = run_watched(2, tmp_path, INTERRUPTED_ON_ONE_RANK, MPIPAR_COLLECTIVES="mpi", MPIPAR_TIMEOUT=10)
    assert_one_message(job, "ranks disagree", "rank 0: going on after an interrupt", "StopSignal", "rank 1:")


def test_a_bad_setting_is_refused(tmp_path):
    job = run_script(1, tmp_path, "mp.rank()", MPIPAR_COLLECTIVES="fast")
    assert job.returncode and "MPIPAR_COLLECTIVES must be 'auto', 'mpi' or 'messages', not 'fast'" in job.stderr


ON_THE_CABLE = """
import json, pathlib, numpy as np, mpipar as mp
mesh = mp.ProcessMesh([3, 0, 4, 1, 2], ["x"])
pending = mp.from_local(np.full(1_000_000, mp.rank(), np.float32), mesh, [mp.Partial()])
counts = []
for _ in range(2):
    assert (mp.reshard(pending * 1, mesh, [mp.Replicate()]).local == 10).all()
    mp.barrier()
    counts.append(int(pathlib.Path("/sys/class/net/wire/statistics/rx_bytes").read_text()))
    mp.barrier()
mp.print(json.dumps(counts))
"""


def test_an_all_reduce_puts_its_tensor_on_the_cable_once_each_way(tmp_path):
    with two_hosts() as (first, second):
        launcher = "-launcher", "ssh", "-launcher-exec", remote_shell([first, second], tmp_path / "ssh")
        places = "-localhost", first.address, "-hosts", f"{first.address}:3,{second.address}:2", "-n", "5"
        command = [*first.enter(), "timeout", "120", MPIRUN, *launcher, *places, sys.executable, "-c", ON_THE_CABLE]
        job = subprocess.run(command, env=job_environment(UCX_TLS="tcp,self"), capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    before, after = json.loads(job.stdout.splitlines()[-1])
    assert 4e6 < after - before < 4.5e6
