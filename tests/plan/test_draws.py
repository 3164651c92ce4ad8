"""Each random op draws once: the backward sees the forward's numbers, and two calls see different ones."""

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "randn_like": lambda x: x * (torch.randn_like(x) > 0),
    "randint_like": lambda x: x * torch.randint_like(x, 2),
    "exponential": lambda x: x * (torch.empty_like(x).exponential_() > 1),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)),
}


@pytest.mark.parametrize("budget", [0.99, 0.5, 0.0])
@pytest.mark.parametrize(
    ("name", "options"), [("dropout", {}), ("dropout", {"eager_random": True}), ("randn_like", {})], ids=str
)
def test_the_backward_sees_the_same_mask_under_a_memory_budget(name, options, budget, place):
    x = torch.ones(4, 16, 64, device=place.device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = place.compile(lambda x: DRAWS[name](x.exp()).sin(), options)(x)
        y.sum().backward()
    assert torch.equal(y != 0, x.grad != 0)


@pytest.mark.parametrize("name", DRAWS)
def test_two_equal_calls_draw_apart(name):
    x = torch.ones(256, requires_grad=True)
    first, second = torch.compile(lambda x: (DRAWS[name](x) + 1, DRAWS[name](x) + 1), backend="ingot")(x)
    assert not torch.equal(first, second)
