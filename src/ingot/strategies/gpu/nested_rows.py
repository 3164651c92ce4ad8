"""Reductions of whole rows and of runs within them, such as a norm and then a scale for each 128 of its results.

A row stays in registers. The threads along x share a run, and those along y take different runs:

    a row of 32 runs of 128    ->    [4 steps, 8 threads (y)] by [16 threads (x), 8 lanes]
"""

from ingot.index import Var
from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule
from ingot.strategies.common import bind, merged, split, whole_stages
from ingot.strategies.gpu.persistent_buffers import hold
from ingot.strategies.problem import Problem, clamp, count, divide_up, power_of_two_above
from ingot.strategies.recipe import Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """There are none unless the reductions nest, and every large tensor lies along the runs."""
    run, runs = _levels(problem)
    is_static = all(axis.extent.constant for axis in run + runs)
    has_rows = len(run + runs) < len(problem.axes)
    moving = (access for access in problem.heavy if not access.address.leaves.isdisjoint(run))
    if not (runs and is_static and has_rows) or any(access.leading(problem.axes) not in run for access in moving):
        return []
    costs = gpu.kernels.rows
    lanes = problem.lanes(run)
    threads_x = min(power_of_two_above(count(run) / lanes), WARP)
    run_elements = divide_up(count(run), threads_x * lanes) * lanes  # of one thread
    wanted = power_of_two_above(count(runs) * run_elements / costs.thread_elements)
    least = WARP // threads_x
    most = max(least, min(power_of_two_above(count(runs)), gpu.max_threads // threads_x))
    recipe = Recipe(runs_in_registers, lanes=lanes, threads_x=threads_x)
    return [
        recipe.but(threads_y=threads_y, per_block=divide_up(gpu.kernels.least_threads, threads_x * threads_y))
        for threads_y in dict.fromkeys(clamp(n, least, most) for n in (wanted, 2 * wanted))
        if divide_up(count(runs), threads_y) * run_elements <= costs.most_thread_elements
    ]


def _levels(problem: Problem) -> tuple[list[Var], list[Var]]:
    """The axes along a run, and those that count a row's runs. Both are empty unless there are just two such levels."""
    folded = sorted({frozenset(func.reduced) for func in problem.reductions + problem.crossing}, key=len)
    if len(folded) != 2 or not folded[0] < folded[1]:
        return [], []
    run, row = folded
    return [axis for axis in problem.axes if axis in run], [axis for axis in problem.axes if axis in row - run]


def runs_in_registers(
    s: Schedule, problem: Problem, lanes: int, threads_x: int, threads_y: int, per_block: int
) -> None:
    hold(s, problem)
    run, runs = _levels(problem)
    lead = whole_stages(s, problem)[0]
    block, row = split(lead, merged(lead, [axis for axis in problem.axes if axis not in run + runs]), per_block)
    step, y = split(lead, merged(lead, runs), threads_y)
    part, x, lane = split(lead, merged(lead, run), threads_x, lanes)
    rows = {block: "block.x", row: "thread.z"}
    bind(lead, rows | {step: "unroll", y: "thread.y", part: "unroll", x: "thread.x", lane: "vector"})
    s.transform_like(lead)
    s.inline_most()
