"""Narrows barriers to the threads that exchange data: often one warp, whose neighbours then need not wait."""

from dataclasses import replace

from ingot.ir.loops import Barrier, Block
from ingot.ir.memory import Memory
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import Point, Storage
from ingot.lower.nest.tree import Nest
from ingot.lower.visit import map_statement, stored_buffers
from ingot.machines import WARP
from ingot.schedule import THREAD_AXES, Stage

NAMED_BARRIERS = 15  # of a block, besides the one for all its threads


def reach(body: Block, storage: dict[Stage, Storage], nest: Nest, grid: Grid) -> int:
    """The least aligned run of threads within which all exchange through shared memory takes place."""
    everyone = int(grid.thread.extent)
    kept = {buffer: each for each in storage.values() for buffer in each.buffers}
    if any(stage.scatter for stage in nest.counters):  # data decides which threads meet
        return everyone
    shared = [buffer for buffer in stored_buffers(body) if buffer.memory is Memory.SHARED]
    threads = max([1, *(_reach_of(kept[buffer], nest, grid) if buffer in kept else everyone for buffer in shared)])
    if WARP % threads == 0 and everyone % WARP == 0:
        return WARP
    return threads if threads % WARP == 0 and everyone // threads <= NAMED_BARRIERS else everyone


def _reach_of(kept: Storage, nest: Nest, grid: Grid) -> int:
    """An axis is out of it if each position along that axis writes a slice of its own, and reads only that slice."""
    writer = kept.stage
    points = [
        (access, Point.at(reader, counters))
        for reader, counters in nest.counters.items()
        for access in reader.reads
        if access.func is writer.func
    ]
    for axis in reversed([axis for axis in THREAD_AXES if axis in grid.extents and grid.extents[axis].hi > 1]):
        loop = next((loop for loop, bound in writer.bindings.items() if bound == axis), None)
        if loop is None or loop not in kept.stored or loop in writer.reducing:
            return grid.stride(axis) * int(grid.extents[axis])
        if any(kept.coordinate(loop, access.indices, point) is not grid.coordinates[axis] for access, point in points):
            return grid.stride(axis) * int(grid.extents[axis])
    return 1


def narrow_barriers(block: Block, threads: int) -> Block:
    return tuple(
        replace(statement, threads=threads)
        if statement == Barrier()
        else map_statement(statement, block=lambda inner: narrow_barriers(inner, threads))
        for statement in block
    )
