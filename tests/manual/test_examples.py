"""The examples check their own results."""

import pytest
from jobs import ROOT, run_job


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(example):
    downloads = "import transformers" in example.read_text()
    if downloads:
        pytest.importorskip("transformers.models.bert.modeling_bert")
    job = run_job(2 if downloads else 4, example)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("loss ") == 1
