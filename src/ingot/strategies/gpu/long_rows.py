"""Rows too long for one block to hold between passes. The blocks of a cluster each hold a part."""

from ingot.ir.values import Load
from ingot.machines import Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import along, bind, fixed, split
from ingot.strategies.gpu.common import block_per_row
from ingot.strategies.gpu.persistent_buffers import HELD_BYTES, held_bytes, hold
from ingot.strategies.problem import Problem, clamp, count, power_of_two_above
from ingot.strategies.recipe import Recipe

ONE_BLOCK_COLUMNS = 1 << 15  # a longer row would leave no room for a second block to overlap with
HELD_BY_BLOCK = 1 << 15  # bytes of shared memory, for its part of a longer row


def recipes(problem: Problem, gpu: Gpu, lanes: int) -> list[Recipe]:
    """Shared memory comes first. It holds more blocks' parts than the registers do, and so more loads are in flight."""
    columns = count(problem.columns)
    if not (
        problem.revisits and gpu.has_clusters and ONE_BLOCK_COLUMNS < columns <= gpu.largest_cluster * ONE_BLOCK_COLUMNS
    ):
        return []
    held, found = held_bytes(problem) * columns, []
    fewest = clamp(power_of_two_above(held / HELD_BY_BLOCK), 2, gpu.largest_cluster)
    if lanes > 2 and held / fewest <= gpu.shared_bytes * 0.45:
        shapes = (fewest, 256, 2), (fewest, 128, 4), (fewest, 256, 4), (fewest // 2, 256, 4), (fewest // 2, 512, 2)
        for blocks, threads, unroll in shapes:
            if blocks > 1 and held / blocks <= gpu.shared_bytes * 0.9:
                found.append(Recipe(rows_in_shared, lanes=lanes, threads=threads, unroll=unroll, blocks=blocks))
    blocks = min(gpu.largest_cluster, power_of_two_above(columns * 2 / ONE_BLOCK_COLUMNS))
    for least in (256, 512):
        threads = max(least, power_of_two_above(columns / blocks / (64 if lanes > 2 else 32)))
        if held / blocks / threads <= HELD_BYTES:
            found.append(Recipe(rows_in_cluster, lanes=lanes, threads=threads, blocks=blocks))
    return found


def rows_in_cluster(s: Schedule, problem: Problem, lanes: int, threads: int, blocks: int) -> None:
    """Each block's part is in its registers. They combine their results through shared memory."""
    hold(s, problem)
    row = s.stage_of(problem.reductions[0])
    outer = block_per_row(row, problem)
    step, block, thread, lane = split(row, along(row, problem, problem.columns, lanes), blocks, threads, lanes)
    bind(row, outer | {block: "cluster", fixed(row, step): "unroll", thread: "thread.x", lane: "vector"})
    s.transform_like(row)
    s.inline_most()


def rows_in_shared(s: Schedule, problem: Problem, lanes: int, threads: int, unroll: int, blocks: int) -> None:
    """Each block's part is in its shared memory. It is all requested at once, and each pass loops over it."""
    held = hold(s, problem)
    row = s.stage_of(problem.reductions[0])
    for stage in (row, *(stage for stage in held if isinstance(stage.bodies[0], Load))):
        outer = block_per_row(stage, problem)
        steps, block, thread, lane = split(stage, along(stage, problem, problem.columns, lanes), blocks, threads, lanes)
        trip, step = split(stage, steps, unroll)
        trips = {fixed(stage, trip): "serial" if stage is row else "unroll"}
        bind(stage, outer | {block: "cluster"} | trips | {step: "unroll", thread: "thread.x", lane: "vector"})
    for stage in held:
        stage.store_in("shared")
    s.transform_like(row)
    s.inline_most()
