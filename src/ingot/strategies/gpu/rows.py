"""Reductions along memory: some threads share a row, and read it side by side.

A row of 4096 floats goes to 256 threads, as [4 steps, 256 threads, 4 lanes]. It stays in their registers if it fits,
and is streamed if not. `unaligned_rows`, `long_rows` and `inner_outer` have the rows that need more than that.
"""

from ingot.machines import REGISTER_BYTES, WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import along, bind, finish_in_second_launch, fixed, split, whole_stages
from ingot.strategies.gpu import inner_outer, long_rows, unaligned_rows
from ingot.strategies.gpu.common import (
    aligned_lanes,
    block_per_row,
    busy_threads,
    gpu_of,
    is_narrow,
    rows_per_block,
    spread_rows,
)
from ingot.strategies.gpu.persistent_buffers import held_bytes, hold
from ingot.strategies.problem import Problem, count, divide_up, likely_count, most, power_of_two_above
from ingot.strategies.recipe import FEW_RIVALS, Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    is_plain = problem.crossing or unaligned_rows.suits(problem, gpu, problem.lanes(problem.columns))
    lanes = problem.lanes(problem.columns) if is_plain else aligned_lanes(problem, gpu, problem.columns)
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
    return held + _streaming_recipes(problem, gpu, lanes, per_row, has_rivals=len(held) > 1 + FEW_RIVALS)


def _split_recipes(problem: Problem, gpu: Gpu, lanes: int) -> list[Recipe]:
    costs = gpu.kernels.rows
    least = costs.least_split_elements
    if _gathers(problem):
        least = costs.least_gathered_elements
        lanes = 1
    splits = min(gpu.sms * costs.split_blocks_per_sm // likely_count(problem.rows), count(problem.columns) // least)
    if problem.revisits or splits < costs.least_splits:
        return []
    best = Recipe(split_rows, lanes=lanes, per_row=costs.split_threads, unroll=costs.unroll, splits=splits)
    return [best, best.but(splits=2 * splits)]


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
    costs = gpu.kernels.rows
    vectors = divide_up(count(problem.columns), lanes)
    is_read_once = lanes == gpu.vector_bytes // REGISTER_BYTES and not problem.revisits
    elements = costs.single_pass_vectors * lanes if is_read_once else costs.thread_elements
    coalesced = min(vectors, costs.least_coalesced_elements // lanes, costs.coalescing_threads)
    least = power_of_two_above(max(coalesced, vectors * lanes / elements))
    busy = power_of_two_above(min(busy_threads(gpu) / likely_count(problem.rows), vectors))
    return min(max(least, busy), gpu.max_threads)


def _register_recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int) -> list[Recipe]:
    costs = gpu.kernels.rows
    vectors = divide_up(count(problem.columns), lanes)
    if not problem.revisits and vectors > costs.single_pass_vectors * per_row:
        return []
    elements = vectors * lanes
    size = held_bytes(problem) * elements
    if size > REGISTER_BYTES * gpu.register_file * costs.register_share:
        return []
    found = [
        _in_blocks(Recipe(rows_in_registers, lanes=lanes), problem, gpu, threads)
        for threads in (per_row, per_row // 2, per_row * 2, per_row * 4)
        if 1 <= threads <= gpu.max_threads
        if elements <= costs.most_thread_elements * threads and size <= costs.most_thread_bytes * threads
    ]
    return found + [recipe.but(resident=1) for recipe in found[:FEW_RIVALS]]


def _streaming_recipes(problem: Problem, gpu: Gpu, lanes: int, per_row: int, has_rivals: bool) -> list[Recipe]:
    costs = gpu.kernels.rows
    # Rows that are read again should still be in the cache, so few of them are under way at once.
    is_wide = problem.revisits or count(problem.rows) < gpu.sms * costs.many_rows_per_sm
    most_threads = costs.most_streamed_threads if is_narrow(gpu, lanes) else costs.streamed_threads
    threads = min(per_row, gpu.max_threads if is_wide else most_threads)
    usual = costs.narrow_unroll if is_narrow(gpu, lanes) else costs.unroll
    shapes = [(usual, threads)]
    if not has_rivals:
        shapes += [(divide_up(usual, 2), threads), (usual * 2, threads)]
    if not problem.revisits:
        shapes += [(usual, n) for n in (threads // 2, threads * 2) if WARP <= n <= costs.most_streamed_threads]
    return [_in_blocks(Recipe(streamed_rows, lanes=lanes, unroll=unroll), problem, gpu, n) for unroll, n in shapes]


def _in_blocks(recipe: Recipe, problem: Problem, gpu: Gpu, per_row: int) -> Recipe:
    return recipe.but(per_row=per_row, per_block=rows_per_block(problem, gpu, per_row))


def rows_in_registers(
    s: Schedule, problem: Problem, lanes: int, per_row: int, per_block: int, resident: int = 0, slab: int = 0
) -> None:
    """The row is read once, and stays in registers for every later use."""
    hold(s, problem)
    row = s.stage_of(problem.reductions[0])
    if resident:
        row.occupy(resident)
    outer = spread_rows(row, problem, per_block, slab)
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


def split_rows(s: Schedule, problem: Problem, lanes: int, per_row: int, unroll: int, splits: int) -> None:
    """Too few rows to fill the machine: several blocks share each, and a second launch adds up their results."""
    row = s.stage_of(problem.reductions[0])
    trips, step, thread, lane = split(row, along(row, problem, problem.columns, lanes), unroll, per_row, lanes)
    trip, part = split(row, trips, splits)
    s.transform_like(row, whole_stages(s, problem))
    first, second = finish_in_second_launch(s, s.stages_of(problem.reductions), [part])
    outer = block_per_row(first[0], problem, "block.y")
    bind(first[0], outer | {part: "block.x", trip: "serial", step: "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(first[0], first)
    outer = block_per_row(row, problem)
    step, thread = split(row, part, min(gpu_of(s).kernels.second_launch.threads, power_of_two_above(splits)))
    bind(row, outer | {step: "unroll", thread: "thread.x"})
    s.transform_like(row, second)
    s.inline_most()
