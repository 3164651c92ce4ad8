"""8-bit floats: casts at every bit pattern, the ops that move them, and those that eager refuses."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from float8_checks import E4M3, E5M2, FORMATS, assert_same_bits, check, every_pattern, in_each_format

import ingot
from ingot.frontend import float8, translate
from ingot.frontend.decompositions import range_checks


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


@pytest.mark.parametrize("saturates", [False, True], ids=["torch_2_11", "torch_2_12"])
def test_e4m3_overflows_as_each_release_has_it(place, saturates, monkeypatch):
    monkeypatch.setattr(float8, "eager_saturates", lambda: saturates)
    x = around_ties().float().to(place.device)
    want = x.clamp(-448, 448)
    want = want if saturates else want.masked_fill(x.abs() > 464, math.nan)
    assert_same_bits(place.compile(lambda x: x.to(E4M3))(x), want.to(E4M3))


@in_each_format
def test_a_clamp_spares_the_test_for_overflow(dtype, monkeypatch):
    monkeypatch.setattr(float8, "eager_saturates", lambda: False)
    most = torch.finfo(dtype).max

    def source(low, high):
        report = ingot.explain(lambda x: x.clamp(low, high).half().to(dtype), torch.randn(4096), target="sm_90a")
        return report.kernels[0].source

    assert "fabsf" not in source(-most, most)
    assert re.search(r"pack_e\dm\d\(", source(-most, most))  # two elements to an instruction
    assert all("fabsf" in source(*bounds) for bounds in [(None, most), (-most, None), (-most, 1.1 * most)])


MOVES = {
    "bytes": lambda x, at: (x.view(torch.uint8) ^ 128).view(x.dtype).t().contiguous(),
    "words": lambda x, at: x.view(torch.int32) + 1,
    "cat": lambda x, at: torch.cat([x, x.t()[:, 3:]], 1),
    "pad": lambda x, at: F.pad(x, (1, 2), value=3).roll(1, 0).repeat(2, 1),
    "where": lambda x, at: torch.where(at > 7, x, torch.full_like(x, 0.3)),
    "index": lambda x, at: x[at].index_select(1, at),
    "gather": lambda x, at: x.gather(1, at.expand(16, 16)),
    "masked_fill": lambda x, at: x.masked_fill(at > 7, 2),
    "flip": lambda x, at: x.flip(1),
    "index_put": lambda x, at: x.index_put((at[:5],), x[:5]),
    "index_copy": lambda x, at: x.index_copy(0, at[:5], x[:5]),
    "tests": lambda x, at: torch.stack([x == x.t(), x != 0, x.isnan()]),
}
ARITHMETIC = {
    "add": lambda x, at: x + x,
    "mul": lambda x, at: x * x.t(),
    "abs": lambda x, at: x.abs().float() + 0,  # eager keeps the sign of a zero
    "exp": lambda x, at: x.exp(),
    "amax": lambda x, at: x.amax(1),
    "log_softmax": lambda x, at: x.log_softmax(1),
    "too_large": lambda x, at: torch.full_like(x, 1e6),
    "infinity": lambda x, at: torch.full_like(x, math.inf),
}


def operands(dtype, device):
    return every_pattern(dtype).view(16, 16).to(device), torch.randperm(16).to(device)


@pytest.mark.parametrize(("name", "dtype"), [(name, FORMATS[at % 2]) for at, name in enumerate(MOVES | ARITHMETIC)])
def test_an_op_is_fused_or_else_refused_as_in_eager(place, name, dtype):
    f = (MOVES | ARITHMETIC)[name]
    args = operands(dtype, place.device)
    try:
        f(*args)
    except RuntimeError as refusal:
        with pytest.raises(RuntimeError, match=re.escape(str(refusal)[:30])):
            place.compile(f)(*args)
    else:
        check(place, f, *args)


@pytest.mark.parametrize("name", ["gather", "flip", "index_copy"])
def test_an_op_that_only_some_devices_have_moves_every_bit(place, name, monkeypatch):
    for module in (translate, range_checks):
        monkeypatch.setattr(module, "is_refused", lambda *_: False)
    x, at = operands(E5M2, place.device)
    assert torch.equal(place.compile(MOVES[name])(x, at).view(torch.uint8), MOVES[name](x.view(torch.uint8), at))


def test_e4m3_holds_no_infinity(place):
    with pytest.raises(RuntimeError, match="overflow"):
        place.compile(ARITHMETIC["infinity"])(*operands(E4M3, place.device))


@in_each_format
def test_a_gradient_is_rounded_too(place, dtype):
    def gradient(f):
        (result,) = torch.autograd.grad(f(x), x, upstream)
        return result

    def f(x):
        return (x * 3).to(dtype).float() * 5

    x, upstream = torch.randn(300, device=place.device, requires_grad=True), torch.randn(300, device=place.device)
    assert_same_bits(gradient(place.compile(f)), gradient(f))
