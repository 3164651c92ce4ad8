"""One step of a scan, which the threads of an axis may take together, an element each.

The lanes of a warp run a butterfly. In each round a lane learns the total of the neighbouring run of lanes, and counts
it towards its own prefix if that run lies below. Warps then exchange their totals through shared memory.
"""

from dataclasses import dataclass

from ingot.index import at_most, less
from ingot.ir.combiners import Combiner
from ingot.ir.loops import Block
from ingot.ir.memory import Memory
from ingot.ir.values import Shuffle, truth
from ingot.lower import build
from ingot.lower.build import State
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import make_buffers
from ingot.schedule import THREAD_AXES, Stage


@dataclass(frozen=True)
class Advance:
    exchange: Block  # comes first
    before: State  # of all the elements before this thread's
    after: State  # of all the elements so far, those of the other threads included


def advance(stage: Stage, carried: State, element: State, grid: Grid) -> Advance:
    combiner = stage.running
    assert combiner is not None
    shared = [loop for loop in stage.ordered if stage.is_parallel(loop) and loop.extent.hi > 1]
    if not shared:
        return Advance((), carried, combiner(carried, element))
    axis = stage.bindings[shared[0]]
    at = grid.coordinates[axis]
    extent = int(grid.extents[axis])
    stride = grid.stride(axis)
    lanes = grid.lanes(axis)

    below = combiner.identity
    total = element
    for bit in range(lanes.bit_length() - 1):
        other = tuple(Shuffle(part, stride << bit) for part in total)
        below = build.either(truth(at_most(1, at // 2**bit % 2)), _joined(combiner, other, below), below)
        total = combiner(total, other)
    if lanes == extent:
        return Advance((), _joined(combiner, carried, below), combiner(carried, total))

    column, width = grid.flat([other for other in reversed(THREAD_AXES) if other in grid.extents and other != axis])
    buffers = make_buffers(stage, "_parts", width * (extent // lanes), Memory.SHARED)
    exchange = build.stores(buffers, at // lanes * width + column, total, at_most(at % lanes, 0))
    start = running = carried
    for run in range(extent // lanes):
        running = combiner(running, build.loads(buffers, width * run + column))
        start = build.either(truth(less(run, at // lanes)), running, start)
    return Advance(exchange, _joined(combiner, start, below), running)


def _joined(combiner: Combiner, left: State, right: State) -> State:
    return left if right == combiner.identity else combiner(left, right)
