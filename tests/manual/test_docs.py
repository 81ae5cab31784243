"""The `python` blocks of each page run, in order, as one script."""

import textwrap

import pytest
from jobs import ROOT

import mpipar as mp
from mpipar._runtime.session import session


def script_of(text):
    """The blocks of a page, each at its own line number, so that a traceback points into the page."""
    lines, block = [], None
    for line in text.splitlines():
        if block is None:
            block = [] if line.strip() == "```python" else None
            lines.append("")
        elif line.strip() == "```":
            lines += [*textwrap.dedent("\n".join(block)).split("\n"), ""]
            block = None
        else:
            block.append(line)
    assert block is None, "a block is not closed"
    return "\n".join(lines)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def test_only_python_blocks_are_taken_and_keep_their_lines():
    text = "Text\n```python\na = 1\n```\n```py\nb\n```\n- item\n  ```python\n  if a:\n      c = 2\n  ```"
    assert dict(filter(lambda pair: pair[1], enumerate(script_of(text).split("\n"), 1))) == {
        3: "a = 1",
        10: "if a:",
        11: "    c = 2",
    }


ONLY_PLAN = "architecture.md", "collectives.md", "halos.md", "parallelism.md", "sequences.md"
"""Their examples are dry runs, which are the same on any number of real ranks."""
IN_ONE_PROCESS = (*ONLY_PLAN, "pytorch.md", "autoshard.md")  # slow on many ranks, where their own tests run


def case(page):
    marks = [pytest.mark.mpi] * (page.name not in IN_ONE_PROCESS) + [pytest.mark.slow] * (page.name == "parallelism.md")
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [*map(case, PAGES)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    if "import torch" in page.read_text():
        pytest.importorskip("transformers.models.llama.modeling_llama")
    monkeypatch.chdir(session().world.share(tmp_path, "a folder for all ranks")[0])
    try:
        exec(compile(script_of(page.read_text()), str(page), "exec"), {"__name__": "__main__"})
    finally:
        mp.set_default_dtype(mp.float32)
