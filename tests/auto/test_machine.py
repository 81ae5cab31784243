import dataclasses
import json

import pytest
from jobs import run_script

import mpipar as mp
from mpipar._runtime.session import session


def test_all_ranks_measure_the_same_machine_once_and_refuse_to_plan_different_things(tmp_path):
    job = run_script(
        3,
        tmp_path,
        """
        machine = mp.Machine.measure()
        assert machine == mp.Machine.measure() != mp.Machine(2, 2, memory_bytes=machine.memory_bytes)
        open(f"rank{mp.rank()}", "w").write(repr(machine))
        machine.save("machine.json")
        model = mp.nn.Linear(4, 4)
        mp.autoshard(model, model, np.ones((8, 4), np.float32), memory=10**9 + mp.rank())
        """,
        MPIR_CVAR_NUM_CLIQUES=2,
    )
    machine = mp.Machine.load(tmp_path / "machine.json")
    assert {path.read_text() for path in tmp_path.glob("rank?")} == {repr(machine)}
    assert (machine.hosts, machine.ranks_per_host) == (2, 2) and machine.memory_bytes > 1 << 20
    assert job.returncode and "the same model, loss, shapes and settings" in job.stderr


@pytest.mark.mpi
def test_a_file_gives_the_machine_back(tmp_path):
    path = session().world.share(tmp_path, "a folder")[0] / "machine.json"
    machine = mp.Machine(3, 5, flops_per_second=1.25e10, memory_bytes=7 << 30)
    machine.save(path)
    assert mp.Machine.load(path) == machine and json.loads(path.read_text()) == dataclasses.asdict(machine)


def test_a_file_may_leave_fields_out(tmp_path):
    (tmp_path / "part.json").write_text('{"hosts": 2}')
    assert mp.Machine.load(tmp_path / "part.json") == mp.Machine(hosts=2)


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b"\xff\x00", b'{"host": 2}', b'{"hosts": 0}', b'{"link_latency": NaN}', b'{"hosts": 1.5}']
)
def test_a_file_that_is_no_machine_is_refused(content, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(mp.FormatError, match=r"bad does not describe a machine.*mpipar doctor"):
        mp.Machine.load(tmp_path / "bad")


def test_a_simulation_follows_the_rates():
    def duration(**rates):
        with mp.dry_run(2, machine=mp.Machine(2, **rates)):
            x = mp.zeros((2048, 2048), mesh=mp.make_mesh(tp=2), placements=[mp.Shard(1)])
            plan = mp.jit(lambda x: mp.relu(x @ x.T)).plan(x)
        assert plan.simulate().duration == plan.simulate(mp.Machine(2, **rates)).duration
        return plan.simulate().duration

    base = duration(flops_per_second=1e11, link_bytes_per_second=1e9)
    assert duration(flops_per_second=5e10, link_bytes_per_second=1e9) - base == pytest.approx(2048**3 / 1e11)
    assert duration(flops_per_second=1e11, link_bytes_per_second=5e8) - base == pytest.approx(4 * 2048**2 / 1e9)
