"""Products that are too thin to fill the chip with tiles: streamed, quantised, split along K, or tiny."""

import pytest
import torch
import torch.nn.functional as F
from matmul_cases import DTYPES, EPILOGUES, GROUPS, LAYOUTS, PROLOGUES, Case, assert_right, covering, form, matrix

import ingot
from ingot.strategies.gemm.skinny import streamed
from ingot.strategies.gemm.tiny import all_results_per_thread

ON_A_CARD = pytest.mark.gpu
WITH_TENSOR_CORES = pytest.mark.parametrize(
    ("device", "target"), [("cpu", "sm_90a"), pytest.param("cuda", "auto", marks=ON_A_CARD)]
)


def run(f, args, target, dynamic=False):
    return torch.compile(f, backend="ingot", options={"target": target}, dynamic=dynamic)(*args)


def drawn(dimensions, simulated, on_card):
    """Each has a device and a target first."""
    places = [("cpu", ("sm_90a", "sm_80"), simulated, ()), ("cuda", ("auto", "sm_80"), on_card, ON_A_CARD)]
    return [
        pytest.param(device, *point, marks=marks, id="-".join(map(str, (device, *point))))
        for device, targets, count, marks in places
        for point in covering([targets, *map(list, dimensions)], count)
    ]


STREAMS = {
    "rule": {},
    "one_tile": {"tile_m": 16, "warps": 4, "runs": 1, "run": 8},
    "long_runs": {"tile_m": 32, "warps": 2, "runs": 2, "run": 16},
}
THIN_SIZES = [(3, 70, 300), (8, 48, 256), (21, 40, 77)]


@pytest.mark.parametrize(
    ("device", "target", "knobs", "layout", "dtype", "group", "prologue", "epilogue", "sizes"),
    drawn([STREAMS, ("kk", "mk"), DTYPES, GROUPS, PROLOGUES, EPILOGUES, THIN_SIZES], 8, 40),
)
def test_a_thin_group_streams_through_registers(
    steering, device, target, knobs, layout, dtype, group, prologue, epilogue, sizes
):
    case = Case(layout, dtype, group, prologue, epilogue, sizes)
    steering.strategy, steering.knobs = streamed, STREAMS[knobs] | {"swap_ab": epilogue != "turned"}
    steering.knobs["tile_n"] = -(-sizes[0] // 8) * 8
    args = case.arguments(device)
    assert_right(run(case.function, args, target), case.function, args)
    (schedule,) = steering.schedules
    assert [stage.tensorized[0] for stage in schedule.stages if stage.tensorized] == ["mma"] * case.matmuls
    assert all(stage.memory.value == "registers" for stage in schedule.stages)


SPLITS = {
    "one_group": form(64, 64, 1, stages=2, split_k=3),
    "cooperative": form(128, 64, 2, split_k=2),
}


@pytest.mark.parametrize(
    ("device", "target", "knobs", "layout", "dtype", "group", "prologue", "epilogue", "sizes"),
    drawn([SPLITS, LAYOUTS, DTYPES, ("one", "gated"), PROLOGUES, EPILOGUES, [(70, 72, 331), (24, 136, 384)]], 5, 30),
)
def test_a_split_sum_is_added_up_by_a_second_launch(
    steering, device, target, knobs, layout, dtype, group, prologue, epilogue, sizes
):
    case, steering.knobs = Case(layout, dtype, group, prologue, epilogue, sizes), SPLITS[knobs]
    args = case.arguments(device)
    assert_right(run(case.function, args, target), case.function, args)
    (schedule,) = steering.schedules
    assert sum(stage.memory.value == "global" for stage in schedule.stages) == case.matmuls


@pytest.mark.parametrize(("m", "n", "k"), [(24, 72, 384), (3, 5, 8192)], ids=["tiled", "tiny"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_split_sum_shares_its_kernel_with_a_result_that_does_not_need_it(steering, m, n, k, in_place):
    def f(a, b, c):
        keep = c > 0
        return (a @ b) * keep + c, c.mul_(2) if in_place else keep

    steering.strategy, steering.knobs = (None, {}) if m * n <= 32 else (steering.strategy, SPLITS["one_group"])
    a, b, c = (torch.randint(-1, 2, shape).half() for shape in ((m, k), (k, n), (m, n)))
    torch.testing.assert_close(run(f, (a, b, c.clone()), "sm_90a"), f(a, b, c), rtol=0, atol=0)
    (schedule,) = steering.schedules
    assert any(stage.memory.value == "global" for stage in schedule.stages)


def test_the_sum_of_a_repeated_row_stays_out_of_its_product():
    def f(row, w):
        x = row.repeat_interleave(2, 0)
        return ((x @ w.flip(-1).T) * x.sum(-1, keepdim=True)).abs().amax(-1)

    row, w = (torch.randint(-1, 2, (rows, 8192)).half() for rows in (1, 3))
    torch.testing.assert_close(run(f, (row, w), "sm_90a"), f(row, w), rtol=0, atol=0)


def test_few_tiles_and_a_long_sum_are_split_by_rule(steering):
    steering.strategy = None
    a, b = (torch.zeros(1 << 13, 128, dtype=torch.bfloat16) for _ in range(2))
    ingot.explain(lambda a, b: a.T @ b, a, b, target="sm_90a")
    assert dict(steering.recipes[0].knobs)["split_k"] >= 16


@pytest.mark.gpu
def test_a_split_sum_repeats_its_bits(steering):
    steering.strategy = None
    args = [torch.randn(1 << 15, 128, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    compiled = torch.compile(lambda a, b: (a.T @ b).float(), backend="ingot")
    first = compiled(*args)
    assert dict(steering.recipes[0].knobs)["split_k"] > 1
    assert all(torch.equal(first, compiled(*args)) for _ in range(20))


def int4(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), scales.shape[1], -1)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def int8(x, codes, scales):
    return F.linear(x, codes.view(torch.int8).to(x.dtype)) * scales[:, 0, 0]


def with_zero_points(x, codes, scales):
    return F.linear(x, (codes.to(x.dtype) - codes[:, :1].to(x.dtype)) * scales[:, 0])


QUANTISED = {"int4": (int4, 2), "int8": (int8, 1), "with_zero_points": (with_zero_points, 1)}


def quantised(name, m, n, k, dtype, device="cpu"):
    torch.manual_seed(0)
    f, per_byte = QUANTISED[name]
    codes = torch.randint(256, (n, k // per_byte), dtype=torch.uint8)
    args = torch.randn(m, k).to(dtype), codes, (torch.rand(n, k // 64, 1) / 64).to(dtype)
    return f, [each.to(device) for each in args]


@pytest.mark.parametrize(
    ("device", "target", "name", "dtype", "m", "k"), drawn([QUANTISED, ("bf16", "f16"), (1, 8, 19), (192, 512)], 6, 18)
)
def test_quantised_weights_give_eagers_results(steering, device, target, name, dtype, m, k):
    steering.strategy = None
    f, args = quantised(name, m, 72, k, DTYPES[dtype], device)
    assert_right(run(f, args, target), f, args)


@pytest.mark.parametrize("m", [1, 8, 33])
@pytest.mark.parametrize("name", ["int4", "int8"])
def test_quantised_weights_are_never_stored(name, m):
    f, args = quantised(name, m, 4096, 512, torch.bfloat16)
    report = ingot.explain(f, *args, target="sm_90a")
    assert (len(report.kernels), report.library_calls, report.buffers) == (1, [], [])
    assert "pipeline" not in report.kernels[0].schedule


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_byte_converts_to_eagers_bits(place, dtype):
    def f(codes):
        signed, wide = codes.view(torch.int8).to(dtype), codes.to(dtype)
        return wide - 8, signed * 0.3, signed + 128, wide + wide + 1, (wide - signed) * 1.7, wide + 0.5 + 0.25, wide - 0

    codes = torch.arange(256, device=place.device).to(torch.uint8)
    for got, want in zip(place.compile(f)(codes), f(codes), strict=True):
        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


@pytest.mark.parametrize(
    ("device", "target", "layout", "dtype", "prologue", "sizes"),
    drawn([("dense", *LAYOUTS), DTYPES, PROLOGUES, [(2, 13, 5003), (3, 8, 4608), (4, 4, 6000)]], 5, 20),
)
def test_a_tiny_product_is_a_reduction(steering, device, target, layout, dtype, prologue, sizes):
    steering.strategy = all_results_per_thread
    case = Case(layout if layout != "dense" else "kn", dtype, prologue=prologue, epilogue="residual", sizes=sizes)
    args = [each.contiguous() if layout == "dense" else each for each in case.arguments(device)]
    assert_right(run(case.function, args, target), case.function, args)


@WITH_TENSOR_CORES
def test_a_thin_side_can_be_symbolic(steering, device, target):
    steering.strategy = None
    compiled = torch.compile(lambda x, w: F.linear(x, w).relu(), backend="ingot", options={"target": target})
    w = matrix(200, 136, torch.bfloat16, device, scale=0.1)
    for m in (5, 7, 12, 40):
        args = torch.randn(m, 136, device=device).bfloat16(), w
        assert_right(compiled(*args), lambda x, w: F.linear(x, w).relu(), args)


def rms(x, weight):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def gated(x, weight, gate, up):
    return F.silu(F.linear(h := rms(x, weight), gate)) * F.linear(h, up)


def after_a_residual(x, weight, gate, up):
    return F.linear(F.layer_norm(stream := x + x * weight, weight.shape, weight, weight), gate), stream


def also_returned(x, weight, gate, up):
    return F.linear(h := rms(x, weight), gate), F.linear(h, up[:64]), h


def in_batches(x, weight, gate, up):
    return rms(x, weight).unflatten(0, (2, -1)) @ gate.unflatten(0, (2, -1)).mT


@pytest.mark.parametrize("f", [gated, after_a_residual, also_returned, in_batches])
@WITH_TENSOR_CORES
def test_a_norm_shares_the_kernel_of_a_thin_product(steering, device, target, f):
    torch.manual_seed(0)
    shapes = (6, 200), (200,), (128, 200), (128, 200)
    args = [(torch.randn(shape) / (1 + 9 * (shape[0] == 128))).to(device, torch.bfloat16) for shape in shapes]
    steering.strategy = None
    assert_right(run(f, args, target), f, args)
    report = ingot.explain(f, *args, target="sm_90a")
    assert (len(report.kernels), report.library_calls) == (1, [])
