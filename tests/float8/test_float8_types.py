"""8-bit floats: casts at every bit pattern, the ops that move them, and those that eager refuses."""

import math

import pytest
import torch

import ingot

E4M3, E5M2 = FORMATS = torch.float8_e4m3fn, torch.float8_e5m2

in_each_format = pytest.mark.parametrize("dtype", FORMATS, ids=["e4m3", "e5m2"])


def every_pattern(dtype):
    whole = torch.int8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(256**dtype.itemsize).to(whole).view(dtype)


def assert_same_bits(got, want):
    """But for those of a NaN, which no cast keeps."""
    for actual, expected in zip(got, want, strict=True):
        assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
        numbers = ~expected.double().isnan()
        assert torch.equal(actual.double().signbit() & numbers, expected.double().signbit() & numbers)


def check(place, f, *args):
    """Agrees with eager, and calls nothing of ATen's."""
    args = [each.to(place.device) for each in args]
    assert_same_bits(place.compile(f)(*args), f(*args))
    assert not ingot.explain(f, *args, options=place.options).library_calls


@in_each_format
def test_every_pattern_is_widened(place_or_ampere, dtype):
    def f(x):
        finite = torch.where(x.float().abs() < 100, x.float(), 0).to(dtype)
        floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, *FORMATS)
        return *(x.to(each, copy=True) for each in floats), finite.int(), finite.long(), x.float().to(dtype)

    check(place_or_ampere, f, every_pattern(dtype))


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_pattern_is_narrowed(place_or_ampere, source):
    check(
        place_or_ampere,
        lambda x: (x.to(E4M3), x.to(E5M2), x.to(E4M3).float(), x.to(E5M2).float()),
        every_pattern(source),
    )


def around_ties():
    """In float64: each tie of both formats and the one beyond the largest number, and their neighbours."""
    ties = [torch.tensor([464.0, 480, 61440, 65536, 1e30, 1e300, 1e-40, 1e-300, 0, math.inf, math.nan], dtype=float)]
    for dtype in FORMATS:
        sizes = every_pattern(dtype)[:127].double()
        ties.append((sizes[1:] + sizes[:-1]) / 2)
    factors = torch.tensor([1 + sign * 2.0**-bits for sign in (0, 1, -1) for bits in (12, 23, 24, 25, 40)], dtype=float)
    sizes = torch.outer(torch.cat(ties), factors).flatten()
    return torch.cat([sizes, -sizes])


def test_wide_numbers_are_rounded_by_way_of_float32(place_or_ampere):
    def f(*wide):
        return [x.to(dtype) for x in wide for dtype in FORMATS]

    ties = around_ties()
    whole = torch.cat([torch.arange(-600, 600), torch.tensor([61439, 61440, -61440, 2**31 - 1, 2**62])])
    check(place_or_ampere, f, ties, ties.float(), whole, whole.int(), whole.to(torch.uint8), whole > 0)
