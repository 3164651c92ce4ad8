"""Combines accumulators across the blocks of a cluster, through each other's shared memory."""

from collections.abc import Callable

from ingot.index import ALWAYS, ZERO, Expr, Var, as_expr, flatten, product
from ingot.ir.instructions import Place, RemoteLoad
from ingot.ir.loops import Barrier, Block, Declare, LoopKind, Store
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import load
from ingot.lower import build
from ingot.lower.grid import Grid
from ingot.lower.storage import make_buffers
from ingot.schedule import THREAD_AXES, Stage


def combine_blocks(stage: Stage, state: tuple[Buffer, ...], grid: Grid, counter: Callable[[Expr], Var]) -> Block:
    """Every block gets the result. A barrier of the cluster must follow before a block repeats this, or exits."""
    if grid.cluster == 1 or not any(stage.bindings.get(loop) == "cluster" for loop in stage.reducing):
        return ()
    assert stage.combiner is not None
    distinct = [axis for loop, axis in stage.bindings.items() if axis in THREAD_AXES and loop not in stage.reducing]
    extents = [grid.extents[axis] for axis in distinct]
    result, width = flatten([grid.coordinates[axis] for axis in distinct], extents), product(extents)
    offered = make_buffers(stage, "_offered", state[0].size * width, Memory.SHARED)
    fetched = make_buffers(stage, "_fetched", as_expr(grid.cluster), Memory.REGISTERS)
    own, slot, rank = counter(state[0].size), counter(state[0].size), counter(as_expr(grid.cluster))
    leader = grid.elect(stage, THREAD_AXES)
    offer = tuple(
        Store(to, own * width + result, load(part, own * 1), leader) for to, part in zip(offered, state, strict=True)
    )
    fetch = tuple(
        RemoteLoad(Place(to, rank * 1), Place(source, slot * width + result), rank * 1)
        for to, source in zip(fetched, offered, strict=True)
    )
    total = tuple(load(buffer, ZERO) for buffer in fetched)
    for other in range(1, grid.cluster):
        total = stage.combiner(total, tuple(load(buffer, as_expr(other)) for buffer in fetched))
    keep = build.at_once([Store(buffer, slot * 1, value, ALWAYS) for buffer, value in zip(state, total, strict=True)])
    gather = (*build.loop(rank, LoopKind.UNROLLED, fetch), *keep)
    return (
        *map(Declare, fetched),
        *build.loop(own, LoopKind.UNROLLED, offer),
        Barrier(cluster=True),
        *build.loop(slot, LoopKind.UNROLLED, gather),
    )
