"""The examples check their own results."""

import pytest
from jobs import ROOT, run_job


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(example):
    job = run_job(4, example)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("loss ") == 1
