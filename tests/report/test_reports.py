"""`Plan.save` and `mp.visualize`."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import mpipar as mp
from mpipar._report.text import byte_size, rank_list

pytestmark = pytest.mark.quick


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def product_plan(axis="tp", file="model.py"):
    with mp.dry_run(6):
        mesh = mp.make_mesh(dp=2, **{axis: 3})
        x = mp.zeros((5, 7), mesh=mesh, placements=[mp.Shard(0), mp.Shard(1)])
        w = mp.zeros((7, 4), mesh=mesh, placements={axis: mp.Shard(0)})
        return mp.jit(eval(compile("lambda x, w: mp.tanh(x @ w)", file, "eval"))).plan(x, w)


def test_the_page_shows_mesh_blocks_memory_collectives_and_schedule(tmp_path):
    plan = product_plan()
    plan.save(tmp_path / "plan.html")
    page = Page(tmp_path / "plan.html")
    pairs = set(zip(page.texts, page.texts[1:]))
    assert "mesh(dp=2, tp=3)" in page.texts
    assert {("rank 0", "0:3, 0:3"), ("rank 5", "3:5, 6:7"), ("ranks 1,4", "3:6, 0:4")} <= pairs
    assert ("5", byte_size(plan.for_rank(5).peak_bytes)) in pairs
    assert (f"{2 * 3 * 4 * 4} B", "model.py:1") in pairs
    assert {"compute", "transfer", "wait"} <= {found.get("class") for _, found in page.tags if "title" in found}


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    axis, file = "<img src=x>&amp;", '"><script>alert(1).py'
    product_plan(axis, file).save(tmp_path / "plan.html")
    page = Page(tmp_path / "plan.html")
    assert f"mesh(dp=2, {axis}=3)" in page.texts and f"{file}:1" in page.texts
    assert not [tag for tag, found in page.tags if tag in ("script", "img", "link") or {"src", "href"} & set(found)]


def test_a_pipeline_has_a_row_for_each_stage_with_its_micro_batches(tmp_path):
    with mp.dry_run(64):
        mesh = mp.make_mesh(pp=2, dp=32)
        model = mp.nn.Sequential(mp.nn.Linear(2048, 2048), mp.nn.Linear(2048, 2048))
        for stage in range(2):
            mp.parallelize(model[stage], mesh.select(pp=stage), {})
        x = mp.zeros((2**15, 2048), mesh=mesh.select(pp=0), placements=[mp.Shard(0)])
        loss = mp.microbatch(lambda x: model(x).sum(), 4, combine="sum", schedule="1f1b", split="strided")
        mp.jit(lambda x: loss(x).backward()).plan(x).save(tmp_path / "plan.html")
    page = Page(tmp_path / "plan.html")
    assert [found.get("class") for _, found in page.tags].count("lane") == 2
    assert {"ranks 0-31", "ranks 32-63"} <= set(page.texts)
    tips = [found["title"] for _, found in page.tags if found.get("class") == "forward" and "title" in found]
    assert {re.search(r"micro-batch (\d)", tip)[1] for tip in tips} == set("0123")


def test_a_plan_that_does_nothing_has_a_page(tmp_path):
    with mp.dry_run(1):
        mp.jit(lambda: None).plan().save(tmp_path / "plan.html")
    assert "Plan for 1 rank" in Page(tmp_path / "plan.html").texts


def test_bad_arguments_to_a_plan(tmp_path):
    with pytest.raises(mp.ArgumentError, match="cannot write the plan"):
        product_plan().save(tmp_path / "no" / "plan.html")
    with pytest.raises(mp.ArgumentError, match="ranks 0 to 5"):
        product_plan().for_rank(6)


def test_visualize_draws_uneven_and_empty_blocks(capsys):
    with mp.dry_run(6):
        mesh = mp.make_mesh(dp=2, tp=3)
        mp.visualize(mp.zeros((5, 4), mesh=mesh, placements=[mp.Shard(0), mp.Shard(1)]))
    assert capsys.readouterr().out == (
        "f32[5@dp, 4@tp] on mesh(dp=2, tp=3)\n"
        "+------------+------------+------------+\n"
        "|   rank 0   |   rank 1   |   rank 2   |\n"
        "| [0:3, 0:2] | [0:3, 2:4] | [0:3, 4:4] |\n"
        "+------------+------------+------------+\n"
        "|   rank 3   |   rank 4   |   rank 5   |\n"
        "| [3:5, 0:2] | [3:5, 2:4] | [3:5, 4:4] |\n"
        "+------------+------------+------------+\n"
    )


@pytest.mark.mpi
def test_visualize_prints_once_and_communicates_nothing(capsys):
    x = mp.shard_tensor(np.arange(5.0), mp.make_mesh(dp=-1), [mp.Shard(0)])
    with mp.forbid_collectives():
        mp.visualize(x.sum())
    printed = capsys.readouterr().out
    assert ("[scalar]" in printed) == (mp.rank() == 0)
    assert ("the sum of what its ranks along dp hold" in printed) == (mp.rank() == 0 and mp.world_size() > 1)


def test_a_large_layout_is_drawn_in_part(capsys):
    with mp.dry_run(4096):
        mp.visualize(mp.zeros((64, 3, 64), mesh=mp.make_mesh(a=64, b=64), placements=[mp.Shard(0), mp.Shard(2)]))
    printed = capsys.readouterr().out
    assert printed.count("\n") == 50 and "rank 4095" in printed and "[63:64, 0:3, 63:64]" in printed
    with pytest.raises(mp.DTypeError, match="draws a Tensor"):
        mp.visualize(np.zeros(3))


@pytest.mark.parametrize(
    ("ranks", "text"), [([3], "3"), ([1, 0], "0,1"), ([0, 1, 2, 3, 8], "0-3,8"), (range(1, 64, 2), "1,3,...,63")]
)
def test_sets_of_ranks(ranks, text):
    assert rank_list(ranks) == text
