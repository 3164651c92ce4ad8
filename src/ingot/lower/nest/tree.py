"""The tree of loops of one launch, and where in it each stage works.

A loop bound to blocks or threads is not in the tree: its counter is a hardware index. A reduction is three items of
work: it starts before its first reduction loop, accumulates inside its last loop, and finishes after. A scan has the
first two. For a softmax with a block for each row:

    root:  start max0,  for k0: [compute max0],  finish max0,  start sum1,  for k1: [compute sum1],  finish sum1,  ...
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from itertools import count

from ingot.index import ONE, Expr, Predicate, Var
from ingot.ir.loops import LoopKind
from ingot.ir.rewrite import walk
from ingot.ir.values import Read
from ingot.lower.nest.grid import Grid
from ingot.schedule import Stage
from ingot.schedule.loop_nest import UNROLL, VECTOR
from ingot.schedule.scatters import destination


class Phase(Enum):
    START = 0
    RESCALE = 1  # of a sum that follows a running maximum, once in each block
    COMPUTE = 2
    FINISH = 3


@dataclass(frozen=True)
class Work:
    stage: Stage
    phase: Phase


@dataclass(frozen=True)
class Skip:
    """Which iterations of a loop run."""

    start: Expr
    stop: Expr
    test: Predicate  # in each iteration between those
    known: frozenset[Expr]  # the margins that are not negative in any that runs


@dataclass(eq=False)
class Level:
    """One loop of the tree."""

    loop: Var  # as the stages know it
    counter: Var  # as the kernel does
    kind: LoopKind
    items: list[Level | Work] = field(default_factory=list)  # `ordering` fills them in
    skip: Skip | None = None  # and `skipping` this


Path = tuple[Level, ...]
Counters = dict[Var, Expr]  # a value for each loop of a stage
ONCE = Var("once", ONE)  # the root's loop, which no stage has


@dataclass
class Nest:
    root: Level
    paths: dict[Work, Path]  # each starts at the root
    counters: dict[Stage, Counters]  # where each stage computes

    def path(self, stage: Stage) -> Path:
        return self.paths[Work(stage, Phase.COMPUTE)]

    def accumulating(self, stage: Stage) -> Path:
        """The levels that run between the start of a reduction or a scan and its end."""
        return self.path(stage)[len(self.paths[Work(stage, Phase.START)]) :]

    def reads(self, stage: Stage) -> list[tuple[Stage, Work]]:
        """The stages that it reads, each with the work that does so."""
        computed = stage.bodies + destination(stage)
        by_phase = {Phase.COMPUTE: computed, Phase.START: stage.initial, Phase.RESCALE: stage.decay}
        return [
            (stage.schedule.stage_of(value.func), Work(stage, phase))
            for phase, values in by_phase.items()
            for value in walk(values)
            if isinstance(value, Read)
        ]

    def result_of(self, stage: Stage) -> Work:
        """The work after which a stage's values can be read."""
        return Work(stage, Phase.COMPUTE if stage.combiner is None else Phase.FINISH)


def works_in(item: Level | Work) -> list[Work]:
    return [item] if isinstance(item, Work) else [work for inner in item.items for work in works_in(inner)]


def levels_in(level: Level) -> list[Level]:
    return [each for item in level.items if isinstance(item, Level) for each in (item, *levels_in(item))]


def common_prefix(paths: list[Path]) -> Path:
    depth = 0
    while all(depth < len(path) and path[depth] is paths[0][depth] for path in paths):
        depth += 1
    return paths[0][:depth]


def build_nest(stages: list[Stage], grid: Grid) -> Nest:
    nest = Nest(Level(ONCE, ONCE, LoopKind.SERIAL), {}, {})
    serials = count()

    def place(stage: Stage) -> Path:
        work = Work(stage, Phase.COMPUTE)
        if work in nest.paths:
            return nest.paths[work]
        path: Path = (nest.root,)
        if stage.attach_point:
            parent, shared = stage.attach_point
            if parent not in stages:
                reason = "a stage in global memory puts them in different launches"
                stage.refuse(f"share loops with `{parent.name}`", reason, "Leave it outside that stage's loops")
            path = _shared_path(stage, parent, shared, place(parent))
        counters = {level.loop: level.counter * 1 for level in path if level.loop in stage.loops}
        for loop in stage.loops:
            if stage.is_parallel(loop):
                takes_turns = stage.slots and stage.bindings[loop] == "thread.w"
                counters[loop] = grid.turn * 1 if takes_turns else grid.coordinates[stage.bindings[loop]]
            elif loop not in counters:
                counter = Var(f"k{next(serials)}", loop.extent)
                counters[loop] = counter * 1
                path += (Level(loop, counter, _loop_kind(stage, loop)),)
        nest.paths[work] = path
        nest.counters[stage] = counters
        if stage.combiner or stage.running:
            nest.paths[Work(stage, Phase.START)] = _around_reduction(stage, path)
        if stage.combiner:
            nest.paths[Work(stage, Phase.FINISH)] = nest.paths[Work(stage, Phase.START)]
        if stage.decay:
            nest.paths[Work(stage, Phase.RESCALE)] = _down_to_blocks(stage, path)
        _check_vector_is_innermost(stage, path)
        _check_order(stage, path)
        return path

    for stage in stages:
        place(stage)
    return nest


def _loop_kind(stage: Stage, loop: Var) -> LoopKind:
    return {UNROLL: LoopKind.UNROLLED, VECTOR: LoopKind.VECTOR}.get(stage.bindings.get(loop, ""), LoopKind.SERIAL)


def _shared_path(stage: Stage, parent: Stage, shared: tuple[Var, ...], parent_path: Path) -> Path:
    action = f"compute at loop {len(shared) - 1} of `{parent.name}`"
    if tuple(parent.loops[: len(shared)]) != shared:
        stage.refuse(action, "those loops have changed since", "Take compute_at and compute_with after the other steps")
    serial = [loop for loop in shared if not parent.is_parallel(loop)]
    depth = max((at for at, level in enumerate(parent_path) if level.loop in serial), default=0)
    path = parent_path[: depth + 1]
    for level in path[1:]:
        if level.loop in stage.loops and stage.is_parallel(level.loop):
            stage.refuse(action, f"only one of them binds {level.loop} to hardware", "Bind it in both or in neither")
        if level.loop not in stage.loops and (stage.outputs or level.kind is LoopKind.VECTOR):
            reason = f"it has no loop {level.loop}, so it would be stored repeatedly"
            stage.refuse(action, reason, "Choose an outer loop")
        if level.kind is LoopKind.VECTOR and not stage.can_take(level.loop, VECTOR):
            reason = "the lanes of a reduction loop share one accumulator"
            stage.refuse(action, reason, "Give each its own with rfactor")
    return path


def _around_reduction(stage: Stage, path: Path) -> Path:
    depth = next((at for at, level in enumerate(path) if level.loop in stage.reducing | stage.ordered), len(path))
    if depth == len(path) and path[-1].kind is LoopKind.VECTOR:
        depth -= 1
    for level in path[depth:]:
        if level.loop not in stage.loops:
            reason = "it has no such loop, so it would count each element repeatedly"
            stage.refuse(f"accumulate inside loop {level.loop}", reason, "Choose an outer loop")
    return path[:depth]


def _down_to_blocks(stage: Stage, path: Path) -> Path:
    outside = _around_reduction(stage, path)
    if len(outside) == len(path) or path[len(outside)].loop is not stage.decays_along:
        reason = f"its outermost reduction loop must be {stage.decays_along}, and bound to no hardware"
        stage.refuse("follow a running maximum", reason, "Split its reduced axis as that of the maximum")
    return path[: len(outside) + 1]


def _check_vector_is_innermost(stage: Stage, path: Path) -> None:
    for level in path[:-1]:
        if level.kind is LoopKind.VECTOR:
            action = f"run loop {path[-1].loop} inside loop {level.loop}"
            stage.refuse(action, "a vectorized loop must be innermost", "Choose an outer loop, or reorder")


def _check_order(stage: Stage, path: Path) -> None:
    """Threads, or the blocks of a cluster, can take the last of the ordered loops together."""
    order = [loop for loop in stage.required_order() if loop.extent.hi > 1]
    serial = [level.loop for level in path if level.loop in order]
    if serial != (order[:-1] if order and stage.is_parallel(order[-1]) else order):
        reason = f"they must be nested as {', '.join(map(str, order))}, and only the last may be bound to hardware"
        stage.refuse("run its ordered loops like this", reason, "Reorder them, or take the inner ones out with rfactor")
