"""Reductions across memory. A strip of results is accumulated a few lines at a time, so memory is walked in order.

for each strip, and each few lines:
    for each vector of the strip:   add up the few lines in a register;   add that to the strip, on the stack
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ingot.index import Var
from ingot.machines import PAGE, Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, finish_in_second_launch, merged, split, whole_stages
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.loops import (
    CHEAP,
    evenly,
    factor_out,
    innermost,
    levels,
    line_lanes,
    native_lanes,
    task_size,
    tasks,
    vector_loops,
)
from ingot.strategies.problem import Problem, clamp, count, most
from ingot.strategies.recipe import Recipe

LONGEST_REVISITED = 1 << 10  # lines
STRIP_BYTES = 48 << 10  # of a strip's accumulators
REVISITED_BYTES = 256 << 10  # of a strip's lines, if a later pass needs them again
LEAST_LINES = 64  # that a task takes of a shared reduction
LEAST_RUN = 64  # elements across a strip


@dataclass(frozen=True)
class Strips:
    lanes: int
    width: int  # elements across a strip, at most
    lines: int  # that are added up in registers
    thin: tuple[Var, ...] = ()  # the axes of a product's thin side, whose results share each load of the wide side
    tile: tuple[int, int] = (1, 1)  # how many of those results, and how many vectors, the registers hold
    passes: int = 1  # how many such tiles along the thin side a task takes


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    streams, fetches = traffic.outgrows_cache(problem, cpu), traffic.outgrows_core(problem, cpu)
    lanes = max(native_lanes(problem, cpu), line_lanes(problem) if streams else 1)
    width, pieces = share_out(problem, cpu, problem.rows, 1)
    lines, other_lines = (8, 4) if len(problem.heavy) == 1 else (4, 8)
    best = Recipe(columns, lanes=lanes, width=width, lines=lines, pieces=pieces, streams=streams, fetches=fetches)
    return list(dict.fromkeys([best, best.but(streams=False), best.but(fetches=False), best.but(lines=other_lines)]))


def share_out(problem: Problem, cpu: Cpu, results: Sequence[Var], thin: int) -> tuple[int, int]:
    """How wide a strip may be, and how many tasks share its lines. Long runs matter more than a second launch."""
    length, across = count(problem.columns), count(innermost(results))
    width = STRIP_BYTES // (thin * sum(dtype.size for func in problem.reductions for dtype in func.dtypes))
    if problem.revisits:
        line = length * sum(access.element_bytes for access in traffic.large_inputs(problem))
        width = min(width, max(LEAST_RUN, REVISITED_BYTES // max(1, line)))
    wanted = clamp(count(problem.axes) // task_size(problem), 1, cpu.cores)
    others = count(problem.rows) // across // thin
    strips = others * math.ceil(across / width)
    if strips >= 8 * wanted or strips % wanted == 0:
        return width, 1
    pieces = clamp(length // (LEAST_LINES * thin), 1, wanted) if len(problem.passes) == 1 else 1
    narrower = math.ceil(across / math.ceil(wanted / pieces / others))
    return min(width, max(LEAST_RUN, narrower)), pieces


def columns(
    s: Schedule, problem: Problem, lanes: int, width: int, lines: int, pieces: int, streams: bool, fetches: bool
) -> None:
    down_strips(s, problem, Strips(lanes, width, lines), pieces, fetches)
    if streams:
        traffic.stream_outputs(s, problem)


def down_strips(s: Schedule, problem: Problem, form: Strips, pieces: int, fetches: bool) -> None:
    total, reductions = s.stage_of(problem.reductions[0]), s.stages_of(problem.reductions)
    line, sums, first = merged(total, problem.columns), reductions, list(s.stages)
    parts: list[Var] = []  # the loop over pieces, if there is one
    if pieces > 1:
        piece, line = split(total, line, form.lines * math.ceil(most(line.extent) / pieces / form.lines))
        s.transform_like(total, whole_stages(s, problem))
        first, second = finish_in_second_launch(s, reductions, [piece])
        add_up_partials(s, problem, reductions, second, problem.rows, piece)
        sums, parts = first[: len(reductions)], [piece]
    first = _strips(s, problem, sums, first, problem.rows, parts, line, form)
    if fetches:
        _read_ahead(first, problem, form, _are_lines_apart(form, line))
    s.inline_most()


def add_up_partials(
    s: Schedule, problem: Problem, sums: list[Stage], stages: list[Stage], results: Sequence[Var], piece: Var
) -> None:
    """Schedules a second launch."""
    assert isinstance(s.machine, Cpu)
    width = STRIP_BYTES // 4 // sum(body.dtype.size for stage in sums for body in stage.bodies)
    form = Strips(s.machine.vector_bytes // 4, width, lines=8)
    _strips(s, problem, sums, stages, results, [], piece, form)


def _strips(
    s: Schedule,
    problem: Problem,
    sums: list[Stage],
    stages: list[Stage],
    results: Sequence[Var],
    parts: list[Var],
    line: Var,
    form: Strips,
) -> list[Stage]:
    """Has `sums` go down `line`, and gives the other `stages` their loops. Returns all that go down, partials first."""
    total = sums[0]
    if _are_lines_apart(form, line):
        few, groups = split(total, line, math.ceil(most(line.extent) / evenly(line, form.lines)))
    else:
        groups, few = split(total, line, evenly(line, form.lines))
    down = levels(total, groups, problem)
    s.transform_like(total, [stage for stage in stages if set(total.roots) <= set(stage.roots)] + sums)
    partials = [partial for stage in sums for partial in factor_out(stage, [*down[1:], few])]

    lead, wide = partials[0], [axis for axis in results if axis not in form.thin]
    (*outer, trips), lane = vector_loops(lead, wide, form.lanes)
    vectors = min(form.tile[1], most(trips.extent))
    tiles, vector = split(lead, trips, vectors)
    # Each level has a strip of accumulators, and one of results.
    state = form.passes * form.tile[0] * sum(body.dtype.size for stage in sums for body in stage.bodies)
    width = min(form.width, s.machine.private_bytes * 3 // 4 // (2 * len(down) * state))
    strip, step = split(lead, tiles, evenly(tiles, math.ceil(width / (vectors * most(lane.extent)))))
    blocks, passes, tile = [], [], [vector]
    if form.thin:
        block, turn, row = split(lead, merged(lead, form.thin), form.passes, form.tile[0])
        blocks, passes, tile = [block], [turn], [row, vector]
    work = count([*down, *passes, step, few, *tile, lane])
    shared = tasks(lead, [*outer, *parts, strip, *blocks], work, task_size(problem))
    bind(lead, shared | dict.fromkeys([*down, step, *passes, few, *tile], "serial") | {lane: "vector"})
    s.transform_like(lead, partials + sums + stages)
    unrolled = tile if count(tile) > 2 or problem.cost > 2 * CHEAP else [few, *tile]
    for stage in (stage for stage in partials + stages if few in stage.loops):
        bind(stage, dict.fromkeys(unrolled, "unroll"))
    return partials + stages


def _are_lines_apart(form: Strips, line: Var) -> bool:
    """Whether the lines that are added together come from far apart, so that each continues a long walk of its own."""
    return not form.thin and line.extent.constant is not None


def _read_ahead(stages: list[Stage], problem: Problem, form: Strips, apart: bool) -> None:
    """The hardware keeps up with several long walks. Neighbouring short lines make only one, and narrow strips none."""
    wide = [axis for axis in problem.rows if axis not in form.thin]
    for access in traffic.large_inputs(problem):
        size, stride = access.element_bytes, traffic.constant_stride(access, problem.columns[-1])
        is_dense = stride == count(innermost(wide)) <= form.width
        if wide[-1] not in access.address.leaves or not stride or (is_dense and apart):
            continue
        if is_dense and stride * size <= PAGE // 2:
            traffic.read_ahead(stages, access, traffic.PAGES * PAGE // size + form.lines * stride, traffic.PAGES)
        elif form.thin or form.width * size < PAGE:
            traffic.read_ahead(stages, access, stride if apart else form.lines * stride)
