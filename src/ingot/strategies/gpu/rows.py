"""Reductions along memory: some threads share a row, and read it side by side.

A row of 4096 floats goes to 256 threads, as [4 steps, 256 threads, 4 lanes]. It stays in their registers if it fits,
and is streamed if not. `odd`, `long_rows` and `crossing` have the rows that need more than that.
"""

from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import along, bind, finish_in_second_launch, fixed, split, whole_stages
from ingot.strategies.gpu import inner_outer, long_rows, unaligned_rows
from ingot.strategies.gpu.common import LEAST_THREADS, block_per_row, spread_rows
from ingot.strategies.gpu.persistent_buffers import ELEMENTS_PER_THREAD, HELD_BYTES, held_bytes, hold
from ingot.strategies.problem import Problem, clamp, count, divide_up, likely_count, most, power_of_two_above
from ingot.strategies.recipe import Recipe

MOST_HELD = 128  # elements, by one thread
LEAST_SPLIT = 1 << 13  # elements that a block of a split reduction takes
LEAST_GATHERED = 1 << 11  # the same, if they lie far apart


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    is_plain = problem.crossing or unaligned_rows.suits(problem, problem.lanes(problem.columns))
    lanes = problem.lanes(problem.columns) if is_plain else problem.aligned_lanes(problem.columns)
    per_row = _threads_per_row(problem, gpu, lanes)
    if problem.crossing:
        return inner_outer.recipes(problem, gpu, lanes, per_row)
    if shared := _split_recipes(problem, gpu, lanes):
        return shared
    held = [
        *unaligned_rows.recipes(problem, gpu, lanes),
        *long_rows.recipes(problem, gpu, lanes),
        *_register_recipes(problem, gpu, lanes, per_row),
    ]
    return held + _streaming_recipes(problem, gpu, lanes, per_row, has_rivals=len(held) > 4)


def _split_recipes(problem: Problem, gpu: Gpu, lanes: int) -> list[Recipe]:
    least, lanes = (LEAST_GATHERED, 1) if _gathers(problem) else (LEAST_SPLIT, lanes)
    pieces = min(gpu.sms * 4 // likely_count(problem.rows), count(problem.columns) // least)
    if problem.revisits or pieces <= 2:
        return []
    return [Recipe(split_rows, lanes=lanes, per_row=256, unroll=4, pieces=n) for n in (pieces, pieces * 2)]


def _gathers(problem: Problem) -> bool:
    """Whether each element waits for a line of its own, from a tensor far larger than what is read, as a loss's do."""
    loads = (access.value for access in problem.accesses if access.value is not None)
    return any(
        most(load.buffer.size) > WARP * count(problem.axes) and problem.columns[-1] in index.source.leaves  # type: ignore[attr-defined]
        for load in loads
        for index in load.loaded
    )


def _threads_per_row(problem: Problem, gpu: Gpu, lanes: int) -> int:
    """Few rows want more threads each. Many want more work for each thread, and so fewer exchanges."""
    vectors = divide_up(count(problem.columns), lanes)
    is_read_once = lanes == 4 and not problem.revisits  # four vectors are then enough
    elements = ELEMENTS_PER_THREAD // 2 if is_read_once else ELEMENTS_PER_THREAD
    least = power_of_two_above(max(min(vectors, 64 // lanes, 8), vectors * lanes / elements))
    busy = power_of_two_above(gpu.sms * gpu.max_threads / 2 / likely_count(problem.rows))
    return min(max(least, min(busy, power_of_two_above(vectors))), gpu.max_threads)


def _register_recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int) -> list[Recipe]:
    vectors = divide_up(count(problem.columns), lanes)
    if not problem.revisits and vectors > 4 * per_row:
        return []
    elements = vectors * lanes
    size = held_bytes(problem) * elements
    found = []
    for threads in (per_row, per_row // 2, per_row * 2, per_row * 4):
        if not 1 <= threads <= gpu.max_threads or elements > MOST_HELD * threads:
            continue
        if size / threads <= min(HELD_BYTES, 4 * gpu.register_file * 0.6 / threads):
            found.append(_in_blocks(Recipe(rows_in_registers, lanes=lanes), problem, threads))
    return found + [recipe.but(resident=1) for recipe in found[:3]]


def _streaming_recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int, has_rivals: bool) -> list[Recipe]:
    # Rows that are read again should still be in the cache, so few of them are under way at once.
    is_wide = problem.revisits or count(problem.rows) < gpu.sms * 2
    threads = min(per_row, gpu.max_threads if is_wide else 256)
    usual, *others = (4, 2, 8) if lanes > 2 else (16, 8, 32)  # narrow loads need more of them in flight
    shapes = [(usual, threads)]
    if not has_rivals:
        shapes += [(unroll, threads) for unroll in others]
    if not problem.revisits:
        shapes += [(usual, n) for n in (threads // 2, threads * 2) if WARP <= n <= 512]
    return [_in_blocks(Recipe(streamed_rows, lanes=lanes, unroll=unroll), problem, n) for unroll, n in shapes]


def _in_blocks(recipe: Recipe, problem: Problem, per_row: int) -> Recipe:
    per_block = clamp(LEAST_THREADS // per_row, 1, power_of_two_above(count(problem.rows)))
    return recipe.but(per_row=per_row, per_block=per_block)


def rows_in_registers(
    s: Schedule, problem: Problem, lanes: int, per_row: int, per_block: int, resident: int = 0
) -> None:
    """The row is read once, and stays in registers for every later use."""
    hold(s, problem)
    row = s.stage_of(problem.reductions[0])
    if resident:
        row.occupy(resident)
    outer = spread_rows(row, problem, per_block)
    step, thread, lane = split(row, along(row, problem, problem.columns, lanes), per_row, lanes)
    bind(row, outer | {fixed(row, step): "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(row)
    s.inline_most()


def streamed_rows(s: Schedule, problem: Problem, lanes: int, unroll: int, per_row: int, per_block: int) -> None:
    """A loop along the row for each pass. Later passes read it again, from the cache."""
    row = s.stage_of(problem.reductions[0])
    outer = spread_rows(row, problem, per_block)
    trip, step, thread, lane = split(row, along(row, problem, problem.columns, lanes), unroll, per_row, lanes)
    bind(row, outer | {trip: "serial", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(row)
    s.inline_most()


def split_rows(s: Schedule, problem: Problem, lanes: int, per_row: int, unroll: int, pieces: int) -> None:
    """Too few rows to fill the machine: several blocks share each, and a second launch adds up their results."""
    row = s.stage_of(problem.reductions[0])
    trips, step, thread, lane = split(row, along(row, problem, problem.columns, lanes), unroll, per_row, lanes)
    trip, piece = split(row, trips, pieces)
    s.transform_like(row, whole_stages(s, problem))
    first, second = finish_in_second_launch(s, s.stages_of(problem.reductions), [piece])
    outer = block_per_row(first[0], problem, "block.y")
    bind(first[0], outer | {piece: "block.x", trip: "serial", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(first[0], first)
    outer = block_per_row(row, problem)
    step, thread = split(row, piece, min(256, power_of_two_above(pieces)))
    bind(row, outer | {step: "unroll", thread: "thread.x"})
    s.transform_like(row, second)
    s.inline_most()
