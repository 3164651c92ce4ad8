"""Combines accumulators across the threads that a reduction loop is bound to. Every one of them gets the result.

Threads of one warp exchange by shuffles, and the rest through shared memory. The order is fixed, so results repeat.
With 256 threads:

    sum += shuffle(sum, 16), and then 8, 4, 2, 1
    parts[thread // 32] = sum if thread % 32 == 0
    sum = parts[thread % 8];   sum += shuffle(sum, 4), and then 2, 1
"""

import math
from collections.abc import Callable
from functools import reduce

from ingot.index import ALWAYS, ZERO, Expr, at_most, total
from ingot.ir.combiners import Combiner
from ingot.ir.loops import Block, LoopKind
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Shuffle
from ingot.lower import build
from ingot.lower.build import NewCounter, State
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import make_buffers
from ingot.schedule import THREAD_AXES, Stage

MOST_READ = 4  # partial results. Beyond so many, a second round of shuffles takes fewer instructions


def combine_threads(stage: Stage, state: tuple[Buffer, ...], grid: Grid, new_counter: NewCounter) -> Block:
    reducing = {stage.bindings.get(loop) for loop in stage.reducing}
    if reducing.isdisjoint(THREAD_AXES):
        return ()
    combiner = stage.combiner
    assert combiner is not None
    axes = [axis for axis in reversed(THREAD_AXES) if axis in grid.extents]
    distances: list[int] = []  # between the lanes of a warp that hold parts of one result
    leader = ALWAYS
    part = ZERO
    parts = 1  # the shuffles leave so many parts to combine
    for axis in (axis for axis in axes if axis in reducing):
        at = grid.coordinates[axis]
        lanes = grid.lanes(axis)
        runs = int(grid.extents[axis]) // lanes
        distances += [grid.stride(axis) << bit for bit in range(lanes.bit_length() - 1)]
        leader &= at_most(at % lanes, 0)
        part = part * runs + at // lanes
        parts = parts * runs
    distances.sort()

    def each_cell(body: Callable[[Expr], Block]) -> Block:
        cell = new_counter(state[0].size)
        return build.loop(cell, LoopKind.UNROLLED, body(cell * 1))

    def within_warp(cell: Expr) -> State:
        return _butterfly(combiner, build.loads(state, cell), distances)

    if parts == 1:
        return each_cell(lambda cell: build.update(state, cell, within_warp(cell)))
    result, results = grid.flat([axis for axis in axes if axis not in reducing])
    exchange = make_buffers(stage, "_parts", state[0].size * parts * results, Memory.SHARED)
    # Lanes that are this far apart read different parts, and shuffle again.
    sharing = math.gcd(parts, 2 ** len(distances)) if parts > MOST_READ else 1
    spread = distances[: sharing.bit_length() - 1]
    lane = total(grid.thread // distance % 2 * 2**bit for bit, distance in enumerate(spread))

    def address(cell: Expr, which: Expr) -> Expr:
        return (cell * parts + which) * results + result

    def publish(cell: Expr) -> Block:
        return build.stores(exchange, address(cell, part), within_warp(cell), leader)

    def gather(cell: Expr) -> Block:
        partials = [build.loads(exchange, address(cell, lane + start)) for start in range(0, parts, sharing)]
        return build.update(state, cell, _butterfly(combiner, reduce(combiner, partials), spread))

    return each_cell(publish) + each_cell(gather)


def _butterfly(combiner: Combiner, state: State, distances: list[int]) -> State:
    for distance in reversed(distances):
        state = combiner(state, tuple(Shuffle(value, distance) for value in state))
    return state
