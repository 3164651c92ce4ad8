"""Epilogues that run one tile late, under the next tile's products."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from matmul_cases import LAYOUTS, assert_right, covering, form, matrix, whole_forms

import ingot
from ingot.targets.cuda import nvrtc


def gated_gradient(a, b, c, row, full, other):
    y = a @ b
    return y * full * other.sigmoid(), y * F.silu(other)


def saved_gates(a, b, c, row, full, other):
    gate, up = a @ b, a @ c
    return F.silu(gate) * up, gate, up


PROGRAMS = {
    "plain": lambda a, b, c, row, full, other: a @ b,
    "bias_gelu": lambda a, b, c, row, full, other: F.gelu(torch.addmm(row, a, b)),
    "scaled_afterwards": lambda a, b, c, row, full, other: (a @ b).relu() * row + full[:, :1],
    "widened": lambda a, b, c, row, full, other: (a @ b).to(torch.promote_types(a.dtype, torch.float32)) + full,
    "turned_input": lambda a, b, c, row, full, other: a @ b + other.flip(0),
    "gated_gradient": gated_gradient,
    "saved_gates": saved_gates,
}
FORMS = {
    "one_pass": form(128, 64, 2) | {"deferred": 8},
    "two_passes": form(128, 128, 2, passes=2, stages=2, prefetch="l2") | {"deferred": 16},
    "cluster": form(128, 128, 2, cluster=2, passes=2) | {"deferred": 32},
    "tall": form(256, 64, 2) | {"deferred": 16},
}
# With fewer steps than pieces and with more, and with rows that are aligned and that are not.
SMALL = [(300, 136, 40), (141, 267, 330)]
LARGE = [*SMALL, (1003, 520, 459), (517, 779, 1100), (2304, 2048, 768)]


def arguments(sizes, layout="kk", dtype=torch.bfloat16, device="cpu"):
    torch.manual_seed(0)
    m, n, k = sizes
    right = [matrix(k, n, dtype, device, layout[1] == "k", k**-0.5) for _ in range(2)]
    extras = [torch.randn(shape).to(device, dtype) for shape in ((n,), (m, n), (m, n))]
    return matrix(m, k, dtype, device, layout[0] == "m"), *right, *extras


def cases(device, sizes, count, marks=(), skip=0):
    points = covering([list(PROGRAMS), list(FORMS), sizes, LAYOUTS, [torch.bfloat16, torch.float16]], count)
    return [pytest.param(device, *point, id=f"{device}-{point}", marks=marks) for point in points[skip:]]


@pytest.mark.parametrize(
    ("device", "program", "knobs", "sizes", "layout", "dtype"),
    [
        *cases("cpu", SMALL, 7),
        *cases("cpu", SMALL, 56, pytest.mark.slow, skip=7),
        *cases("cuda", LARGE, 42, pytest.mark.gpu),
    ],
)
def test_a_deferred_epilogue_is_right(steering, device, program, knobs, sizes, layout, dtype):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper defers")
    steering.knobs, steering.sms = FORMS[knobs], 4
    f, args = PROGRAMS[program], arguments(sizes, layout, dtype, device)
    assert_right(torch.compile(f, backend="ingot", options={"target": "sm_90a"}, dynamic=False)(*args), f, args)
    (schedule,) = steering.schedules
    assert sum(stage.deferred is not None for stage in schedule.stages) == 1


def test_an_output_may_be_narrower_than_the_sums(steering):
    steering.knobs, steering.sms = FORMS["one_pass"], 2
    a, b, *_ = arguments((141, 144, 40))
    flags = torch.compile(lambda a, b: ((y := a @ b), y > 0), backend="ingot", options={"target": "sm_90a"})
    y, positive = flags(a, b)
    assert_right(y, torch.mm, (a, b))
    assert torch.equal(positive, y > 0)


def test_a_sum_that_is_rounded_only_after_it_has_met_another_is_not_deferred(steering):
    def chained(a, b, c, row, full, other):
        return (y := (a @ b).relu()), torch.addmm(y, a, c)

    args = arguments((300, 136, 40))
    assert_right(torch.compile(chained, backend="ingot", options={"target": "sm_90a"})(*args), chained, args)
    (schedule,) = steering.schedules
    offered = whole_forms(schedule.fusion, replace(schedule.machine, sms=2))
    assert offered
    assert not any(each.deferred for each in offered)


REDUCING = {
    "columns": lambda a, b, c, row, full, other: ((y := (a @ b) * full), y.sum(0)),
    "rows_alone": lambda a, b, c, row, full, other: (a @ b).relu().sum(1),
    "both_ways": lambda a, b, c, row, full, other: ((y := (a @ b) * other).amax(1), (y * full).sum(0)),
    "log_sum": lambda a, b, c, row, full, other: ((y := a @ b), y.logsumexp(1)),
}


@pytest.mark.parametrize("program", REDUCING)
@pytest.mark.parametrize(
    ("device", "sizes"), [("cpu", (300, 136, 200)), pytest.param("cuda", (1003, 1032, 459), marks=pytest.mark.gpu)]
)
def test_a_deferred_epilogue_can_reduce(steering, program, device, sizes):
    steering.knobs, steering.sms = FORMS["two_passes"], 4
    f, args = REDUCING[program], arguments(sizes, device=device)
    assert_right(torch.compile(f, backend="ingot", options={"target": "sm_90a"}, dynamic=False)(*args), f, args)
    assert any(stage.deferred is not None for stage in steering.schedules[0].stages)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_numbers_of_tiles_and_of_steps_may_be_symbolic(steering, device):
    steering.knobs, steering.sms = FORMS["two_passes"], 2
    run = torch.compile(gated_gradient, backend="ingot", options={"target": "sm_90a"}, dynamic=True)
    for sizes in ((141, 136, 200), (300, 144, 72), (130, 264, 520)):
        args = [each.contiguous() for each in arguments(sizes, device=device)]
        assert_right(run(*args), gated_gradient, args)


def test_the_products_stay_in_flight_and_the_rounded_sums_in_registers(steering):
    steering.knobs = form(128, 256, 2, cluster=2, stages=4, passes=2) | {"deferred": 16}
    steering.sms = 4
    (kernel,) = ingot.explain(gated_gradient, *arguments((384, 768, 128)), target="sm_90a").kernels
    log = nvrtc.compile_source(kernel.source, "sm_90a").log
    assert " 0 bytes spill stores" in log
    assert "serialized" not in log
