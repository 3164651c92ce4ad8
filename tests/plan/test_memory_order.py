"""A kernel walks its tensors along memory, however they are indexed."""

import pytest
import torch
import torch.nn.functional as F
from plans import launches, plans_of
from torch.utils._pytree import tree_leaves

from ingot.compiler import machine_for
from ingot.options import Options
from ingot.strategies import least_us

GPU = machine_for("cpu", Options.resolve(given={"target": "sm_90a"}))


def resampled_maximum(x):
    y = F.interpolate(x, scale_factor=1.5, mode="bilinear")
    return y, y.amax((0, 2, 3))


def scanned_across(x):
    return x.t().cumsum(1).t().contiguous() * 2, x.t().cummax(1).values.sum(0)


def pooled_reflection(x):
    return F.max_pool2d(F.pad(x, (2, 2, 2, 2), mode="reflect"), 2)


def pooled_gather(x):
    return F.avg_pool2d(x[..., (x[0, 0, 0] > 0).cumsum(0) % x.shape[-1]], 5, 1, 2)


# A real shape, a small one, and how many copies of the input and the results the kernels may be worth.
CASES = {
    "a reduction of a resampling": (resampled_maximum, (36, 32, 76, 76), (3, 4, 10, 14), 3),
    "a softmax of a roll": (lambda x: x.roll(1, 3).softmax(1), (64, 256, 8, 128), (2, 20, 3, 24), 2.5),
    "scans across memory": (scanned_across, (8192, 2048), (90, 70), 5),
    "a pool of a reflection": (pooled_reflection, (160, 96, 37, 37), (2, 3, 9, 11), 2.5),
    "a pool of a gather": (pooled_gather, (2000, 16, 28, 28), (2, 3, 9, 11), 5),
    "the means of a few channels": (lambda x: x.mean(1), (512, 50176, 3), (5, 700, 3), 2),
}


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_is_near_that_of_a_copy(name):
    f, shape, _, copies = CASES[name]
    x = torch.empty(shape, dtype=torch.bfloat16)
    (plan,) = plans_of(f, x, targets=["sm_90a"])
    moved = sum(each.nbytes for each in tree_leaves((x, f(x.to("meta")))))
    us = sum(least_us(launch.fusion, GPU) for launch in launches(plan))
    assert us < copies * moved / GPU.rates.memory_bytes_per_us


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_eagers(name, place):
    f, real, small, _ = CASES[name]
    x = torch.randn(real if place.device == "cuda" else small, device=place.device)
    torch.testing.assert_close(place.compile(f)(x), f(x), rtol=1e-4, atol=1e-3)
