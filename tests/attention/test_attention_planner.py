"""Programs in which the chain planner could skip, share or move more than it may."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ingot
from ingot import compiler
from ingot.machines import Gpu

sdpa = F.scaled_dot_product_attention
LEAST = torch.finfo(torch.bfloat16).min
OPTIONS = {"target": "sm_90a", "attention": "ingot", "cache": False}


def halves(count, *shape, grad=False):
    return [torch.randn(shape, dtype=torch.bfloat16, requires_grad=grad) for _ in range(count)]


def results(f, arguments):
    """Of copies of the arguments, and the gradients of the first."""
    arguments = [x.detach().clone().requires_grad_(x.requires_grad) for x in arguments]
    found = f(*arguments)
    first, *rest = found if isinstance(found, tuple) else [found]
    wanted = [x for x in arguments if x.requires_grad]
    tangent = torch.arange(first.numel()).sin().view_as(first).to(first.dtype)
    return [first, *rest, *(torch.autograd.grad(first, wanted, tangent) if wanted else ())]


def assert_as_eager(f, *arguments, dynamic=None):
    found = results(torch.compile(f, backend="ingot", options=OPTIONS, dynamic=dynamic), arguments)
    for got, want in zip(found, results(f, arguments), strict=True):
        assert (got.float() - want.float()).norm() <= 0.02 * want.float().norm()


def assert_chained(count, f, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ingot.targets.cuda.target.CudaTarget.build", lambda *_: b"")
        report = ingot.explain(f, *arguments, options=OPTIONS)
    assert sum(kernel.name.startswith("ingot_attention") for kernel in report.kernels) == count
    assert not report.library_calls
    return report


def later(scores):
    at = torch.arange(scores.shape[-1])
    return at > at[:, None]


MASKED_TWICE = {
    "infinity_under_a_fill": lambda s, pad, _: s.masked_fill(later(s), -math.inf).masked_fill(pad, LEAST),
    "tensor_for_each_head": lambda s, _, added: s.masked_fill(later(s), LEAST) + added,
    "computed": lambda s, _, added: s.masked_fill(later(s), LEAST) + added.sign() * -LEAST,
    "under_a_scale": lambda s, _, added: s.masked_fill(later(s), -math.inf) / 2 + added[0, 0, 0],
}


@pytest.mark.parametrize("name", MASKED_TWICE)
def test_rows_that_only_two_masks_together_leave_empty(name):
    def f(q, pad, added):
        return MASKED_TWICE[name](q @ q.mT / 4, pad, added).softmax(-1) @ q

    length, heads = (136, 1) if name == "under_a_scale" else (40, 2)
    pad = torch.arange(length) < length - 6
    added = torch.zeros(heads, heads, length, length, dtype=torch.bfloat16).masked_fill(pad, LEAST)
    assert_as_eager(f, *halves(1, heads, heads, length, 16), pad, added)


def test_a_triangle_of_ones_needs_no_table():
    def f(q):
        return sdpa(q, q, q, torch.ones(136, 136, dtype=torch.bool).tril().triu(-5))

    arguments = halves(1, 1, 1, 136, 16)
    assert len(assert_chained(1, f, *arguments).kernels) == 1
    assert_as_eager(f, *arguments)


def test_a_scatter_into_a_copy_of_the_result_leaves_the_result():
    def f(q, at):
        result = (q @ q.mT / 4).softmax(-1) @ q
        changed = result.index_put((at,), result.new_zeros(()))
        return changed, result * 2 + changed

    assert_as_eager(f, *halves(1, 3, 24, 16), torch.tensor([1]))


def test_a_copy_of_a_cache_keeps_its_keys_when_the_cache_is_written():
    def f(q, cache, at):
        old = cache.clone()
        cache.index_copy_(2, at, q)
        return sdpa(q, old, old)

    assert_as_eager(f, *halves(1, 1, 1, 20, 16), *halves(1, 1, 1, 40, 16), torch.arange(20))


@torch.library.custom_op("attention_planner::advance", mutates_args=("x",))
def advance(x: torch.Tensor) -> None:
    x.copy_(x.roll(128, -1))


def test_a_mask_is_as_it_was_when_it_was_made():
    def f(q, k, real):
        made = ~real
        before = sdpa(q, k, k, real)
        advance(real)
        return before, sdpa(q, k, k, made), sdpa(q, k, k, real)

    assert_as_eager(f, *halves(1, 1, 1, 8, 16), *halves(1, 1, 1, 256, 16), torch.arange(256)[None] < 128)


@pytest.fixture
def small_card(monkeypatch):
    """Otherwise only a problem that fills the card sums over a group of heads, or sorts its tiles."""

    def machine_for(device, options, stock=compiler.machine_for):
        machine = stock(device, options)
        if not isinstance(machine, Gpu):
            return machine
        return replace(machine, sms=3, chain=replace(machine.chain, least_rows_per_sm=0, least_sorted_tiles=2))

    monkeypatch.setattr(compiler, "machine_for", machine_for)


@pytest.mark.parametrize("dynamic", [False, True])
def test_tiles_that_data_makes_uneven_are_sorted(small_card, dynamic):
    def f(q, k, v, document):
        return sdpa(q, k, v, document[:, None, :, None] == document[:, None, None, :])

    document = torch.stack([torch.bucketize(torch.arange(300), torch.tensor(ends)) for ends in ([9, 100], [200, 260])])
    arguments = *halves(3, 2, 1, 300, 16, grad=True), document
    chains = [kernel for kernel in ingot.explain(f, *arguments, target="sm_90a").kernels if "attention" in kernel.name]
    assert [".sort(" in kernel.schedule for kernel in chains] == [True] * 3
    assert_as_eager(f, *arguments, dynamic=dynamic)


def test_work_on_repeated_heads_is_in_their_gradients(small_card):
    def f(q, k, v):
        return (q @ (k.repeat_interleave(2, 0) / 4).mT).softmax(-1) @ (v.repeat_interleave(2, 0) * 3)

    assert_as_eager(f, *halves(1, 4, 24, 16, grad=True), *halves(2, 2, 24, 16, grad=True))


def test_a_sum_over_the_heads_of_the_result_stores_no_scores(small_card):
    def f(q):
        return sdpa(q, q, q, is_causal=True).sum(1)

    arguments = halves(1, 2, 2, 24, 16)
    assert_chained(1, f, *arguments)
    assert_as_eager(f, *arguments)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: sdpa(q, k, v, is_causal=True),
        lambda q, k, v: (s := q @ k.mT / 4).masked_fill(later(s), LEAST).softmax(-1) @ v,
    ],
    ids=["sdpa", "written_out"],
)
def test_a_checkpoint_stores_no_scores(attend):
    def f(*arguments):
        return checkpoint(attend, *arguments, use_reentrant=False)

    assert_chained(4, f, *halves(3, 1, 2, 512, 16, grad=True))  # so few tiles that the keys are split
    assert_as_eager(f, *halves(3, 1, 1, 24, 16, grad=True))


def test_the_gradient_of_a_bias_stores_no_scores():
    def f(q, bias):
        return sdpa(q, q, q, bias)

    assert_chained(4, f, *halves(1, 8, 8, 256, 16, grad=True), *halves(1, 8, 256, 256, grad=True))


def test_a_gradient_as_large_as_the_scores_is_computed_from_unrounded_ones():
    q, k, v, bias = (torch.randn(1, 2, 40, width).bfloat16() for width in (16, 16, 16, 40))
    q, k = q * 4, k * 4
    run = torch.compile(F.scaled_dot_product_attention, backend="ingot", options={"target": "sm_90a"})
    (found,) = torch.autograd.grad(run(q, k, v, bias.requires_grad_()), bias, v)
    wide = [x.double() for x in (q, k, v, bias)]
    (exact,) = torch.autograd.grad(F.scaled_dot_product_attention(*wide), wide[3], wide[2])
    assert (found - exact).norm() < 0.01 * exact.norm()
