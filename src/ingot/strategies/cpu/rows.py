"""Reductions along memory. Each lane has its own accumulator, and a row stays in the cache between its passes."""

import math
from collections.abc import Sequence

from ingot.index import Var
from ingot.ir.rewrite import walk
from ingot.machines import Cpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import (
    bind,
    factored,
    finish_in_second_launch,
    merged,
    split,
    stages_without_rows,
    user_of,
    without,
)
from ingot.strategies.cpu import traffic
from ingot.strategies.cpu.columns import add_up_partials
from ingot.strategies.cpu.loops import (
    MOST_ADDED,
    bundles,
    cpu_of,
    evenly,
    factor_out,
    fold_lanes,
    has_few_states,
    levels,
    line_lanes,
    native_lanes,
    side_by_side,
    task_size,
    tasks,
    vector_loops,
)
from ingot.strategies.problem import Problem, clamp, cost_of, count, divide_up, most
from ingot.strategies.recipe import Recipe

MOST_CROSSED_ROWS = 2 * MOST_ADDED  # that are added to a column's accumulator, which bounds its error


def can_cross(cpu: Cpu, columns: int) -> bool:
    return cpu.kernels.rows.least_crossed_elements <= columns <= cpu.kernels.rows.most_crossed_elements


def recipes(problem: Problem, cpu: Cpu) -> list[Recipe]:
    costs = cpu.kernels.rows
    streams = traffic.outgrows_cache(problem, cpu)
    fetches = traffic.outgrows_core(problem, cpu)
    lanes = _lanes(problem, cpu, streams)
    length = count(problem.columns)
    height = count(problem.rows)
    if problem.crossing:
        together = clamp(height // cpu.cores, 1 + task_size(problem, cpu) // length, MOST_CROSSED_ROWS)
        best = Recipe(rows_and_columns, lanes=lanes, together=together, streams=streams, fetches=fetches)
    elif problem.revisits and length < cpu.kernels.short_row_elements and height >= costs.least_bundle_rows:
        bundle = max(costs.least_bundle_rows, line_lanes(problem) if streams else 1)
        best = Recipe(short_rows, lanes=lanes, bundle=bundle, streams=streams, fetches=fetches)
    else:
        is_shared = length > costs.most_core_elements and height < cpu.kernels.balanced_tasks_per_core * cpu.cores
        strategy = split_rows if is_shared and not problem.revisits else rows
        best = Recipe(strategy, lanes=lanes, streams=streams, fetches=fetches)
    found = list(dict.fromkeys([best, best.but(streams=False), best.but(fetches=False)]))
    if best.strategy is rows and fetches and _only_sums_many_rows(problem, cpu):
        walks = divide_up(cpu.kernels.traffic.prefetched_pages, min(2, len(problem.heavy)))
        lanes = max(native_lanes(problem, cpu), costs.least_distant_lanes)
        found.insert(0, Recipe(distant_rows, lanes=lanes, together=walks))
    return found


def _lanes(problem: Problem, cpu: Cpu, streams: bool) -> int:
    """Each further vector of accumulators must be combined at the end of a row, so only long rows get several."""
    costs = cpu.kernels.rows
    length = count(problem.columns)
    lanes = max(native_lanes(problem, cpu), line_lanes(problem) if streams else 1)
    if length < costs.least_widened_vectors * lanes:
        return lanes
    widest = side_by_side(problem, cpu, problem.columns[-1], lanes, streams)
    if has_few_states(problem, cpu) and length >= costs.least_widest_trips * widest:
        return widest
    return min(widest, 2 * lanes)


def _only_sums_many_rows(problem: Problem, cpu: Cpu) -> bool:
    costs = cpu.kernels.rows
    is_static = all(axis.extent.constant is not None for axis in problem.rows)
    is_large = (
        count(problem.rows) >= costs.least_distant_rows and count(problem.columns) >= costs.least_distant_elements
    )
    is_light = problem.cost <= cpu.kernels.light_ops and has_few_states(problem, cpu)
    return is_static and is_large and is_light and problem.passes == [problem.reductions]


def rows(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """A task takes whole rows, and goes over each once for every pass."""
    _keep_costly_values(s, problem, s.machine.private_bytes // 2)
    row = s.stage_of(problem.reductions[0])
    outer = tasks(row, problem.rows, count(problem.columns), task_size(problem, cpu_of(s)))
    aligned = _aligned_last_pass(s, problem, lanes) if streams else []
    _along_rows(s, problem, without(s.stages, aligned), outer, lanes)
    s.transform_like(row, aligned)
    _steer_cache(s, problem, streams, fetches)
    s.inline_most()


def distant_rows(s: Schedule, problem: Problem, lanes: int, together: int) -> None:
    """Rows that lie far apart are added up side by side. The hardware fetches several long walks best."""
    row = s.stage_of(problem.reductions[0])
    apart, along = split(row, merged(row, problem.rows), math.ceil(count(problem.rows) / together))
    outer = tasks(row, [along], together * count(problem.columns), task_size(problem, cpu_of(s)))
    _along_rows(s, problem, list(s.stages), outer, lanes, [apart])
    s.inline_most()


def short_rows(s: Schedule, problem: Problem, lanes: int, bundle: int, streams: bool, fetches: bool) -> None:
    """Between its passes a short row would mostly wait for its lanes to be combined. So a pass takes many."""
    _keep_costly_values(s, problem, s.machine.private_bytes // 4 // bundle)
    copies = traffic.odd_dense_outputs(s, problem, problem.columns[-1], bundle) if streams else []
    for copy in copies:
        outer, inside = bundles(copy, problem, problem.rows, bundle)
        traffic.gather_on_stack(copy, outer, [inside, *problem.columns], lanes)
    outer, inside = bundles(s.stage_of(problem.reductions[0]), problem, problem.rows, bundle)
    _along_rows(s, problem, without(s.stages, copies), outer | {inside: "serial"}, lanes)
    _steer_cache(s, problem, streams, fetches)
    groups = _by_pass(s, problem, without(s.stages, copies)) + [[copy] for copy in copies]
    for group in groups:
        s.inline_most(group)
    *others, last = (stage for group in groups for stage in group if stage.attach_point is None)
    for stage in others if outer else ():
        stage.compute_with(last, len(outer) - 1)


def _by_pass(s: Schedule, problem: Problem, stages: list[Stage]) -> list[list[Stage]]:
    """An update in place waits for the last pass that loads the old contents."""
    reductions = {s.stage_of(func) for func in problem.reductions}

    def number(stage: Stage) -> int:
        loaders = [other for other in stages if stage.overwrites(other)]
        awaited = reductions & set().union(*map(s.ancestors, [stage, *loaders]))
        return max((problem.phases[other.func] + 1 for other in awaited), default=0)

    numbers = {stage: number(stage) for stage in stages}
    return [[stage for stage in stages if numbers[stage] == n] for n in sorted(set(numbers.values()))]


def split_rows(s: Schedule, problem: Problem, lanes: int, streams: bool, fetches: bool) -> None:
    """Too few rows to share out: tasks take parts of them, and a second launch adds up what they leave."""
    reductions = s.stages_of(problem.reductions)
    row = reductions[0]
    elements = cpu_of(s).kernels.rows.split_elements
    trips, lane = vector_loops(row, problem.columns, lanes)
    part, trip = split(row, merged(row, trips), elements // most(lane.extent))
    steps = levels(row, trip, problem)
    s.transform_like(row, _whole(s.stages, problem))
    first, _ = finish_in_second_launch(s, reductions, [part])
    outer = tasks(first[0], [*problem.rows, part], elements, task_size(problem, cpu_of(s)))
    _sum_by_lane(s, first[: len(reductions)], first, outer | dict.fromkeys(steps, "serial"), steps, lane)
    steps = levels(row, part, problem)
    s.transform_like(row, reductions)
    for stage in reductions:
        factor_out(stage, steps[1:])
    _steer_cache(s, problem, streams, fetches)
    s.inline_most()


def rows_and_columns(s: Schedule, problem: Problem, lanes: int, together: int, streams: bool, fetches: bool) -> None:
    """A task takes some rows, and meanwhile keeps a running result for every column."""
    row = s.stage_of(problem.reductions[0])
    crossing = s.stages_of(problem.crossing)
    second = stages_without_rows(s, problem)

    def cut_rows(stage: Stage) -> list[Var]:
        every = merged(stage, problem.rows)
        return split(stage, every, evenly(every, together))

    block, inside = cut_rows(row)
    partials = []
    for stage in crossing:
        cut_rows(stage)
        partials.append(factored(stage, [inside]))
        partials[-1].store_in("global")
    first = without(s.stages, crossing + second)
    _along_rows(s, problem, first, {block: "block.x", inside: "serial"}, lanes)
    state = sum(dtype.size for func in problem.crossing for dtype in func.dtypes)
    if state * count(problem.columns) > s.machine.private_bytes // 2:  # then a vector at a time goes down the rows
        for stage in partials:
            stage.reorder([*range(2, len(stage.loops) - 1), 1])
    add_up_partials(s, problem, crossing, second, problem.columns, block)
    _steer_cache(s, problem, streams, fetches)
    s.inline_most()


def _whole(stages: Sequence[Stage], problem: Problem) -> list[Stage]:
    with_columns = [stage for stage in stages if set(problem.columns) <= set(stage.roots)]
    return [stage for stage in with_columns if len(stage.roots) > len(problem.rows)]


def _along_rows(
    s: Schedule, problem: Problem, stages: list[Stage], outer: dict[Var, str], lanes: int, unrolled: Sequence[Var] = ()
) -> None:
    """The first reduction has the `outer` loops already, and those that are `unrolled` around each vector."""
    reductions = s.stages_of(problem.reductions)
    row = reductions[0]
    (*lines, trip), lane = vector_loops(row, problem.columns, lanes)
    steps = [step for loop in (*lines, trip) for step in levels(row, loop, problem)]
    s.transform_like(row, _whole(stages, problem))
    loops = outer | dict.fromkeys(steps, "serial") | dict.fromkeys(unrolled, "unroll")
    _sum_by_lane(s, reductions, stages, loops, steps, lane)


def _sum_by_lane(
    s: Schedule, reductions: list[Stage], stages: list[Stage], loops: dict[Var, str], steps: list[Var], lane: Var
) -> None:
    """Each of the `steps` gets a vector of accumulators. The other `stages` get the same loops."""
    partials = [partial for stage in reductions for partial in factor_out(stage, steps)]
    bind(partials[0], loops | {lane: "vector"})
    folds = [fold for stage in reductions for fold in fold_lanes(stage, lane)]
    s.transform_like(partials[0], partials + folds + stages)


def _keep_costly_values(s: Schedule, problem: Problem, room: int) -> None:
    """They get `room` bytes of the stack, whose rest is for accumulators and for gathered outputs."""
    for value in problem.carried:
        size = count(problem.columns) * value.dtype.size
        if size < room and cost_of(walk([value])) >= cpu_of(s).kernels.rows.least_kept_ops:
            user_of(value, _whole(s.stages, problem)).cache(value)
            room -= size


def _aligned_last_pass(s: Schedule, problem: Problem, lanes: int) -> list[Stage]:
    """A last pass that only stores starts each row on a cache line. Sums do not, so that equal rows give equal bits."""
    column, *others = problem.columns
    is_odd = not others and traffic.starts_mid_line(traffic.large_outputs(problem)[0], column)
    only_stores = not any(func in problem.reductions for func in problem.passes[-1])
    stages = [s.stage_of(func) for func in problem.passes[-1] if is_odd and only_stores]
    for stage in stages:
        split(stage, traffic.aligned(stage, problem, column, lanes), lanes)
        stage.vectorize(-1)
    return stages


def _steer_cache(s: Schedule, problem: Problem, streams: bool, fetches: bool) -> None:
    """The next row is fetched during the pass with the most arithmetic."""

    def cost_along_row(stage: Stage) -> int:
        return cost_of(value for value in walk(stage.bodies) if not value.leaves.isdisjoint(problem.columns))

    if streams:
        traffic.stream_outputs(s, problem)
    if fetches:
        costliest = sorted(s.stages, key=cost_along_row, reverse=True)
        traffic.read_on(costliest, problem, cpu_of(s), held=problem.columns if problem.revisits else ())
