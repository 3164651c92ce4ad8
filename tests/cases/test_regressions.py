"""The programs of regressions.py, on the CPU, in the simulator and on a card."""

import check
import pytest
import regressions

CASES = {name.removeprefix("case_"): case for name, case in vars(regressions).items() if name.startswith("case_")}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_eager(name, place, monkeypatch):
    monkeypatch.setenv("INGOT_TARGET", place.target)
    problems, _ = check.run_case(CASES[name], "ingot", place.device)
    assert problems == []
