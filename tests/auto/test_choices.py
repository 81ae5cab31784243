"""What `autoshard` chooses, seen in dry runs on machines that are given."""

import itertools
import re
from collections import UserDict

import numpy as np
import pytest
from autosharding import Block, Residual, cuts, plan_of, sizes, training_step

import mpipar as mp
from mpipar._auto.candidates import Space
from mpipar._auto.entry import _bytes
from mpipar._auto.scoring import Scorer
from mpipar._ir import verify

SLOW_LINK = mp.Machine(hosts=2, ranks_per_host=4, link_bytes_per_second=1e7)


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    """Each test makes dozens of plans. Those that train verify theirs."""
    monkeypatch.setattr(verify, "is_on", False)


def in_stages(model):
    mesh = mp.make_mesh(pp=2, dp=-1)
    for at, block in enumerate(model.blocks):
        mp.parallelize(block, mesh.select(pp=at), {"first.weight": [mp.Shard(0)]})
    return model


def chosen(model, *batch, **options):
    return mp.autoshard(model, model, *batch, **options)


@pytest.mark.quick
def test_many_rows_and_small_weights_cut_the_rows():
    with mp.dry_run(4):
        choice = chosen(model := Residual(32, 128), mp.zeros((32768, 32)))
        assert (sizes(choice.mesh), choice.placements, choice.plan, cuts(model)) == ({"dp": 4}, [mp.Shard(0)], {}, {})


def test_few_rows_and_large_weights_cut_the_hidden_units():
    with mp.dry_run(4):
        choice = chosen(model := Residual(1024, 4096), x := mp.zeros((8, 1024)))
        kinds = [entry.kind for entry in plan_of(choice, model, x).collectives]
        assert sizes(choice.mesh) == {"tp": 4} and choice.placements == [mp.Replicate()] and choice.shard_over is None
        by_name = {"first.weight": 1, "first.bias": 0, "second.weight": 0}
        assert choice.plan == {f"blocks.*.{name}": {"tp": mp.Shard(dim)} for name, dim in by_name.items()}
        assert kinds == ["all_reduce"] * 3


def test_one_large_image_is_cut_in_space_and_only_halos_and_sums_travel():
    with mp.dry_run(4):
        model = mp.nn.Sequential(mp.nn.Conv2d(3, 16, 3, padding=1), mp.relu, mp.nn.Conv2d(16, 3, 3, padding=1))
        x = mp.zeros((1, 3, 1024, 1024))
        choice = mp.autoshard(model, lambda x: mp.mse_loss(model(x), x), x)
        received = sum(entry.bytes_received for entry in plan_of(choice, model, x).collectives)
    assert set(choice.placements) <= {mp.Shard(2), mp.Shard(3)} and received < x.size * 4 / 20


@pytest.mark.parametrize(("rows", "width"), [(64, 1024), (1024, 1024), (16384, 256)])
@pytest.mark.slow
def test_no_mesh_of_two_axes_in_either_order_is_faster_across_a_slow_link(rows, width):
    plan = {"blocks.*.first.weight": 1, "blocks.*.first.bias": 0, "blocks.*.second.weight": 0}
    with mp.dry_run(8, machine=SLOW_LINK):
        x, by_hand = mp.zeros((rows, width)), []
        for tp, order in itertools.product((1, 2, 4, 8), (1, -1)):
            mesh = mp.make_mesh(**dict([("dp", 8 // tp), ("tp", tp)][::order]))
            model = Residual(width, 4 * width)
            mp.parallelize(model, mesh, {path: {"tp": mp.Shard(dim)} for path, dim in plan.items()})
            rows = mp.shard_tensor(x, mesh, {"dp": mp.Shard(0)})
            by_hand.append(training_step(model, model, "dp").plan(rows).simulate().duration)
        assert chosen(Residual(width, 4 * width), x).seconds < 1.02 * min(by_hand) < max(by_hand) / 2


def test_the_machine_decides_between_two_layouts():
    with mp.dry_run(2):
        found = [
            chosen(Residual(1024, 64), mp.zeros((1024, 1024)), machine=mp.Machine(2, link_bytes_per_second=rate))
            for rate in (1e11, 1e3)
        ]
    assert sizes(found[0].mesh) == {"dp": 2} and found[1].placements == [mp.Replicate()] and not found[1].plan


@pytest.mark.parametrize("memory", [None, "20MiB"])
def test_the_prediction_is_that_of_the_users_own_plan(memory):
    with mp.dry_run(4):
        choice = chosen(model := Residual(128, 512), x := mp.zeros((16384, 128)), memory=memory, combine="mean")
        plan = plan_of(choice, model, x)
        assert choice.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.01)
        assert choice.seconds == pytest.approx(plan.simulate().duration, rel=0.01)
    assert (plan.peak_bytes <= 20 << 20) == bool(memory)


@pytest.mark.slow
def test_only_as_many_blocks_recompute_as_memory_asks_and_a_new_choice_takes_that_back():
    with mp.dry_run(2):
        model, x = Residual(64, 512, 6), mp.zeros((8192, 64))
        free = chosen(model, x)
        counts = []
        for share in 0.85, 0.5, 1:
            choice = chosen(model, x, memory=share * free.peak_bytes + 1)
            assert plan_of(choice, model, x).peak_bytes <= share * free.peak_bytes + 1 and choice.micro_batches == 1
            counts.append(len(choice.recomputed))
    assert 0 < counts[0] < counts[1] <= 6 and counts[2] == 0 and not any("forward" in vars(x) for x in model.blocks)


def test_weights_that_do_not_fit_are_split():
    with mp.dry_run(8):
        model, x = Residual(1024, 1024, 3), mp.zeros((512, 1024))
        choice = chosen(model, x, memory=(bound := 4 * sum(p.size for p in model.parameters()) * 3 // 2))
        assert plan_of(choice, model, x).peak_bytes <= bound
        assert {path for path in model.state_dict() if path.endswith("weight")} <= set(cuts(model))


@pytest.mark.parametrize("combine", [None, "mean"])
@pytest.mark.slow
def test_the_error_names_the_least_memory_that_fits_and_changes_nothing(combine):
    with mp.dry_run(3):
        model, x = Residual(64, 256), mp.zeros((24, 64))
        with pytest.raises(mp.ArgumentError, match="no layout fits 10.0 KiB") as caught:
            chosen(model, x, memory="10KiB", combine=combine)
        assert not cuts(model) and not any("forward" in vars(x) for x in model.modules())
        least, unit = re.search(r"memory='([\d.]+)(\w+)'", str(caught.value)).groups()
        chosen(model, x, memory=least + unit, combine=combine)
        with pytest.raises(mp.ArgumentError, match=f"memory='{least}{unit}'"):
            chosen(model, x, memory=f"{0.8 * float(least)}{unit}", combine=combine)


def test_state_that_the_loss_writes_rules_micro_batches_out():
    with mp.dry_run(2):
        x, found = mp.zeros((8192, 64)), []
        for middle in mp.gelu, mp.nn.Dropout(0.5), mp.nn.BatchNorm1d(512):
            model = mp.nn.Sequential(mp.nn.Linear(64, 512), middle, mp.tanh, mp.nn.Linear(512, 64))
            try:
                found.append(mp.autoshard(model, lambda x, f=model: f(x).mean(), x, memory="6MiB", combine="mean"))
            except mp.ArgumentError:
                found.append(None)
    assert found[0].micro_batches > 1 and found[1:] == [None, None]


@pytest.mark.parametrize(
    ("middle", "results", "reason"),
    [
        (lambda: mp.gelu, lambda y: (y.mean(), y), r"returns f32\[64, 4\], which is no mean"),
        (lambda: mp.gelu, lambda y: {"loss": y.mean(), "count": (y > 0).sum()}, r"returns i64\[\]"),
        (lambda: mp.gelu, lambda y: (y.mean(), len(y)), "returns a Python int"),
        (lambda: mp.gelu, lambda y, kept={}: kept.update(last=y.max()) or y.mean(), "stores a tensor"),
        (lambda: mp.nn.BatchNorm1d(4), lambda y: y.mean(), "in train mode the loss writes state"),
    ],
)
def test_what_micro_batches_would_change_rules_them_out(middle, results, reason):
    with mp.dry_run(1), pytest.raises(mp.ArgumentError, match=f"No micro-batches were tried, since .*{reason}"):
        model = mp.nn.Sequential(mp.nn.Linear(4, 4), middle()).eval()
        mp.autoshard(model, lambda x: results(model(x)), mp.zeros((64, 4)), memory=100, combine="mean")
    assert not any(x.training for x in model.modules())


@pytest.mark.parametrize("accepts", [lambda rows: rows == 65, lambda rows: rows != 2], ids=["all", "smaller pieces"])
def test_a_loss_may_raise_anything_for_other_sizes_of_batch(accepts):
    def loss_fn(x):
        assert accepts(len(x))
        return model(x)

    with mp.dry_run(1), pytest.raises(mp.ArgumentError, match="the least that does"):
        mp.autoshard(model := Residual(4, 512, 1), loss_fn, mp.zeros((65, 4)), memory=100, combine="mean")


def test_a_mapping_that_is_no_dict_is_a_batch_too():
    with mp.dry_run(2):
        model, batch = Residual(8, 8, 1), UserDict(x=np.zeros((65536, 8), np.float32))
        choice = mp.autoshard(model, lambda batch: model(**batch), batch)
        assert list(choice.shard(batch)[0]["x"].placements) == [mp.Shard(0)]


def test_a_weight_that_pytorch_ties_is_one_weight():
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.Embedding(4096, 256), nn.Linear(256, 4096, bias=False))
    module[1].weight = module[0].weight
    with mp.dry_run(2):
        model = mp.from_torch(module)
        choice = mp.autoshard(model, lambda x: mp.cross_entropy(model(x), x), np.arange(1))
    assert list(choice.plan) == ["0.weight"] and "100% of weights cut" in str(choice).splitlines()[1]


def test_what_the_user_laid_out_stays_unless_keep_is_off():
    with mp.dry_run(4):
        model, mesh, x = Residual(32, 128), mp.make_mesh(a=2, b=2), mp.zeros((32768, 32))
        mp.parallelize(model.blocks[0].first, mesh, {"weight": {"b": mp.Shard(0)}})
        choice = chosen(model, x)
        assert choice.mesh == mesh and cuts(model)["blocks.0.first.weight"] == {"b": 0}
        assert choice.seconds == pytest.approx(plan_of(choice, model, x).simulate().duration, rel=0.01)
        assert sizes(chosen(model, x, keep=False).mesh) == {"dp": 4} and not cuts(model)


def test_stages_stay_and_get_micro_batches():
    with mp.dry_run(4):
        model, x = in_stages(Residual(256, 1024)), mp.zeros((4096, 256))
        before = [block.first.weight.mesh for block in model.blocks]
        choice = chosen(model, x, combine="mean", keep=False)
        assert [block.first.weight.mesh for block in model.blocks] == before
        assert choice.seconds == pytest.approx(plan_of(choice, model, x).simulate().duration, rel=0.01)
        assert choice.micro_batches > 2 and choice.seconds < 0.75 * chosen(model, x).seconds


@pytest.mark.parametrize(
    ("rows", "options", "prepare", "word"),
    [
        (8, {}, None, "'blocks.*.first.weight'"),
        (8192, {"memory": "20MiB", "combine": "mean"}, None, "microbatch"),
        (8192, {"memory": "46MiB"}, None, "recompute"),
        (64, {}, in_stages, "ProcessMesh([2, 3], ['dp'])"),
    ],
)
def test_the_script_gives_the_same_plan_without_a_search(rows, options, prepare, word):
    with mp.dry_run(4):
        model, twin, x = Residual(256, 1024), Residual(256, 1024), mp.zeros((rows, 256))
        choice = chosen(prepare(model) if prepare else model, x, **options)
        exec(choice.script, names := {"mp": mp, "model": twin, "loss_fn": twin})
        step = training_step(twin, names["loss_fn"], names["shard_over"])
        plans = plan_of(choice, model, x), step.plan(mp.shard_tensor(x, names["mesh"], names["placements"]))
        assert cuts(twin) == cuts(model) and plans[0].peak_bytes == plans[1].peak_bytes and word in choice.script
    assert [x.bytes_received for x in plans[0].collectives] == [x.bytes_received for x in plans[1].collectives]


@pytest.mark.parametrize("stages", [(0, 1), (1, 0), None], ids=["tied to the last", "tied to the first", "two meshes"])
def test_the_script_puts_each_tensor_on_its_own_mesh(stages):
    with mp.dry_run(4):
        model, twin = Residual(8, 16), Residual(8, 16)
        for x in (model, twin) if stages else ():
            x.blocks[1].first.weight = x.blocks[0].first.weight
        for at in stages or (0, 1):
            mesh = mp.make_mesh(pp=2, tp=2).select(pp=at) if stages else mp.make_mesh(dp=1 + at, tp=-1)
            mp.parallelize(model.blocks[at], mesh, {"first.weight": {"tp": mp.Shard(1)}})
        exec(chosen(model, mp.zeros((4, 8))).script, {"mp": mp, "model": twin})
        assert [(x.mesh, x.placements) for x in twin.parameters()] == [
            (x.mesh, x.placements) for x in model.parameters()
        ]


def test_the_table_says_why_the_others_lost():
    with mp.dry_run(4):
        lines = str(chosen(Residual(1024, 4096), mp.zeros((8, 1024)), memory="150MiB")).splitlines()
    assert re.match(r"tp=4 +100% of weights cut .* chosen$", lines[1])
    assert any(re.match(r"dp=4 .*needs more than 150.0 MiB$", line) for line in lines)
    assert any(re.search(r"\d% slower: communicates longer$", line) for line in lines)


@pytest.mark.slow
def test_repeated_blocks_are_planned_as_a_few(monkeypatch):
    planned, score = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda self, *a: planned.append(len(a[0].graph.nodes)) or score(self, *a))
    with mp.dry_run(2):
        choice = chosen(model := Residual(256, 1024, 16), x := mp.zeros((512, 256)))
        assert choice.seconds == pytest.approx(plan_of(choice, model, x).simulate().duration, rel=0.01)
    assert len(planned) > 6 and sum(nodes > max(planned) / 3 for nodes in planned) == 1


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.slow
def test_the_memory_of_many_blocks_is_estimated_though_a_table_takes_most_of_that_of_few(clips, monkeypatch):
    errors, estimate = [], Scorer.estimate

    def checked(self, *arguments):
        found = estimate(self, *arguments)
        errors.append(found[0].peak_bytes / self.score(*arguments).peak_bytes)
        return found

    monkeypatch.setattr(Scorer, "estimate", checked)
    monkeypatch.setattr(Space, "near", lambda *_: [])
    with mp.dry_run(4):
        model = mp.nn.Sequential(mp.nn.Embedding(20011, 256), Residual(256, 1024, 20))
        chosen(model, mp.zeros((1024,), mp.int64), clips=clips)
    assert len(errors) > 2 and min(errors) > 0.85 and max(errors) < 1.35


def test_blocks_of_other_sizes_are_not_taken_for_repeats():
    with mp.dry_run(4):
        model = Residual(512, 8, 9)
        model.blocks[7] = Block(512, 16384)
        chosen(model, mp.zeros((16, 512)))
        assert cuts(model)["blocks.7.first.weight"] == {"tp": 1}


def test_inference_plans_no_optimizer():
    with mp.dry_run(2), mp.no_grad():
        choice = chosen(model := Residual(64, 256), x := mp.zeros((4096, 64)))
        assert choice.peak_bytes == mp.jit(model).plan(*choice.shard(x)).peak_bytes and choice.shard_over is None


@pytest.mark.parametrize(
    ("memory", "count"), [("2GiB", 2 << 30), ("2G", 2 << 30), ("1.5 GB", 15 * 10**8), ("300m", 300 << 20), (5e8, 5e8)]
)
def test_sizes(memory, count):
    assert _bytes(memory) == count


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (lambda model, x: (model, x), {}, r"autoshard\(model, loss_fn, \*batch\)"),
        (lambda model, x: (model, model, x), {"memory": "lots"}, "a size such as '2GiB'"),
        (lambda model, x: (model, model, x), {"memory": 0}, "a size such as '2GiB'"),
        (lambda model, x: (model, model, x), {"machine": "machine.json"}, "Machine.load"),
        (lambda model, x: (model, model, x), {"combine": "max"}, "'mean', 'sum' or None"),
        (lambda model, x: (model, lambda x: model(x).backward(), x), {}, "adds backward"),
        (lambda model, x: (model, model, x), {"optimizer": "SGD"}, "a class such as mp.optim.SGD"),
        (lambda model, x: (model, model, x), {"optimizer": lambda params: None}, "parameters and shard_over="),
        (lambda model, x: (model, Residual(4, 8), x), {}, "uses no tensor of the model"),
        (lambda model, x: (model, lambda x: None, x), {}, "return the loss"),
    ],
)
def test_mistakes(arguments, options, message):
    with mp.dry_run(2), pytest.raises(mp.ArgumentError, match=message):
        mp.autoshard(*arguments(Residual(4, 8), np.zeros((4, 4), np.float32)), **options)
