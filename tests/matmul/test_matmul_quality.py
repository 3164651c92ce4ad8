"""What makes the kernels fast, and that the simulator would notice if their pipeline were wrong."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from matmul_cases import DTYPES, FORMS, Case, assert_right, whole_forms

import ingot
from ingot import codegen
from ingot.errors import SimulationError
from ingot.ir.instructions import Prefetch, WgmmaWait
from ingot.ir.loops import Barrier, For, If, Specialise
from ingot.targets.cuda import nvrtc
from ingot.targets.simulator.execute import Executor
from ingot.targets.simulator.storage import Shared
from ingot.targets.simulator.wave import Agent

BIG = (4096, 4096, 1024)
CHOICES = [
    ("sm_90a", Case(sizes=BIG)),
    ("sm_90a", Case(epilogue="bias_gelu", sizes=(8192, 3072, 768))),
    ("sm_90a", Case("kn", "f16", epilogue="residual", sizes=(4099, 1024, 1024))),
    ("sm_90a", Case(group="gated", sizes=BIG)),
    ("sm_90a", Case("mn", group="summed", epilogue="saved", sizes=BIG)),
    ("sm_90a", Case(group="three", prologue="both", epilogue="residual", sizes=BIG)),
    ("sm_90a", Case(dtype="tf32", epilogue="bias_gelu", sizes=BIG)),
    ("sm_90a", Case(prologue="right", sizes=(16, 4096, 4096))),
    ("sm_80", Case(epilogue="bias_gelu", sizes=BIG)),
    ("sm_80", Case("mn", group="gated", epilogue="residual", sizes=BIG)),
]


@pytest.mark.parametrize(("target", "case"), CHOICES, ids=str)
def test_the_rules_choice_neither_spills_nor_serialises(steering, target, case):
    with torch._subclasses.FakeTensorMode():
        layouts = [(a.shape, a.stride()) for a in case.arguments()]
    args = [torch.empty_strided(*layout, dtype=DTYPES[case.dtype]) for layout in layouts]
    schedule = ingot.Schedule.automatic(case.function, *args, target=target)
    log = nvrtc.compile_source(schedule.compile().source, target).log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    assert "C75" not in log, log


@pytest.mark.parametrize(("columns", "most_results"), [(266, 64), (264, 64), (256, 128)])
def test_an_epilogue_is_short_where_each_access_is_a_branch(steering, columns, most_results):
    def gated(a, b, gate, up):
        return (a @ b) * gate * up

    torch.manual_seed(0)
    a, b = torch.randn(72, 40).bfloat16(), torch.randn(columns, 40).bfloat16().T
    args = a, b, *torch.randn(2, 72, columns).bfloat16()
    assert_right(torch.compile(gated, backend="ingot", options={"target": "sm_90a"}, dynamic=True)(*args), gated, args)
    (schedule,) = steering.schedules
    unrolled = [each for each in whole_forms(schedule.fusion, schedule.machine) if not each.deferred]
    assert max(each.results_per_thread for each in unrolled) == most_results


def ways(access, size):
    """The most distinct words that meet in one bank, among the lanes that shared memory serves together."""
    width = len(access.elements) * size
    together, worst = min(32, 128 // max(4, width)), 0
    for turn in np.unique(access.lanes // together):
        words = np.unique(access.elements[:, access.lanes // together == turn] * size // 4)
        worst = max(worst, np.bincount(words % 32).max())
    return worst


@pytest.fixture
def conflicts(monkeypatch):
    """The worst conflict of the threads' reads and writes of each shared buffer, from the addresses that they use."""
    found = {}

    def watch(verb):
        plain = getattr(Shared, verb)

        def watched(shared, access, *bits):
            if access.agent in (Agent.THREAD, Agent.MOVE):
                key = verb, shared.buffer.name
                found[key] = max(found.get(key, 0), ways(access, shared.buffer.dtype.size))
            return plain(shared, access, *bits)

        monkeypatch.setattr(Shared, verb, watched)

    watch("read")
    watch("write")
    return found


def run(case, target):
    return torch.compile(case.function, backend="ingot", options={"target": target})(*case.arguments())


@pytest.mark.parametrize(
    "case",
    [Case("kk"), Case("mn", "f16", prologue="both"), Case("kk", "tf32")],
    ids=str,
)
def test_operand_stores_and_fragment_loads_have_no_bank_conflict(steering, conflicts, case):
    steering.knobs = FORMS["one_group"]
    run(replace(case, sizes=(64, 64, 64)), "sm_80")
    assert (conflicts["write", "ring"], conflicts["read", "ring"]) == (1, 1)


def changed(block, change):
    def descend(statement):
        match statement:
            case For():
                return replace(statement, body=changed(statement.body, change))
            case If():
                return If(statement.condition, changed(statement.then, change), changed(statement.otherwise, change))
            case Specialise(roles):
                return Specialise(tuple(replace(role, body=changed(role.body, change)) for role in roles))
        return statement

    return tuple(new for statement in block for new in change(descend(statement)))


def one_more_pending(statement):
    return [replace(statement, pending=2) if isinstance(statement, WgmmaWait) and statement.pending else statement]


def lanes_not_gathered(statement):
    return [] if statement == Barrier(32, orders_copies=False) else [statement]


@pytest.mark.parametrize(("target", "change"), [("sm_90a", one_more_pending), ("sm_80", lanes_not_gathered)])
def test_a_slot_that_is_released_early_is_noticed(steering, monkeypatch, target, change):
    def spoilt(schedule, lower=codegen.lower):
        lowered = lower(schedule)
        return replace(lowered, kernels=tuple(replace(k, body=changed(k.body, change)) for k in lowered.kernels))

    monkeypatch.setattr(codegen, "lower", spoilt)
    steering.knobs = FORMS["one_group"]
    with pytest.raises(SimulationError, match=r"writes ring\[\d+\], in a race with a read"):
        run(Case(sizes=(64, 64, 320)), target)


@pytest.mark.parametrize("depth", [64, 320, 1024])
def test_a_prefetch_asks_for_each_line_of_a_residual(steering, monkeypatch, depth):
    asked, step = [], Executor._step

    def watched(executor, statement, scope):
        if isinstance(statement, Prefetch):
            asked.extend(scope.where(scope.holds(statement.mask), scope.index(statement.source.index)) // 64)
        return step(executor, statement, scope)

    monkeypatch.setattr(Executor, "_step", watched)
    steering.knobs = FORMS["two_passes"] | {"prefetch": "l2"}
    case = Case(epilogue="residual", sizes=(70, 256, depth))
    assert_right(run(case, "sm_90a"), case.function, case.arguments())
    assert set(asked) == set(range(70 * 256 // 64))
