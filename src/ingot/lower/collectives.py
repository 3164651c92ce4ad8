"""Combines accumulators across the threads that a reduction loop is bound to. Every one of them gets the result.

Threads of one warp exchange by shuffles, and the rest through shared memory. The order is fixed, so results repeat.
"""

import math
from collections.abc import Callable

from ingot.index import ALWAYS, Expr, Var, as_expr, at_most, flatten, product
from ingot.ir.combiners import Combiner
from ingot.ir.loops import Block, LoopKind, Store
from ingot.ir.machine import WARP
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Shuffle, Value, load
from ingot.lower import build
from ingot.lower.grid import Grid
from ingot.lower.storage import make_buffers
from ingot.schedule import THREAD_AXES, Stage

State = tuple[Value, ...]
MOST_READ_IN_TURN = 4  # beyond this many partial results, a second round of shuffles beats reading them all


def combine_threads(stage: Stage, state: tuple[Buffer, ...], grid: Grid, counter: Callable[[Expr], Var]) -> Block:
    reducing = {stage.bindings.get(loop) for loop in stage.reducing}
    if reducing.isdisjoint(THREAD_AXES):
        return ()
    assert stage.combiner is not None
    distances: list[int] = []  # between the lanes of a warp that hold parts of one result
    leader = ALWAYS
    parts: list[tuple[Expr, Expr]] = []  # the coordinate and extent of what the shuffles leave to combine
    results: list[tuple[Expr, Expr]] = []  # and of the threads that hold different results
    for axis in (axis for axis in reversed(THREAD_AXES) if axis in grid.extents):
        at, extent, stride = grid.coordinates[axis], int(grid.extents[axis]), grid.stride(axis)
        if axis not in reducing:
            results.append((at, as_expr(extent)))
            continue
        whole_warps = int(grid.thread.extent) % WARP == 0 and WARP % stride == 0
        lanes = math.gcd(extent, WARP // stride) if whole_warps else 1
        distances += [stride << bit for bit in range(lanes.bit_length() - 1)]
        leader &= at_most(at % lanes, 0)
        parts.append((at // lanes, as_expr(extent // lanes)))
    distances.sort()

    def each_slot(body: Callable[[Expr], Block]) -> Block:
        slot = counter(state[0].size)
        return build.loop(slot, LoopKind.UNROLLED, body(slot * 1))

    def own(slot: Expr) -> State:
        return _butterfly(stage.combiner, tuple(load(buffer, slot) for buffer in state), distances)  # type: ignore[arg-type]

    def keep(slot: Expr, values: State) -> Block:
        return build.at_once([Store(buffer, slot, value, ALWAYS) for buffer, value in zip(state, values, strict=True)])

    (part, count), (result, width) = _flat(parts), _flat(results)
    if count == 1:
        return each_slot(lambda slot: keep(slot, own(slot)))
    exchange = make_buffers(stage, "_parts", state[0].size * count * width, Memory.SHARED)

    def address(slot: Expr, which: Expr | int) -> Expr:
        return (slot * count + which) * width + result

    def publish(slot: Expr) -> Block:
        pairs = zip(exchange, own(slot), strict=True)
        return tuple(Store(buffer, address(slot, part), value, leader) for buffer, value in pairs)

    def gather(slot: Expr) -> Block:
        assert stage.combiner is not None
        spread = distances[
            : (math.gcd(count, 2 ** len(distances)) if count > MOST_READ_IN_TURN else 1).bit_length() - 1
        ]
        lane = sum((grid.thread // distance % 2 * 2**bit for bit, distance in enumerate(spread)), as_expr(0))
        pieces = [
            tuple(load(buffer, address(slot, lane + start)) for buffer in exchange)
            for start in range(0, count, 2 ** len(spread))
        ]
        total = pieces[0]
        for piece in pieces[1:]:
            total = stage.combiner(total, piece)
        return keep(slot, _butterfly(stage.combiner, total, spread))

    return each_slot(publish) + each_slot(gather)


def _butterfly(combiner: Combiner, state: State, distances: list[int]) -> State:
    for distance in reversed(distances):
        state = combiner(state, tuple(Shuffle(value, distance) for value in state))
    return state


def _flat(digits: list[tuple[Expr, Expr]]) -> tuple[Expr, int]:
    extents = [extent for _, extent in digits]
    return flatten([at for at, _ in digits], extents), int(product(extents))
