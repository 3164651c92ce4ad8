"""The steps that chain two products: what they refuse. The lesson has schedules that they accept."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ingot

LESSON = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "docs/lessons/attention.py")))


def restarted():
    s = ingot.Schedule.automatic(LESSON.f, *LESSON.inputs((1, 256, 64), "cpu"), target="sm_90a")
    s.restart()
    return s


def with_one_slot(s):
    LESSON.taking_turns(s)
    s.restart(str(s).replace("pipeline(2)", "pipeline(1)"))


def online_along_queries(s):
    s["top2"].split(1, 64)
    s["top2"].online(1)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda s: (s["total3"].split(2, 64), s["total3"].online(2)), "it is no maximum"),
        (lambda s: s["top2"].online(2), "is not the outer half of its one reduced axis"),
        (online_along_queries, "is not the outer half of its one reduced axis"),
        (lambda s: (LESSON.one_pass(s), s["sum5"].stagger(0)), "that takes a GPU and a loop of one thread"),
        (
            lambda s: (LESSON.one_pass(s), s["result6"].stagger(-2)),
            "the one loop along which the operands are pipelined",
        ),
        (with_one_slot, "could wait in its turn for a slot"),
        (lambda s: s["result6"].sort(1), "no table lists its iterations"),
        (lambda s: s["result6"].zigzag(1, 0), "a run has 0 iterations"),
    ],
)
def test_a_misuse_is_refused(steps, reason):
    s = restarted()
    with pytest.raises(ingot.ScheduleError, match=reason):
        steps(s)
        s.compile()


def test_nothing_is_skipped_without_a_mask():
    arguments = LESSON.inputs((1, 256, 64), "cpu")
    s = ingot.Schedule.automatic(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *arguments, target="sm_90a")
    s["sum5"].skip(2)
    with pytest.raises(ingot.ScheduleError, match="no mask on indices makes an iteration do nothing"):
        s.compile()


@pytest.mark.parametrize("length", [12, 13, 4, 3])
def test_a_zigzag_takes_each_iteration_once(length, place):
    x = torch.randn(length, 5, device=place.device)
    s = ingot.Schedule(lambda x: x.sum(0), x, target=place.target)
    s.stages[0].zigzag(1, 4)
    s.stages[0].split(1, 4)
    s.stages[0].zigzag(0, 2)
    torch.testing.assert_close(s.compile()(x), x.sum(0))


def test_a_scan_does_not_zigzag():
    s = ingot.Schedule(lambda x: x.cumsum(0), torch.ones(12))
    with pytest.raises(ingot.ScheduleError, match="would no longer come in order"):
        s.stages[0].zigzag(0, 4)
        s.compile()
