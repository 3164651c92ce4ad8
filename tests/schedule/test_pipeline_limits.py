"""Pipelines that no rule chooses: slots that TMA and threads fill together, and blocks of many warp groups."""

import pytest
import torch
from test_instruction_refusals import COPY, PRODUCT, product

import ingot
from ingot.schedule import Schedule
from ingot.strategies.gemm.persistent import tensor_cores
from ingot.strategies.problem import Problem


@pytest.fixture(autouse=True)
def own_matmuls(monkeypatch):
    monkeypatch.setenv("INGOT_MATMUL", "ingot")


def whole(*shape):
    return torch.randint(-1, 2, shape).bfloat16()


def in_form(f, args, **knobs):
    """A schedule with the pipelined strategy's steps, whatever the rule would say of these knobs."""
    s = ingot.Schedule.automatic(f, *args, target="sm_90a")
    model = s.stages[0].schedule
    draft = Schedule(model.fusion, model.machine)
    tensor_cores(draft, Problem(draft.fusion), stages=2, **knobs)
    s.restart(str(draft))
    return s


def widened(a, b):
    return (a @ b.T).float()


def test_threads_do_not_repeat_a_tma_copy_that_starts_at_a_loop_of_one_step():
    args = whole(64, 64), whole(64, 64)
    s = ingot.Schedule.automatic(product, *args, target="sm_90a")
    steps = PRODUCT.replace(COPY, 'left.merge(2); left.split(2, 128); left.parallelize(3, "producer")')
    s.restart()
    exec(steps.replace('right.tensorize(2, "tma")', 'right.tensorize(1, "tma")'), {"s": s})
    assert torch.equal(s.compile()(*args), product(*args))


def test_tma_can_refill_a_slot_that_cp_async_filled_for_mma():
    """TMA cannot fetch a rolled operand. The result is wide, since a TMA store would bring fences of its own."""

    def f(a, b, c, d):
        return (a.roll(1, 0) @ b + c @ d.roll(1, 0)).float()

    args = whole(64, 192), whole(192, 64), whole(64, 128), whole(128, 64)
    s = in_form(f, args, tile_m=64, tile_n=64, warp_groups=1)
    s.restart(str(s).replace("wgmma", "mma"))
    kernel = s.compile()
    assert "copy_async_16(" in kernel.source
    assert torch.equal(kernel(*args), f(*args))


def test_the_producer_counts_among_the_threads_of_a_block():
    s = in_form(widened, (whole(128, 64), whole(72, 64)), tile_m=64, tile_n=16, warp_groups=8, ping_pong=True)
    with pytest.raises(ingot.ScheduleError, match="1024 threads, and must have 1 to 896 beside the producer's 128"):
        s.compile()


@pytest.mark.parametrize(("groups", "widest"), [(3, 200), (4, 136), (7, 72)])
def test_a_wgmma_is_as_wide_as_the_registers_of_a_thread_allow(groups, widest):
    args = whole(128, 64), whole(72, 64)
    form = {"tile_m": 64, "warp_groups": groups, "ping_pong": True}
    assert torch.equal(in_form(widened, args, tile_n=widest, **form).compile()(*args), widened(*args))
    with pytest.raises(ingot.ScheduleError, match=f"the registers for a wgmma of at most {widest} columns"):
        in_form(widened, args, tile_n=widest + 8, **form).compile()


def test_siblings_share_no_wgmma_that_is_too_wide_for_the_registers():
    def f(a, gate, up):
        return widened(a, gate) * widened(a, up)

    args = whole(128, 64), whole(72, 64), whole(72, 64)
    s = in_form(f, args, tile_m=64, tile_n=64, warp_groups=7, ping_pong=True)
    assert torch.equal(s.compile()(*args), f(*args))
