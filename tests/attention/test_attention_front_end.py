"""Programs that attention's passes must not break. Most interpret the edited graphs, which takes no compiling."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention

from ingot.frontend.trace import trace
from ingot.options import Options

sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def flex_trains_anywhere(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


class Interpreted:
    def __init__(self, f, target="sm_90a"):
        self.marked = []  # for each graph, how many softmaxes
        options = Options(target=target, attention="ingot")
        self.run = torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, self.build, options=options))

    def build(self, traced):
        self.marked.append(sum("ingot.softmax" in str(node.target) for node in traced.module.graph.nodes))
        return lambda arguments: traced.module(*arguments)

    def __call__(self, *arguments):
        return self.run(*arguments)


def compiled(f):
    return torch.compile(f, backend="ingot", options={"target": "sm_90a", "attention": "ingot"})


def operands(*batch, dtype=torch.bfloat16, grad=True):
    return [torch.randn(*batch, 24, 16, dtype=dtype, requires_grad=grad) for _ in range(3)]


def results(f, arguments, then):
    result = then(f(*arguments))
    tangent = torch.linspace(-30, 30, result.numel()).sin().view(result.shape).to(result.dtype)
    trained = [x for x in arguments if x.requires_grad]
    return result, *(torch.autograd.grad(result, trained, tangent) if trained else ())


def assert_as_eager(run, f, arguments, then=lambda result: result):
    for got, want in zip(results(run, arguments, then), results(f, arguments, then), strict=True):
        assert got.dtype is want.dtype
        assert (got.float() - want.float()).norm() <= 0.02 * want.float().norm()


@pytest.mark.parametrize(
    ("f", "batch", "backend"),
    [
        (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, (1, 2), compiled),
        (lambda q, k, v: (q.bmm(k.mT) / 4).softmax(-1).bmm(v), (2,), Interpreted),
        (lambda q, k, v: sdpa(q, k, v), (2,), compiled),
        (lambda q, k, v: sdpa(q, k, v).transpose(1, 2).flatten(2), (1, 2), Interpreted),
    ],
    ids=["matmul", "bmm", "unfused", "copied"],
)
def test_the_caller_may_write_to_a_result_that_eager_does_not_save(f, batch, backend):
    assert_as_eager(backend(f), f, operands(*batch), then=lambda result: result.mul_(3))


def test_operands_that_eager_does_not_save_may_be_written_afterwards():
    def f(q, k, v):
        x = q.sin()
        x += sdpa(x, k, v)
        return x

    assert_as_eager(run := Interpreted(f), f, operands(2))
    assert run.marked == [1, 1]


def test_frozen_heads_may_be_written_after_their_repeats_are_read():
    def f(q, k):
        heads = k.sin()
        repeated = heads[:, :, None].expand(1, 2, 2, 24, 16).reshape(1, 4, 24, 16)
        return sdpa(q, repeated, repeated) + heads.mul_(2)[:, :1]

    assert_as_eager(Interpreted(f, "cpu"), f, [operands(1, 4)[0], operands(1, 2, grad=False)[0]])


def test_calls_that_differ_only_in_their_values_store_no_scores():
    def f(q, k, v):  # the products overflow float16
        q, k = q * 128, k * 128
        return sdpa(q, k, v, scale=2**-16) + sdpa(q, k, v.sin(), scale=2**-16)

    assert_as_eager(compiled(f), f, operands(1, 1, dtype=torch.float16))


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_transform_of_other_tensors_around_attention(transform):
    def f(q, k, v):
        return transform(lambda x: (sdpa(q, k, v) * x).sum())(q.float())

    assert_as_eager(Interpreted(f), f, operands(2, 2, grad=False))


def test_forward_mode():
    def f(q, k, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q, v), k, v, is_causal=True)).tangent

    assert_as_eager(Interpreted(f), f, operands(2, grad=False))


def test_probabilities_that_are_quantised_stay_as_they_are():
    def f(q, k, v):
        return (q @ k.mT / 4).softmax(-1).to(torch.float8_e5m2).to(v.dtype) @ v

    assert_as_eager(run := Interpreted(f), f, operands(2))
    assert run.marked == [0, 0]


def test_flex_attention_in_float32_captures_tensors_without_gradients():
    def f(q, k, v, ids, frozen, learned):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x + (ids[i] == ids[j]) + frozen[j] + learned[i - j])

    captured = torch.arange(24) // 7, torch.randn(24), torch.randn(48, requires_grad=True)
    assert_as_eager(Interpreted(f), f, [*operands(1, 2, dtype=torch.float32), *captured])


def test_padded_rows_under_a_finite_flex_mask_leave_the_gradients_alone():
    def f(q, k, v):
        return flex_attention(q, k, v, lambda x, b, h, i, j: torch.where(i < 20, x, -1e30))

    assert_as_eager(compiled(f), f, operands(1, 1), then=lambda result: result[:, :, :20])


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_row_that_a_score_mod_fills_shares_its_gradient_among_the_values(is_captured):
    def f(q, k, v):
        return flex_attention(q, k, v, lambda x, b, h, i, j: torch.where(i < 20, x, fill[i] if is_captured else -1e9))

    q, k, v = operands(1, 1)
    fill = torch.full(q.shape[2:3], -1e9)
    (found,) = torch.autograd.grad(compiled(f)(q, k, v)[:, :, 20:].sum(), v)
    rows = q.shape[2]
    torch.testing.assert_close(found, torch.full_like(v, (rows - 20) / rows))
