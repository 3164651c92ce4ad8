"""What eager refuses for being out of range is refused, and what it takes gives its result."""

import math

import pytest
import torch
import torch.nn.functional as F

import ingot

HALF = torch.ones(4).half()
BYTES = torch.tensor([1, 100], dtype=torch.uint8)
SHARES = torch.tensor([0.5, 0.2])
PLACE = torch.tensor([7])

REFUSED = {
    "a target of 255": (F.binary_cross_entropy, SHARES, SHARES * 255),
    "a probability of NaN": (F.binary_cross_entropy, SHARES * math.nan, SHARES),
    "masked_fill": (lambda x: x.masked_fill(x > 0, -1e9).softmax(0), HALF),
    "masked_fill from a tensor": (lambda x, value: x.masked_fill(x > 0, value), HALF, torch.tensor(-1e9)),
    "index_fill": (lambda x, at: x.index_fill(0, at % 4, 1e9), HALF, PLACE),
    "index_fill from a tensor": (lambda x, at, value: x.index_fill(0, at % 4, value), HALF, PLACE, torch.tensor(1e9)),
    "full_like": (lambda x: torch.full_like(x, 1e9) + x, HALF),
    "pad": (lambda x: F.pad(x, (1, 1), value=-1e9), HALF),
    "linspace": (lambda x: torch.linspace(0, 1e9, 4, dtype=torch.half) + x, HALF),
    "float32": (lambda x: x.masked_fill(x > 0, 1e300), SHARES),
    "clamp": (lambda x: x.clamp(max=300), BYTES),
    "alpha": (lambda x: torch.add(x, x, alpha=300), BYTES),
    "a list": (lambda x: torch._foreach_clamp_max([x], 300), BYTES),
    "a place in a constant": (lambda at: torch.ones(4)[at], PLACE),
    "a place in a broadcast": (lambda x, at: (x[:1].expand(4) + 1)[at], SHARES, PLACE),
    "a place in an expanded argument": (lambda x, at: x[at], SHARES[:1].expand(4), PLACE),
    "a row of a constant": (lambda at: F.embedding(at, torch.ones(4, 3)), PLACE),
}
TAKEN = {
    "an infinite fill": (lambda x: x.masked_fill(x > 0, -math.inf), HALF),
    "an infinite fill from a tensor": (lambda x, value: x.masked_fill(x > 0, value), HALF, torch.tensor(-math.inf)),
    "a byte that wraps": (lambda x, value: x.masked_fill(x > 1, value), BYTES, torch.tensor(-1)),
    "a second operand": (lambda x, y: (x * 1e9, x < 1e9, y + 300), HALF, BYTES),
    "a choice that overflows": (lambda x: torch.where(x > 1, x, -1e9), HALF),
    "the ends of the range": (F.binary_cross_entropy, torch.tensor([0.0, 1.0]), torch.tensor([1.0, 1.0])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses(name):
    f, *args = REFUSED[name]
    for run in (f, torch.compile(f, backend="ingot", fullgraph=True)):
        with pytest.raises(
            (RuntimeError, IndexError), match=r"overflow|between 0 and 1|out of (range|bounds)"
        ) as caught:
            run(*args)
        assert "fault in Ingot" not in str(caught.value)


@pytest.mark.parametrize(
    "f", [lambda x: x - (x > 0), lambda x: 1 - (x > 0), lambda x: x - True, lambda x: x * 1j - (x > 0)]
)
def test_a_bool_is_not_subtracted(f):
    for run in (f, torch.compile(f, backend="ingot", fullgraph=True)):
        with pytest.raises(RuntimeError, match="with a bool tensor is not supported"):
            run(SHARES)


@pytest.mark.parametrize("f", [F.gelu, F.silu, F.celu, F.softplus, F.mish, F.hardswish, F.hardsigmoid])
def test_an_activation_takes_no_integers(f):
    for run in (f, torch.compile(lambda x: f(x) + 1, backend="ingot", fullgraph=True)):
        with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
            run(PLACE)


def test_integers_have_no_variance():
    for run in (torch.var, torch.compile(lambda x: x.var(), backend="ingot", fullgraph=True)):
        with pytest.raises(RuntimeError, match="only support floating point"):
            run(BYTES)


@pytest.mark.parametrize("name", TAKEN)
def test_what_eager_takes(name):
    f, *args = TAKEN[name]
    torch.testing.assert_close(torch.compile(f, backend="ingot", fullgraph=True)(*args), f(*args), rtol=0, atol=0)


def test_a_bound_that_comes_from_a_size():
    compiled = torch.compile(lambda x: x.clamp(max=len(x)), backend="ingot", dynamic=True)
    assert compiled(BYTES.repeat(25)).max() == 50
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(BYTES.repeat(150))


def test_the_checks_fuse():
    def f(x, target, value):
        return F.binary_cross_entropy(x.masked_fill(x > 0.9, value).float(), target)

    assert not ingot.explain(f, SHARES.half(), SHARES, torch.tensor(0.5)).library_calls
