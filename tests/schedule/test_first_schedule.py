"""The row sum that docs/schedules.md opens with, and its pointwise twin, with their producer at every position."""

import re

import pytest
import torch

import ingot

LENGTHS = [128, 1, 5, 31, 127, 129, 1000]


def row_sum(x):
    return (x + 1).sum(1)


def two_adds(x):
    return x + 1 + 2


def schedule(f, x, target, position=-1, **keywords):
    s = ingot.Schedule(f, x, target=target, **keywords)
    added, last = s.stages
    last.split(1, 32)
    last.split(1, 4)
    first = last.rfactor([-3, -2]) if f is row_sum else last
    for stage in dict.fromkeys((first, last)):
        stage.parallelize(0, "block.x")
        if target != "cpu":
            stage.parallelize(-1, "thread.x")
    first.unroll(-2)
    added.compute_at(first, position)
    return s


def integers(*shape, place, dtype=torch.float32):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(0)).to(place.device, dtype)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("f", [row_sum, two_adds])
def test_every_position_is_right_with_the_least_buffer(f, length, place):
    x = integers(128, length, place=place)
    lanes = 32 if place.name == "cpu" else 1  # a CPU has no threads to hold them
    sizes = [-(-length // 128) * 4 * lanes, 4 * lanes, lanes, 1]
    for position, size in enumerate(sizes):
        kernel = schedule(f, x, place.target, position).compile()
        assert torch.equal(kernel(x), f(x))
        assert set(re.findall(r"add_0: f32\[(\d+)\] in registers", kernel.loops)) == {str(size)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8])
def test_casts_add_no_stage(dtype, place):
    x = integers(5, 129, place=place, dtype=dtype)
    torch.testing.assert_close(schedule(row_sum, x, place.target).compile()(x), row_sum(x), rtol=0, atol=0)


@pytest.mark.parametrize("f", [row_sum, two_adds])
def test_one_schedule_serves_every_dynamic_size(f, place):
    kernel = schedule(f, integers(4, 100, place=place), place.target, dynamic={(0, 0): 64, (0, 1): 1000}).compile()
    for shape in [(4, 100), (2, 2), (64, 129), (3, 1000)]:
        x = integers(*shape, place=place)
        assert torch.equal(kernel(x), f(x))


def test_an_accumulator_starts_outside_the_guard():
    loops = schedule(row_sum, torch.zeros(4, 5), "sm_90a").compile().loops
    assert re.findall(r"_acc\[0\] = 0\.0.*", loops) == ["_acc[0] = 0.0"] * 2
