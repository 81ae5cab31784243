"""`launch/test.sh --quick` leaves no folder of tests out."""

import pytest
from jobs import ROOT


@pytest.mark.quick
def test_every_folder_has_a_quick_test():
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if not path.samefile(__file__)]
    folders = {path.parent for path in files}
    assert folders and folders == {path.parent for path in files if "pytest.mark.quick" in path.read_text()}
