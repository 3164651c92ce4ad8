"""Dropout's masks: their rate, their independence, and when they repeat."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ingot
from ingot.frontend.decompositions import dropout


def test_philox_gives_the_published_words():
    """The known answer for a zero counter and key, from the Random123 library."""
    zero = np.zeros(1, np.uint32)
    words = dropout.philox([zero] * 4, [zero] * 2, dropout.multiply_arrays)
    assert [int(word[0]) for word in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("shape", [(), (7,), (33, 130)])
def test_kernels_compute_that_function(shape, place):
    seed = torch.tensor(-0x1234_5678_9ABC_DEF1, device=place.device)
    compiled = place.compile(lambda seed: dropout.kept_mask(seed, shape, 0.4))
    assert torch.equal(compiled(seed), dropout.kept_mask(seed, shape, 0.4))


def test_rate_and_independence(place):
    torch.manual_seed(0)
    compiled = place.compile(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(256, 256, device=place.device)
    results = [*compiled(x), *compiled(x)]
    torch.testing.assert_close(results[0].unique().cpu(), torch.tensor([0, 4 / 3]))
    first, *others = ((result > 0).double().flatten() for result in results)
    assert abs(first.mean() - 0.75) < 4 * (0.75 * 0.25) ** 0.5 / 256
    series = torch.stack([first, *others, *(first.roll(lag) for lag in (1, 2, 4, 256))])
    assert torch.corrcoef(series)[0, 1:].abs().max() < 4 / 256


def test_the_same_seed_gives_the_same_mask(place):
    compiled, x = place.compile(lambda x: F.dropout(x, 0.5)), torch.ones(500, device=place.device)
    first, second, third = (torch.manual_seed(seed) and compiled(x) for seed in (1, 1, 2))
    assert torch.equal(first, second) and not torch.equal(first, third)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_backward_has_the_forwards_mask(checkpointed, place):
    def f(x):
        return F.dropout(x, 0.3).square()

    x = torch.ones(4, 6, 5, 5, device=place.device).to(memory_format=torch.channels_last).requires_grad_()
    y = place.compile((lambda x: checkpoint(f, x, use_reentrant=False)) if checkpointed else f)(x)
    assert y.stride() == x.stride()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_dropout_fuses_with_its_neighbours():
    report = ingot.explain(lambda x: (x + F.dropout(x.sin(), 0.1)).softmax(1), torch.ones(64, 256), target="sm_90a")
    assert (len(report.kernels), report.buffers, len(report.library_calls)) == (1, [], 1)  # the call draws the seed


def test_eagers_masks_on_request(place):
    def f(x):
        return F.dropout(x.sin(), 0.5) + 1

    x = torch.randn(50, 40, device=place.device)
    compiled = place.compile(f, {"eager_random": True})
    torch.testing.assert_close(torch.manual_seed(3) and compiled(x), torch.manual_seed(3) and f(x))
