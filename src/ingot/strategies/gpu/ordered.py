"""Scans and scatters on a GPU.

In a scan, each thread takes a run of consecutive elements. The threads scan the totals of their runs together, and each
then goes through its own run from its offset.
"""

from ingot.index import Var
from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import along, bind, factored, hold_elements, merged, nest, split, without
from ingot.strategies.gpu.common import LEAST_THREADS, spread_rows
from ingot.strategies.gpu.pointwise import flat
from ingot.strategies.problem import Problem, clamp, count, divide_up, power_of_two_above
from ingot.strategies.recipe import Recipe

MOST_THREADS = 512  # each reads the total of every warp in its block
BUSY = 1024  # threads on each processor that keep the memory busy
LEAST_RUN = 4  # elements, over which the cost of an exchange is spread


def scan_recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    rows, length = count(problem.rows), count(problem.columns)
    if not problem.along_rows:
        return _column_recipes(problem, gpu, rows, length)
    lanes = problem.aligned_lanes(problem.columns)
    run = max(lanes, min(LEAST_RUN, power_of_two_above(length)))
    runs = power_of_two_above(length / run)
    per_row = min(runs, clamp(power_of_two_above(gpu.sms * BUSY / 2 / rows), WARP, MOST_THREADS))
    found = []
    for threads, unroll in ((per_row, 4 if per_row <= WARP else 2), (per_row, 1), (per_row * 2, 2), (per_row * 4, 2)):
        threads = min(threads, runs, MOST_THREADS)
        per_block = clamp(LEAST_THREADS // threads, 1, power_of_two_above(rows))
        unroll = min(unroll, runs // threads)
        found.append(Recipe(scan_rows, lanes=lanes, run=run, per_row=threads, per_block=per_block, unroll=unroll))
    return list(dict.fromkeys(found))


def scan_rows(s: Schedule, problem: Problem, lanes: int, run: int, per_row: int, per_block: int, unroll: int) -> None:
    """`per_row` threads go along a row side by side. They load `unroll` runs each before they scan the first."""
    out = s.stages[-1]
    outer = spread_rows(out, problem, per_block)
    row = along(out, problem, problem.columns, lanes)
    trip, step, x, part, lane = split(out, row, unroll, per_row, run // lanes, lanes)
    bind(out, outer | {trip: "serial", step: "unroll", x: "thread.x", part: "unroll", lane: "vector"})
    _follow(s, problem, out, loaded_at=trip, shared=x, run=[part, lane])


def _column_recipes(problem: Problem, gpu: Gpu, results: int, length: int) -> list[Recipe]:
    widest = problem.lanes(problem.rows)
    run = min(8, power_of_two_above(length))
    found = []
    word = max(1, 4 // min(access.element_bytes for access in problem.heavy))
    for lanes in (widest, min(widest, word)):
        threads = divide_up(results, lanes)
        wide = min(WARP, power_of_two_above(threads))
        while wide > 8 and threads // wide < gpu.sms and length > run * MOST_THREADS // wide:
            wide //= 2
        most_deep = min(power_of_two_above(length / run), MOST_THREADS // wide)
        deep = clamp(power_of_two_above(gpu.sms * BUSY / 2 / threads), 1, most_deep)
        wide = min(max(wide, LEAST_THREADS // deep), power_of_two_above(threads))
        found.append(Recipe(scan_columns, lanes=lanes, wide=wide, deep=deep, run=run if deep > 1 else min(run, 4)))
    is_busy = results // widest >= gpu.sms * BUSY / 2
    return list(dict.fromkeys(found if is_busy else found[::-1]))


def scan_columns(s: Schedule, problem: Problem, lanes: int, wide: int, deep: int, run: int) -> None:
    """A block is `wide` threads across the columns. If those are too few, `deep` threads share each."""
    out = s.stages[-1]
    block, x, lane = split(out, merged(out, problem.rows), wide, lanes)
    trip, y, step = split(out, problem.columns[0], deep, run)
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


def scatter_recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """Only Hopper combines a whole vector at once. Elsewhere neighbouring threads must hit neighbouring elements."""
    (output,) = problem.fusion.outputs
    takes_vectors = output.scatter == "set" or gpu.adds_vectors(str(output.scatter), output.buffer.dtype)
    lanes = problem.lanes(problem.axes) if takes_vectors else 1
    threads = divide_up(count(problem.axes), lanes)
    unroll = clamp(threads // (gpu.sms * gpu.max_threads * 2), 1, max(1, 4 // lanes))
    return [Recipe(flat, lanes=lanes, threads=clamp(divide_up(threads, WARP) * WARP, WARP, 256), unroll=unroll)]
