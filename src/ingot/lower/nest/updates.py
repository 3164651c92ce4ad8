"""Keeps an update in place from overwriting an element that another stage has yet to load.

A fusion loads an element only at the point that stores it. So two stages that share a loop meet on each element in the
same iteration, block or thread. Where they do not, threads can wait at a barrier, but blocks and iterations cannot.
"""

from dataclasses import replace

from ingot.index import Var
from ingot.ir.loops import Barrier, Block, For, LoopKind, Statement
from ingot.ir.memory import Buffer
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.tree import Nest, common_prefix
from ingot.lower.visit import loaded_buffers, map_statement, stored_buffers
from ingot.schedule import BLOCK_AXES, Stage


def contended_updates(nest: Nest, grid: Grid) -> set[Buffer]:
    """The buffers in which one thread may load an element that another stores."""
    contended: set[Buffer] = set()
    for writer in nest.counters:
        for loader in (stage for stage in nest.counters if stage is not writer and writer.overwrites(stage)):
            if _check(writer, loader, nest, grid):
                contended.update(output.buffer for output in writer.outputs)
    return contended


def _check(writer: Stage, loader: Stage, nest: Nest, grid: Grid) -> bool:
    """Refuses what no barrier can order. Returns whether one is needed."""
    levels = common_prefix([nest.paths[nest.result_of(writer)], nest.path(loader)])
    for level in levels[1:]:
        if level.loop not in loader.loops:
            reason = f"later iterations would load what `{writer.name}` has overwritten"
            loader.refuse(f"be computed inside loop {level.loop}", reason, "Choose an outer loop")
    spread = [axis for axis, extent in grid.extents.items() if extent.hi > 1]
    apart = [axis for axis in spread if _bound_to(writer, axis).isdisjoint(_bound_to(loader, axis))]
    for axis in (axis for axis in apart if axis in BLOCK_AXES):
        reason = f"other blocks would load what it overwrites, in `{loader.name}`"
        writer.refuse(f"update in place across {axis}", reason, f"Bind the same loop to {axis} in both")
    return bool(apart)


def _bound_to(stage: Stage, axis: str) -> set[Var]:
    return {loop for loop, binding in stage.bindings.items() if binding == axis}


def order_updates(block: Block, contended: set[Buffer]) -> Block:
    """Puts a barrier between the loads of those buffers and the stores."""
    if not contended:
        return block
    body: list[Statement] = []
    loaded: set[Buffer] = set()
    for statement in block:
        if statement in (Barrier(), Barrier(cluster=True)):
            loaded = set()
        elif loaded & stored_buffers((statement,)):
            body.append(Barrier())
            loaded = set()
        statement = map_statement(statement, block=lambda inner: order_updates(inner, contended))
        if isinstance(statement, For) and statement.kind is LoopKind.VECTOR and Barrier() in statement.body:
            statement = replace(statement, kind=LoopKind.UNROLLED)
        body.append(statement)
        loaded |= loaded_buffers((statement,)) & contended
    return tuple(body)
