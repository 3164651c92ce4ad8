"""Rows too long for one block to hold between passes. The blocks of a cluster each hold a part."""

from ingot.ir.values import Load
from ingot.machines import Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import along, bind, fixed, split
from ingot.strategies.gpu.common import block_per_row, is_narrow
from ingot.strategies.gpu.persistent_buffers import held_bytes, hold
from ingot.strategies.problem import Problem, clamp, count, power_of_two_above
from ingot.strategies.recipe import Recipe


def recipes(problem: Problem, gpu: Gpu, lanes: int) -> list[Recipe]:
    """Shared memory comes first. It holds more blocks' parts than the registers do, and so more loads are in flight."""
    one_block = gpu.kernels.rows.most_block_elements
    if not problem.revisits or not one_block < count(problem.columns) <= gpu.largest_cluster * one_block:
        return []
    held = held_bytes(problem) * count(problem.columns)
    return _shared_recipes(gpu, lanes, held) + _register_recipes(gpu, lanes, held, count(problem.columns))


def _shared_recipes(gpu: Gpu, lanes: int, held: int) -> list[Recipe]:
    costs = gpu.kernels.long_rows
    blocks = clamp(power_of_two_above(held / costs.block_shared_bytes), 2, gpu.largest_cluster)
    if is_narrow(gpu, lanes) or held / blocks > gpu.shared_bytes * gpu.kernels.block_shared_share:
        return []
    return [
        Recipe(rows_in_shared, lanes=lanes, threads=threads, unroll=unroll, blocks=cluster)
        for cluster, shapes in ((blocks, costs.shared_shapes), (blocks // 2, costs.half_cluster_shapes))
        for threads, unroll in shapes
        if cluster > 1
    ]


def _register_recipes(gpu: Gpu, lanes: int, held: int, columns: int) -> list[Recipe]:
    costs = gpu.kernels.long_rows
    blocks = min(gpu.largest_cluster, power_of_two_above(columns / costs.block_register_elements))
    per_thread = costs.narrow_thread_elements if is_narrow(gpu, lanes) else costs.thread_elements
    found = []
    for least in costs.register_threads:
        threads = max(least, power_of_two_above(columns / blocks / per_thread))
        if held / blocks / threads <= gpu.kernels.rows.most_thread_bytes:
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
