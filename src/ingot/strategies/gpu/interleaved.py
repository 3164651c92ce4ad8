"""Rows that are many short runs, with their neighbours' runs in between, as the groups of a channels-last image are.

Memory holds *lines*, each with one run of every row. A tile is a few neighbouring rows, enough for a line of it to be
whole sectors. A cluster holds a tile in shared memory, so that a norm reads memory once.
"""

import math

from ingot.index import ONE, Var, stride_of
from ingot.ir.funcs import Reduce
from ingot.ir.rewrite import walk
from ingot.ir.values import Read, Value
from ingot.machines import WARP, Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import arrange, bind, fixed, merged, split, user_of, whole_stages, without
from ingot.strategies.gpu.common import room_for_states
from ingot.strategies.problem import Access, Problem, clamp, count, divide_up
from ingot.strategies.recipe import Recipe

LONGEST_RUN = 64  # elements; a warp that walks runs this short wastes much of each memory transaction
SECTOR = 32  # bytes: the least that the cache moves
LEAST_LINE = 128  # bytes of a tile, where there are enough rows
THREADS = 320


def tilings(gpu: Gpu, tiled: int, rows: int, lines: int, run_bytes: int, tensors: int = 1) -> list[tuple[int, int]]:
    """The rows of a tile and the blocks that share it, best first. `tiled` of the `rows` lie side by side."""
    fitting = []
    for together in (1 << bit for bit in range(WARP.bit_length())):
        line = together * run_bytes
        for blocks in (2**n for n in range(gpu.largest_cluster.bit_length())):
            held = divide_up(lines, blocks) * line * tensors
            is_busy = rows // together * blocks >= gpu.sms // 2
            # A second block must fit beside it, to use the memory while this one computes.
            if tiled % together == 0 and line % SECTOR == 0 and held <= gpu.shared_bytes * 0.45 and is_busy:
                rank = -min(line, LEAST_LINE), max(held, gpu.shared_bytes // 6), blocks, -line
                fitting.append((rank, together, blocks))
    return [(together, blocks) for _, together, blocks in sorted(fitting)]


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    if len(problem.columns) < 2 or not problem.rows or problem.crossing:
        return []
    row, (*lines, run) = problem.rows[-1], problem.columns
    if row.extent.constant is None or run.extent.constant is None or count([run]) > LONGEST_RUN:
        return []
    lanes = problem.most_lanes
    for access in (access for access in problem.heavy if access not in _planar(problem)):
        is_interleaved = stride_of(access.address, run) is ONE and stride_of(access.address, row) is run.extent
        if not is_interleaved or access.width([row, run], lanes) < lanes * access.element_bytes:
            return []
    fetched = [value.dtype.size for value in _fetched(problem)]
    if not fetched:
        return []
    run_bytes, found = count([run]) * max(fetched), []
    for together, blocks in tilings(gpu, count([row]), count(problem.rows), count(lines), run_bytes, len(fetched))[:2]:
        vectors = together * count([run]) // lanes
        least = WARP // math.gcd(WARP, vectors)
        for threads in (THREADS, 2 * THREADS, THREADS // 2):
            deep = least * clamp(threads // (least * vectors), 1, divide_up(count(lines), blocks * least))
            if deep * vectors <= min(gpu.max_threads, room_for_states(problem.reductions, gpu) // 2):
                tile = Recipe(interleaved_rows, lanes=lanes, together=together, blocks=blocks, deep=deep)
                found += [tile.but(unroll=unroll) for unroll in (2, 4)]
    return found


def _planar(problem: Problem) -> list[Access]:
    """The results that lie along the lines instead, as those of a norm that also makes its image contiguous."""
    along = problem.columns[-2:-1]
    return [access for access in problem.heavy if access.value is None and access.leading(along) is not None]


def _fetched(problem: Problem) -> list[Value]:
    folded = set(walk(body for func in problem.reductions for body in func.bodies))
    return [access.value for access in problem.heavy if access.value is not None and access.value in folded]


def _handed_over(problem: Problem) -> list[Value]:
    """The values of a whole row that the elementwise results need from its reductions, users first."""

    def varies(value: Value) -> bool:
        return not value.leaves.isdisjoint(problem.columns)

    results = [func for funcs in problem.passes for func in funcs if not isinstance(func, Reduce)]
    steady = {value for value in walk((body for func in results for body in func.bodies), varies) if not varies(value)}
    handed = {value for value in steady if any(isinstance(part, Read) for part in walk([value]))}
    return [value for value in reversed(problem.fusion.values) if value in handed]


def interleaved_rows(
    s: Schedule, problem: Problem, lanes: int, together: int, blocks: int, deep: int, unroll: int
) -> None:
    """The tile moves in vectors, `deep` lines at a time. To reduce it, each thread takes whole runs of one row."""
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
    depth = deep * count([run]) // lanes
    total = s.stage_of(problem.reductions[0])
    bindings, member, line = cut_tile(total)
    trip, step, y = split(total, line, max(1, 24 // count([run])), depth)
    bind(total, bindings | {trip: "serial", step: "unroll", y: "thread.y", member: "thread.x", run: "vector"})
    moving = fetches + [stage for stage in whole_stages(s, problem) if stage.combiner is None]
    for stage in moving:
        bindings, member, line = cut_tile(stage)
        if any(access.func is stage.func for access in _planar(problem)):
            # A thread transposes a word of each of `lanes` lines. Four threads fill two sectors of a plane.
            far, near, lane = split(stage, line, 4, lanes)
            word, part = split(stage, merged(stage, [member, run]), max(1, lanes // 4))
            trip, step, y, x = split(stage, merged(stage, [far, word, near]), divide_up(unroll, 2), depth, together)
            arrange(stage, [trip, step, y, x, lane, part])
            lane = merged(stage, [lane, part])
        else:
            trip, step, near = split(stage, line, unroll, deep)
            vector, lane = split(stage, merged(stage, [member, run]), lanes)
            y, x = split(stage, merged(stage, [near, vector]), together)
        bindings[fixed(stage, trip)] = "unroll" if stage in fetches else "serial"
        bind(stage, bindings | {step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
    s.transform_like(total)
    s.inline_most(without(s.stages, fetches + handed))
