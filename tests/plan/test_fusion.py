"""What becomes one kernel, what does not, and why."""

import re

import pytest
import torch
import torch.nn.functional as F

import ingot
from ingot.frontend.trace import trace
from ingot.ir.plan import Launch
from ingot.machines import gpu_tables
from ingot.plan import make_plan


@pytest.fixture(params=["cpu", "sm_90a"])
def explain(request):
    return lambda f, *args: ingot.explain(f, *args, target=request.param)


def spelt_softmax(x, dim):
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def spelt_norm(x, dim):
    centered = x - x.mean(dim, keepdim=True)
    return centered / (centered.pow(2).mean(dim, keepdim=True) + 1e-5).sqrt()


NORMS = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "spelt softmax": spelt_softmax,
    "through logsumexp": lambda x, dim: (x - x.logsumexp(dim).unsqueeze(dim)).exp(),
    "spelt norm": spelt_norm,
    "through var": lambda x, dim: (x - x.mean(dim, True)) * x.var(dim, keepdim=True).rsqrt(),
    "normalize": lambda x, dim: F.normalize(x, dim=dim),
}


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel(name, dim, explain):
    report = explain(lambda x: NORMS[name](x, dim), torch.ones(6, 20, 48))
    assert (len(report.kernels), report.buffers, report.library_calls) == (1, [], [])


@pytest.mark.parametrize("shape", [(2, 8), (3, 8), (100, 3)])
def test_a_norm_of_short_rows_is_one_kernel(shape, explain):
    assert len(explain(lambda x: F.layer_norm(x, shape[1:]), torch.ones(shape)).kernels) == 1


def test_a_group_norm_is_one_kernel(explain):
    assert (
        len(explain(lambda x, w: F.group_norm(x, 4, w, w).relu(), torch.ones(3, 16, 5, 5), torch.ones(16)).kernels) == 1
    )


def test_siblings_share_a_read(explain):
    assert len(explain(lambda x: (x.sum(1), x.amax(1), x * 2), torch.ones(64, 100)).kernels) == 1


def test_a_norms_backward_is_one_pass_on_a_gpu():
    x, weight = torch.ones(512, 256, requires_grad=True), torch.ones(256, requires_grad=True)
    report = ingot.explain(lambda x, w: F.layer_norm(x, (256,), w), x, weight, target="sm_90a")
    forward, backward = report.sections
    assert (len(forward.kernels), len(backward.kernels), backward.buffers) == (1, 2, [])  # the second adds partial sums


def test_a_refusal_gives_its_reason(explain):
    (section,) = explain(lambda x: (total := x.sum(1)) + total[:, None], torch.ones(64, 64)).sections
    assert len(section.kernels) == 2 and re.search("other (points|axes)|needs all of", section.refusals[0])


def test_a_library_call_between_is_named(explain):
    (section,) = explain(lambda x: (y := x.sin()) + y.sort().values, torch.ones(64, 64)).sections
    assert "aten.sort" in section.refusals[0]


def test_views_cost_no_kernel(explain):
    assert explain(lambda x: x.view(4, 6, 8).transpose(0, 1)[1:, :, ::2].unsqueeze(0), torch.ones(24, 8)).kernels == []


def test_views_that_undo_each_other_cost_no_division():
    def f(x):
        return x.view(6, 40, 32).transpose(0, 1).reshape(40, 192).view(40, 6, 32).transpose(0, 1).reshape(240, 32) + 1

    (kernel,) = ingot.explain(f, torch.ones(240, 32), target="sm_90a").kernels
    assert not re.search(r" [/%] |>>", kernel.source.partition("__global__")[2])


def test_loops_merge_through_a_division():
    (kernel,) = ingot.explain(lambda x: x.repeat_interleave(2, 1) + 1, torch.ones(48, 1000), target="sm_90a").kernels
    assert not re.search(r"\b(500|1000|2000)u?\b", kernel.source)


def test_a_shared_value_is_stored_in_its_narrow_type():
    def f(a, b, c):
        wide = (a + b + c).float()
        return wide.sum(0), wide * wide.sum(0)

    report = ingot.explain(f, *(torch.ones(8192, 64, dtype=torch.bfloat16) for _ in "abc"), target="sm_90a")
    assert [buffer.dtype for buffer in report.buffers if len(buffer.shape) == 2] == [torch.bfloat16]


def test_small_unrelated_updates_share_a_launch(place):
    def f(*tensors):
        for tensor in tensors[:3]:
            tensor.add_(1)
        return [tensor.half() for tensor in tensors[3:]]

    ours, theirs = ([torch.full((5, 30), float(n), device=place.device) for n in range(6)] for _ in range(2))
    assert len(ingot.explain(f, *(tensor.cpu() for tensor in ours), target="sm_90a").kernels) == 1
    torch.testing.assert_close((place.compile(f)(*ours), ours), (f(*theirs), theirs))


def test_a_fusion_moves_nothing_else_earlier():
    def f(x, y, z):
        first = x.sin().sort().values
        second = (y * 2).sort().values
        return first, second, (z + 1).sort().values, x.cos()

    def build(traced):
        steps = make_plan(traced.graph, lambda _: gpu_tables()["sm_90a"]).steps
        order.extend(isinstance(s, Launch) for s in steps if isinstance(s, Launch) or getattr(s, "is_library", False))
        return lambda inputs: traced.module(*inputs)

    order = []
    torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build))(*(torch.ones(n) for n in (10, 20, 30)))
    assert order == [True, False] * 3  # each kernel just before its reader


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for _ in range(150):
            x = (x * 1.0001 + 0.01).sin()
        return x

    report = ingot.explain(chain, torch.randn(8, 8), target="sm_90a")
    assert len(report.kernels) > 1
    assert max(kernel.source.count("sinf(") for kernel in report.kernels) < 64
