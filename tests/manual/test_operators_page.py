"""The page of operators says what the rules do."""

import runpy
from operator import attrgetter

from jobs import ROOT

import mpipar as mp

GENERATOR = runpy.run_path(str(ROOT / "docs" / "make_operators.py"))


def test_the_page_is_current():
    assert GENERATOR["PAGE"].read_text() == GENERATOR["page"](), "run python docs/make_operators.py"


def test_every_public_operator_is_in_a_table():
    rows = [names for calls in GENERATOR["SECTIONS"].values() for names, _ in calls]
    listed = {attrgetter(name)(mp) for names in (*rows, GENERATOR["DESCRIBED_IN_WORDS"]) for name in names.split()}
    assert listed == {
        x for module in (mp, mp.fft, mp.linalg) for x in vars(module).values() if isinstance(x, mp.Operator)
    }
