"""A variance is as near to the exact one as eager's, wherever its mean lies and however its rows are read."""

import pytest
import torch

SPELLINGS = {
    "down columns": lambda x: x.var(0),
    "along rows": lambda x: x.T.contiguous().std(1),
    "of everything": lambda x: x.std(),
    "a layer norm's": lambda x: torch.native_layer_norm(x.T.contiguous(), [len(x)], None, None, 0.0)[2],
    "a batch norm's": lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 0.0)[2],
}
# The mean, the spread, and how far off the first row lies.
SAMPLES = [(0, 1, 0), (1e4, 1, 0), (1.7e9, 300, 0), (0, 1, 1e6), (0, 1e-15, 0)]


def error(results, exact):
    return float((results / exact - 1).abs().max())


@pytest.mark.parametrize("length", [1000, 40_000])
@pytest.mark.parametrize("name", SPELLINGS)
def test_beside_a_large_mean(name, length, place):
    f = SPELLINGS[name]
    compiled = place.compile(f)
    for mean, spread, outlier in SAMPLES:
        x = mean + spread * torch.randn(length, 8, dtype=torch.float64, device=place.device)
        x[0] += outlier
        assert error(compiled(x.float()), f(x.float().double())) < 2e-6


def test_float64_beside_a_large_mean(place):
    noise = torch.randint(-9, 9, (40_000, 8), device=place.device).double()
    assert error(place.compile(lambda x: x.var(0))(noise + 2.0**52), noise.var(0)) < 1e-12


@pytest.mark.parametrize("scale", [1e18, 1e-24])
def test_squares_beyond_float32_on_the_cpu(scale):
    x = scale * torch.randn(1000)
    assert error(torch.compile(torch.std, backend="ingot")(x), x.double().std()) < 1e-6
