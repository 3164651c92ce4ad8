"""Folds a reduction's unrolled elements as one batch, where its combiner has a second pass.

An online softmax that takes one element at a time must rescale its sum each time. A batch is still in registers:

    for k in unrolled(32): state = combine(state, x[k])    ->    for k: top = max(top, x[k])
                                                                 for k: total += exp(x[k] - top)
                                                                 state = combine(state, (top, total))
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ingot.index import ALWAYS, ZERO, Expr, Predicate, Var, as_expr, flatten
from ingot.ir.loops import Block, Declare, LoopKind, Store
from ingot.ir.machine import Gpu
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Const, Value, load, select, truth
from ingot.lower import build
from ingot.lower.nest import Level, Nest, Phase, Work
from ingot.lower.storage import make_buffers
from ingot.schedule import Stage

MOST_BATCHED = 64  # elements, which each take a register
Counters = dict[Var, Expr]


@dataclass(frozen=True)
class Batch:
    stage: Stage
    level: Level  # each run of this loop fills the batch
    loops: tuple[Var, ...]  # that one, and those inside it

    @property
    def buffers(self) -> dict[int, Buffer]:
        """For each part of an element that is not constant, where it waits."""
        size = as_expr(math.prod(int(loop.extent) for loop in self.loops))
        buffers = make_buffers(self.stage, "_batch", size, Memory.REGISTERS)
        return {part: buffers[part] for part, body in enumerate(self.stage.bodies) if not isinstance(body, Const)}

    def keep(self, counters: Counters, element: tuple[Value, ...]) -> Block:
        return tuple(
            Store(buffer, self._place(counters), element[part], ALWAYS) for part, buffer in self.buffers.items()
        )

    def fold(
        self,
        counters: Counters,
        state: tuple[Buffer, ...],
        slot_at: Callable[[Counters], Expr],
        counts_at: Callable[[Counters], Predicate],
        counter: Callable[[Expr], Var],
    ) -> Block:
        """Adds the batch to `state`. An element for which `counts_at` fails is left out."""
        combiner = self.stage.combiner
        assert combiner is not None
        totals = make_buffers(self.stage, "_batched", as_expr(1), Memory.REGISTERS)
        total = tuple(load(buffer, ZERO) for buffer in totals)

        def over(loops: list[Var], outer: Counters, body: Callable[[Counters], Block]) -> Block:
            fresh = [counter(loop.extent) for loop in loops]
            block = body(outer | {loop: var * 1 for loop, var in zip(loops, fresh, strict=True)})
            for var in reversed(fresh):
                block = build.loop(var, LoopKind.UNROLLED, block)
            return block

        def take(at: Counters, is_second: bool) -> Block:
            kept = {part: load(buffer, self._place(at)) for part, buffer in self.buffers.items()}
            element = [kept.get(part, body) for part, body in enumerate(self.stage.bodies)]
            new = (
                {-1: combiner.revisit(element, total)} if is_second else dict(enumerate(combiner(total, element)[:-1]))
            )
            counts = truth(counts_at(at))
            return build.at_once([Store(totals[n], ZERO, select(counts, new[n], total[n]), ALWAYS) for n in new])

        def one_result(at: Counters) -> Block:
            reducing, slot = [loop for loop in self.loops if loop in self.stage.reducing], slot_at(at)
            combined = combiner([load(buffer, slot) for buffer in state], total)
            return (
                *map(Declare, totals),
                *(Store(buffer, ZERO, value, ALWAYS) for buffer, value in zip(totals, combiner.identity, strict=True)),
                *over(reducing, at, lambda inner: take(inner, is_second=False)),
                *over(reducing, at, lambda inner: take(inner, is_second=True)),
                *build.at_once([Store(to, slot, value, ALWAYS) for to, value in zip(state, combined, strict=True)]),
            )

        return over([loop for loop in self.loops if loop not in self.stage.reducing], counters, one_result)

    def _place(self, counters: Counters) -> Expr:
        return flatten([counters[loop] for loop in self.loops], [loop.extent for loop in self.loops])


def find_batch(stage: Stage, nest: Nest) -> Batch | None:
    """The innermost unrolled loops of a reduction, if they give each result several elements."""
    if stage.combiner is None or stage.combiner.second_pass is None or not isinstance(stage.schedule.machine, Gpu):
        return None
    inside = nest.paths[Work(stage, Phase.COMPUTE)][len(nest.paths[Work(stage, Phase.START)]) :]
    loops: tuple[Var, ...] = ()
    found = None
    for level in reversed(inside):
        assert level.loop is not None
        loops = (level.loop, *loops)
        if level.kind is LoopKind.SERIAL or math.prod(loop.extent.hi for loop in loops) > MOST_BATCHED:
            break
        if level.loop in stage.reducing and level.loop.extent.hi > 1:
            found = Batch(stage, level, loops)
    return found
