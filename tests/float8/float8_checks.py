"""What the tests of 8-bit floats share."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ingot

E4M3, E5M2 = FORMATS = torch.float8_e4m3fn, torch.float8_e5m2

in_each_format = pytest.mark.parametrize("dtype", FORMATS, ids=["e4m3", "e5m2"])


def every_pattern(dtype):
    whole = torch.int8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(256**dtype.itemsize).to(whole).view(dtype)


def assert_same_bits(got, want):
    """But for those of a NaN, which no cast keeps."""
    for actual, expected in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.squeeze().stride() == expected.squeeze().stride()
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
        numbers = ~expected.double().isnan()
        assert torch.equal(actual.double().signbit() & numbers, expected.double().signbit() & numbers)


def check(place, f, *args):
    """Agrees with eager, and calls nothing of ATen's. Returns the report."""
    args = [each.to(place.device) for each in args]
    assert_same_bits(place.compile(f)(*args), f(*args))
    report = ingot.explain(f, *args, options=place.options)
    assert not report.library_calls
    return report
