"""The page of operators says what the rules do."""

import runpy

from jobs import ROOT

import mpipar as mp

GENERATOR = runpy.run_path(str(ROOT / "docs" / "make_operators.py"))


def test_the_page_is_current():
    assert GENERATOR["PAGE"].read_text() == GENERATOR["page"](), "run python docs/make_operators.py"


def test_every_public_operator_is_in_a_table():
    listed = {name for calls in GENERATOR["SECTIONS"].values() for names, _ in calls for name in names.split()}
    public = {name for name, item in vars(mp).items() if isinstance(item, mp.Operator)}
    assert listed == public | {f"linalg.{name}" for name in mp.linalg.__all__}
