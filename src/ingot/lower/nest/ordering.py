"""Orders the loops and the work within each level of a nest: as in the program, as far as the dependencies allow.

There is no order if a stage shares a loop with a reduction that it must wait for, and the schedule is then refused.
"""

import heapq
from collections import defaultdict
from itertools import pairwise

from ingot.ir.memory import Memory
from ingot.lower.nest.tree import Level, Nest, Phase, Work
from ingot.schedule import Stage

Edge = tuple[Work, Work]  # the first must come before the second


def order_work(nest: Nest, stages: list[Stage]) -> None:
    _order(nest, nest.root, list(nest.paths), _dependencies(stages, nest), stages)


def _dependencies(stages: list[Stage], nest: Nest) -> list[Edge]:
    edges = []
    for stage in stages:
        edges += [(nest.result_of(producer), work) for producer, work in nest.reads(stage) if producer in stages]
        loaders = [other for other in stages if other is not stage and stage.overwrites(other)]
        edges += [(Work(other, Phase.COMPUTE), nest.result_of(stage)) for other in loaders]
        edges += pairwise(work for phase in Phase if (work := Work(stage, phase)) in nest.paths)
    return edges


def _order(nest: Nest, level: Level, works: list[Work], edges: list[Edge], stages: list[Stage]) -> None:
    """Fills in the items of `level`, which holds `works`."""
    depth = nest.paths[works[0]].index(level) + 1
    item_of = {work: nest.paths[work][depth] if depth < len(nest.paths[work]) else work for work in works}
    members: dict[Level | Work, list[Work]] = defaultdict(list)
    for work in sorted(works, key=lambda work: (work.phase.value, stages.index(work.stage))):
        members[item_of[work]].append(work)
    items = sorted(members, key=lambda item: _rank(members[item], stages))
    edges = [(first, second) for first, second in edges if first in item_of and second in item_of]
    waits: dict[Level | Work, set[Level | Work]] = {item: set() for item in items}
    for first, second in edges:
        if item_of[first] != item_of[second]:
            waits[item_of[second]].add(item_of[first])

    ready = [at for at, item in enumerate(items) if not waits[item]]
    while ready:
        item = items[heapq.heappop(ready)]
        level.items.append(item)
        for at, awaited in enumerate(waits.values()):
            if item in awaited:
                awaited.remove(item)
                if not awaited:
                    heapq.heappush(ready, at)
        if isinstance(item, Level):
            _order(nest, item, members[item], edges, stages)

    for first, second in edges:
        if first.stage is not second.stage and item_of[first] in waits[item_of[second]]:
            suspects = item_of[second], item_of[first], *items
            tie = next(item for item in suspects if isinstance(item, Level) and waits[item])
            reason = f"`{second.stage.name}` needs it complete, yet they are tied to a loop that has not ended by then"
            first.stage.refuse(f"share loop {tie.loop}", reason, "Choose a loop outside the reduction loops")


def _rank(works: list[Work], stages: list[Stage]) -> tuple[bool, bool, int, int]:
    """What is asynchronous goes first, so that it runs beside the other work: fetches, and then products."""
    fetches = all(_only_fetches(work.stage) for work in works)
    issues = all(_issues_chained_product(work) for work in works)
    return not fetches, not issues, stages.index(works[0].stage), works[0].phase.value


def _issues_chained_product(work: Work) -> bool:
    """A wgmma of pipelined operands that does its whole reduction at once. Its result is first needed to finish it."""
    stage = work.stage
    if not stage.tensorized or stage.tensorized.instruction != "wgmma" or work.phase is Phase.FINISH:
        return False
    is_whole = stage.reducing <= set(stage.tensorized.loops)
    return is_whole and all(operand.slots for operand in stage.schedule.producers(stage))


def _only_fetches(stage: Stage) -> bool:
    return stage.memory is Memory.SHARED and stage.combiner is None and not stage.reads
