"""`defer` as a user takes it: on the loops that end a tile's work it is right, and elsewhere it is refused."""

import re
from dataclasses import replace

import pytest
import torch
from matmul_cases import assert_right, form, matrix

import ingot
from ingot import strategies
from ingot.strategies import Recipe
from ingot.strategies.gemm.persistent import tensor_cores

TWO_PASSES = form(128, 128, 2, passes=2, stages=2)
PASSES = 4  # the position of that loop in the output's stage


def residual(a, b, full):
    return (a @ b).relu() + full


def arguments():
    torch.manual_seed(0)
    return [matrix(*shape, torch.bfloat16, "cpu") for shape in ((141, 136), (136, 264), (141, 264))]


@pytest.fixture
def scheduled(monkeypatch):
    """The pipelined strategy in a given form, on two processors so that each has several tiles."""
    monkeypatch.setenv("INGOT_MATMUL", "ingot")

    def schedule(knobs, target="sm_90a", f=residual):
        recipe = Recipe(tensor_cores, **knobs)
        with monkeypatch.context() as patch:
            patch.setattr(strategies, "automatic", lambda f, gpu: recipe.schedule(f, replace(gpu, sms=2)))
            steps = str(ingot.Schedule.automatic(f, *arguments(), target=target))
        s = ingot.Schedule.automatic(f, *arguments(), target=target)
        s.restart(steps)
        return s

    return schedule


@pytest.mark.parametrize(("target", "knobs"), [("sm_90a", TWO_PASSES), ("sm_80", form(64, 128, 1, passes=2, stages=2))])
def test_an_epilogue_of_unrounded_sums_can_be_deferred_and_saved(scheduled, tmp_path, target, knobs):
    s = scheduled(knobs, target)
    undeferred = s.compile().source
    s["result1"].defer(PASSES)
    s.save(tmp_path / "deferred.json")
    s.restart()
    s.load(tmp_path / "deferred.json")
    kernel, args = s.compile(), arguments()
    assert kernel.source != undeferred
    assert_right(kernel(*args), residual, args)


REFUSALS = {
    "that takes a GPU and a loop of one thread": (TWO_PASSES, {"result1": 0}),
    "defers a loop too": (TWO_PASSES, {"result1": PASSES, "result1_staged": -1}),
    "at which no warp groups take turns": (form(64, 64, 2, ping_pong=True), {"result1": -1}),
    "it is not among the loops that end a tile's work": (TWO_PASSES, {"sum0": 2}),
    "has no constant number of separate iterations": (TWO_PASSES, {"result1_staged": -1}),
    "the next tile would overwrite `cached`": (TWO_PASSES | {"prefetch": "shared"}, {"result1": PASSES}),
}


def defer_and_compile(s, positions):
    for stage, position in positions.items():
        s[stage].defer(position)
    s.compile()


@pytest.mark.parametrize("message", REFUSALS)
def test_a_misuse_is_refused(scheduled, message):
    knobs, positions = REFUSALS[message]
    with pytest.raises(ingot.ScheduleError, match=re.escape(message)):
        defer_and_compile(scheduled(knobs), positions)


def test_an_update_in_place_is_not_deferred_apart_from_its_load(scheduled):
    s = scheduled(form(128, 128, 2, passes=2, stages=2), f=lambda a, b, full: full.add_(a @ b))
    old = s["result1_staged"].cache_read("in2")
    old.compute_at(s["result1_staged"], 1)
    s.compile()
    with pytest.raises(ingot.ScheduleError, match="`result1` has work or loads outside its loops"):
        defer_and_compile(s, {"result1": PASSES})
