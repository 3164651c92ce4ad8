"""One step of a scan, which the threads of an axis may take together, an element each.

The lanes of a warp run a butterfly. In each round a lane learns the total of the neighbouring run of lanes, and counts
it towards its own prefix if that run lies below. Warps then exchange their totals through shared memory.
The blocks of a cluster can take a step together too, through each other's shared memory.
"""

from dataclasses import dataclass

from ingot.index import ONE, ZERO, Expr, at_most, less
from ingot.ir.combiners import Combiner
from ingot.ir.loops import Barrier, Block, Declare
from ingot.ir.memory import Memory
from ingot.ir.values import Shuffle, truth
from ingot.lower import build
from ingot.lower.build import NewCounter, State
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import make_buffers
from ingot.lower.reductions.clusters import Exchange
from ingot.schedule import THREAD_AXES, Stage


@dataclass(frozen=True)
class Advance:
    exchange: Block  # comes first
    before: State  # of all the elements before this thread's
    after: State  # of all the elements so far, those of the other threads included


def advance(stage: Stage, carried: State, element: State, grid: Grid, new_counter: NewCounter) -> Advance:
    combiner = stage.running
    assert combiner is not None
    shared = [loop for loop in stage.ordered if stage.is_parallel(loop) and loop.extent.hi > 1]
    if not shared:
        return Advance((), carried, combiner(carried, element))
    axis = stage.bindings[shared[0]]
    at = grid.coordinates[axis]
    if axis == "cluster":
        blocks = Exchange(stage, ONE, grid)
        meet = Barrier(cluster=True)  # the second keeps the next step from overwriting what others are fetching
        sharing = (
            *map(Declare, blocks.fetched),
            *blocks.offer(ZERO, element),
            meet,
            *blocks.fetch(ZERO, new_counter),
            meet,
        )
        return Advance(sharing, *_through(combiner, carried, blocks.states, at))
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
    totals = [build.loads(buffers, width * run + column) for run in range(extent // lanes)]
    start, running = _through(combiner, carried, totals, at // lanes)
    return Advance(exchange, _joined(combiner, start, below), running)


def _through(combiner: Combiner, carried: State, totals: list[State], own: Expr) -> tuple[State, State]:
    """The state before one's `own` of the totals, and after them all."""
    start = running = carried
    for at, total in enumerate(totals):
        running = combiner(running, total)
        start = build.either(truth(less(at, own)), running, start)
    return start, running


def _joined(combiner: Combiner, left: State, right: State) -> State:
    return left if right == combiner.identity else combiner(left, right)
