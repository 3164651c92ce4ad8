"""A scatter within rows: atomics on its base's buffer, after a proof that each update lands once, where it is read.

A float atomic on shared memory is a loop of compare-and-swap, which repeats for each lane that it collides with. So
`combine_runs` has a thread's updates wait in registers:

    for k in unrolled(4): row[at[k]] += x[k]    ->    total = x[0]
                                                      row[at[0]] += total if at[0] != at[1]
                                                      total = x[1] + (total if at[0] == at[1] else 0), and so on
"""

from itertools import pairwise

from ingot.index import as_expr
from ingot.ir.dtypes import DType
from ingot.ir.loops import Block, Store
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import index_from
from ingot.ir.values import FALSE, Load, apply, index_value, select, truth
from ingot.lower import build
from ingot.lower.nest.accesses import Accesses, is_true
from ingot.lower.nest.guards import GuardedPoint
from ingot.lower.nest.storage import PRIVATE_TO
from ingot.lower.nest.tree import Level, Nest, Phase, Work
from ingot.schedule import BLOCK_AXES, THREAD_AXES, Schedule, Stage
from ingot.schedule.scatters import destination, holder
from ingot.schedule.transforms import Drop


def check_memories(schedule: Schedule) -> None:
    for stage in (stage for stage in schedule.stages if stage.scatter):
        base = holder(stage)
        action = f"scatter into `{base.name}`"
        if stage.memory is Memory.REGISTERS or stage.memory is not base.memory:
            reason = (
                f"threads must reach both in one buffer, and they are in {stage.memory.value} and {base.memory.value}"
            )
            stage.refuse(action, reason, 'Take store_in("shared") in both, or store_in("global")')
        if base.slots or any(isinstance(transform, Drop) for transform in base.history):
            stage.refuse(action, "that is pipelined, or has dropped a loop", "Give each element a place of its own")
        if stage.swizzled or stage.storage_order:
            stage.refuse("have a layout", "it has no buffer of its own", f"Take that step in `{base.name}`")


class Updater:
    def __init__(self, stage: Stage, nest: Nest, accesses: Accesses) -> None:
        self.stage = stage
        self._accesses = accesses
        self._kept = accesses.storage[holder(stage)]
        self._check_loops(nest)
        self.run: Level | None = None  # each run of this loop fills `waiting`
        self.waiting: tuple[Buffer, ...] = ()  # the updates' values, their addresses, and whether they count
        if (loop := stage.combined_along) is not None:
            self.run = nest.path(stage)[-1]
            if self.run.loop is not loop:
                stage.refuse(f"combine runs along loop {loop}", "it is not the innermost", "Reorder it to the end")
            (buffer,) = self._kept.buffers
            parts = {
                "value": buffer.dtype,
                "at": DType.I32 if buffer.size.fits_32_bits else DType.I64,
                "on": DType.BOOL,
            }
            self.waiting = tuple(
                Buffer(f"{stage.name}_{part}", dtype, loop.extent, Memory.REGISTERS, ALIGNED)
                for part, dtype in parts.items()
            )

    def update(self, point: GuardedPoint) -> Block:
        stage = self.stage
        value, counts, element = self._accesses.evaluate((*stage.bodies[::2], *destination(stage)), point)
        if not isinstance(element, Load):  # no iteration is in range
            return ()
        sharing = tuple(axis for axis in BLOCK_AXES + THREAD_AXES if axis not in PRIVATE_TO[stage.memory])
        mask = point.in_range & self._accesses.grid.elect(stage, sharing)
        if self.run is None:
            return (Store(element.buffer, element.index, value, mask & is_true(counts), stage.scatter),)
        update = value, index_value(element.index, self.waiting[1].dtype), apply("and", truth(mask), counts)
        return build.stores(self.waiting, self.run.counter * 1, update)

    def flush(self) -> Block:
        """The last update of each run takes the run's total to memory."""
        op = self.stage.scatter
        assert op is not None
        (buffer,) = self._kept.buffers
        updates = [build.loads(self.waiting, as_expr(k)) for k in range(int(self.waiting[0].size))]
        total = updates[0][0]
        stores = []
        beyond = (*updates[-1][:2], FALSE)
        for (_, at, counts), (value, next_at, next_counts) in pairwise([*updates, beyond]):
            goes_on = apply("and", apply("and", counts, next_counts), apply("eq", at, next_at))
            mask = is_true(apply("and", counts, apply("not", goes_on)))
            stores.append(Store(buffer, index_from(at, buffer.size), total, mask, op))
            total = select(goes_on, apply(op, total, value), value)
        return tuple(stores)

    def _check_loops(self, nest: Nest) -> None:
        """A copy of the rows must get each of its updates once, and all of them before it is read."""
        stage = self.stage
        kept = self._kept
        path = nest.path(stage)
        scope = path[: path.index(kept.level) + 1] if kept.level else path[:1]
        for level in path[len(scope) :]:
            if level.loop not in stage.loops:
                reason = "it has no such loop, so it would apply each update repeatedly"
                stage.refuse(f"scatter inside loop {level.loop}", reason, "Choose an outer loop")
            if level in nest.paths.get(Work(kept.stage, Phase.COMPUTE), ()) and level.loop not in kept.stage.loops:
                reason = f"it has no such loop, so it would wipe out the earlier updates of `{stage.name}`"
                kept.stage.refuse(f"be computed inside loop {level.loop}", reason, "Choose an outer loop")
        readers = [work for other in nest.counters for producer, work in nest.reads(other) if producer is stage]
        shared = {level.loop for work in readers for level in nest.paths[work] if level in path}
        for at, loop in enumerate(stage.loops):
            is_apart = loop in shared or stage.bindings.get(loop) in PRIVATE_TO[stage.memory]
            if is_apart and loop not in kept.owned:
                reason = f"a row of `{kept.stage.name}` would be read with only some of its updates"
                advice = "Give blocks and readers whole rows, by loops that all the stages share"
                stage.refuse(f"share out its updates by loop {at}", reason, advice)
