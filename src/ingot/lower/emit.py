"""Writes out a nest as statements: addresses, guards and accumulators.

A guard is a mask, never a branch. It covers accesses to shared and global memory and what goes into a reduction. It
never covers an accumulator's start, so a thread that is wholly out of range still offers the identity to the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from ingot.index import ALWAYS, Expr, Predicate, Var, flatten, product, provably_within
from ingot.ir.loops import Block, Declare, Statement, Store
from ingot.ir.memory import Buffer, Memory
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Apply, Checked, Load, Read, Value, apply, cast, load, select, truth
from ingot.lower import build
from ingot.lower.collectives import combine_threads
from ingot.lower.grid import Grid
from ingot.lower.nest import Level, Nest, Phase, Work
from ingot.lower.storage import Point, Storage, fixed_room, make_buffers
from ingot.schedule import BLOCK_AXES, THREAD_AXES, Schedule, Stage
from ingot.schedule.transforms import ancestry, unwind


@dataclass(frozen=True)
class Guard:
    holds: Predicate
    axes: frozenset[Var]  # those that can run out of range without it
    covers_result: bool  # false if it only concerns reduction loops


class Emitter:
    def __init__(self, schedule: Schedule, grid: Grid, nest: Nest, storage: dict[Stage, Storage]) -> None:
        self.schedule, self.grid, self.nest, self.storage = schedule, grid, nest, storage
        self.guards: set[Expr] = set()  # the margins that ragged splits have given rise to
        self._serials = count()

    def emit(self, level: Level | None = None) -> Block:
        level = level or self.nest.root
        local = [
            kept for kept in self.storage.values() if kept.level is level and kept.stage.memory is Memory.REGISTERS
        ]
        body: list[Statement] = [Declare(buffer) for kept in local for buffer in kept.buffers]
        for item in level.items:
            if isinstance(item, Level):
                assert item.counter is not None
                body += build.loop(item.counter, item.kind, self.emit(item))
            elif item.phase is Phase.COMPUTE:
                body += self._compute(item.stage)
            else:
                body += self._start(item.stage) if item.phase is Phase.START else self._finish(item.stage)
        return tuple(body)

    def _compute(self, stage: Stage) -> Block:
        point, guards = self._locate(stage, self.nest.counters[stage])
        values = self._bodies(point, guards)
        if stage.combiner is None:
            return self._store(point, guards, values)
        buffers, at = self._accumulators(stage), self._slot(stage, self.nest.counters[stage])
        state = tuple(load(buffer, at) for buffer in buffers)
        if stage.combiner.name == "add" and isinstance(term := values[0], Apply) and _is_float_product(term):
            combined: tuple[Value, ...] = (apply("fma", *term.operands, state[0]),)
        else:
            combined = stage.combiner(state, values)
        in_range = truth(_all([guard for guard in guards if not guard.covers_result]))
        parts = zip(buffers, combined, state, strict=True)
        return build.at_once([Store(buffer, at, select(in_range, new, old), ALWAYS) for buffer, new, old in parts])

    def _start(self, stage: Stage) -> Block:
        assert stage.combiner is not None
        pairs = list(zip(self._accumulators(stage), stage.combiner.identity, strict=True))
        fill = self._each_slot(stage, lambda _, at: tuple(Store(buffer, at, value, ALWAYS) for buffer, value in pairs))
        return (*(Declare(buffer) for buffer, _ in pairs), *fill)

    def _finish(self, stage: Stage) -> Block:
        buffers = self._accumulators(stage)

        def store(counters: dict[Var, Expr], at: Expr) -> Block:
            point, guards = self._locate(stage, counters)
            covering = [guard for guard in guards if guard.covers_result]
            return self._store(point, covering, tuple(load(buffer, at) for buffer in buffers))

        return combine_threads(stage, buffers, self.grid, self._counter) + self._each_slot(stage, store)

    # Accumulators: one slot for each iteration of the plain loops that lie inside a reduction loop.

    def _slot_levels(self, stage: Stage) -> list[Level]:
        inside = self.nest.paths[Work(stage, Phase.COMPUTE)][len(self.nest.paths[Work(stage, Phase.START)]) :]
        return [level for level in inside if level.loop not in stage.reducing]

    def _slot_loops(self, stage: Stage) -> list[Var]:
        return [level.loop for level in self._slot_levels(stage) if level.loop is not None]

    def _accumulators(self, stage: Stage) -> tuple[Buffer, ...]:
        size = product(fixed_room(stage, loop) for loop in self._slot_loops(stage))
        return make_buffers(stage, "_acc", size, Memory.REGISTERS)

    def _slot(self, stage: Stage, counters: dict[Var, Expr]) -> Expr:
        loops = self._slot_loops(stage)
        return flatten([counters[loop] for loop in loops], [fixed_room(stage, loop) for loop in loops])

    def _each_slot(self, stage: Stage, body: Callable[[dict[Var, Expr], Expr], Block]) -> Block:
        fresh = {loop: self._counter(loop.extent) for loop in self._slot_loops(stage)}
        counters = self.nest.counters[stage] | {loop: counter * 1 for loop, counter in fresh.items()}
        block = body(counters, self._slot(stage, counters))
        for level, counter in zip(reversed(self._slot_levels(stage)), reversed(fresh.values()), strict=True):
            block = build.loop(counter, level.kind, block)
        return block

    def _counter(self, extent: Expr) -> Var:
        return Var(f"j{next(self._serials)}", extent)

    # Values and addresses

    def _locate(self, stage: Stage, counters: dict[Var, Expr]) -> tuple[Point, list[Guard]]:
        values = unwind(stage.history, counters)
        roots, plain = ancestry(stage.history, stage.roots), ancestry(stage.history, stage.axes)
        guards = []
        for transform in stage.history:
            if (holds := transform.guard(values)) is not ALWAYS:
                guards.append(Guard(holds, roots[transform.sources[0]], transform.sources[0] in plain))
                self.guards.update(holds.margins)
        return Point(stage, values), guards

    def _bodies(self, point: Point, guards: list[Guard]) -> tuple[Value, ...]:
        def resolve_read(_: Value, access: Value) -> Value:
            if not isinstance(access, Read):
                return access
            # The reads are resolved on the stage's own axes, which is how the storage tells a read that is in step.
            kept = self.storage[self.schedule.stage_of(access.func)]
            buffer, address = kept.buffers[access.part], kept.address(access.indices, point)
            whole = buffer.memory is Memory.REGISTERS and kept.is_padded and provably_within(address, buffer.size)
            return load(buffer, address, ALWAYS if whole else access.mask & relevant(access))

        def relevant(access: Value) -> Predicate:
            return _all([guard for guard in guards if not guard.axes.isdisjoint(access.leaves)])

        def add_guards(old: Value, new: Value) -> Value:
            if isinstance(new, Checked):
                return new.with_mask(new.mask & _all(guards))
            if isinstance(new, Load):
                return new.with_mask(new.mask & relevant(old))
            return resolve_read(old, new)

        axes = {axis: point.values[axis] for axis in point.stage.roots}
        return rewrite(rewrite(point.stage.bodies, add_guards), indices=axes)

    def _store(self, point: Point, guards: list[Guard], values: tuple[Value, ...]) -> Block:
        stage, in_range = point.stage, _all(guards)
        once = in_range & self.grid.elect(stage, BLOCK_AXES + THREAD_AXES)
        stores = []
        if (kept := self.storage.get(stage)) is not None:
            mask = {
                Memory.REGISTERS: ALWAYS if kept.is_padded else in_range,
                Memory.SHARED: in_range & self.grid.elect(stage, THREAD_AXES),
                Memory.GLOBAL: once,
            }[stage.memory]
            address = kept.address(stage.axes, point)
            stores += [Store(buffer, address, value, mask) for buffer, value in zip(kept.buffers, values, strict=True)]
        for output in stage.outputs:
            value = cast(values[output.part], output.buffer.dtype)
            stores.append(Store(output.buffer, output.address.substitute(point.values), value, once))
        return build.at_once(stores) if len(values) > 1 else tuple(stores)


def _all(guards: list[Guard]) -> Predicate:
    holds = ALWAYS
    for guard in guards:
        holds &= guard.holds
    return holds


def _is_float_product(value: Apply) -> bool:
    return value.op == "mul" and value.dtype.is_float
