"""Combines accumulators across the blocks of a cluster, through each other's shared memory.

offered[result] = sum;   barrier of the cluster
for rank: fetched[rank] = offered[result] of block `rank`
sum = fetched[0] + fetched[1] + ...
"""

from functools import reduce

from ingot.index import Expr, as_expr
from ingot.ir.instructions import Place, RemoteLoad
from ingot.ir.loops import Barrier, Block, Declare, LoopKind
from ingot.ir.memory import Buffer, Memory
from ingot.lower import build
from ingot.lower.build import NewCounter, State
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import make_buffers
from ingot.schedule import THREAD_AXES, Stage


def combine_blocks(stage: Stage, state: tuple[Buffer, ...], grid: Grid, new_counter: NewCounter) -> Block:
    """Every block gets the result. A barrier of the cluster must follow before a block repeats this, or exits."""
    if grid.cluster == 1 or not any(stage.bindings.get(loop) == "cluster" for loop in stage.reducing):
        return ()
    assert stage.combiner is not None
    exchange = Exchange(stage, state[0].size, grid)
    own = new_counter(state[0].size)
    cell = new_counter(state[0].size)
    total = reduce(stage.combiner, exchange.states)
    gather = exchange.fetch(cell * 1, new_counter) + build.update(state, cell * 1, total)
    return (
        *map(Declare, exchange.fetched),
        *build.loop(own, LoopKind.UNROLLED, exchange.offer(own * 1, build.loads(state, own * 1))),
        Barrier(cluster=True),
        *build.loop(cell, LoopKind.UNROLLED, gather),
    )


class Exchange:
    """Each block offers so many `cells` of state for each result that its threads hold, and fetches everyone's."""

    def __init__(self, stage: Stage, cells: Expr, grid: Grid) -> None:
        distinct = [axis for loop, axis in stage.bindings.items() if axis in THREAD_AXES and loop not in stage.reducing]
        self._result, self._results = grid.flat(distinct)
        self._elected = grid.elect(stage, THREAD_AXES)
        self._offered = make_buffers(stage, "_offered", cells * self._results, Memory.SHARED)
        self.fetched = make_buffers(stage, "_fetched", as_expr(grid.cluster), Memory.REGISTERS)
        self.states = [build.loads(self.fetched, as_expr(rank)) for rank in range(grid.cluster)]

    def offer(self, cell: Expr, state: State) -> Block:
        return build.stores(self._offered, cell * self._results + self._result, state, self._elected)

    def fetch(self, cell: Expr, new_counter: NewCounter) -> Block:
        rank = new_counter(self.fetched[0].size)
        loads = tuple(
            RemoteLoad(Place(to, rank * 1), Place(source, cell * self._results + self._result), rank * 1)
            for to, source in zip(self.fetched, self._offered, strict=True)
        )
        return build.loop(rank, LoopKind.UNROLLED, loads)
