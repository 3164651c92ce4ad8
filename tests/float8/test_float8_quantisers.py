"""Quantisers and weight-only matmuls: eager's bits, in as few passes as their scales allow."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from float8_checks import E4M3, E5M2, assert_same_bits, check, every_pattern, in_each_format

import ingot
from ingot import compiler


def quantised(x, dims, dtype=E4M3):
    scale = x.abs().amax(dims, keepdim=True).float().clamp(min=1e-12) / 256
    return (x.float() / scale).to(dtype), scale


def by_tensor(x):
    return quantised(x, tuple(range(x.dim())), E5M2)


def by_runs(x, length=32):
    return quantised(x.unflatten(-1, (-1, length)), -1)


def both_layouts(codes, scale):
    return codes, codes.t().contiguous(), scale


def norm(x):
    """Of whole numbers, it has the same bits in any order of summation."""
    return (x.float() / (x.float().square().sum(-1, keepdim=True) + 1)).to(x.dtype)


# Each with the number of kernels that go over the whole tensor.
QUANTISERS = {
    "rows": (lambda x: quantised(x, 1), 1),
    "runs": (by_runs, 1),
    "squares": (lambda x: quantised(x.view(-1, 32, x.shape[1] // 32, 32), (1, 3)), 1),
    "runs_both_ways": (lambda x: (by_runs(x), by_runs(x.t().contiguous())), 1),
    "known_scale_in_both_layouts": (lambda x: both_layouts((x * 9).clamp(-448, 448).to(E4M3), x.abs().max()), 1),
    "rows_of_a_norm": (lambda x: quantised(norm(x), 1), 1),
    "runs_of_a_norm": (lambda x: by_runs(norm(x)), 1),
    "tensor_in_both_layouts": (lambda x: both_layouts(*by_tensor(x)), 2),
    "tensor_of_a_norm": (lambda x: by_tensor(norm(x)), 2),
    "rows_and_columns": (lambda x: (quantised(x, 1), quantised(x.t().contiguous(), 1)), 2),
}


def whole_numbers(*shape):
    return torch.randint(-40, 41, shape).bfloat16()


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_quantiser_gives_eagers_bits(place, name):
    f, _ = QUANTISERS[name]
    x = whole_numbers(*((288, 928) if name == "tensor_of_a_norm" else (96, 160))).to(place.device)
    assert_same_bits(place.compile(f)(x), f(x))


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_quantiser_takes_the_fewest_passes(name):
    f, passes = QUANTISERS[name]
    report = ingot.explain(f, torch.zeros(1024, 2048, dtype=torch.bfloat16), target="sm_90a")
    assert sum("const u16* __restrict__ in" in kernel.source for kernel in report.kernels) == passes
    assert not report.library_calls
    assert all(math.prod(buffer.shape) <= 2048 for buffer in report.buffers)


@pytest.mark.parametrize(("rows", "runs", "length"), [(5, 7, 128), (3, 3, 24), (2, 2, 520), (70, 33, 16)])
def test_runs_within_a_norms_rows(place, rows, runs, length):
    def f(x, residual):
        return x + residual, by_runs(norm(x + residual), length)

    report = check(place, f, whole_numbers(rows, runs * length), whole_numbers(rows, runs * length))
    assert place.name == "cpu" or len(report.kernels) == 1


@in_each_format
def test_dividing_by_any_scale_gives_eagers_bits(place_or_ampere, dtype):
    """The quotients lie on ties and beside them, and the scales go from the least float32 to the greatest."""
    special = torch.tensor([0, math.inf, math.nan, 1e-45, 1e-39, 3.4e38, 1, 1 - 2**-24, 2 - 2**-23])
    scales = torch.cat([special, -special, torch.randn(110) * torch.linspace(-148, 125, 110).exp2()])[:, None]
    sizes = every_pattern(dtype)[:127].double()
    near = ((sizes[1:] + sizes[:-1]) / 2 * scales).float().view(torch.int32)
    x = torch.cat([(near + step).view(torch.float32) for step in (-1, 0, 1)] + [special.expand(128, -1)], 1)
    x = torch.cat([x, -x, scales.T[:, :122].expand(128, -1)], 1)

    def f(x, scales):
        return (x / scales).to(dtype), (x / scales).clamp(-100, 100).bfloat16().to(dtype)

    report = check(place_or_ampere, f, x, scales)
    assert place_or_ampere.name == "cpu" or "fast_reciprocal" in report.kernels[0].source


def test_a_quotient_that_is_seen_otherwise_is_exact(place):
    def f(x, scales):
        return ((x / scales) * 2.0**-100).to(E4M3), torch.where(x / scales < 2.0**100, x, 0).to(E4M3)

    check(place, f, torch.randn(128, 1024), torch.full((128, 1), 2.0**-100))


@pytest.fixture
def small_totals(monkeypatch):
    """A matmul's epilogue reduces all its results, however few."""

    def machine_for(device, options, stock=compiler.machine_for):
        machine = stock(device, options)
        fusion = replace(machine.gemm.fusion, least_totalled_results=0)
        return replace(machine, gemm=replace(machine.gemm, fusion=fusion))

    monkeypatch.setattr(compiler, "machine_for", machine_for)


ON_GPUS = pytest.mark.parametrize(
    ("device", "target"), [("cpu", "sm_90a"), ("cpu", "sm_80"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]
)


@ON_GPUS
def test_a_matmul_takes_the_maximum_of_its_results(small_totals, device, target):
    def f(x, w):
        y = x @ w.t() - 500  # so that padding's zeros would show
        return by_tensor(y), y.max(), y.float().sum()

    args = [torch.randint(-2, 3, shape, device=device).bfloat16() for shape in [(2, 75, 64), (200, 64)]]
    options = {"target": target, "matmul": "ingot", "cache": False}
    assert_same_bits(torch.compile(f, backend="ingot", options=options)(*args), f(*args))
    ops = ingot.explain(f, *args, options=options).kernels[0].ops
    assert {"aten.mm.default", "aten.amax.default"} <= set(ops)


WEIGHTS = {
    "scaled_after": lambda x, w, scales: F.linear(x, w.to(x.dtype)) * scales[:, 0].to(x.dtype),
    "scaled_by_rows": lambda x, w, scales: F.linear(x, (w.float() * scales[:, :1]).to(x.dtype)),
    "scaled_by_runs": lambda x, w, scales: F.linear(
        x, (w.to(x.dtype).unflatten(1, (-1, 64)) * scales[..., None].to(x.dtype)).flatten(1)
    ),
}


def weighted(m, n, k, dtype, half, device="cpu"):
    """Every sum is exact."""
    x, w = torch.randint(-2, 3, (m, k)).to(half), (torch.randint(-7, 8, (n, k)) / 2).to(dtype)
    return [each.to(device) for each in (x, w, torch.randint(-2, 1, (n, k // 64)).float().exp2())]


@ON_GPUS
@pytest.mark.parametrize(
    ("name", "m", "dtype", "half"),
    [
        ("scaled_after", 8, E4M3, torch.bfloat16),
        ("scaled_after", 40, E5M2, torch.float16),
        ("scaled_by_rows", 1, E5M2, torch.bfloat16),
        ("scaled_by_runs", 19, E4M3, torch.float16),
    ],
)
def test_weights_of_8_bits_give_eagers_results(device, target, name, m, dtype, half):
    args = weighted(m, 72, 192, dtype, half, device)
    compiled = torch.compile(WEIGHTS[name], backend="ingot", options={"target": target, "matmul": "ingot"})
    torch.testing.assert_close(compiled(*args), WEIGHTS[name](*args), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "m"), [("scaled_after", 16), ("scaled_by_rows", 1), ("scaled_by_runs", 33)])
def test_weights_of_8_bits_are_widened_in_registers(name, m):
    report = ingot.explain(WEIGHTS[name], *weighted(m, 4096, 512, E4M3, torch.bfloat16), target="sm_90a")
    assert (len(report.kernels), report.library_calls, report.buffers) == (1, [], [])
    assert "e4m3_at(" in report.kernels[0].source
    assert ("mma.sync" in report.kernels[0].source) == (m > 1)
