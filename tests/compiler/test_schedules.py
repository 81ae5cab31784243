"""Order, pairing and memory of plans, from one process and without data."""

import functools
import itertools

import pytest
from jobs import run_script
from oracles import kinds

import mpipar as mp
from mpipar import Shard, nn

STAGES, PIECES = 4, 16


@functools.cache
def pipeline(schedule, pieces=PIECES):
    with mp.dry_run(STAGES):
        mesh = mp.make_mesh(pp=STAGES)
        stages = [
            nn.Sequential(*(f for _ in range(4) for f in (nn.Linear(64, 64, bias=False), mp.tanh)))
            for _ in range(STAGES)
        ]
        model = nn.Sequential(*(mp.parallelize(stage, mesh.select(pp=i)) for i, stage in enumerate(stages)))
        first = mp.parallelize(nn.LayerNorm(64), mesh.select(pp=0))  # so that the first stage has input gradients too
        loss_of = mp.microbatch(lambda x: model(first(x)).mean(), pieces, combine="mean", schedule=schedule)
        return mp.jit(lambda x: loss_of(x).backward()).plan(mp.zeros((pieces * 256, 64), mesh=mesh.select(pp=0)))


def equal_costs(work):
    return float(work.flops > 0)


def bubble(schedule):
    simulation = pipeline(schedule).simulate(equal_costs)
    assert {rank.busy for rank in simulation.ranks} == {3 * 4 * PIECES}
    return simulation.duration / simulation.ranks[0].busy - 1


def units(timeline):
    """Such as "F0 F1 B0", with weight gradients as W where they are not part of their backward pass."""
    work = [
        (s.work.phase[0].upper(), s.work.micro_batch) for s in timeline.spans if s.state == "compute" and s.work.flops
    ]
    runs = [f"{phase}{piece}" for (phase, piece), _ in itertools.groupby(work)]
    return " ".join(dict.fromkeys(runs))


def test_bubbles():
    textbook = (STAGES - 1) / PIECES
    for schedule in "gpipe", "1f1b":  # a little less, as a stage sends its gradient on before its last weight gradient
        assert bubble(schedule) == pytest.approx(textbook * 11 / 12)
    assert bubble("zero_bubble") <= bubble("1f1b") / 2
    assert bubble("sequential") > 2


def test_1f1b_keeps_the_activations_of_few_micro_batches():
    peaks = {s: [r.activation_bytes for r in pipeline(s).simulate().ranks] for s in ("gpipe", "1f1b", "zero_bubble")}
    assert max(peaks["1f1b"]) <= 0.35 * max(peaks["gpipe"])
    assert max(peaks["zero_bubble"]) <= 0.6 * max(peaks["gpipe"])


@pytest.mark.parametrize(
    "schedule, pieces, stage, expected",
    [
        ("sequential", 2, 0, "F0 B0 W0 F1 B1 W1"),
        ("gpipe", 3, 3, "F0 F1 F2 B0 W0 B1 W1 B2 W2"),
        ("1f1b", 4, 2, "F0 F1 B0 W0 F2 B1 W1 F3 B2 W2 B3 W3"),
        ("1f1b", 2, 0, "F0 F1 B0 W0 B1 W1"),
        ("zero_bubble", 4, 2, "F0 F1 B0 F2 B1 F3 B2 W0 B3 W1 W2 W3"),
    ],
)
def test_order(schedule, pieces, stage, expected):
    assert units(pipeline(schedule, pieces).simulate().ranks[stage]) == expected


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble"])
def test_each_send_has_its_receive_on_the_neighbour_in_the_same_order(schedule):
    plans = [pipeline(schedule).for_rank(rank) for rank in range(STAGES)]
    for rank in range(STAGES - 1):
        ends = f"ranks [{rank + 1}]"
        sides = [[c for c in plan.collectives if ends in c.what] for plan in plans[rank : rank + 2]]
        near, far = sides[0], [c for c in sides[1] if f"ranks [{rank + 2}]" not in c.what]
        assert kinds(near) == ["send_recv"] * 2 * PIECES
        assert [(c.what, c.why) for c in near] == [(c.what, c.why) for c in far]
        assert all(sorted((a.bytes_received, b.bytes_received)) == [0, 256 * 64 * 4] for a, b in zip(near, far))


def transformer(world, tp, pieces=1, schedule="interleave", rank=0, prepare=lambda model: None, **options):
    with mp.dry_run(world, rank):
        mesh = mp.make_mesh(dp=-1, tp=tp)
        model = mp.models.GPT(layers=4, mesh=mesh)
        prepare(model)
        optimizer = mp.optim.AdamW(model.parameters(), **options)

        @mp.jit
        def step(x):
            loss_of = mp.microbatch(
                lambda x: mp.cross_entropy(model(x), x), pieces, combine="mean", schedule=schedule, split="strided"
            )
            loss_of(x).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step.plan(mp.zeros((8 * mesh.size("dp"), 64), mp.int64, mesh=mesh, placements={"dp": Shard(0)}))


def test_tensor_parallelism_needs_four_all_reduces_a_block():
    activations = [c for c in transformer(2, 2).collectives if "64, 128]" in c.what.split("->")[0] and "8@dp" in c.what]
    assert kinds(activations) == ["all_reduce"] * (4 * 4 + 2)  # and one each way for the cut table of tokens


def test_interleaving_hides_what_sequential_order_exposes():
    def idle(schedule):
        simulation = transformer(2, 2, 2, schedule).simulate(lambda w: 3e-5 if w.communicates else w.seconds)
        return simulation.duration - simulation.ranks[0].busy

    assert idle("interleave") < 0.25 * idle("sequential")


def test_gradients_travel_in_buckets_that_start_during_the_backward_pass():
    plan = transformer(4, 1)
    assert 1 < sum(c.why == "gradient" for c in plan.collectives) <= 3
    lines = str(plan).splitlines()
    first_bucket = next(n for n, line in enumerate(lines) if ": gradient" in line)
    assert any("dot" in line for line in lines[first_bucket:])


def test_zero_and_recomputation_lower_the_peak():
    def recomputed(model):
        for block in model.blocks:
            block.forward = mp.recompute(block.forward)

    plain, state = transformer(8, 1), transformer(8, 1, shard_over="dp")
    weights = transformer(8, 1, prepare=lambda model: mp.shard_parameters(model, "dp"))
    assert weights.peak_bytes < state.peak_bytes < plain.peak_bytes
    temporaries = [
        p.simulate().ranks[0].activation_bytes for p in (transformer(1, 1, prepare=recomputed), transformer(1, 1))
    ]
    assert temporaries[0] < 0.6 * temporaries[1]


def test_any_rank_of_a_large_world_can_be_planned():
    small, large = transformer(8, 2), transformer(1024, 2, rank=777)
    assert (large.rank, large.world_size, kinds(large.collectives)) == (777, 1024, kinds(small.collectives))


def test_planning_does_not_start_mpi(tmp_path):
    source = """
        import sys
        with mp.dry_run(64, 5):
            x = mp.shard_tensor(np.ones((128, 3)), mp.make_mesh(dp=-1), [mp.Shard(0)])
            print(x.local_slices[0], mp.jit(mp.sum).plan(x).collectives[0].kind, "mpi4py.MPI" in sys.modules)
    """
    assert run_script(1, tmp_path, source).stdout.strip() == "slice(10, 12, None) all_reduce False"


def test_a_collective_within_each_stage_does_not_tie_the_stages_together():
    """The loss counts its labels over dp on every stage, but each stage's ranks only among themselves."""
    with mp.dry_run(4):
        mesh = mp.make_mesh(pp=2, dp=2)
        model = mp.models.GPT(width=512, mesh=mesh)
        loss_of = mp.microbatch(
            lambda x: mp.cross_entropy(model(x), x), 4, combine="mean", schedule="1f1b", split="strided"
        )
        plan = mp.jit(lambda x: loss_of(x).backward()).plan(
            mp.zeros((16, 64), "i8", mesh=mesh, placements={"dp": Shard(0)})
        )
    assert plan.simulate(lambda work: work.flops).ranks[-1].idle_share < 1 / 5
