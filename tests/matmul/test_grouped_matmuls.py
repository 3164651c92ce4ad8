"""Grouped matmuls against float64, at ragged sizes: a sample in the simulator, and every form on the card."""

import itertools
import re

import pytest
import torch
from grouped_cases import ALONG_K, ALONG_M, EPILOGUES, LENGTHS, PROLOGUES, Case, draw
from grouped_cases import grouped_mm as mm
from matmul_cases import assert_right, covering
from torch.utils._pytree import tree_leaves

import ingot
from ingot import compiler, strategies
from ingot.errors import OutOfRange, ScheduleError
from ingot.ir.contractions import contractions
from ingot.lower.driver import lower
from ingot.schedule import Schedule
from ingot.targets.cuda import nvrtc

SIMULATED = {"target": "sm_90a"}
WIDTHS = [(72, 136), (136, 40), (16, 264)]


def takes(name, case):
    """A deferred epilogue needs TMA, and stores along rows."""
    return "deferred" not in name or (case.prologue == "plain" and case.epilogue not in ("transposed", "column_sums"))


def sample(count):
    rest = [list(LENGTHS.values()), WIDTHS, ["plain", *PROLOGUES], list(EPILOGUES)]
    points = covering([list(ALONG_M), ["forward", "transposed"], *rest], count)
    points += covering([list(ALONG_K), ["weights"], *rest], count // 2)
    cases = [(name, Case(*fields)) for name, *fields in points]
    return [(name, case) for name, case in cases if takes(name, case)]


QUICK_SAMPLE = [
    ("deferred_cluster", Case("forward", LENGTHS["rows_left_over"], (72, 72), epilogue="gate_backward")),
    ("ping_pong", Case("transposed", LENGTHS["uneven"], (72, 40), "gather", "residual")),
    ("cluster", Case("weights", LENGTHS["uneven"], (40, 72))),
]


def run(steering, name, case, options, device="cpu"):
    steering.knobs = ALONG_M[name]
    if ALONG_M[name].get("cluster", 1) > 1:
        case = Case(case.kind, case.lengths, case.widths, "plain", case.epilogue)  # only TMA multicasts
    steering.sms = 4  # so that each block has several tiles
    case.check(options, device)
    assert steering.schedules


@pytest.mark.parametrize(("name", "case"), QUICK_SAMPLE, ids=str)
def test_a_sample(steering, name, case):
    run(steering, name, case, SIMULATED)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), sample(60), ids=str)
def test_a_larger_sample(steering, name, case):
    run(steering, name, case, SIMULATED)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ping_pong", "deferred_cluster"])
def test_more_tiles_than_a_band(steering, name):
    run(steering, name, Case(lengths=((1, 2) * 18 + (70,), 300), widths=(16, 136)), SIMULATED)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_cases(steering, seed):
    draw(seed).check({"target": "sm_80" if seed % 4 == 0 else "sm_90a"})
    assert steering.schedules


# A card takes longer groups, so that every ring goes round and every band fills.
LONG = (700, 0, 1, 1301, 0, 17, 256, 2100), 300
KINDS_AND_FORMS = [*itertools.product(["forward", "transposed"], ALONG_M), *itertools.product(["weights"], ALONG_K)]


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "name"), KINDS_AND_FORMS)
def test_each_form_on_the_card(steering, kind, name):
    run(steering, name, Case(kind, LONG, (328, 520), epilogue="residual"), {}, "cuda")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), sample(120), ids=str)
def test_the_larger_sample_on_the_card(steering, name, case):
    run(steering, name, case, {}, "cuda")


@pytest.mark.parametrize("kind", ["forward", "weights"])
def test_a_nan_stays_in_its_group(steering, kind):
    """Its rows share a tile, or a step along K, with both neighbours."""
    a, b, ends, *_ = Case(kind, ((20, 3, 30), 0), (16, 24)).arguments()
    a[20:23] = torch.nan
    b[slice(20, 23) if kind == "weights" else 1] = torch.inf
    a = a.T if kind == "weights" else a
    got = torch.compile(mm, backend="ingot", options=SIMULATED)(a, b, ends)
    torch.testing.assert_close(got, mm(a, b, ends), equal_nan=True)
    assert steering.schedules and got[0].isfinite().all() and got[-1].isfinite().all()


def test_rows_after_the_last_group_take_no_steps(steering):
    """They hold NaN, which a product would show."""
    a, b, ends, *_ = Case(lengths=((3, 20), 100), widths=(16, 24)).arguments()
    got = torch.compile(mm, backend="ingot", options=SIMULATED)(a, b, ends)
    assert not got[23:].any()


def test_offsets_that_decrease_or_run_out_are_refused(steering):
    a, b, *_ = Case(lengths=((10, 10, 10), 0), widths=(16, 24)).arguments()
    compiled = torch.compile(mm, backend="ingot", options=SIMULATED)
    for ends in ([20, 10, 30], [-1, 10, 30], [10, 20, 31]):
        with pytest.raises(OutOfRange, match="the offsets decrease, or are out of range"):
            compiled(a, b, torch.tensor(ends, dtype=torch.int32))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forward", "weights"])
def test_symbolic_sizes(steering, kind):
    compiled = torch.compile(Case(kind).function, backend="ingot", options=SIMULATED, dynamic=True)
    for lengths, widths in ((LENGTHS["uneven"], (72, 136)), (LENGTHS["rows_left_over"], (128, 40))):
        args = [each.contiguous() for each in Case(kind, lengths, widths).arguments()]
        assert_right(compiled(*args), Case(kind).function, args)
    operands = [stage for schedule in steering.schedules for stage in schedule.stages if stage.slots]
    assert operands and all(stage.tensorized for stage in operands)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forward", "transposed", "weights"])
def test_the_rules_choice_uses_tma_and_neither_spills_nor_serialises(steering, kind):
    shapes = {"forward": (16, 2048, 1024), "transposed": (16, 1024, 2048), "weights": (32768, 2048)}
    a, b = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((32768, 1024), shapes[kind]))
    args = a.T if kind == "weights" else a, b.mT if kind == "forward" else b, torch.empty(16, dtype=torch.int32)
    schedule = ingot.Schedule.automatic(mm, *args, target="sm_90a", kernel=1 if kind == "weights" else 3)
    source = schedule.compile().source
    log = nvrtc.compile_source(source, "sm_90a").log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"} and "C75" not in log, log
    assert "copy_async_16" not in source and "wgmma.wait_group.sync.aligned 1" in source


def test_the_steps_refusals(steering):
    a, b, ends, *_ = Case(lengths=((10, 10), 0), widths=(16, 24)).arguments()
    torch.compile(mm, backend="ingot", options=SIMULATED)(a, b, ends)
    s = Schedule(steering.schedules[0].fusion, steering.schedules[0].machine)
    total = s.stages[0]
    with pytest.raises(ScheduleError, match="only its tile's is listed"):
        lower(s)
    with pytest.raises(ScheduleError, match="it does not run over rows that come in groups"):
        total.split_groups(1, 64)
    with pytest.raises(ScheduleError, match="no table lists tiles of 48 rows"):
        total.split_groups(0, 48)
    with pytest.raises(ScheduleError, match="that takes the tiles of split_groups"):
        total.band(0, 4)
    total.split_groups(0, 64)
    with pytest.raises(ScheduleError, match="a band has 0 tiles"):
        total.band(0, 0)


@pytest.mark.slow
def test_a_schedule_without_tensor_cores(monkeypatch):
    def by_hand(fusion, machine):
        if not contractions(fusion.funcs):
            return strategies.automatic(fusion, machine)
        s = Schedule(fusion, machine)
        total = s.stages[0]
        total.split_groups(0, 64)
        total.parallelize(0, "block.x")
        total.parallelize(1, "thread.x")
        s.transform_like(total)
        s.inline_most()
        return s

    monkeypatch.setattr(compiler, "automatic", by_hand)
    Case(widths=(16, 16)).check(SIMULATED | {"matmul": "ingot", "cache": False})


def halves(y):
    gate, value = y.chunk(2, -1)
    return gate * value


@torch.library.custom_op("grouped_tests::clear", mutates_args=["x"])
def clear(x: torch.Tensor) -> None:
    x.zero_()


def overwritten(multiply, finish):
    def f(a, b, ends, z):
        y = multiply(a, b, ends)
        clear(a)
        clear(z)
        return finish(y) + z[:, :1]

    return f


def with_new_offsets(a, b, ends, z):
    y = mm(a, b, ends)
    ends[0] += 3
    return y + mm(a, b, ends)


# Each takes 100 rows of 48, three matrices of 48 by 64, their groups' ends, and 100 rows of 64.
PROGRAMS = {
    "operand_overwritten": overwritten(mm, torch.neg),
    "plain_operand_overwritten": overwritten(lambda a, b, ends: a @ b[0], torch.neg),
    "plain_gate_operand_overwritten": overwritten(lambda a, b, ends: a @ b[0], halves),
    "gate_operand_overwritten": overwritten(mm, halves),
    "new_offsets": with_new_offsets,
    "in_place": lambda a, b, ends, z: z.add_(mm(a, b, ends)) * 2,
    "siblings": lambda a, b, ends, z: mm(a, b, ends).sigmoid() * mm(a, b * 2, ends),
    "sum_of_two": lambda a, b, ends, z: mm(a, b, ends) + mm(z, b.mT @ b, ends),
    "shared_expert": lambda a, b, ends, z: mm(a, b, ends) + a @ b[0],
    "other_groups": lambda a, b, ends, z: mm(a, b, ends) * mm(a, b, torch.cat([ends[:1] + 2, ends[1:]])),
    "rows_reordered": lambda a, b, ends, z: mm(a, b, ends).view(-1, 4, 64).transpose(0, 1).contiguous() + 1,
    "halves_and_whole": lambda a, b, ends, z: (halves(y := mm(a, b, ends)), y.amax(0), y[:, :32] @ z[:32]),
    "three_parts": lambda a, b, ends, z: torch.cat([y := mm(a, b, ends), z, y * z], 1),
    "repeated_rows": lambda a, b, ends, z: mm(a[:25].repeat_interleave(4, 0), b, ends),
    "tiled_rows": lambda a, b, ends, z: mm(a[:25].repeat(4, 1), b, ends),
    "constant_rows": lambda a, b, ends, z: mm(torch.ones_like(a), b, ends),
    "one_weight": lambda a, b, ends, z: mm(a, b[:1].expand(3, -1, -1), ends),
    "relu_between": lambda a, b, ends, z: mm(mm(a, b, ends).relu(), b.mT, ends),
    "quantised_weights": lambda a, b, ends, z: mm(a, (b * 8).to(torch.int8).to(a.dtype) * z[:3, None], ends),
    "rows_along_memory": lambda a, b, ends, z: mm(z[:48].T, b, ends.clamp(max=64)),
    "copy_along_memory": lambda a, b, ends, z: mm(z[:48].T.contiguous(), b, ends.clamp(max=64)),
    "copy_along_k": lambda a, b, ends, z: mm(z[:48].T.contiguous().T, a[:64], ends.clamp(max=64)),
    "gram_matrices": lambda a, b, ends, z: mm(z.T, z, ends),
    "accumulated_gradient": lambda a, b, ends, z: mm(a.T, z, ends) + mm((a * 2).T, z.cos(), ends) + b,
    "sibling_gradients": lambda a, b, ends, z: (mm(a.T, z, ends), mm(a.T, z * 2, ends)),
}
QUICK = "plain_gate_operand_overwritten", "operand_overwritten"


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in PROGRAMS]
)
def test_programs_around_them(name):
    a, b, z = (torch.randn(shape).bfloat16() for shape in ((100, 48), (3, 48, 64), (100, 64)))
    args = a, b / 7, torch.tensor([7, 70, 100], dtype=torch.int32), z
    compiled = torch.compile(PROGRAMS[name], backend="ingot", options=SIMULATED | {"matmul": "ingot"})
    ours, theirs = ([each.clone() for each in args] for _ in range(2))
    for got, want in zip(
        tree_leaves((compiled(*ours), ours)), tree_leaves((PROGRAMS[name](*theirs), theirs)), strict=True
    ):
        assert (got.double() - want).norm() <= 2**-7 * want.double().norm()
