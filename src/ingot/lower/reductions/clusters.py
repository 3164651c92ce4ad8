"""Combines accumulators across the blocks of a cluster, through each other's shared memory.

offered[result] = sum;   barrier of the cluster
for rank: fetched[rank] = offered[result] of block `rank`
sum = fetched[0] + fetched[1] + ...
"""

from functools import reduce

from ingot.index import as_expr
from ingot.ir.instructions import Place, RemoteLoad
from ingot.ir.loops import Barrier, Block, Declare, LoopKind
from ingot.ir.memory import Buffer, Memory
from ingot.lower import build
from ingot.lower.build import NewCounter
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import make_buffers
from ingot.schedule import THREAD_AXES, Stage


def combine_blocks(stage: Stage, state: tuple[Buffer, ...], grid: Grid, new_counter: NewCounter) -> Block:
    """Every block gets the result. A barrier of the cluster must follow before a block repeats this, or exits."""
    if grid.cluster == 1 or not any(stage.bindings.get(loop) == "cluster" for loop in stage.reducing):
        return ()
    assert stage.combiner is not None
    distinct = [axis for loop, axis in stage.bindings.items() if axis in THREAD_AXES and loop not in stage.reducing]
    result, results = grid.flat(distinct)
    offered = make_buffers(stage, "_offered", state[0].size * results, Memory.SHARED)
    fetched = make_buffers(stage, "_fetched", as_expr(grid.cluster), Memory.REGISTERS)
    own = new_counter(state[0].size)
    cell = new_counter(state[0].size)
    rank = new_counter(as_expr(grid.cluster))
    offer = build.stores(offered, own * results + result, build.loads(state, own * 1), grid.elect(stage, THREAD_AXES))
    fetch = tuple(
        RemoteLoad(Place(to, rank * 1), Place(source, cell * results + result), rank * 1)
        for to, source in zip(fetched, offered, strict=True)
    )
    total = reduce(stage.combiner, [build.loads(fetched, as_expr(block)) for block in range(grid.cluster)])
    gather = build.loop(rank, LoopKind.UNROLLED, fetch) + build.update(state, cell * 1, total)
    return (
        *map(Declare, fetched),
        *build.loop(own, LoopKind.UNROLLED, offer),
        Barrier(cluster=True),
        *build.loop(cell, LoopKind.UNROLLED, gather),
    )
