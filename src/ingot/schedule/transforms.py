"""The ways to turn loops into other loops. Each knows its map in both directions.

A loop is a `Var` named after its derivation, such as `i1/8%128`. So stages that apply the same transforms to the same
axis hold the very same loop, and that is all it takes for them to share it.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

from ingot.errors import ScheduleError
from ingot.index import (
    ALWAYS,
    ZERO,
    Expr,
    Interned,
    Loaded,
    Predicate,
    Var,
    ceildiv,
    flatten,
    less,
    minimum,
    node,
    product,
    unflatten,
    within,
)
from ingot.ir.values import Load, load


class Transform(Interned):
    @property
    def sources(self) -> tuple[Var, ...]:
        raise NotImplementedError

    @property
    def given(self) -> tuple[Var, ...]:
        """Axes that the map depends on, and that stay as they are. Their values follow the others, both ways."""
        return ()

    @cached_property
    def results(self) -> tuple[Var, ...]:
        raise NotImplementedError

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        """The values of the results, given those of the sources."""
        raise NotImplementedError

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        raise NotImplementedError

    def guard(self, values: Mapping[Var, Expr]) -> Predicate:
        """Where the results stand for an iteration that the sources had."""
        return ALWAYS


@node
class Split(Transform):
    """`loop == outer * inner_extent + inner`."""

    loop: Var
    outer_extent: Expr
    inner_extent: Expr

    @property
    def sources(self) -> tuple[Var]:
        return (self.loop,)

    @cached_property
    def results(self) -> tuple[Var, Var]:
        factor = self.inner_extent if self.inner_extent.constant is not None else f"({self.inner_extent})"
        return Var(f"{self.loop}/{factor}", self.outer_extent), Var(f"{self.loop}%{factor}", self.inner_extent)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        return sources[0] // self.inner_extent, sources[0] % self.inner_extent

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return (results[0] * self.inner_extent + results[1],)

    def guard(self, values: Mapping[Var, Expr]) -> Predicate:
        exact = self.outer_extent * self.inner_extent is self.loop.extent
        return ALWAYS if exact else less(values[self.loop], self.loop.extent)


@node
class Merge(Transform):
    """One loop that runs through `loops` in row-major order."""

    loops: tuple[Var, ...]

    @property
    def sources(self) -> tuple[Var, ...]:
        return self.loops

    @cached_property
    def results(self) -> tuple[Var]:
        return (Var(f"({'*'.join(loop.name for loop in self.loops)})", product(loop.extent for loop in self.loops)),)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        return (flatten(sources, [loop.extent for loop in self.loops]),)

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return unflatten(results[0], [loop.extent for loop in self.loops])


@node
class Bound(Transform):
    """The same loop, run up to a constant that its extent never exceeds."""

    loop: Var
    most: Expr

    @property
    def sources(self) -> tuple[Var]:
        return (self.loop,)

    @cached_property
    def results(self) -> tuple[Var]:
        return (Var(f"{self.loop}<{self.most}", self.most),)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(sources)

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(results)

    def guard(self, values: Mapping[Var, Expr]) -> Predicate:
        return less(values[self.loop], self.loop.extent)


@node
class Reverse(Transform):
    """The same loop, from its last iteration to its first."""

    loop: Var

    @property
    def sources(self) -> tuple[Var]:
        return (self.loop,)

    @cached_property
    def results(self) -> tuple[Var]:
        return (Var(f"~({self.loop})", self.loop.extent),)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        return (self.loop.extent - 1 - sources[0],)

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return self.forward(results)


@node
class Zigzag(Transform):
    """The same loop in whole runs, of which every other one goes backwards: 0 1 2, 5 4 3, 6 7 8."""

    loop: Var
    run: int

    @property
    def sources(self) -> tuple[Var]:
        return (self.loop,)

    @cached_property
    def results(self) -> tuple[Var]:
        return (Var(f"({self.loop}~{self.run})", ceildiv(self.loop.extent, self.run) * self.run),)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        number = sources[0] // self.run
        within = sources[0] % self.run
        mirrored = within + number % 2 * (self.run - 1 - 2 * within)
        return (number * self.run + mirrored % self.run,)  # the remainder only tells the algebra its range

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return self.forward(results)

    def guard(self, values: Mapping[Var, Expr]) -> Predicate:
        return ALWAYS if self.results[0].extent is self.loop.extent else less(values[self.loop], self.loop.extent)


@node
class Sort(Transform):
    """The same loop, in the order of a table that lists each iteration once."""

    loop: Var
    rank: Var
    entry: Load  # at that rank

    @property
    def sources(self) -> tuple[Var]:
        return (self.loop,)

    @cached_property
    def given(self) -> tuple[Var, ...]:
        return tuple(sorted((leaf for leaf in self.entry.leaves - {self.rank} if isinstance(leaf, Var)), key=str))

    @cached_property
    def results(self) -> tuple[Var]:
        return (Var(f"sorted({self.loop})", self.loop.extent),)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        reason = "only a stage that takes the same step can find an iteration"
        raise ScheduleError(f"loop {self.loop} cannot be sorted: {reason}. Sort it in every stage.")

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        table = self.entry.buffer
        index = self.entry.index.substitute(dict(zip((self.rank, *self.given), results, strict=True)))
        return (Loaded(load(table, minimum(index, table.size - 1)), self.loop.extent),)  # ragged splits run past it


@node
class Shift(Transform):
    """`axis == loop - lead`, where the lead depends on other axes."""

    axis: Var
    lead: Expr
    lanes: int  # the lead is less, and the loop's extent a multiple

    @property
    def sources(self) -> tuple[Var]:
        return (self.axis,)

    @cached_property
    def given(self) -> tuple[Var, ...]:
        return tuple(sorted((leaf for leaf in self.lead.leaves if isinstance(leaf, Var)), key=str))

    @cached_property
    def results(self) -> tuple[Var]:
        extent = ceildiv(self.axis.extent + int(self.lead.hi), self.lanes) * self.lanes
        return (Var(f"({self.axis}+{self.lead})".replace(" ", ""), extent),)

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        return (sources[0] + self._lead_at(sources[1:]),)

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return (results[0] - self._lead_at(results[1:]),)

    def guard(self, values: Mapping[Var, Expr]) -> Predicate:
        return within(values[self.axis], self.axis.extent)

    def _lead_at(self, given: Sequence[Expr]) -> Expr:
        return self.lead.substitute(dict(zip(self.given, given, strict=True)))


@node
class Drop(Transform):
    """No loop at all: nothing depends on this one, so its first iteration stands for all."""

    loop: Var

    @property
    def sources(self) -> tuple[Var]:
        return (self.loop,)

    @cached_property
    def results(self) -> tuple[Var, ...]:
        return ()

    def forward(self, sources: Sequence[Expr]) -> tuple[Expr, ...]:
        return ()

    def backward(self, results: Sequence[Expr]) -> tuple[Expr, ...]:
        return (ZERO,)


def unwind(history: Sequence[Transform], counters: Mapping[Var, Expr]) -> dict[Var, Expr]:
    """The value of every loop that there has been, back to the axes, given the values of the final ones."""
    values = dict(counters)
    # A shift needs the other axes, and since it gives an axis itself, nothing needs it.
    shifts_first = sorted(history, key=lambda transform: not isinstance(transform, Shift))
    for transform in reversed(shifts_first):
        known = [values[loop] for loop in transform.results + transform.given]
        values.update(zip(transform.sources, transform.backward(known), strict=True))
    return values


def ancestry(history: Sequence[Transform], axes: Sequence[Var]) -> dict[Var, frozenset[Var]]:
    """For each loop that derives from `axes` alone, those that it derives from."""
    roots = {axis: frozenset((axis,)) for axis in axes}
    for transform in history:
        if all(source in roots for source in transform.sources):
            merged = frozenset().union(*(roots[source] for source in transform.sources))
            roots.update(dict.fromkeys(transform.results, merged))
    return roots
