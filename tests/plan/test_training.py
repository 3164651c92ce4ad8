"""Optimisers, and whole steps of training."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import ingot

SHAPES = [(7,), (33, 5), (130, 130), (150, 128), (), (200, 100), (129, 131), (9,), (64,)]
slow = partial(pytest.param, marks=pytest.mark.slow)


def optimiser(make, device="cpu", shapes=SHAPES):
    torch.manual_seed(0)
    parameters = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape).to(device)
    return parameters, make(parameters, foreach=True)


@pytest.mark.parametrize(
    "make",
    [
        optim.AdamW,
        slow(partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1)),
        slow(partial(optim.Adam, amsgrad=True, maximize=True, weight_decay=0.1)),
        slow(partial(optim.RMSprop, centered=True, momentum=0.5)),
        *map(slow, (optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop)),
    ],
    ids=lambda make: getattr(make, "func", make).__name__,
)
def test_optimisers_agree_with_eager(make, place):
    (ours, compiled), (theirs, eager) = optimiser(make, place.device), optimiser(make, place.device)
    step = place.compile(lambda: compiled.step())
    for _ in range(3):
        step()
        eager.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(compiled.state_dict()["state"], eager.state_dict()["state"], check_device=False)


def test_adamw_takes_a_few_launches_and_copies_nothing():
    _, adamw = optimiser(optim.AdamW, shapes=[(100,), (300,), (200, 100), (100, 400)] * 2)
    adamw.step()
    report = ingot.explain(lambda: adamw.step(), target="sm_90a")
    assert len(report.kernels) <= 4 and not report.library_calls
    assert sum(torch.Size(buffer.shape).numel() for buffer in report.buffers) < 200  # a few factors for each tensor


class Gpt(nn.Module):
    def __init__(self, layers, width=32, vocabulary=40, length=16):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        x = self.words(tokens[:, :-1]) + self.places(torch.arange(tokens.shape[1] - 1, device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.attend(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def losses(model, steps, compile):
    """The text counts upwards by one of three strides, which takes attention to tell."""
    device, generator = model.head.weight.device, torch.Generator().manual_seed(1)
    adamw = optim.AdamW(model.parameters(), lr=3e-3, foreach=True)

    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        adamw.step()

    forward, update, curve = compile(model), compile(update), []
    for _ in range(steps):
        starts, strides = (torch.randint(1, most, (8, 1), generator=generator) for most in (40, 4))
        adamw.zero_grad()
        curve.append(forward(((starts + strides * torch.arange(17)) % 40).to(device)))
        curve[-1].backward()
        update()
    return torch.stack(curve).detach()


@pytest.mark.parametrize(
    ("device", "target", "layers", "steps"),
    [
        ("cpu", "cpu", 0, 20),
        slow("cpu", "cpu", 2, 200),
        slow("cpu", "sm_90a", 1, 10),
        pytest.param("cuda", "auto", 2, 200, marks=pytest.mark.gpu),
    ],
)
def test_a_small_gpt_follows_eagers_loss_curve(device, target, layers, steps):
    torch.manual_seed(0)
    model = Gpt(layers).to(device)
    ours = losses(copy.deepcopy(model), steps, partial(torch.compile, backend="ingot", options={"target": target}))
    theirs = losses(model, steps, lambda f: f)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert theirs[-1] < theirs[0] * (0.2 if steps == 200 else 1)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(
    "op",
    [lambda x: F.scaled_dot_product_attention(x, x, x), lambda x: x.sort().values, lambda x: x.max(-1).values],
    ids=["attention", "sort", "max"],
)
def test_equal_calls_of_several_results_share_no_memory(op, learns, place):
    x = torch.randn(1, 2, 8, 8, device=place.device, requires_grad=learns)
    first, second = place.compile(lambda x: (op(x), op(x)[0]), fullgraph=True)(x)
    first.detach().zero_()
    torch.testing.assert_close(second, op(x)[0], rtol=1e-4, atol=1e-4)
