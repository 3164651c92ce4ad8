"""Grouped matmuls against float64, at ragged sizes: a sample in the simulator, and every form on the card."""

import itertools

import pytest
import torch
from grouped_cases import ALONG_K, ALONG_M, EPILOGUES, LENGTHS, PROLOGUES, Case, draw, grouped_mm
from matmul_cases import assert_right, covering

from ingot.errors import OutOfRange

SIMULATED = {"target": "sm_90a"}
WIDTHS = [(72, 136), (136, 40), (16, 264)]


def takes(name, case):
    """A deferred epilogue needs TMA, and stores along rows."""
    return "deferred" not in name or (case.prologue == "plain" and case.epilogue not in ("transposed", "column_sums"))


def sample(count):
    rest = [list(LENGTHS.values()), WIDTHS, ["plain", *PROLOGUES], list(EPILOGUES)]
    points = covering([list(ALONG_M), ["forward", "transposed"], *rest], count)
    points += covering([list(ALONG_K), ["weights"], *rest], count // 2)
    cases = [(name, Case(*fields)) for name, *fields in points]
    return [(name, case) for name, case in cases if takes(name, case)]


def run(steering, name, case, options, device="cpu"):
    steering.knobs = ALONG_M[name]
    if ALONG_M[name].get("cluster", 1) > 1:
        case = Case(case.kind, case.lengths, case.widths, "plain", case.epilogue)  # only TMA multicasts
    steering.sms = 4  # so that each block has several tiles
    case.check(options, device)
    assert steering.schedules


@pytest.mark.parametrize(("name", "case"), sample(9), ids=str)
def test_a_sample(steering, name, case):
    run(steering, name, case, SIMULATED)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), sample(60), ids=str)
def test_a_larger_sample(steering, name, case):
    run(steering, name, case, SIMULATED)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_cases(steering, seed):
    draw(seed).check({"target": "sm_80" if seed % 4 == 0 else "sm_90a"})
    assert steering.schedules
