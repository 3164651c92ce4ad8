"""Where a stage keeps its values. One object answers both "how large" and "where".

A stage's loops are *owned* or *stored*. An owned loop is shared with every reader, or bound to hardware that has its
own copy of the memory. The stored loops make the layout. A read is legal only if it asks, in each owned loop, for the
very iteration that it is in. With the loops [block.x, 4, thread.x < 256, 8], and readers that share none of the others:

    in registers:        32 elements      `block.x` and `thread.x` are owned
    in shared memory:    8192             only `block.x` is
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from ingot.index import ZERO, Expr, Var, as_expr, ceildiv, flatten, product, xor
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.ir.loops import LoopKind
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.lower.nest.tree import Counters, Level, Nest, Path, common_prefix
from ingot.schedule import BLOCK_AXES, THREAD_AXES, Schedule, Stage
from ingot.schedule.scatters import holder
from ingot.schedule.stage import Swizzle
from ingot.schedule.transforms import Merge, Split, Transform, unwind

PRIVATE_TO = {Memory.REGISTERS: BLOCK_AXES + THREAD_AXES, Memory.SHARED: BLOCK_AXES, Memory.GLOBAL: ()}


@dataclass(frozen=True)
class Point:
    """Where a stage is at work: the value of every loop that it has or had."""

    stage: Stage
    values: dict[Var, Expr]

    @staticmethod
    def at(stage: Stage, counters: Counters) -> "Point":
        return Point(stage, unwind(stage.history, counters))


@dataclass(frozen=True)
class Storage:
    stage: Stage
    level: Level | None  # the buffers are made afresh in each iteration of this
    owned: dict[Var, Expr]
    stored: tuple[Var, ...]
    history: tuple[Transform, ...]  # derives the stored loops from the stage's axes
    buffers: tuple[Buffer, ...]
    offset: Expr = ZERO  # where in the buffers it starts, in terms of loops that it shares with its readers

    @property
    def is_padded(self) -> bool:
        """Whether every iteration of the stage's loops has a place of its own, in range or not."""
        return self.history == tuple(self.stage.history)

    @property
    def has_hardware_swizzle(self) -> bool:
        unit = ALIGNED // self.buffers[0].dtype.size
        return self.stage.memory is Memory.SHARED and self.stage.swizzled == Swizzle(unit, 8, 8 * unit)

    def address(self, indices: tuple[Expr, ...], point: Point) -> Expr:
        """Where the element at `indices` lies. They are in terms of the axes of the stage at `point`."""
        address = self._position(indices, point)
        if (swizzle := self.stage.swizzled) is not None:
            unit = swizzle.unit
            ways = swizzle.ways
            chunk = xor(address // unit % ways, address // swizzle.stride % ways)
            address = (address // (unit * ways) * ways + chunk) * unit + address % unit
        return address + self.offset.substitute(point.values)

    def linear_address(self, indices: tuple[Expr, ...], point: Point) -> Expr:
        """The address before the swizzle, for instructions that apply it themselves."""
        return self._position(indices, point) + self.offset.substitute(point.values)

    def coordinate(self, loop: Var, indices: tuple[Expr, ...], point: Point) -> Expr | None:
        """The iteration of one of the stage's loops that computes the element at `indices`."""
        return self._coordinates(tuple(self.stage.history), indices, point).get(loop)

    def _position(self, indices: tuple[Expr, ...], point: Point) -> Expr:
        wanted = self._coordinates(tuple(self.stage.history), indices, point)
        for loop, here in self.owned.items():
            if wanted[loop] is not here:
                self._refuse(loop, point.stage)
        stored = wanted if self.is_padded else self._coordinates(self.history, indices, point)
        digits = self._digits(point.stage, stored)
        return flatten([stored[loop] for loop, _ in digits], [room for _, room in digits])

    def _digits(self, reader: Stage, known: Collection[Var]) -> list[tuple[Var, Expr]]:
        """The layout, as loops and their room. What the reader did not split or merge is undone where that is free."""
        digits = [(loop, _room(self.stage, loop)) for loop in self.stored]
        for transform in reversed(self.history):
            whole = [(loop, loop.extent) for loop in transform.results]
            at = next((at for at in range(len(digits)) if digits[at : at + len(whole)] == whole), None)
            if at is None or transform in reader.history or not all(source in known for source in transform.sources):
                continue
            if isinstance(transform, Split):
                digits[at : at + 2] = [(transform.loop, transform.outer_extent * transform.inner_extent)]
            elif isinstance(transform, Merge):
                digits[at : at + 1] = [(loop, loop.extent) for loop in transform.loops]
        return digits

    def _coordinates(self, history: tuple[Transform, ...], indices: tuple[Expr, ...], point: Point) -> dict[Var, Expr]:
        axes = dict(zip(self.stage.axes, indices, strict=True))
        in_step = {axis for axis, index in axes.items() if index is axis or index is axis * 1}
        coordinates = {axis: index.substitute(point.values) for axis, index in axes.items()}
        for transform in history:
            if not all(source in coordinates for source in transform.sources):
                continue
            # A reader that derived the same loop from the same axes is at that loop's value, with nothing to prove.
            needed = transform.sources + transform.given
            if in_step.issuperset(needed) and transform in point.stage.history:
                results = tuple(point.values[result] for result in transform.results)
                in_step.update(transform.results)
            else:
                results = transform.forward([coordinates[source] for source in needed])
            coordinates.update(zip(transform.results, results, strict=True))
        return coordinates

    def _refuse(self, loop: Var, reader: Stage) -> None:
        stage = self.stage
        axis = self.stage.bindings.get(loop)
        action = f"be read by `{reader.name}` across its loop {stage.loops.index(loop)}"
        if axis in THREAD_AXES:
            reason = f"{axis} would read elements that other threads hold in registers"
            stage.refuse(action, reason, f'Use {stage.name}.store_in("shared"), or bind the same loop in both')
        if axis in BLOCK_AXES:
            reason = f"{axis} would read elements that other blocks hold"
            stage.refuse(action, reason, f'Use {stage.name}.store_in("global"), or bind the same loop in both')
        stage.refuse(action, "an iteration would read what another iteration computes", "Compute it at an outer loop")


def allocate(schedule: Schedule, stages: list[Stage], nest: Nest) -> dict[Stage, Storage]:
    """Storage for those of a launch's stages that some stage reads."""
    readers: dict[Stage, list[Stage]] = {}
    for reader in schedule.stages:
        for producer in schedule.producers(reader):
            readers.setdefault(holder(producer), []).append(reader)
    return {stage: _storage(stage, readers[stage], nest) for stage in stages if stage in readers}


def _storage(stage: Stage, readers: list[Stage], nest: Nest) -> Storage:
    scope = () if stage.memory is Memory.GLOBAL else _scope(stage, readers, nest)
    shared = {level.loop for level in scope}
    owned = {
        loop: value
        for loop, value in nest.counters[stage].items()
        if loop not in stage.reducing and (loop in shared or stage.bindings.get(loop) in PRIVATE_TO[stage.memory])
    }
    # The lanes of a vector are in step like the iterations of an owned loop, but all alive at once.
    lanes = {level.loop for level in scope if level.kind is LoopKind.VECTOR}
    model, order = _layout(stage, owned)
    stored = tuple(loop for loop in order if loop not in owned or loop in lanes)
    if stage.slots:
        stored = _within_slot(stage, stored, readers)
    size = product(_room(stage, loop) for loop in stored)
    if stage.swizzled:
        run = stage.swizzled.unit * stage.swizzled.ways
        size = ceildiv(size, run) * run
    level = scope[-1 - len(lanes)] if scope else None
    return Storage(stage, level, owned, stored, tuple(model.history), make_buffers(stage, "", size, stage.memory))


def _scope(stage: Stage, readers: list[Stage], nest: Nest) -> Path:
    """The levels that hold both a stage and all its reads."""
    works = [work for reader in readers for producer, work in nest.reads(reader) if holder(producer) is stage]
    return common_prefix([nest.paths[work] for work in (nest.result_of(stage), *works)])


def _layout(stage: Stage, owned: Collection[Var]) -> tuple[Stage, list[Var]]:
    """The stage whose loops lay out the results, and those loops in order."""
    model, order = stage.storage_order or (stage, tuple(stage.loops))
    if set(order) != set(model.loops):
        stage.refuse("order its storage", f"the loops of `{model.name}` have changed since", "Take order_storage last")
    if model is stage:
        return model, [loop for loop in order if loop not in stage.reducing]
    if missing := [loop for loop in owned if loop not in order]:
        reason = f"that stage has no loop {missing[0]}"
        stage.refuse(f"take the layout of `{model.name}`", reason, "Give both the same outer loops")
    return model, list(order)


def _within_slot(stage: Stage, stored: tuple[Var, ...], readers: list[Stage]) -> tuple[Var, ...]:
    """Each warp group that takes turns has its own slots of the ring."""
    turns = [loop for loop in stored if stage.bindings.get(loop) in THREAD_AXES]
    if any(reader.bindings.get(loop) != stage.bindings[loop] for loop in turns for reader in readers):
        stage.refuse("be pipelined", f"a reader does not bind {turns[0]} as it does", "Bind that loop alike in both")
    return tuple(loop for loop in stored if loop not in turns)


def make_buffers(stage: Stage, suffix: str, size: Expr, memory: Memory) -> tuple[Buffer, ...]:
    """One buffer for each of the stage's results."""
    parts = [""] if len(stage.bodies) == 1 else [f"_{part}" for part in range(len(stage.bodies))]
    alignment = 8 * SWIZZLE_BYTES if stage.swizzled and memory is Memory.SHARED else ALIGNED
    return tuple(
        Buffer(f"{stage.name}{suffix}{part}", body.dtype, size, memory, alignment)
        for part, body in zip(parts, stage.bodies, strict=True)
    )


def _room(stage: Stage, loop: Var) -> Expr:
    return loop.extent if stage.memory is Memory.GLOBAL else fixed_room(stage, loop)


def fixed_room(stage: Stage, loop: Var) -> Expr:
    """The most iterations that a stored loop can have, which on the chip must be known."""
    if math.isinf(loop.extent.hi):
        reason = f"its extent {loop.extent} has no maximum"
        stage.refuse(
            f"keep loop {loop} on the chip", reason, "Compute it inside that loop, or store it in global memory"
        )
    return as_expr(max(1, int(loop.extent.hi)))
