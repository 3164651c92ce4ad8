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
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Const, Value, load, select, truth
from ingot.lower import build
from ingot.lower.build import NewCounter
from ingot.lower.nest.storage import make_buffers
from ingot.lower.nest.tree import Counters, Level, Nest
from ingot.machines import Gpu
from ingot.schedule import Stage

MOST_BATCHED = 64  # elements, which each take a register


@dataclass(frozen=True)
class UnrolledBatch:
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
        place = self._place(counters)
        return tuple(Store(buffer, place, element[part], ALWAYS) for part, buffer in self.buffers.items())

    def fold(
        self,
        counters: Counters,
        state: tuple[Buffer, ...],
        cell_at: Callable[[Counters], Expr],
        counts_at: Callable[[Counters], Predicate],
        new_counter: NewCounter,
    ) -> Block:
        """Adds the batch to `state`. An element for which `counts_at` fails is left out."""
        combiner = self.stage.combiner
        assert combiner is not None
        totals = make_buffers(self.stage, "_batched", as_expr(1), Memory.REGISTERS)
        total = build.loads(totals, ZERO)
        reducing = {loop: LoopKind.UNROLLED for loop in self.loops if loop in self.stage.reducing}
        plain = {loop: LoopKind.UNROLLED for loop in self.loops if loop not in reducing}

        def first_pass(at: Counters) -> Block:
            """Gives all the parts but the last."""
            combined = combiner(total, self._element(at))
            return build.update(totals[:-1], ZERO, build.either(truth(counts_at(at)), combined, total)[:-1])

        def second_pass(at: Counters) -> Block:
            last = select(truth(counts_at(at)), combiner.revisit(self._element(at), total), total[-1])
            return (Store(totals[-1], ZERO, last, ALWAYS),)

        def one_result(at: Counters) -> Block:
            cell = cell_at(at)
            return (
                *map(Declare, totals),
                *build.stores(totals, ZERO, combiner.identity),
                *build.loops(reducing, at, first_pass, new_counter),
                *build.loops(reducing, at, second_pass, new_counter),
                *build.update(state, cell, combiner(build.loads(state, cell), total)),
            )

        return build.loops(plain, counters, one_result, new_counter)

    def _element(self, counters: Counters) -> list[Value]:
        kept = {part: load(buffer, self._place(counters)) for part, buffer in self.buffers.items()}
        return [kept.get(part, body) for part, body in enumerate(self.stage.bodies)]

    def _place(self, counters: Counters) -> Expr:
        return flatten([counters[loop] for loop in self.loops], [loop.extent for loop in self.loops])


def find_batch(stage: Stage, nest: Nest) -> UnrolledBatch | None:
    """The innermost unrolled loops of a reduction, if they give each result several elements."""
    if stage.combiner is None or stage.combiner.second_pass is None or not isinstance(stage.schedule.machine, Gpu):
        return None
    loops: tuple[Var, ...] = ()
    found = None
    for level in reversed(nest.accumulating(stage)):
        loops = (level.loop, *loops)
        if level.kind is LoopKind.SERIAL or math.prod(loop.extent.hi for loop in loops) > MOST_BATCHED:
            break
        if level.loop in stage.reducing and level.loop.extent.hi > 1:
            found = UnrolledBatch(stage, level, loops)
    return found
