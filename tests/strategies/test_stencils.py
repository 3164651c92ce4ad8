"""Windows that overlap are computed in patches, whose taps are loaded together."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import ingot
from ingot.strategies.gpu import stencils


def image(*shape, last=False, dtype=torch.float32):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    return x.contiguous(memory_format=torch.channels_last) if last else x


def with_ties(x):
    x = x.round()
    x[0, 0, :6, :6], x[0, 1, 4, 4:7], x[0, 1, 5, 5], x[0, 2, 2:5, 3] = -math.inf, math.nan, math.inf, math.inf
    return x


def depthwise(x):
    weights = torch.arange(x.shape[1] * 25).cos().view(-1, 1, 1, 5, 5)
    return (F.pad(x, (2, 2, 2, 2)).unfold(2, 5, 1).unfold(3, 5, 1) * weights).sum((-1, -2))


CASES = {
    "padded": (lambda x: F.avg_pool2d(x, 5, 1, 2, count_include_pad=False), image(1, 2, 13, 16)),
    "ragged": (lambda x: F.avg_pool2d(x * x, (3, 7), 1) - F.avg_pool2d(x, (3, 7), 1), image(1, 2, 13, 24)),
    "strided": (lambda x: F.max_pool2d_with_indices(x, 3, 2, 1), with_ties(image(1, 3, 14, 16, dtype=torch.bfloat16))),
    "large, channels last": (lambda x: F.max_pool2d_with_indices(x, 5, 1, 2), with_ties(image(1, 4, 7, 9, last=True))),
    "upsampled": (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), image(1, 2, 7, 8)),
    "uneven": (lambda x: F.interpolate(x, (9, 14), mode="bilinear"), image(1, 5, 7, 5)),
    "slices": (lambda x: x[2:, 1:-1] + x[:-2, 1:-1] - x[1:-1, 2:] * x[1:-1, :-2], image(15, 20)),
    "weighted": (depthwise, image(1, 2, 3, 8)),
}


@pytest.fixture
def offered(monkeypatch):
    """Small tensors get the patches that large ones would."""
    found = []
    monkeypatch.setattr(stencils, "busy_threads", lambda _: 1)
    monkeypatch.setattr(stencils, "recipes", lambda *a, recipes=stencils.recipes: found.append(r := recipes(*a)) or r)
    return found


def results(f, x):
    x = x.clone().requires_grad_()
    y, *rest = y if isinstance(y := f(x), tuple) else [y]
    return y, rest, torch.autograd.grad(y, x, torch.arange(y.numel()).remainder(5).view(y.shape).to(y.dtype))


def simulated(f, **settings):
    return torch.compile(f, backend="ingot", options={"target": "sm_90a", "cache": False}, fullgraph=True, **settings)


@pytest.mark.parametrize("name", CASES)
def test_patches_give_eagers_results(name, offered):
    f, x = CASES[name]
    torch.testing.assert_close(results(simulated(f), x), results(f, x), equal_nan=True, atol=1e-4, rtol=1e-5)
    assert any(math.prod(dict(found[0].knobs)["shape"]) > 1 for found in offered if found)


@pytest.mark.slow
def test_patches_of_symbolic_sizes(offered):
    compiled = simulated(lambda x: F.avg_pool2d(x, 3, 1, 1), dynamic=True)
    for x in (image(2, 3, 11, 16), image(2, 3, 9, 13)):
        torch.testing.assert_close(compiled(x), F.avg_pool2d(x, 3, 1, 1))
    assert all(offered)


@pytest.mark.parametrize("last", [False, True])
def test_a_large_window_is_reduced_one_axis_at_a_time(last, place):
    def f(x):
        return F.avg_pool2d(x, 15, (1, 2), 7), F.max_pool2d_with_indices(x, 15, 1, (7, 0))

    x = with_ties(image(1, 3, 9, 21, last=last))
    got = place.compile(f)(x.to(place.device))
    torch.testing.assert_close(got, f(x), equal_nan=True, check_device=False)


@pytest.mark.parametrize("window", [(2,), (3, 1, 1), (5, 1, 2), (15, 1, 7)])
def test_a_max_pool_keeps_the_first_of_two_zeros(window, place):
    x = image(1, 2, 16, 24)
    x = torch.where(x < 0, x, 0 * image(16, 24))
    x[0, 0, 0, 0] = math.nan
    got = place.compile(lambda x: F.max_pool2d(x, *window))(x.to(place.device)).cpu()
    want = F.max_pool2d(x, *window)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


def loads(kernel):
    """The widths of its loads from the first input."""
    return [int(width or 1) for width in re.findall(r"= in0\[[^\]]*?(?: :\+ (\d+))?\]", str(kernel.loops))]


@pytest.mark.parametrize("target", ["sm_90a", "cpu"])
def test_a_patch_by_hand(target):
    def f(x):
        return x.unfold(0, 3, 1).unfold(1, 5, 1).sum((2, 3)).relu()

    x = image(13, 20)
    s = ingot.Schedule(f, x, target=target)
    window, out = s.stages
    window.inline()
    out.split(1, 4)
    out.split(0, 4)
    out.reorder([0, 2, 1, 3])
    out.vectorize(3)
    out.jam(2)
    kernel = s.compile()
    torch.testing.assert_close(kernel(x), f(x))
    assert loads(kernel) == ([1] * 6 * 5 if target == "cpu" else [4] * 6 * 2)  # for each of a patch's six lines


@pytest.mark.parametrize(("width", "vector"), [(32, 4), (30, 2)])
@pytest.mark.parametrize("after", [torch.relu, lambda x: x.sum((1, 2))], ids=["map", "reduction"])
def test_the_taps_of_a_strided_window_are_loaded_together(after, width, vector):
    x = image(3, 8, width)
    kernel = ingot.Schedule.automatic(lambda x: after(F.avg_pool2d(x, 2)), x, target="sm_90a").compile()
    torch.testing.assert_close(kernel(x), after(F.avg_pool2d(x, 2)))
    assert min(loads(kernel)) == vector
