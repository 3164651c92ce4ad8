"""Masks and repeated heads are dropped when their values allow it, and only then."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ingot.frontend.fx_passes import constant_folding
from ingot.frontend.trace import trace

N = 12


def attend(make_mask, repeat=lambda x: x):
    def f(q, k, v, given):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), make_mask(given)).transpose(1, 2).flatten(2)

    return f


def arguments(heads=4, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    tensors = [torch.randn(2, N, n, 16, device=device, dtype=dtype).transpose(1, 2) for n in (4, heads, heads)]
    return [tensor.requires_grad_() for tensor in tensors], torch.ones(N, N, dtype=torch.bool, device=device).tril()


def kernel_call(f, heads=4):
    """How the attention kernel is called: whether it has a mask, whether it is causal, and its key heads."""
    calls = []

    def build(traced):
        calls.extend(node for node in traced.module.graph.nodes if "scaled_dot_product" in str(node.target))
        return lambda inputs: traced.module(*inputs)

    tensors, given = arguments(heads)
    torch.manual_seed(1)
    actual = torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build), fullgraph=True)(*tensors, given)
    torch.manual_seed(1)
    expected = f(*tensors, given)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), tensors) for y in (actual, expected)))
    call = calls[0]
    return call.kwargs.get("attn_mask") is not None, call.args[4:5] == (True,), call.args[1].meta["val"].shape[1]


def packed(given):
    position = torch.arange(N, device=given.device)
    sequence = (position.diff(prepend=position[:1] - 1) != 1).cumsum(0)
    return ((position <= position[:, None]) & (sequence == sequence[:, None])).expand(2, 1, N, N)


def filled_in_place(given):
    mask = torch.zeros(N, N)
    mask.masked_fill_(torch.ones(N, N).triu(1).bool(), torch.finfo().min)
    return mask


def edited_by_an_input(given):
    mask = torch.ones(N, N, dtype=torch.bool)
    mask[2:].logical_and_(given[2:])
    return mask


def edited_by_assignment(given):
    mask = torch.ones(N, N, dtype=torch.bool)
    mask[:, 3] = False
    return mask


def edited_through(part):
    def mask(given):
        causal = torch.ones(N, N, dtype=torch.bool).tril()
        part(causal).fill_(True)
        return causal

    return mask


@pytest.mark.parametrize("mask", [packed, filled_in_place, lambda _: torch.full((N, N), -torch.inf).triu(1)])
def test_a_causal_mask_becomes_a_flag(mask):
    assert kernel_call(attend(mask)) == (False, True, 4)


@pytest.mark.parametrize("mask", [lambda _: (torch.arange(N) >= 0)[:, None].expand(2, 1, N, N), torch.ones_like])
def test_a_full_mask_is_dropped(mask):
    assert kernel_call(attend(mask)) == (False, False, 4)


@pytest.mark.parametrize(
    "mask",
    [
        lambda given: given,
        edited_by_an_input,
        edited_by_assignment,
        edited_through(lambda mask: mask.split([3, N - 3], dim=1)[0]),
        edited_through(lambda mask: mask.chunk(2)[0]),
        edited_through(lambda mask: mask.unbind(1)[5]),
        edited_through(lambda mask: mask.detach().t()[5]),
        lambda _: torch.ones(N, N, dtype=torch.bool).tril(1),
        lambda _: torch.full((N, N), -5.0).triu(1),
        lambda _: torch.rand(N, N) < 0.9999,
        lambda given: torch.where(
            given.expand(2, 1, N, N), torch.arange(N * N * 4.0).view(N, N, 4).permute(2, 0, 1), -1e9
        ),
    ],
)
def test_any_other_mask_stays(mask):
    assert kernel_call(attend(mask)) == (True, False, 4)


REPEATS = [
    lambda x: x[:, :, None].expand(2, 2, 2, N, 16).reshape(2, 4, N, 16),
    lambda x: x.repeat_interleave(2, 1),
    lambda x: x.transpose(1, 2).repeat_interleave(2, dim=2).transpose(1, 2),
]


@pytest.mark.parametrize("repeat", REPEATS)
def test_repeated_heads_are_shared(repeat):
    assert kernel_call(attend(packed, repeat), heads=2) == (False, True, 2)


def test_heads_that_change_after_their_repeat_stay():
    def repeat(x):
        repeated = REPEATS[1](own := x * 1)
        own.mul_(2)
        return repeated

    assert kernel_call(attend(packed, repeat), heads=2) == (False, True, 4)


def test_a_checkpoint_sees_a_mask_from_outside():
    def f(q, k, v, given):
        return checkpoint(F.scaled_dot_product_attention, q, k, v, packed(given), use_reentrant=False)

    has_mask, *_ = kernel_call(f)
    assert not has_mask


@pytest.mark.parametrize("change", [lambda y: y.squeeze_(0), lambda y: y.transpose_(1, 2), lambda y: y.unsqueeze_(2)])
def test_a_result_whose_shape_changes_in_place(change, place):
    def f(q):
        return change(F.scaled_dot_product_attention(q, q, q, q.new_ones(6, 6, dtype=torch.bool).tril())) + 1

    q = torch.randn(1, 4, 6, 8, device=place.device)
    torch.testing.assert_close(place.compile(f, fullgraph=True)(q), f(q), rtol=1e-4, atol=1e-4)


def test_a_result_that_only_the_faster_kernel_saves_may_be_written():
    def f(q):
        mask = torch.ones(1, N, N, dtype=torch.bool).tril()  # three dims keep eager from its fused kernel
        return F.scaled_dot_product_attention(q, q, q, mask).add_(1).square().sum()

    q = torch.randn(1, 2, N, 8, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(q), q) for run in (torch.compile(f, backend="ingot"), f)))


def test_each_step_of_a_mask_is_evaluated_once(monkeypatch):
    """However often it is edited and used."""
    evaluated, run = [], constant_folding.run
    monkeypatch.setattr(constant_folding, "run", lambda node, values: evaluated.append(node) or run(node, values))

    def f(q, k, v, given):
        mask = torch.ones(N, N, dtype=torch.bool).tril()
        for row in range(N):
            mask[row, 0] = True
            q = F.scaled_dot_product_attention(q, k, v, mask)
        return q

    assert kernel_call(f) == (False, True, 4)
    assert len(evaluated) == len(set(evaluated)) > N


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("kernel", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_each_kernels_seed_reaches_its_backward(kernel, dropout, mode):
    """The efficient kernel's lies on the CPU, except under capture."""

    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)

    tensors = [torch.randn(2, 4, 128, 64, device="cuda").bfloat16().requires_grad_() for _ in "qkv"]
    gradient, compiled = torch.randn_like(tensors[0]), torch.compile(f, backend="ingot", mode=mode)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        for seed in range(5):
            outcomes = []
            for run in (compiled, f):
                torch.manual_seed(seed)
                outcomes.append([y := run(*tensors), *torch.autograd.grad(y, tensors, gradient)])
            torch.testing.assert_close(*outcomes, rtol=0.05, atol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.1, 0.5])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_cudnns_backward_beside_eagers(order, dropout):
    """Its plans are cached without the gradient's strides. Neither side may be given the other's."""

    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)

    length = 128 * (1 + order.index(2))  # so that each case has its own plans
    tensors = [torch.randn(4, length, 4, 64, device="cuda").bfloat16().transpose(1, 2).requires_grad_() for _ in "qkv"]
    gradient = torch.empty_permuted(tensors[0].shape, order, dtype=torch.bfloat16, device="cuda").normal_()
    compiled = torch.compile(f, backend="ingot", options={"eager_random": True})
    outcomes = []
    for run in (f, compiled, f) if dropout == 0.1 else (compiled, f, compiled):
        torch.manual_seed(1)
        outcomes.append([y := run(*tensors), *torch.autograd.grad(y, tensors, gradient)])
    torch.testing.assert_close(outcomes[1:], outcomes[:2], rtol=0.05, atol=0.05)


def test_heads_repeated_in_another_order_stay():
    tiled = attend(packed, lambda x: x[:, None].expand(2, 2, 2, N, 16).reshape(2, 4, N, 16))
    assert kernel_call(tiled, heads=2) == (False, True, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compiled_attention(place, dtype):
    f, (tensors, given) = attend(packed, REPEATS[0]), arguments(2, place.device, dtype)
    slack = 1e-4 if dtype is torch.float32 else 5e-2
    actual, expected = place.compile(f)(*tensors, given), f(*tensors, given)
    torch.testing.assert_close(actual, expected, rtol=slack, atol=slack)
    gradients = (torch.autograd.grad(y.sum(), tensors) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=slack, atol=slack)
