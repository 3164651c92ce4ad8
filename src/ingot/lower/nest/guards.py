"""What keeps a stage in range where a split does not divide.

    for outer < 4:
        for inner < 32:
            i = outer*32 + inner        of 100, so there is a guard `i < 100`

A guard is a mask, never a branch. It covers accesses to shared and global memory and what goes into a reduction. It
never covers an accumulator's start, so a thread that is wholly out of range still offers the identity to the others.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ingot.index import ALWAYS, Predicate, Var
from ingot.lower.nest.storage import Point
from ingot.lower.nest.tree import Counters
from ingot.schedule import Stage
from ingot.schedule.transforms import Split, ancestry, unwind


@dataclass(frozen=True)
class Guard:
    holds: Predicate
    axes: frozenset[Var]  # those that can run out of range without it
    covers_result: bool  # false if it only concerns reduction loops


@dataclass(frozen=True)
class GuardedPoint(Point):
    guards: tuple[Guard, ...]

    @property
    def in_range(self) -> Predicate:
        return _all(self.guards)

    @property
    def counts(self) -> Predicate:
        """Where an element belongs in its reduction. The result that it goes into may still be out of range."""
        return _all(guard for guard in self.guards if not guard.covers_result)

    @property
    def of_result(self) -> "GuardedPoint":
        """The same point for work outside the reduction loops."""
        return replace(self, guards=tuple(guard for guard in self.guards if guard.covers_result))

    def without(self, axes: frozenset[Var]) -> "GuardedPoint":
        """The same point, unguarded along these axes."""
        return replace(self, guards=tuple(guard for guard in self.guards if not guard.axes <= axes))

    def in_range_along(self, axes: set[object]) -> Predicate:
        return _all(guard for guard in self.guards if not guard.axes.isdisjoint(axes))


def guarded_point(stage: Stage, counters: Counters) -> GuardedPoint:
    values = unwind(stage.history, counters)
    roots = ancestry(stage.history, stage.roots)
    plain = ancestry(stage.history, stage.axes)
    guards = []
    implied: set[Var] = set()  # a split's guard fails wherever its outer loop is out of range
    for transform in stage.history:
        if (holds := transform.guard(values)) is ALWAYS:
            continue
        source = transform.sources[0]
        outer = transform.results[0]
        if isinstance(transform, Split) and outer.extent.constant is None and (source in plain) == (outer in plain):
            implied.add(outer)
        if source not in implied:
            guards.append(Guard(holds, roots[source], covers_result=source in plain))
    return GuardedPoint(stage, values, tuple(guards))


def _all(guards: Iterable[Guard]) -> Predicate:
    holds = ALWAYS
    for guard in guards:
        holds &= guard.holds
    return holds
