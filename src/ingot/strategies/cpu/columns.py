"""Reductions across memory. A strip of results is accumulated a few lines at a time, so memory is walked in order.

for each strip, and each few lines:
    for each vector of the strip:   add up the few lines in a register;   add that to the strip, on the stack
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ingot.index import ALWAYS, Var
from ingot.machines import PAGE, Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, finish_in_second_launch, merged, split, whole_stages
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.limits import is_crosswise
from ingot.strategies.cpu.loops import (
    LANE_BYTES,
    cpu_of,
    evenly,
    factor_out,
    has_few_states,
    innermost,
    levels,
    line_lanes,
    native_lanes,
    side_by_side,
    task_size,
    tasks,
    vector_loops,
)
from ingot.strategies.problem import Problem, clamp, count, divide_up, most
from ingot.strategies.recipe import Recipe


@dataclass(frozen=True)
class Strips:
    lanes: int
    width: int  # elements across a strip, at most
    lines: int  # that are added up in registers
    thin: tuple[Var, ...] = ()  # the axes of a product's thin side, whose results share each load of the wide side
    tile: tuple[int, int] = (1, 1)  # how many of those results, and how many vectors, the registers hold
    passes: int = 1  # how many such tiles along the thin side a task takes


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    streams = traffic.outgrows_cache(problem, cpu)
    fetches = traffic.outgrows_core(problem, cpu)
    lanes = max(native_lanes(problem, cpu), line_lanes(problem) if streams else 1)
    is_masked = any(access.value is not None and access.value.mask is not ALWAYS for access in problem.heavy)
    # A wider vector would meet a mask's edge more often.
    if problem.cost > cpu.kernels.cheap_ops and has_few_states(problem, cpu) and not is_masked:
        lanes = side_by_side(problem, cpu, problem.rows[-1], lanes, streams)
    width, splits = share_out(problem, cpu, problem.rows, 1)
    many = cpu.kernels.columns.lines
    few = divide_up(many, 2)
    lines, other_lines = (many, few) if len(problem.heavy) == 1 else (few, many)
    best = Recipe(columns, lanes=lanes, width=width, lines=lines, splits=splits, streams=streams, fetches=fetches)
    return list(dict.fromkeys([best, best.but(streams=False), best.but(fetches=False), best.but(lines=other_lines)]))


def _strip_bytes(cpu: Cpu) -> int:
    return int(cpu.kernels.columns.strip_l1s * cpu.l1_bytes)


def share_out(problem: Problem, cpu: Cpu, results: Sequence[Var], thin: int) -> tuple[int, int]:
    """How wide a strip may be, and how many tasks share its lines. Long runs matter more than a second launch."""
    costs = cpu.kernels.columns
    length = count(problem.columns)
    across = count(innermost(results))
    width = _strip_bytes(cpu) // (thin * sum(dtype.size for func in problem.reductions for dtype in func.dtypes))
    if problem.revisits:
        line = length * sum(access.element_bytes for access in traffic.large_inputs(problem))
        width = min(width, max(costs.least_strip_elements, int(costs.revisited_l2s * cpu.l2_bytes) // max(1, line)))
    wanted = clamp(count(problem.axes) // task_size(problem, cpu), 1, cpu.cores)
    others = count(problem.rows) // across // thin
    if thin == 1 and _stores_across(problem, cpu):
        shared = max(costs.least_strip_elements, math.ceil(across / wanted))
        return min(width, shared, costs.most_scattered_strip_elements), 1
    strips = others * math.ceil(across / width)
    if strips >= cpu.kernels.balanced_tasks_per_core * wanted or strips % wanted == 0:
        return width, 1
    splits = clamp(length // (costs.least_split_lines * thin), 1, wanted) if len(problem.passes) == 1 else 1
    narrower = math.ceil(across / math.ceil(wanted / splits / others))
    return min(width, max(costs.least_strip_elements, narrower)), splits


def columns(
    s: Schedule, problem: Problem, lanes: int, width: int, lines: int, splits: int, streams: bool, fetches: bool
) -> None:
    down_strips(s, problem, Strips(lanes, width, lines), splits, fetches)
    if streams:
        traffic.stream_outputs(s, problem)


def down_strips(s: Schedule, problem: Problem, strips: Strips, splits: int, fetches: bool) -> None:
    sums = reductions = s.stages_of(problem.reductions)
    total = reductions[0]
    line = merged(total, problem.columns)
    first = list(s.stages)
    parts: list[Var] = []  # the loop over splits, if there is one
    if splits > 1:
        part, line = split(total, line, strips.lines * math.ceil(most(line.extent) / splits / strips.lines))
        s.transform_like(total, whole_stages(s, problem))
        first, second = finish_in_second_launch(s, reductions, [part])
        add_up_partials(s, problem, reductions, second, problem.rows, part)
        sums = first[: len(reductions)]
        parts = [part]
    first = _strips(s, problem, sums, first, problem.rows, parts, line, strips)
    if fetches:
        _read_ahead(first, problem, cpu_of(s), strips, _are_lines_apart(strips, line))
    s.inline_most()


def add_up_partials(
    s: Schedule, problem: Problem, sums: list[Stage], stages: list[Stage], results: Sequence[Var], part: Var
) -> None:
    """Schedules a second launch."""
    cpu = cpu_of(s)
    costs = cpu.kernels.columns
    width = _strip_bytes(cpu) // LANE_BYTES // sum(body.dtype.size for stage in sums for body in stage.bodies)
    strips = Strips(cpu.vector_bytes // LANE_BYTES, width, costs.lines)
    _strips(s, problem, sums, stages, results, [], part, strips)


def _strips(
    s: Schedule,
    problem: Problem,
    sums: list[Stage],
    stages: list[Stage],
    results: Sequence[Var],
    parts: list[Var],
    line: Var,
    strips: Strips,
) -> list[Stage]:
    """Has `sums` go down `line`, and gives the other `stages` their loops. Returns all that go down, partials first."""
    cpu = cpu_of(s)
    total = sums[0]
    if _are_lines_apart(strips, line):
        few, groups = split(total, line, math.ceil(most(line.extent) / evenly(line, strips.lines)))
    else:
        groups, few = split(total, line, evenly(line, strips.lines))
    down = levels(total, groups, problem)
    s.transform_like(total, [stage for stage in stages if set(total.roots) <= set(stage.roots)] + sums)
    partials = [partial for stage in sums for partial in factor_out(stage, [*down[1:], few])]

    lead = partials[0]
    wide = [axis for axis in results if axis not in strips.thin]
    (*outer, trips), lane = vector_loops(lead, wide, strips.lanes)
    vectors = min(strips.tile[1], most(trips.extent))
    tiles, vector = split(lead, trips, vectors)
    # Each level has a strip of accumulators, and one of results. A quarter of the stack is left for all else.
    state = strips.passes * strips.tile[0] * sum(body.dtype.size for stage in sums for body in stage.bodies)
    width = min(strips.width, cpu.private_bytes * 3 // 4 // (2 * len(down) * state))
    strip, step = split(lead, tiles, evenly(tiles, math.ceil(width / (vectors * most(lane.extent)))))
    blocks = []
    passes = []
    tile = [vector]
    if strips.thin:
        block, thin_tile, row = split(lead, merged(lead, strips.thin), strips.passes, strips.tile[0])
        blocks.append(block)
        passes.append(thin_tile)
        tile.insert(0, row)
    work = count([*down, *passes, step, few, *tile, lane])
    is_strip_first = not (parts or strips.thin) and wide[-1] in problem.rows and _stores_across(problem, cpu)
    order = [strip, *outer] if is_strip_first else [*outer, *parts, strip, *blocks]
    shared = tasks(lead, order, work, task_size(problem, cpu))
    bind(lead, shared | dict.fromkeys([*down, step, *passes, few, *tile], "serial") | {lane: "vector"})
    s.transform_like(lead, partials + sums + stages)
    unrolled = tile if count(tile) > 2 or problem.cost > cpu.kernels.light_ops else [few, *tile]
    for stage in (stage for stage in partials + stages if few in stage.loops):
        bind(stage, dict.fromkeys(unrolled, "unroll"))
    return partials + stages


def _stores_across(problem: Problem, cpu: Cpu) -> bool:
    """Whether results that share a cache line are far apart in the operand. One core should store them all."""
    stores = [access for access in problem.accesses if access.func is not None]
    is_large = count(problem.rows) > cpu.kernels.most_transposed_points
    return is_large and any(is_crosswise(access.address, problem.rows[-1]) for access in stores)


def _are_lines_apart(strips: Strips, line: Var) -> bool:
    """Whether the lines that are added together come from far apart, so that each continues a long walk of its own."""
    return not strips.thin and line.extent.constant is not None


def _read_ahead(stages: list[Stage], problem: Problem, cpu: Cpu, strips: Strips, apart: bool) -> None:
    """The hardware keeps up with several long walks. Neighbouring short lines make only one, and narrow strips none."""
    wide = [axis for axis in problem.rows if axis not in strips.thin]
    pages = cpu.kernels.traffic.prefetched_pages
    for access in traffic.large_inputs(problem):
        size = access.element_bytes
        stride = traffic.constant_stride(access, problem.columns[-1])
        is_dense = stride == count(innermost(wide)) <= strips.width
        if wide[-1] not in access.address.leaves or not stride or (is_dense and apart):
            continue
        if is_dense and stride * size <= PAGE // 2:
            traffic.read_ahead(stages, access, pages * PAGE // size + strips.lines * stride, pages)
        elif strips.thin or strips.width * size < PAGE:
            traffic.read_ahead(stages, access, stride if apart else strips.lines * stride)
