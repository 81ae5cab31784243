"""The examples check their own results."""

import pytest
from jobs import ROOT, run_job


def case(example):
    downloads = "import transformers" in example.read_text()
    return pytest.param(example, downloads, id=example.stem, marks=[pytest.mark.slow] * downloads)


@pytest.mark.parametrize(("example", "downloads"), [*map(case, sorted((ROOT / "examples").glob("*.py")))])
def test_example(example, downloads):
    if downloads:
        pytest.importorskip("transformers.models.bert.modeling_bert")
    job = run_job(2 if downloads else 4, example)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("loss ") == 1
