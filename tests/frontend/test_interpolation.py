"""`F.interpolate` and its gradient, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F

import ingot

RANKS = {"nearest": 3, "nearest-exact": 2, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def image(mode, *sizes):
    return torch.randn(2, 3, *sizes[: RANKS[mode]], dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("mode", RANKS)
def test_each_kind_of_ratio(agrees, mode):
    def f(x):
        sized = [F.interpolate(x, size[: RANKS[mode]], mode=mode) for size in ((18, 1, 7), (23, 40, 2))]
        corners = F.interpolate(x, 9, mode=mode, align_corners=None if "nearest" in mode else True)
        return corners, sized, [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (2.0, 0.5, 1.7)]

    agrees(f, (image(mode, 6, 5, 2),))


@pytest.mark.parametrize("mode", ["nearest-exact", "bilinear"])
def test_symbolic_sizes(agrees, mode):
    def f(x):
        return F.interpolate(x, scale_factor=2.0, mode=mode), F.interpolate(x, (7, x.shape[3] + 3), mode=mode)

    agrees(f, (image(mode, 5, 4),), (image(mode, 7, 9),), dynamic=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_nan_spreads_as_in_eager(agrees, mode):
    """Also where its weight is zero, at the edge."""
    x = image(mode, 8, 8).detach().contiguous(memory_format=torch.channels_last)
    x[0, 0, 1, 1] = x[0, 1, 7, 4] = math.nan
    factor = torch.ones(16, 16, dtype=x.dtype)
    factor[0, 0] = factor[9, 15] = math.nan
    agrees(lambda x: F.interpolate(x, (16, 16), mode=mode) * factor, (x.requires_grad_(),))


def test_a_factor_that_eagers_kernels_disagree_on_is_left_to_them(agrees):
    library = ["ingot.interpolate.default", "ingot.interpolate_backward.default"]
    agrees(lambda x: F.interpolate(x, scale_factor=1.1, mode="linear"), (image("linear", 6),), library=library)


@pytest.mark.parametrize(
    ("mode", "dtype", "size"), [("nearest-exact", torch.float32, 41), ("nearest", torch.float64, 110)]
)
def test_so_is_a_place_that_they_round_apart(mode, dtype, size):
    def f(x):
        return F.interpolate(x, size, mode=mode)

    x = torch.randn(1, 3, 2, dtype=dtype)
    assert torch.equal(torch.compile(f, backend="ingot")(x), f(x))


def test_more_results_than_floats_can_place():
    def f(x):
        return F.interpolate(x, scale_factor=2.0, mode="linear")[..., -1000:]

    x = torch.randn(1, 1, 2**22 + 1000)
    torch.testing.assert_close(torch.compile(f, backend="ingot")(x), f(x))


def test_under_a_transform(agrees):
    gradient = torch.func.grad(lambda x: F.interpolate(x, scale_factor=2.0).square().sum())
    agrees(gradient, (torch.randn(2, 3, 4, 5),))


def test_the_gradient_is_one_kernel_that_gathers():
    x = image("bilinear", 8, 8)
    report = ingot.explain(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), x)
    assert len(report.kernels) == 2 and not report.library_calls
