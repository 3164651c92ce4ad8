"""float32 matmuls that a few 16-bit products make up. They are as exact as the library's, and as fast as memory."""

import math

import pytest
import torch
from plans import launches, library_calls, plans_of

import ingot

WITH_TENSOR_CORES = pytest.mark.parametrize(
    ("device", "target"), [("cpu", "sm_90a"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]
)
bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32

# Each has the types and shapes of its arguments. `m` is long on a card.
PROGRAMS = {
    "adapter_down": (lambda x, w: x.float() @ w.T, lambda m: [(bf16, m, 520), (f32, 16, 520)]),
    "scaled_gradient": (lambda g, h: (g.float() * 0.3).T @ h, lambda m: [(bf16, m, 264), (f32, m, 24)]),
    "narrow_on_the_right": (lambda h, x: h.T @ x.float(), lambda m: [(f32, m, 8), (bf16, m, 200)]),
    "router": (
        lambda x, w, b: torch.addmm(b, x.float(), w.float().T),
        lambda m: [(f16, m, 384), (f16, 40, 384), (f32, 40)],
    ),
    "batched": (lambda x, w: x.float() @ w, lambda m: [(bf16, 2, m, 136), (f32, 2, 136, 20)]),
    "two_added": (
        lambda x, y, w: x.float() @ w.float() + y.float() @ w.float().flip(0),
        lambda m: [(bf16, m, 256)] * 2 + [(bf16, 256, 48)],
    ),
    "adapter_up": (lambda h, w: h @ w.T, lambda m: [(f32, m, 16), (f32, 264, 16)]),
    "odd_rank": (lambda h, w: 2 * h @ w, lambda m: [(f32, m, 5), (f32, 5, 200)]),
}


@pytest.fixture
def always_split(monkeypatch):
    """The simulator's sizes are too small for it to pay."""
    monkeypatch.setattr("ingot.plan.matmul.splitting._is_faster", lambda *_: True)


def arguments(name, device):
    return [
        torch.randn(shape, device=device).to(dtype)
        for dtype, *shape in PROGRAMS[name][1](4100 if device == "cuda" else 140)
    ]


def split(f, args, target):
    options = {"target": target, "cache": False}
    assert not ingot.explain(f, *args, options=options).library_calls
    return torch.compile(f, backend="ingot", options=options)(*args)


def assert_as_exact_as_eager(f, args, target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        exact = f(*(x.double() for x in args))
    ours, eager = ((y - exact).norm() / exact.norm() for y in (split(f, args, target), f(*args)))
    assert ours <= max(eager, torch.finfo(f32).eps)


@WITH_TENSOR_CORES
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_as_exact_as_float32(always_split, device, target, name):
    assert_as_exact_as_eager(PROGRAMS[name][0], arguments(name, device), target)


@WITH_TENSOR_CORES
@pytest.mark.parametrize("name", ["adapter_down", "narrow_on_the_right", "adapter_up"])
@pytest.mark.parametrize("scales", [(1e-35, 1e3), (1e3, 1e-35), (2e-38, 1e36), (1e36, 2e-38)], ids=str)
def test_a_tiny_factor_keeps_its_low_bits(always_split, device, target, name, scales):
    args = [x * scale for x, scale in zip(arguments(name, device), scales, strict=True)]
    assert_as_exact_as_eager(PROGRAMS[name][0], args, target)


@WITH_TENSOR_CORES
@pytest.mark.parametrize("name", ["adapter_down", "narrow_on_the_right", "adapter_up"])
def test_infinities_and_nan_spread_as_in_eager(always_split, device, target, name):
    """Small integers have terms that are zero, which an infinity must not meet."""
    f, args = PROGRAMS[name][0], [x.round() for x in arguments(name, device)]
    for x in args:
        x[1, 2], x[3, 4], x[5, 6] = math.inf, -math.inf, math.nan
    torch.testing.assert_close(split(f, args, target), f(*args), rtol=0, atol=0, equal_nan=True)


@WITH_TENSOR_CORES
@pytest.mark.parametrize(("name", "dtype", "k"), [("adapter_down", bf16, 144), ("adapter_up", f32, 16)])
def test_the_identity_returns_every_float32(always_split, device, target, name, dtype, k):
    exponents = torch.arange(-148, 129, device=device).double()[:, None]
    w = (torch.rand(len(exponents), k, device=device).double() * 2 - 1) * 2**exponents
    w[-1, :2] = torch.tensor([torch.finfo(f32).max, torch.finfo(f32).min])
    x, w = torch.eye(k, dtype=dtype, device=device).repeat(9, 1), w.float()
    assert torch.equal(split(PROGRAMS[name][0], [x, w], target), w.T.repeat(9, 1))


def adapted(x, w, down, up):
    return (x @ w.T + x.float() @ down.T @ up.T * 2).to(x.dtype)


@pytest.mark.parametrize(("tokens", "width", "rank"), [(4096, 2048, 16), (3000, 3584, 8), (8192, 1024, 32)])
def test_an_adapter_in_float32_stores_no_wide_copy(monkeypatch, tokens, width, rank):
    monkeypatch.setenv("INGOT_TARGET", "sm_90a")
    x = torch.empty(tokens, width, dtype=bf16, requires_grad=True)
    weights = [torch.empty(shape, requires_grad=True) for shape in ((rank, width), (width, rank))]
    plans = plans_of(adapted, x, torch.empty(width, width, dtype=bf16), *weights, targets=["sm_90a"])
    assert len(plans) == 2
    for plan in plans:
        assert library_calls(plan) == []
        assert not any("to_copy" in launch.fusion.name for launch in launches(plan))
        buffers = [each for launch in launches(plan) for each in launch.fusion.parameters]
        assert all(each.dtype.is_half for each in buffers if int(each.size) >= tokens * width)


@pytest.mark.parametrize("changed", ["argument", "result", "view"])
def test_the_caller_may_change_a_narrow_factor_before_the_backward(changed):
    def f(x, w):
        h = x if changed == "argument" else x + 1
        return h.view(2, 20, 48) if changed == "view" else h, h.float() @ w

    def gradient(f):
        narrow, y = f(x.clone(), w)
        narrow.add_(1)
        return torch.autograd.grad(y.sum(), w)

    x, w = torch.randn(40, 48).round().to(bf16).requires_grad_(), torch.randn(48, 8, requires_grad=True)
    torch.testing.assert_close(gradient(torch.compile(f, backend="ingot", options={"target": "sm_90a"})), gradient(f))


def test_a_narrow_weight_is_saved_as_it_is():
    x, w = torch.randn(40, 48, requires_grad=True), torch.nn.Parameter(torch.randn(48, 8, dtype=bf16))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch.compile(lambda x, w: x @ w.float(), backend="ingot", options={"target": "sm_90a"})(x, w)
    assert {each.data_ptr() for each in saved} == {x.data_ptr(), w.data_ptr()}


def test_two_wide_factors_stay_with_the_library():
    (plan,) = plans_of(torch.mm, torch.empty(4096, 2048), torch.empty(2048, 16), targets=["sm_90a"])
    assert library_calls(plan) == ["aten.mm.default"]
