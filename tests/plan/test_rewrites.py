"""Rewrites save the passes that they promise, and keep eager's values at the edges."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import ingot
from ingot.frontend.trace import trace
from ingot.ir.plan import Launch
from ingot.machines import gpu_tables
from ingot.plan import make_plan

LONG = 33_001


def passes(f, *arguments):
    """For each graph and each fusion that touches the largest tensors: how many it touches, and its reductions."""
    found, size = [], max(argument.numel() for argument in arguments)

    def build(traced):
        plan = make_plan(traced.graph, lambda _: gpu_tables()["sm_90a"])
        for fusion in (step.fusion for step in plan.steps if isinstance(step, Launch)):
            if large := sum(buffer.size.constant == size for buffer in fusion.parameters):
                names = [
                    re.sub("_[0-9a-f]+_$", "", func.combiner.name) for func in fusion.funcs if hasattr(func, "combiner")
                ]
                found.append((traced.phase, large, names))
        return lambda inputs: traced.module(*inputs)

    result = torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build), dynamic=False)(*arguments)
    if result.requires_grad:
        result.backward(torch.ones_like(result))
    return found


def spelt_loss(x, target):
    shifted = x - x.amax(1, keepdim=True).detach()
    return (shifted.exp().sum(1).log() - shifted.gather(1, target[:, None])[:, 0]).mean()


@pytest.mark.parametrize("f", [lambda x: x.logsumexp(1), lambda x: (x - x.amax(1, True)).exp().sum(1)])
def test_a_long_sum_of_exponentials_takes_one_pass(f):
    assert passes(f, torch.ones(4, LONG)) == [("inference", 1, ["online"])]


def test_a_short_row_keeps_two_passes():
    assert passes(lambda x: x.logsumexp(1), torch.ones(4, 1000)) == [("inference", 1, ["max", "add"])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_online_softmax_at_the_edges(place, dtype):
    def f(x):
        return x.logsumexp(1), (x - x.amax(1, True)).exp().sum(1)

    x = torch.randn(8, LONG, dtype=dtype, generator=torch.Generator().manual_seed(0)) * 10
    x[0], x[1, :-3], x[2, 7], x[3, 9000], x[4] = -math.inf, -math.inf, math.inf, math.nan, torch.finfo(dtype).min
    x[5], x[6], x[4, ::2] = torch.linspace(0, 1, LONG), x[6] + 1e6, -math.inf
    actual = place.compile(f)(x.to(place.device))
    torch.testing.assert_close(actual, f(x), rtol=1e-5, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_gradient_of_a_cross_entropy_has_no_reduction(smoothing):
    x, target = torch.ones(4, 5000, requires_grad=True), torch.arange(4)
    found = passes(lambda x, target: F.cross_entropy(x, target, label_smoothing=smoothing), x, target)
    assert [entry for entry in found if entry[0] == "backward"] == [("backward", 2, [])]


@pytest.mark.parametrize(
    "f",
    [
        spelt_loss,
        lambda x, target: F.cross_entropy(x, target, ignore_index=2, label_smoothing=0.2),
        lambda x, target: F.cross_entropy(x, target, x[0].detach().abs(), reduction="sum"),
    ],
)
def test_losses_and_their_gradients(f, place):
    x = torch.randn(3, LONG, generator=torch.Generator().manual_seed(0)).to(place.device).requires_grad_()
    target = torch.tensor([0, 2, LONG - 1], device=place.device)
    actual, expected = place.compile(f)(x, target), f(x.double(), target).float()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (actual, expected)), rtol=1e-4, atol=1e-10)


def test_a_one_hot_sum_at_the_edges(place):
    def f(g, target):
        hot = torch.arange(50, device=g.device) == target[:, None]
        return torch.where(hot, g[:, None], 0).sum(1), (hot * g[:, None]).sum(1), torch.where(hot, 3, -1).sum(1)

    g = torch.tensor([1.5, 2, 3, math.inf, math.nan, math.inf], device=place.device)
    target = torch.tensor([0, 50, -1, 49, 3, 2**32 + 1], device=place.device)
    torch.testing.assert_close(place.compile(f)(g, target), f(g, target), rtol=0, atol=0, equal_nan=True)


SPREADS = [lambda x: x.var(0), lambda x: (x - x.mean(0)).square().mean(0), lambda x: (x.mean(0) - x).pow(2).sum(0)]


@pytest.mark.parametrize("f", SPREADS)
def test_a_long_variance_takes_one_pass(f):
    constant_rows = ["and", "or"] * (f is SPREADS[0])  # `var` also looks for those, in the same pass
    assert passes(f, torch.ones(5000, 32).double()) == [("inference", 1, ["pivoted_moments", *constant_rows])]


def test_a_one_pass_variance_is_stable(place):
    x = torch.randn(70_000, 8, generator=torch.Generator().manual_seed(0))
    x[:, 0] += 1000
    x[0, 1], x[:, 2], x[5, 3], x[6, 4] = 1e5, 2.0**70, math.inf, math.nan
    x[:, 5] = x[:, 5].abs() * 1e15
    variance, mean = place.compile(lambda x: (x.var(0), x.mean(0)))(x.to(place.device))
    exact = x.double()
    torch.testing.assert_close(variance.cpu(), exact.var(0).float(), rtol=2e-5, atol=0, equal_nan=True)
    torch.testing.assert_close(mean.cpu(), exact.mean(0).float(), rtol=1e-6, atol=1e-6, equal_nan=True)


def test_a_group_norm_in_channels_last_sums_pixels_first(place):
    def f(x):
        return F.group_norm(x, 4)

    x = torch.randn(2, 40, 60, 60, generator=torch.Generator().manual_seed(0)).to(memory_format=torch.channels_last)
    assert passes(f, x.bfloat16()) == [("inference", 1, ["moments"]), ("inference", 2, [])]
    # In float32, the same pass finds out whether a group is constant.
    assert passes(f, x) == [("inference", 1, ["pivoted_moments", "and", "or"]), ("inference", 2, [])]
    torch.testing.assert_close(place.compile(f)(x.to(place.device)).cpu(), f(x))


def test_the_backward_of_a_batch_norm_and_relu_reads_only_input_and_gradient(place):
    def f(x, w, b):
        return F.batch_norm(x, None, None, w, b, training=True).relu()

    torch.manual_seed(0)
    given = torch.randn(8, 16, 20, 20).to(memory_format=torch.channels_last), torch.randn(16), torch.randn(16)
    given = [tensor.requires_grad_() for tensor in given]
    assert [large for phase, large, _ in passes(f, *given) if phase == "backward"] == [2, 3]
    moved, upstream = [tensor.to(place.device) for tensor in given], torch.randn(8, 16, 20, 20, device=place.device)
    actual, expected = (torch.autograd.grad(run(*moved), moved, upstream) for run in (place.compile(f), f))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_residual_stream_is_saved_rather_than_its_normalised_copy():
    def f(x, y, gain, w):
        h = x + y
        return h + F.layer_norm(h, (32,), gain) @ w

    given = [torch.ones(shape, requires_grad=True) for shape in ((64, 32), (64, 32), (32,), (32, 32))]
    assert passes(f, *given)[0][:2] == ("forward", 4)  # reads x and y, writes h and the matmul's operand


def test_a_copy_that_changes_nothing_is_skipped():
    def f(x):
        return torch.linalg.matrix_exp(x.sort().values.t().contiguous().t().contiguous())

    assert ingot.explain(f, torch.ones(16, 16)).kernels == []


def test_a_batch_norm_updates_its_running_statistics(place):
    ours, theirs = (torch.nn.BatchNorm2d(32, device=place.device) for _ in range(2))
    x = torch.randn(8, 32, 24, 24, device=place.device).to(memory_format=torch.channels_last) + 3
    torch.testing.assert_close((place.compile(ours)(x), ours.state_dict()), (theirs(x), theirs.state_dict()))


def spelt_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("f", "is_short"),
    [
        (lambda x: spelt_gelu(x.float()).bfloat16(), True),
        (lambda x: (2 - x.float().tanh()).half(), True),
        (lambda x: spelt_gelu(x.float()), False),
        (lambda x: x.float().tanh().bfloat16(), False),
        (lambda x: (x.float().tanh() + 1e-3).bfloat16(), False),
        (lambda x: (x.float().tanh() * 30).bfloat16(), False),
        (lambda x: ((1 + (t := x.float().tanh())) * t).bfloat16(), False),
    ],
)
def test_tanh_is_short_only_where_no_result_can_show_it(f, is_short):
    report = ingot.explain(f, torch.ones(64, dtype=torch.bfloat16, requires_grad=True), target="sm_90a")
    assert all("tanhf" not in kernel.source for kernel in report.kernels) == is_short


def test_a_short_tanh_at_every_bfloat16(place):
    def f(x):
        return (1 + x.float().tanh()).bfloat16()

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=place.device).view(torch.bfloat16).requires_grad_()
    exact = 1 + (tanh := x.detach().double().tanh()), 1 - tanh**2
    found = (y := place.compile(f)(x)), *torch.autograd.grad(y, x, torch.ones_like(y))
    # Half an ulp of the result, and float32's own cancellation where tanh is near 1 in size.
    torch.testing.assert_close([each.double() for each in found], list(exact), rtol=2**-8, atol=3e-7, equal_nan=True)
