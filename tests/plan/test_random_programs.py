"""Random programs give eager's values and mutations."""

import pytest
import torch
from random_programs import generate


def check(seed, place, dynamic=False, large=False):
    program = generate(seed, large)
    theirs, ours = program.arguments(place.device), program.arguments(place.device)
    expected = program.function()(*theirs)
    print(program)
    actual = place.compile(program.function(), fullgraph=True, dynamic=dynamic)(*ours)
    for name, got, wanted in zip(program.outputs, actual, expected, strict=True):
        slack = 1e-4 if name == "rounded" else 0
        torch.testing.assert_close(got, wanted, rtol=slack, atol=slack, equal_nan=True, msg=f"{name}: {{}}".format)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(20))
def test_quick(seed, place):
    check(seed, place, dynamic=seed % 10 == 9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 1000))
def test_sweep(seed, place):
    check(seed, place, dynamic=seed % 10 == 9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1200))
def test_sweep_of_large_tensors(seed, place):
    check(seed, place, dynamic=seed % 10 == 9, large=True)
