"""The examples check their own results."""

import re

import pytest
from jobs import ROOT, run_job


def case(example):
    downloads = "import transformers" in example.read_text()
    return pytest.param(example, downloads, id=example.stem, marks=[pytest.mark.slow] * downloads)


SMALL = {
    "wave_speed": "--size 16 --iterations 3",
    "vortex": "--size 10 --time 0.2",
    "pinn": "--size 50 --iterations 10",
}
TRAINING = [example for example in sorted((ROOT / "examples").glob("*.py")) if example.stem not in SMALL]


@pytest.mark.parametrize(("example", "downloads"), [*map(case, TRAINING)])
def test_example(example, downloads):
    if downloads:
        pytest.importorskip("transformers.models.bert.modeling_bert")
    job = run_job(2 if downloads else 4, example)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("loss ") == 1


@pytest.mark.parametrize("name", SMALL)
def test_a_science_example_gives_on_three_ranks_what_it_gives_on_one(name):
    figures = []
    for ranks in 1, 3:
        job = run_job(ranks, ROOT / "examples" / f"{name}.py", *SMALL[name].split())
        assert job.returncode == 0, job.stdout + job.stderr
        figures.append([*map(float, re.findall(r"\d+\.\d+", job.stdout))])
    assert len(figures[0]) == 3 and figures[1] == pytest.approx(figures[0], rel=1e-6)
