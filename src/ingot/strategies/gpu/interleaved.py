"""Rows that are many short runs, with their neighbours' runs in between, as the groups of a channels-last image are.

Memory holds *lines*, each with one run of every row. A tile is a few neighbouring rows, enough for a line of it to be
whole sectors. A cluster holds a tile in shared memory, so that a norm reads memory once.
"""

import math

from ingot.index import ONE, Var, stride_of
from ingot.ir.funcs import Reduce
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.ir.values import Cast, Read, Value
from ingot.machines import REGISTER_BYTES, SECTOR, WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import arrange, bind, fixed, merged, split, user_of, whole_stages, without
from ingot.strategies.gpu.common import busy_sms, gpu_of, room_for_states
from ingot.strategies.problem import GlobalAccess, Problem, clamp, count, divide_up, powers_of_two
from ingot.strategies.recipe import Recipe

VECTOR_WORDS = ALIGNED // REGISTER_BYTES
PLANE_THREADS = 2 * SECTOR // ALIGNED  # side by side, whose vectors fill two sectors of a plane


def tilings(gpu: Gpu, tiled: int, rows: int, lines: int, run_bytes: int, tensors: int = 1) -> list[tuple[int, int]]:
    """The rows of a tile and the blocks that share it, best first. `tiled` of the `rows` lie side by side."""
    costs = gpu.kernels.interleaved
    most_held = gpu.shared_bytes * gpu.kernels.block_shared_share  # a second block loads while this one computes
    small_enough = gpu.shared_bytes // costs.enough_blocks_per_sm
    fitting = []
    for together in powers_of_two(WARP):
        line = together * run_bytes
        if tiled % together or line % SECTOR:
            continue
        for blocks in powers_of_two(gpu.largest_cluster):
            held = divide_up(lines, blocks) * line * tensors
            if held <= most_held and rows // together * blocks >= busy_sms(gpu):
                rank = -min(line, costs.least_line_bytes), max(held, small_enough), blocks, -line
                fitting.append((rank, together, blocks))
    return [(together, blocks) for _, together, blocks in sorted(fitting)]


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    if not _is_interleaved(problem, gpu) or not (fetched := _fetched(problem)):
        return []
    costs = gpu.kernels.interleaved
    row = problem.rows[-1]
    *lines, run = problem.columns
    lanes = problem.most_lanes
    run_bytes = count([run]) * max(value.dtype.size for value in fetched)
    most_threads = min(gpu.max_threads, room_for_states(problem.reductions, gpu) // 2)
    found = []
    for together, blocks in tilings(gpu, count([row]), count(problem.rows), count(lines), run_bytes, len(fetched))[:2]:
        vectors = together * count([run]) // lanes
        least = WARP // math.gcd(WARP, vectors)  # lines that make whole warps
        for threads in (costs.threads, 2 * costs.threads, costs.threads // 2):
            lines_at_once = least * clamp(threads // (least * vectors), 1, divide_up(count(lines), blocks * least))
            if lines_at_once * vectors <= most_threads:
                tile = Recipe(
                    interleaved_rows, lanes=lanes, together=together, blocks=blocks, lines_at_once=lines_at_once
                )
                found += [tile.but(unroll=unroll) for unroll in costs.unrolls]
    return found


def _is_interleaved(problem: Problem, gpu: Gpu) -> bool:
    """Whether the runs are short, and those of neighbouring rows join into whole vectors in each large tensor."""
    if len(problem.columns) < 2 or not problem.rows or problem.crossing:
        return False
    row = problem.rows[-1]
    run = problem.columns[-1]
    if row.extent.constant is None or run.extent.constant is None:
        return False
    return count([run]) <= gpu.kernels.short_run_elements and all(
        stride_of(access.address, run) is ONE
        and stride_of(access.address, row) is run.extent
        and access.width([row, run], problem.most_lanes) >= problem.most_lanes * access.element_bytes
        for access in problem.heavy
        if access not in _planar(problem)
    )


def _planar(problem: Problem) -> list[GlobalAccess]:
    """The results that lie along the lines instead, as those of a norm that also makes its image contiguous."""
    along = problem.columns[-2:-1]
    return [access for access in problem.heavy if access.value is None and access.leading(along) is not None]


def _fetched(problem: Problem) -> list[Value]:
    """The loads that the reductions fold. Several that only make up one 16-bit value give way to that."""
    elements = [body for func in problem.reductions for body in func.bodies]
    folded = set(walk(elements))
    loads: list[Value] = [each.value for each in problem.heavy if each.value is not None and each.value in folded]
    bodies = [body for func in problem.fusion.funcs for body in func.bodies]
    for value in (each.source for each in elements if isinstance(each, Cast) and each.source.dtype.is_half):
        if loads[1:] and set(loads).isdisjoint(walk(bodies, lambda each, kept=value: each is not kept)):  # type: ignore[misc]
            return [value]
    return loads


def _handed_over(problem: Problem) -> list[Value]:
    """The values of a whole row that the elementwise results need from its reductions, users first."""

    def varies(value: Value) -> bool:
        return not value.leaves.isdisjoint(problem.columns)

    results = [func for funcs in problem.passes for func in funcs if not isinstance(func, Reduce)]
    steady = {value for value in walk((body for func in results for body in func.bodies), varies) if not varies(value)}
    handed = {value for value in steady if any(isinstance(part, Read) for part in walk([value]))}
    return [value for value in reversed(problem.fusion.values) if value in handed]


def interleaved_rows(
    s: Schedule, problem: Problem, lanes: int, together: int, blocks: int, lines_at_once: int, unroll: int
) -> None:
    """The tile moves in vectors, `lines_at_once` at a time. To reduce it, each thread takes whole runs of one row."""
    *outer, row = problem.rows
    *lines, run = problem.columns
    share = divide_up(count(lines), blocks)

    def cache(value: Value) -> Stage:
        stage = user_of(value, whole_stages(s, problem)).cache(value, narrow=value.leaves.isdisjoint(problem.columns))
        stage.store_in("shared")
        return stage

    def cut_tile(stage: Stage) -> tuple[dict[Var, str], Var, Var]:
        tile, member = split(stage, row, together)
        bindings = {merged(stage, [*outer, tile]): "block.x"}
        line = merged(stage, lines)
        if blocks > 1:
            block, line = split(stage, line, share)
            bindings[fixed(stage, block)] = "cluster"
        return bindings, member, line

    handed = [cache(value) for value in _handed_over(problem)]
    fetches = [cache(value) for value in _fetched(problem)]
    threads_y = lines_at_once * count([run]) // lanes
    total = s.stage_of(problem.reductions[0])
    bindings, member, line = cut_tile(total)
    runs = max(1, gpu_of(s).kernels.interleaved.unrolled_elements // count([run]))
    trip, step, y = split(total, line, runs, threads_y)
    bind(total, bindings | {trip: "serial", step: "unroll", y: "thread.y", member: "thread.x", run: "vector"})
    moving = fetches + [stage for stage in whole_stages(s, problem) if stage.combiner is None]
    for stage in moving:
        bindings, member, line = cut_tile(stage)
        if any(access.func is stage.func for access in _planar(problem)):
            # A thread transposes a word of each of `lanes` lines.
            far, near, lane = split(stage, line, PLANE_THREADS, lanes)
            word, part = split(stage, merged(stage, [member, run]), max(1, lanes // VECTOR_WORDS))
            trip, step, y, x = split(stage, merged(stage, [far, word, near]), divide_up(unroll, 2), threads_y, together)
            arrange(stage, [trip, step, y, x, lane, part])
            lane = merged(stage, [lane, part])
        else:
            trip, step, near = split(stage, line, unroll, lines_at_once)
            vector, lane = split(stage, merged(stage, [member, run]), lanes)
            y, x = split(stage, merged(stage, [near, vector]), together)
        bindings[fixed(stage, trip)] = "unroll" if stage in fetches else "serial"
        bind(stage, bindings | {step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
    s.transform_like(total)
    s.inline_most(without(s.stages, fetches + handed))
