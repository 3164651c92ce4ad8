"""Scans on a GPU.

Each thread takes a run of consecutive elements. The threads scan the totals of their runs together, and each then
goes through its own run from its offset.
"""

from ingot.index import Var
from ingot.machines import REGISTER_BYTES, WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import along, bind, factored, hold_elements, merged, nest, split, without
from ingot.strategies.gpu import long_scans
from ingot.strategies.gpu.common import aligned_lanes, busy_threads, rows_per_block, spread_rows
from ingot.strategies.problem import Problem, clamp, count, divide_up, likely_count, power_of_two_above
from ingot.strategies.recipe import Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    found = _row_recipes(problem, gpu) if problem.along_rows else _column_recipes(problem, gpu)
    knobs = dict(found[0].knobs)
    rows = knobs["per_block"] if problem.along_rows else knobs["threads_x"] * knobs["lanes"]
    return list(dict.fromkeys(long_scans.ranked(problem, gpu, found, divide_up(likely_count(problem.rows), rows))))


def _row_recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    costs = gpu.kernels.scan
    length = count(problem.columns)
    lanes = aligned_lanes(problem, gpu, problem.columns)
    run = max(lanes, min(costs.row_run_elements, power_of_two_above(length)))
    runs = power_of_two_above(length / run)

    def recipe(threads: int, unroll: int) -> Recipe:
        threads = min(threads, runs, costs.most_threads)
        per_block = rows_per_block(problem, gpu, threads)
        unroll = min(unroll, runs // threads)
        return Recipe(scan_rows, lanes=lanes, run=run, per_row=threads, per_block=per_block, unroll=unroll)

    per_row = min(runs, clamp(power_of_two_above(busy_threads(gpu) / count(problem.rows)), WARP, costs.most_threads))
    best = recipe(per_row, costs.warp_unroll if per_row <= WARP else costs.unroll)
    return [best, recipe(per_row, 1), recipe(per_row * 2, costs.unroll), recipe(per_row * 4, costs.unroll)]


def scan_rows(s: Schedule, problem: Problem, lanes: int, run: int, per_row: int, per_block: int, unroll: int) -> None:
    """`per_row` threads go along a row side by side. They load `unroll` runs each before they scan the first."""
    out = s.stages[-1]
    outer = spread_rows(out, problem, per_block)
    row = along(out, problem, problem.columns, lanes)
    trip, step, x, part, lane = split(out, row, unroll, per_row, run // lanes, lanes)
    bind(out, outer | {trip: "serial", step: "unroll", x: "thread.x", part: "unroll", lane: "vector"})
    _follow(s, problem, out, loaded_at=trip, shared=x, run=[part, lane])


def _column_recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """Whole vectors come first if they leave enough threads, and otherwise one register's worth of lanes."""
    widest = problem.lanes(problem.rows)
    one_register = max(1, REGISTER_BYTES // min(access.element_bytes for access in problem.heavy))
    found = [_column_recipe(problem, gpu, lanes) for lanes in (widest, min(widest, one_register))]
    return found if count(problem.rows) // widest >= busy_threads(gpu) else found[::-1]


def _column_recipe(problem: Problem, gpu: Gpu, lanes: int) -> Recipe:
    costs = gpu.kernels.scan
    length = count(problem.columns)
    run = min(costs.column_run_elements, power_of_two_above(length))
    vectors = divide_up(count(problem.rows), lanes)
    threads_x = min(WARP, power_of_two_above(vectors))
    while (
        threads_x > gpu.kernels.least_threads_x
        and vectors // threads_x < gpu.sms
        and length > run * costs.most_threads // threads_x
    ):
        threads_x //= 2
    most_y = min(power_of_two_above(length / run), costs.most_threads // threads_x)
    threads_y = clamp(power_of_two_above(busy_threads(gpu) / vectors), 1, most_y)
    threads_x = min(max(threads_x, gpu.kernels.least_threads // threads_y), power_of_two_above(vectors))
    if threads_y == 1:
        run = min(run, costs.unshared_run_elements)
    return Recipe(scan_columns, lanes=lanes, threads_x=threads_x, threads_y=threads_y, run=run)


def scan_columns(s: Schedule, problem: Problem, lanes: int, threads_x: int, threads_y: int, run: int) -> None:
    """A block has `threads_x` across the columns. If those are too few, `threads_y` share each."""
    out = s.stages[-1]
    block, x, lane = split(out, merged(out, problem.rows), threads_x, lanes)
    trip, y, step = split(out, problem.columns[0], threads_y, run)
    bind(out, {block: "block.x", x: "thread.x", trip: "serial", y: "thread.y", step: "unroll", lane: "vector"})
    _follow(s, problem, out, loaded_at=trip, shared=y, run=[step])


def _follow(s: Schedule, problem: Problem, out: Stage, loaded_at: Var, shared: Var, run: list[Var]) -> None:
    """Has every stage follow `out`, with the scans factored if several threads share the loop `shared`."""
    early = hold_elements(s, problem)
    s.transform_like(out)
    if shared.extent.hi > 1:
        for stage in s.stages_of(problem.scans):
            factored(stage, run)
    for stage in without(s.stages, [out]):
        nest(stage, out, loaded_at if stage in early else shared)
