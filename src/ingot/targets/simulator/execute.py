"""What each statement does. Where threads part ways, each group of them gets a `Scope` and a generator of its own."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Any

import numpy as np

from ingot.errors import SimulationError
from ingot.index import ZERO
from ingot.ir import instructions as special
from ingot.ir.dtypes import DType, to_bits
from ingot.ir.instructions import WARP_GROUP, Instruction, TensorMap
from ingot.ir.loops import (
    Barrier,
    Block,
    Declare,
    For,
    If,
    Let,
    LoopKind,
    Move,
    Specialise,
    Statement,
    Store,
    statements,
)
from ingot.ir.memory import Memory
from ingot.ir.printer import block_lines
from ingot.ir.values import Value
from ingot.targets.simulator.cluster import Cluster
from ingot.targets.simulator.interleaving import Group, Stall, interleave, run_to_end
from ingot.targets.simulator.mbarriers import Synchroniser
from ingot.targets.simulator.registers import Registers
from ingot.targets.simulator.scope import Scope
from ingot.targets.simulator.tensor_cores import TensorCores, ldmatrix, mma
from ingot.targets.simulator.tma import Copier, EncodedTensorMap
from ingot.targets.simulator.wave import Agent, Misbehaviour, author

ORDINARY = (For, If, Declare, Let, Store, Move)
Step = Iterable[Stall | Misbehaviour | None]  # a Misbehaviour is what the statement itself is waiting for


@dataclass
class Executor:
    """Runs the statements of a plain kernel."""

    kernel_name: str
    random: Random

    def complete(self, body: Block, scope: Scope) -> None:
        for _ in self.run(body, scope):
            pass

    def run(self, block: Block, scope: Scope) -> Group:
        for statement in block:
            try:
                for event in self._step(statement, scope):
                    yield (_located(event, statement, scope),) if isinstance(event, Misbehaviour) else event
            except Misbehaviour as wrong:
                raise self._failure(_located(wrong, statement, scope)) from None

    def _failure(self, complaint: str) -> SimulationError:
        return SimulationError(f"in kernel {self.kernel_name}, {complaint}")

    def _step(self, statement: Statement, scope: Scope) -> Step:
        match statement:
            case Let(temp, value):
                scope.names[temp] = _typed(scope, value, temp.dtype)
            case Store():
                _store(statement, scope)
            case Move():
                _move(statement, scope)
            case special.Prefetch(source, mask):
                at = scope.where(scope.holds(mask), scope.index(source.index))
                if ((at < 0) | (at >= scope.index(source.buffer.size))).any():
                    raise scope.misbehaviour(f"prefetches beyond the ends of {source.buffer}")
            case Declare(buffer):
                scope.storage[buffer] = Registers(buffer, scope.wave)
            case For(kind=LoopKind.SERIAL | LoopKind.UNROLLED):
                return self._loop(statement, scope)
            case If():
                groups = [self.run(body, inner) for body, inner in _sides(statement, scope)]
                return groups[0] if len(groups) == 1 else interleave(groups, self.random)
            case _:
                return self._synchronising_step(statement, scope)
        return ()

    def _synchronising_step(self, statement: Statement, scope: Scope) -> Step:
        if not isinstance(statement, Barrier):
            raise scope.misbehaviour("meets a statement that a GPU cannot run")
        scope.wave.advance(scope.lanes)
        return [None]

    def _loop(self, loop: For, scope: Scope) -> Group:
        bounds = (_per_block(scope, scope.index(bound)) for bound in loop.bounds or (ZERO, loop.var.extent))
        starts, stops = np.broadcast_arrays(*bounds)
        for first, stop in pairwise(sorted({*starts.tolist(), *stops.tolist()})):  # blocks join and drop out
            if (chosen := (starts <= first) & (stop <= stops)).any():
                running = scope.of_blocks(chosen)
                for counter in range(first, stop):
                    inner = running.nested()
                    inner.names[loop.var] = np.int64(counter)
                    yield from self.run(loop.body, inner)


class ClusterExecutor(Executor):
    """Runs one cluster of a kernel that has roles, special instructions or barriers of other widths."""

    def __init__(
        self,
        name: str,
        random: Random,
        cluster: Cluster,
        tensors: Mapping[TensorMap, EncodedTensorMap],
        barriers_fence: bool,
    ) -> None:
        super().__init__(name, random)
        self.cluster = cluster
        self.sync = Synchroniser(cluster, barriers_fence)
        self.copier = Copier(self.sync, tensors)
        self.cores = TensorCores(cluster)

    def complete(self, body: Block, scope: Scope) -> None:
        if stuck := run_to_end(self.run(body, scope), self.cluster.in_flight, self.random):
            raise self._failure("\n".join(["there is a deadlock:", *stuck]))
        if complaint := self.sync.early_exit():
            raise self._failure(complaint)

    def _synchronising_step(self, statement: Statement, scope: Scope) -> Step:
        match statement:
            case Specialise():
                return interleave(list(self._roles(statement, scope)), self.random)
            case Barrier():
                return self.sync.barrier(statement, scope)
            case special.MbarrierWait():
                return self.sync.wait(statement, scope)
            case special.MbarrierArrive():
                self.sync.arrive(statement, scope)
                return [None]
            case special.TmaLoad():
                self.copier.load(statement, scope)
                return [None]
            case Instruction():
                self._instruct(statement, scope)
                return ()
        return super()._synchronising_step(statement, scope)

    def _instruct(self, instruction: Instruction, scope: Scope) -> None:
        match instruction:
            case special.Mma():
                mma(instruction, scope)
            case special.Ldmatrix():
                ldmatrix(instruction, scope)
            case special.Wgmma():
                self.cores.multiply(instruction, scope)
            case special.WgmmaFence():
                self.cores.fence(scope)
            case special.WgmmaCommit():
                self.cores.commit(scope)
            case special.WgmmaWait():
                self.cores.wait(instruction, scope)
            case special.MbarrierInit():
                self.sync.start(instruction, scope)
            case special.ProxyFence():
                self.cluster.fence(scope.lanes.ravel())
            case special.TmaStore():
                self.copier.store(instruction, scope)
            case special.RemoteLoad():
                self.copier.fetch(instruction, scope)
            case _:
                raise scope.misbehaviour("meets an instruction that the simulator does not know")

    def _roles(self, specialise: Specialise, scope: Scope) -> Iterator[Group]:
        sizes = [int(role.thread.extent) for role in specialise.roles]
        places = [(role, first) for role in specialise.roles for first in range(0, int(role.thread.extent), WARP_GROUP)]
        if len(places) * WARP_GROUP != scope.lanes.shape[1]:
            raise scope.misbehaviour(f"shares out {scope.lanes.shape[1]} threads as {sizes}")
        for block in range(len(scope.lanes)):
            for at, (role, first) in enumerate(places):
                threads = np.arange(first, min(first + WARP_GROUP, int(role.thread.extent)))
                group = scope.of_threads(block, at * WARP_GROUP, len(threads))
                group.names[role.thread] = threads[None, :]
                group.fixed = group.fixed | {role.thread}
                yield self.run(role.body, group)


def _located(wrong: Misbehaviour, statement: Statement, scope: Scope) -> str:
    return f"{author(int(scope.wave.stamps[wrong.lane]))} {wrong}\n  {next(block_lines((statement,)))}"


def _sides(branch: If, scope: Scope) -> list[tuple[Block, Scope]]:
    """Each side that has work and is taken, with those who take it. Only ordinary code may part a block's threads."""
    taken = np.atleast_2d(scope.holds(branch.condition))
    if (taken != taken[:, :1]).any() and all(isinstance(each, ORDINARY) for each in statements([branch])):
        narrowed = scope.of_lanes
    else:
        taken, narrowed = _per_block(scope, taken), scope.of_blocks
    sides = ((branch.then, taken), (branch.otherwise, ~taken))
    return [(body, narrowed(chosen)) for body, chosen in sides if body and chosen.any()]


def _per_block(scope: Scope, values: Any) -> Any:
    """Each block's one value of something that steers control flow."""
    values = np.atleast_2d(values)
    if (differs := values != values[:, :1]).any():
        raise Misbehaviour(scope.where(differs, scope.lanes)[0], "diverges from the other threads of its block")
    return values[:, 0]


def _typed(scope: Scope, value: Value, dtype: DType) -> Any:
    scope.require_dtype(value.dtype, dtype)
    return scope.value(value)


def _store(store: Store, scope: Scope) -> None:
    active = scope.holds(store.mask)
    dtype = store.buffer.dtype
    if (row := scope.row(store.buffer, store.index, active)) is not None:
        bits = scope.where(active, to_bits(_typed(scope, store.value, dtype), dtype))
        scope.registers(store.buffer).write_rows(scope.span, row, bits[None])
    elif active.any():
        bits = scope.where(active, to_bits(_typed(scope, store.value, dtype), dtype))
        scope.memory(store.buffer).store(scope.access(active, store.index), bits, store.scatter)


def _move(move: Move, scope: Scope) -> None:
    source = scope.memory(move.source)
    destination = scope.memory(move.destination)
    scope.require_dtype(move.source.dtype, move.destination.dtype)
    if move.bytes not in (2, 4, 8, 16):
        raise scope.misbehaviour(f"moves {move.bytes} bytes at once")
    active = scope.holds(move.whole_mask)
    asynchronous = (move.source.memory, move.destination.memory) == (Memory.GLOBAL, Memory.SHARED)
    agent = Agent.MOVE if asynchronous else Agent.THREAD
    if active.any():
        reading, writing = (scope.access(active, start, move.count, agent) for start in (move.start, move.to))
        source.require_aligned(reading)
        destination.require_aligned(writing)
        destination.store(writing, source.read(reading), move.scatter)
    if active.all():
        return
    if move.destination.memory is Memory.REGISTERS:
        destination.write(scope.access(~active, move.to, move.count), np.zeros((), destination.bits.dtype))
    for element in range(0 if move.lane is None else move.count):
        if (cut := scope.holds(move.mask_at(element)) & ~active).any():
            bits = source.read(scope.access(cut, move.start + element))
            destination.store(scope.access(cut, move.to + element), bits, move.scatter)
