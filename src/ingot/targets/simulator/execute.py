"""What each statement does.

A group of threads runs as a generator, which yields wherever it synchronises. Where threads part ways, each group gets
a `Scope` and a generator of its own, and `interleave` advances them in a seeded random order.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from ingot.errors import SimulationError
from ingot.ir.dtypes import DType, to_bits
from ingot.ir.loops import Barrier, Block, Declare, For, If, Let, LoopKind, Move, Statement, Store
from ingot.ir.memory import Memory
from ingot.ir.printer import block_lines
from ingot.ir.values import Value
from ingot.targets.simulator.scope import Scope
from ingot.targets.simulator.storage import Registers
from ingot.targets.simulator.wave import Misbehaviour, author

Group = Iterator[None]


@dataclass(frozen=True)
class Executor:
    kernel_name: str
    random: Random

    def run(self, block: Block, scope: Scope) -> Group:
        for statement in block:
            try:
                yield from self._step(statement, scope)
            except Misbehaviour as wrong:
                who, line = author(int(scope.wave.stamps[wrong.lane])), next(block_lines((statement,)))
                raise SimulationError(f"in kernel {self.kernel_name}, {who} {wrong}\n  {line}") from None

    def interleave(self, groups: list[Group]) -> Group:
        while groups:
            group = self.random.choice(groups)
            try:
                yield next(group)
            except StopIteration:
                groups.remove(group)

    def _step(self, statement: Statement, scope: Scope) -> Iterable[None]:
        match statement:
            case Let(temp, value):
                scope.names[temp] = _typed(scope, value, temp.dtype)
            case Store():
                _store(statement, scope)
            case Move():
                _move(statement, scope)
            case Declare(buffer):
                scope.storage[buffer] = Registers(buffer, scope.wave)
            case For(kind=LoopKind.SERIAL | LoopKind.UNROLLED):
                return self._loop(statement, scope)
            case If(condition, then, otherwise):
                taken = _per_block(scope, scope.holds(condition))
                sides = [(body, chosen) for body, chosen in ((then, taken), (otherwise, ~taken)) if chosen.any()]
                return self.interleave([self.run(body, scope.of_blocks(chosen)) for body, chosen in sides if body])
            case Barrier():
                scope.wave.pass_barrier(scope.lanes)
                return [None]
            case _:
                raise scope.misbehaviour("meets a statement that a GPU cannot run")
        return ()

    def _loop(self, loop: For, scope: Scope) -> Group:
        extents, done = _per_block(scope, scope.index(loop.var.extent)), 0
        for end in np.unique(extents[extents > 0]).tolist():  # blocks drop out as their loops end
            running = scope.of_blocks(extents >= end)
            for counter in range(done, end):
                inner = running.nested()
                inner.names[loop.var] = np.int64(counter)
                yield from self.run(loop.body, inner)
            done = end


def _per_block(scope: Scope, values: Any) -> Any:
    """Each block's one value of something that steers control flow."""
    values = np.atleast_2d(values)
    if (differs := values != values[:, :1]).any():
        raise Misbehaviour(scope.where(differs, scope.lanes)[0], "diverges from the other threads of its block")
    return values[:, 0]


def _typed(scope: Scope, value: Value, dtype: DType) -> Any:
    if value.dtype is not dtype:
        raise scope.misbehaviour(f"puts {value.dtype} where {dtype} belongs")
    return scope.value(value)


def _store(store: Store, scope: Scope) -> None:
    active, dtype = scope.holds(store.mask), store.buffer.dtype
    if active.any():
        bits = scope.where(active, to_bits(_typed(scope, store.value, dtype), dtype))
        scope.memory(store.buffer).write(scope.access(active, store.index), bits)


def _move(move: Move, scope: Scope) -> None:
    source, destination = scope.memory(move.source), scope.memory(move.destination)
    if move.source.dtype is not move.destination.dtype:
        raise scope.misbehaviour(f"puts {move.source.dtype} where {move.destination.dtype} belongs")
    if (width := move.count * move.source.dtype.size) not in (2, 4, 8, 16):
        raise scope.misbehaviour(f"moves {width} bytes at once")
    active = scope.holds(move.mask)
    asynchronous = (move.source.memory, move.destination.memory) == (Memory.GLOBAL, Memory.SHARED)
    if active.any():
        reading, writing = (scope.access(active, start, move.count, asynchronous) for start in (move.start, move.to))
        source.require_aligned(reading)
        destination.require_aligned(writing)
        destination.write(writing, source.read(reading))
    if move.destination.memory is Memory.REGISTERS and not active.all():
        destination.write(scope.access(~active, move.to, move.count), np.zeros((), destination.bits.dtype))
