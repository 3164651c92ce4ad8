"""Short rows of odd lengths. No row is aligned, but a block's run of rows is.

Eight rows of 197 halves are 197 vectors of 16 bytes. They move whole between global and shared memory.
"""

import math

from ingot.ir.memory import ALIGNED
from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, fixed, merged, split, user_of, whole_stages, without
from ingot.strategies.gpu.common import spread_rows
from ingot.strategies.gpu.persistent_buffers import hold
from ingot.strategies.problem import Problem, count, factor_of, power_of_two_above
from ingot.strategies.recipe import Recipe


def suits(problem: Problem, gpu: Gpu, lanes: int) -> bool:
    """Whether the rows are many, short and unaligned, but follow each other without gaps."""
    is_unaligned = lanes < problem.most_lanes
    is_dense = any(problem.is_dense(access, problem.axes) for access in problem.heavy)
    is_short = count(problem.columns) <= gpu.kernels.unaligned_rows.most_row_elements
    return is_unaligned and is_dense and is_short and count(problem.rows) >= WARP


def recipes(problem: Problem, gpu: Gpu, lanes: int) -> list[Recipe]:
    if not suits(problem, gpu, lanes):
        return []
    costs = gpu.kernels.unaligned_rows
    columns = count(problem.columns)
    sizes = [access.element_bytes for access in problem.heavy]
    together = ALIGNED // math.gcd(ALIGNED, factor_of(problem.columns) * min(sizes))  # rows that are whole vectors
    fewest = power_of_two_above(columns / gpu.kernels.rows.thread_elements)
    found = []
    for per_row in (fewest, fewest * 2):
        per_block = max(together, gpu.kernels.least_threads // per_row)
        held = sum(sizes) * per_block * columns
        if per_row * per_block <= costs.most_threads and held <= gpu.shared_bytes // costs.least_blocks_per_sm:
            found.append(Recipe(odd_rows, per_row=per_row, per_block=per_block))
    return found


def odd_rows(s: Schedule, problem: Problem, per_row: int, per_block: int) -> None:
    """The copies walk a block's rows as one run, and the other stages walk them row by row."""
    # The stage that touches global memory, the one in shared memory, and the bytes of an element.
    copies: list[tuple[Stage, Stage, int]] = []
    dense = [access for access in problem.heavy if problem.is_dense(access, problem.axes)]
    for access in dense:
        if access.value is not None:
            fetch = user_of(access.value, whole_stages(s, problem)).cache(access.value)
            copies.append((fetch, fetch, access.element_bytes))
    hold(s, problem)
    for func, size in {access.func: access.element_bytes for access in dense if access.func}.items():
        copies.append((s.stage_of(func), s.stage_of(func).cache_write(), size))
    for copy, held, size in copies:
        block, rows = split(copy, merged(copy, problem.rows), per_block)
        step, y, x, lane = split(copy, merged(copy, [rows, *problem.columns]), per_block, per_row, ALIGNED // size)
        bind(copy, {block: "block.x", fixed(copy, step): "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
        held.store_in("shared")
        held.order_storage(copy)
    row = s.stage_of(problem.reductions[0])
    outer = spread_rows(row, problem, per_block)
    step, thread = split(row, merged(row, problem.columns), per_row)
    bind(row, outer | {fixed(row, step): "unroll", thread: "thread.x"})
    s.transform_like(row)
    s.inline_most(without(s.stages, [copy for copy, _, _ in copies]))
