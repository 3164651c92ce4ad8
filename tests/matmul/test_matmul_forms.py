"""Layouts, types, tile forms, groups, prologues and epilogues, at ragged sizes: the schedule and the values."""

import math

import pytest
import torch
from matmul_cases import DTYPES, FORMS, Case, assert_right, forms_of, product_stages, sample

import ingot
from ingot.ir.contractions import Role
from ingot.schedule.stage import Swizzle

SMALL = [(141, 136, 75), (70, 75, 200)]
LARGE = [(141, 136, 75), (1003, 520, 459), (517, 779, 264), (9, 1032, 1100), (2300, 2056, 136)]
TARGETS = ("sm_90a", "sm_80")


def cases(device, targets, sizes, count, marks=(), skip=0):
    return [
        pytest.param(device, target, form, case, id=f"{device}-{target}-{form}-{case}", marks=marks)
        for target in targets
        for form, case in sample(target, sizes, count)[skip:]
    ]


@pytest.mark.parametrize(
    ("device", "target", "form", "case"),
    [
        *cases("cpu", TARGETS, SMALL, 8),
        *cases("cpu", TARGETS, SMALL, 100, pytest.mark.slow, skip=8),
        *cases("cuda", ("auto", "sm_80"), LARGE, 130, pytest.mark.gpu),
    ],
)
def test_a_group_is_one_right_kernel(steering, device, target, form, case):
    if form.startswith("cluster") and device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("clusters need Hopper")
    steering.knobs, steering.sms = FORMS[form], 0 if form == "rule" else 2 if device == "cpu" else 6
    steering.sms = steering.sms and max(steering.sms, FORMS[form]["cluster"])
    f, args = case.function, case.arguments(device)
    assert_right(torch.compile(f, backend="ingot", options={"target": target}, dynamic=False)(*args), f, args)

    (schedule,), knobs = steering.schedules, dict(steering.recipes[0].knobs)
    stages, size = product_stages(schedule), DTYPES[case.dtype].itemsize
    assert len(stages) == case.matmuls
    turned = knobs["swap_ab"] != (case.epilogue == "turned")  # a tile's columns lie the way that the output does
    down, across = (Role.N, Role.M) if turned else (Role.M, Role.N)
    for stage in stages:
        bound = {axis: (stage.roles(loop), loop.extent.constant) for loop, axis in stage.bindings.items()}
        assert stage.tensorized[0] == ("wgmma" if schedule.machine.has_wgmma else "mma")
        assert [bound[f"thread.{axis}"] for axis in "xyz"] == [({across}, 4), ({down}, 8), ({down}, 4)]
        grid = [bound[axis][0] for axis in ("block.x", "block.y") if axis in bound]
        assert grid == ([{across}, {down}] if knobs["stationary"] else [{Role.M, Role.N}])
        tile = [loop for loop in stage.loops if not stage.bindings.get(loop, "").startswith("block")]
        if knobs["stationary"]:  # the loop over a block's tiles then runs along one side too
            del tile[0]
        assert extent_of(stage, down, tile) == knobs["tile_m"] * knobs.get("cluster", 1)
        assert extent_of(stage, across, tile) == knobs["tile_n"]
        assert extent_of(stage, Role.K, stage.tensorized[1]) * size == 128
    operands = [stage for stage in schedule.stages if stage.slots]
    assert len(operands) == {"one": 2, "gated": 3, "summed": 4, "three": 5}[case.group]  # a shared one is loaded once
    assert {stage.swizzled for stage in operands} == {Swizzle(16 // size, 8, 128 // size)}


def extent_of(stage, role, loops):
    return math.prod(int(loop.extent) for loop in loops if stage.roles(loop) == {role})


def tiling(stage):
    """Each loop's roles, extent and binding, but for the number of steps along K."""
    steps = [loop for loop in stage.reducing if loop not in stage.tensorized[1]]
    return [(stage.roles(n), n not in steps and n.extent.constant, stage.bindings.get(n)) for n in stage.loops]


@pytest.mark.parametrize(
    ("target", "form", "group"),
    [("sm_90a", "cluster", "gated"), ("sm_90a", "ping_pong", "three"), ("sm_80", "cooperative", "summed")],
)
def test_each_matmul_of_a_group_is_tiled_as_it_would_be_alone(steering, target, form, group):
    assert form in forms_of(target)
    steering.knobs = FORMS[form]
    for case in (Case(sizes=(520, 392, 136)), Case(group=group, sizes=(520, 392, 136))):
        report = ingot.explain(case.function, *case.arguments(), target=target)
        assert (len(report.kernels), report.library_calls) == (1, [])
    (alone,), together = map(product_stages, steering.schedules)
    assert [tiling(stage) for stage in together] == [tiling(alone)] * case.matmuls
