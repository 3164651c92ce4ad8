"""Overlaps a tile's epilogue with the next tile's K loop: each subtile of it runs between a few steps of that loop.

    for trip < n:                     for late < n + 1:
        start                             start                                 of tile `late`, if there is one
        for step < 32: multiply    ->     for subtile < 8:
        round                                 fetch                             of tile `late - 1`
        for subtile < 8:                      for 4 steps: multiply             of tile `late`
            fetch;  finish                    finish                            of tile `late - 1`
                                          round                                 of tile `late`

So what the subtiles read of their tile is *carried* through the next tile's steps, and must be written after its own.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import groupby, takewhile
from typing import NoReturn

from ingot.index import ALWAYS, Expr, Predicate, Var, as_expr, flatten, less, maximum
from ingot.ir.loops import Block, Declare, For, If, LoopKind, Statement, Store, statements
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import const
from ingot.lower import build
from ingot.lower.nest.storage import Storage
from ingot.lower.nest.tree import ONCE, Level, Nest, Path, Work, works_in
from ingot.lower.passes.loop_partition import assume
from ingot.lower.pipelining.buffers import Ring
from ingot.lower.visit import expressions, loaded_buffers, map_statement, margins, stored_buffers, substituted
from ingot.schedule import Stage


@dataclass(frozen=True)
class Deferral:
    subtiles: Path  # from the last item of the loop over tiles down to the deferred loop
    carried: frozenset[Buffer]  # those in registers

    @property
    def fetches(self) -> int:
        """How many of a subtile's first items only load. They come before its steps, and so have time to land."""
        return len(list(takewhile(_only_loads, self.subtiles[-1].items)))

    def share_of(self, steps: Var, step: Block) -> Block:
        """One subtile's even share of a loop over steps, given one iteration of that."""
        extents = [level.counter.extent for level in self.subtiles]
        subtile = flatten([level.counter * 1 for level in self.subtiles], extents)
        subtiles = math.prod(map(int, extents))
        first, stop = (steps.extent * each // subtiles for each in (subtile, subtile + 1))
        counter = Var(f"{steps}_in_subtile", stop - first)
        return build.loop(counter, LoopKind.SERIAL, substituted(step, {steps: first + counter}))


def _only_loads(item: Level | Work) -> bool:
    return not any(work.stage.reads or work.stage.outputs for work in works_in(item))


def find_deferral(nest: Nest, rings: list[Ring], storage: dict[Stage, Storage]) -> Deferral | None:
    stages = [stage for stage in nest.counters if stage.deferred is not None]
    if not stages:
        return None
    stage = stages[0]
    path = nest.path(stages[0])
    if len(stages) > 1:
        _refuse(stages[1], f"`{stage.name}` defers a loop too", "Defer one loop, and nest the other stages in it")
    ring = rings[0] if len(rings) == 1 and rings[0].has_closed_form else None
    if ring is None or ring.around.loop is ONCE or len(ring.stages) > 1 or ring.turns > 1:
        reason = "that takes one pipelined loop, inside a loop over tiles at which no warp groups take turns"
        _refuse(stage, reason, "Leave out the step")
    depth = next((at for at, level in enumerate(path) if level.loop is stage.deferred), 0)
    subtiles = path[2 : depth + 1]
    if not subtiles or subtiles[0] is not ring.around.items[-1] or subtiles[0] in ring.stages:
        _refuse(stage, "it is not among the loops that end a tile's work", "Nest the later stages in this one")
    replaced = {loop for work in works_in(subtiles[0]) if work.stage.tensorized for loop in work.stage.tensorized.loops}
    for level in subtiles:
        if level.kind is LoopKind.VECTOR or level.skip or level.loop in replaced or not level.loop.extent.constant:
            _refuse(stage, f"loop {level.loop} has no constant number of separate iterations", "Choose an outer loop")
    kept = [storage[each] for each in _carried(stage, nest, ring)]
    return Deferral(subtiles, frozenset(b for each in kept for b in each.buffers if b.memory is Memory.REGISTERS))


def _carried(stage: Stage, nest: Nest, ring: Ring) -> set[Stage]:
    """The stages of a tile that its last item reads. That item is refused if it has any other tie to the rest."""
    *early, last = ring.around.items
    (steps,) = ring.stages
    before = {work.stage for item in early for work in works_in(item)}
    after_steps = {work for item in early[early.index(steps) + 1 :] for work in works_in(item)}
    carried = set()
    for late in dict.fromkeys(work.stage for work in works_in(last)):
        if late in before or any(late.overwrites(other) for other in before):
            _refuse(stage, f"`{late.name}` has work or loads outside its loops", "Nest more of the stages in it")
        for source in (source for source, _ in nest.reads(late) if source in before):
            if nest.result_of(source) not in after_steps:
                reason = f"the next tile would overwrite `{source.name}` before `{late.name}` has read it"
                _refuse(stage, reason, "Compute that inside the deferred loop")
            carried.add(source)
    return carried


def _refuse(stage: Stage, reason: str, advice: str) -> NoReturn:
    stage.refuse(f"defer loop {stage.deferred}", reason, advice)


class Trips:
    """The loop over tiles with a further trip for the last epilogue, and which work belongs to which tile."""

    def __init__(self, trip: Var, has_tile: Predicate, guards: set[Expr]) -> None:
        """`guards` gains the margins of both tiles."""
        self.trip = trip
        self.has_tile = has_tile
        self.guards = guards
        self.late = Var(f"{trip}_late", trip.extent + 1)
        self.this, self.previous = self.late * 1, maximum(self.late - 1, 0)

    def start(self, block: Block) -> Block:
        """Clearing accumulators needs no tile, and a test would turn it into a choice for each register."""
        only_clears = all(buffer.memory is Memory.REGISTERS for buffer in stored_buffers(block))
        is_constant = not any(self.trip in part.leaves for part in expressions(block)) and not loaded_buffers(block)
        return block if only_clears and is_constant else self.of_this_tile(block)

    def of_this_tile(self, block: Block, otherwise: Block = ()) -> Block:
        return self._of(self.this, less(self.late, self.trip.extent), block, otherwise)

    def of_previous_tile(self, block: Block, steps: Block) -> Block:
        """All of `block` but for the `steps` somewhere inside it, which run whether or not there was such a tile."""

        def holds_steps(statement: Statement) -> bool:
            return any(inner is step for inner in statements([statement]) for step in steps)

        body: list[Statement] = []
        for has_steps, run in groupby(block, holds_steps):
            if not has_steps:
                body += self._of(self.previous, less(0, self.late), tuple(run))
                continue
            for each in run:
                is_step = any(each is step for step in steps)
                around_steps = partial(self.of_previous_tile, steps=steps)
                body.append(each if is_step else map_statement(each, block=around_steps))
        return tuple(body)

    def _of(self, tile: Expr, exists: Predicate, block: Block, otherwise: Block = ()) -> Block:
        """Declarations stay outside the test, since the work under a later test uses them."""
        work = assume(tuple(each for each in block if not isinstance(each, Declare)), set(self.has_tile.margins))
        self.guards |= {margin.substitute({self.trip: tile}) for margin in self.guards & margins(work)}
        test = exists & self.has_tile.substitute({self.trip: tile})
        tested = (If(test, substituted(work, {self.trip: tile}), otherwise),) if work else ()
        return (*(each for each in block if isinstance(each, Declare)), *tested)


def cleared(carried: list[Declare]) -> Block:
    """For a trip without a tile. Otherwise the assembler would keep the old values alive through every tile's steps."""
    body: list[Statement] = []
    for buffer in (each.buffer for each in carried):
        lanes = math.gcd(int(buffer.size), 2)
        word = Var("word", buffer.size // lanes)
        lane = Var("part", as_expr(lanes))
        store = Store(buffer, word * lanes + lane, const(0, buffer.dtype), ALWAYS)
        body.append(For(word, LoopKind.UNROLLED, build.loop(lane, LoopKind.VECTOR, (store,))))
    return tuple(body)
