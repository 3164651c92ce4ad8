"""A short K: each block keeps its columns of the weights in shared memory. And results whose rows start anywhere."""

import pytest
import torch
from matmul_cases import DTYPES, EPILOGUES, LAYOUTS, Case, assert_right, covering, form, matrix

import ingot

FORMS = {"one_group": form(64, 64, 1, stages=2), "cooperative": form(128, 128, 2, passes=2, prefetch="l2")}


def drawn(device, target, sizes, count, marks=()):
    dimensions = [list(FORMS), LAYOUTS, list(DTYPES)[:2], ("one", "gated"), list(EPILOGUES), sizes]
    return [
        pytest.param(device, target, name, case, id=f"{device}-{name}-{case}", marks=marks)
        for name, layout, dtype, group, epilogue, size in covering(dimensions, count)
        for case in [Case(layout, dtype, group, "plain", epilogue, size)]
    ]


@pytest.mark.parametrize(
    ("device", "target", "name", "case"),
    [
        *drawn("cpu", "sm_90a", [(400, 72, 24), (330, 136, 75)], 6),
        *drawn("cuda", "auto", [(9001, 72, 24), (4100, 264, 136), (5000, 200, 64)], 24, pytest.mark.gpu),
    ],
)
def test_the_weights_are_fetched_once(steering, device, target, name, case):
    steering.knobs, steering.sms = FORMS[name] | {"stationary": True}, 3 if device == "cpu" else 12
    f, args = case.function, case.arguments(device)
    assert_right(torch.compile(f, backend="ingot", options={"target": target}, dynamic=False)(*args), f, args)
    (schedule,) = steering.schedules
    assert {stage.slots for stage in schedule.stages} == {0, 1, FORMS[name]["stages"]}


@pytest.mark.parametrize(("rows", "depth", "columns"), [(400000, 24, 144), (100000, 40, 120), (800000, 16, 64)])
def test_the_rule_keeps_small_weights(rows, depth, columns):
    x, w = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((rows, depth), (columns, depth)))
    (kernel,) = ingot.explain(lambda x, w: (x @ w.T).relu(), x, w, target="sm_90a").kernels
    assert ".pipeline(1)" in kernel.schedule


@pytest.mark.parametrize(("device", "target"), [("cpu", "sm_90a"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)])
def test_float32_logits_of_an_odd_width_leave_through_shared_memory(steering, device, target):
    def f(x, w, bias):
        return (x @ w).to(bias.dtype) + bias

    args = matrix(141, 72, torch.bfloat16, device), matrix(72, 265, torch.bfloat16, device), torch.randn(265).to(device)
    steering.knobs = form(128, 128, 2, passes=2)
    assert_right(torch.compile(f, backend="ingot", options={"target": target})(*args), f, args)
    (schedule,) = steering.schedules
    assert any(stage.memory.value == "shared" and stage.bodies[0].dtype.size == 4 for stage in schedule.stages)
