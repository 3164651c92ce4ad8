"""Fusions whose tensors disagree on layout. A block takes a tile, which is a box along all the axes.

The work walks the tile in one order. Each tensor that lies otherwise is copied between global and shared memory in its
own order, so that all traffic is coalesced. For a norm of `x.mT + y`, with tiles of 16 whole rows:

    x[column, row]  -- along the rows -->  shared  --+
    y[row, column]  -- along the columns ------------+-->  the norm  -->  out[row, column]

A reduction whose axes are whole in the tile ends there. Any other goes on through a block's tiles, and a second launch
adds up what the blocks leave.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ingot.index import Var, as_expr
from ingot.ir.memory import ALIGNED
from ingot.machines import BANK_ROW
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import (
    bind,
    factored_but,
    finish_in_second_launch,
    merged,
    nest,
    split,
    stages_without_rows,
    user_of,
    whole_stages,
    without,
)
from ingot.strategies.gpu.common import combine_partials
from ingot.strategies.gpu.persistent_buffers import hold
from ingot.strategies.gpu.tile import Tile
from ingot.strategies.problem import GlobalAccess, Problem, power_of_two_above


def tiled(
    s: Schedule,
    problem: Problem,
    lengths: tuple[int, ...],
    order: tuple[int, ...],
    threads: int,
    parts: int,
    lanes: int,
    resident: int,
) -> None:
    """`lengths` has one for each axis, and `order` gives positions among those. `parts` blocks share each long sum."""
    sides = {axis: length for axis, length in zip(problem.axes, lengths, strict=True) if length > 1}
    tile = Tile(problem, sides, tuple(problem.axes[at] for at in order))
    cutter = _Cutter(tile, threads, parts, lanes)
    copies = [_Copy.of(s, problem, access) for access in tile.staged]
    if problem.revisits:
        hold(s, problem)
    copying = [copy.stage for copy in copies]

    for stage in (*whole_stages(s, problem), *copying):
        cutter.across_tiles(stage)
    working, later = _launches(s, tile, cutter)
    working = without(working, copying)
    lead = next(stage for stage in reversed(working) if len(stage.roots) == len(problem.axes))
    cutter.work(lead)
    if resident:
        lead.occupy(resident)
    s.transform_like(lead, working)
    for copy in copies:
        cutter.copy(copy)
    if cutter.trip is not None:
        for stage in copying:
            nest(stage, lead, cutter.trip)
    if later:
        kept = [axis for axis in problem.axes if axis not in tile.summed]
        combine_partials(s, later, kept, [cutter.part])
    s.inline_most(working + later)


@dataclass(frozen=True)
class _Copy:
    access: GlobalAccess
    stage: Stage  # that touches global memory
    held: Stage  # in shared memory

    @staticmethod
    def of(s: Schedule, problem: Problem, access: GlobalAccess) -> "_Copy":
        if access.value is None:
            writer = s.stage_of(access.func)  # type: ignore[arg-type]
            return _Copy(access, writer, writer.cache_write())
        users = [stage for stage in s.stages if len(stage.roots) == len(problem.axes)]
        fetch = user_of(access.value, users).cache(access.value)
        return _Copy(access, fetch, fetch)


def _launches(s: Schedule, tile: Tile, cutter: "_Cutter") -> tuple[list[Stage], list[Stage]]:
    """The stages of the first launch and of the second."""
    totals = s.stages_of(tile.unfinished)
    if not cutter.has_second_launch:
        return list(s.stages), []
    if not tile.problem.crossing:
        return finish_in_second_launch(s, totals, [cutter.part])
    for stage in totals:
        factored_but(stage, [cutter.part]).store_in("global")
    later = totals + without(stages_without_rows(s, tile.problem), totals)
    return without(s.stages, later), later


class _Cutter:
    """Gives every stage the same loops over tiles."""

    def __init__(self, tile: Tile, threads: int, parts: int, most_lanes: int) -> None:
        self.tile = tile
        self.parts = parts
        self.has_second_launch = parts > 1 or bool(tile.problem.crossing)
        self.lanes, self.threads_x, self.threads_y = tile.block(threads, most_lanes)
        self.trip: Var | None = None  # a block's loop over its tiles of a long sum
        self.part: Var = Var("part", as_expr(parts))
        self._inner: dict[Var, Var] = {}

    def across_tiles(self, stage: Stage) -> None:
        """Cuts the axes of the unfinished reductions, which must be factored before any other is cut."""
        if self.tile.summed and self.trip not in stage.loops:
            self.trip, self.part = split(stage, merged(stage, self._tiles(stage, self.tile.summed)), self.parts)

    def _tiles(self, stage: Stage, axes: Sequence[Var]) -> list[Var]:
        """The loops over the tiles along some axes."""
        outer = []
        for axis in axes:
            if axis not in self.tile.lengths:
                outer.append(axis)
            elif axis in self.tile.problem.columns and axis not in self.tile.summed:
                self._inner[axis] = axis
            else:
                tiles, self._inner[axis] = split(stage, axis, self.tile.lengths[axis])
                outer.append(tiles)
        return outer

    def _blocks(self, stage: Stage) -> dict[Var, str]:
        self.across_tiles(stage)
        kept = [axis for axis in self.tile.problem.axes if axis not in self.tile.summed]
        tiles = self._tiles(stage, kept)
        outer = {merged(stage, tiles): "block.x"} if tiles else {}
        if self.trip is None:
            return outer
        shared = "serial" if not self.has_second_launch else "block.y" if outer else "block.x"
        return outer | {self.part: shared, self.trip: "serial"}

    def work(self, stage: Stage) -> None:
        loops = self._blocks(stage)
        inner = {}
        if slow := self.tile.slow:
            step, y = split(stage, merged(stage, [self._inner[axis] for axis in slow]), self.threads_y)
            inner = {step: "unroll", y: "thread.y"}
        along = merged(stage, [self._inner[axis] for axis in self.tile.fast])
        step, x, lane = split(stage, along, self.threads_x, self.lanes)
        across = {step: "unroll", x: "thread.x"}
        is_by_rows = self.tile.order[-1] in self.tile.problem.columns
        bind(stage, loops | (inner | across if is_by_rows else across | inner) | {lane: "vector"})

    def copy(self, copy: _Copy) -> None:
        tile = self.tile
        stage = copy.stage
        loops = self._blocks(stage)
        walked = tile.copied_along(copy.access)
        for axis in (axis for axis in tile.order if axis not in walked):
            stage.drop(stage.loops.index(self._inner[axis]))
        threads = self.threads_x * self.threads_y
        lanes = min(tile.lanes(walked, [copy.access]), power_of_two_above(tile.size(walked) // threads))
        along = merged(stage, [self._inner[axis] for axis in walked])
        if tile.slow:
            step, y, x, lane = split(stage, along, self.threads_y, self.threads_x, lanes)
            bind(stage, loops | {step: "unroll", y: "thread.y", x: "thread.x", lane: "vector"})
        else:
            step, x, lane = split(stage, along, self.threads_x, lanes)
            bind(stage, loops | {step: "unroll", x: "thread.x", lane: "vector"})
        copy.held.store_in("shared")
        copy.held.order_storage(stage)
        line = tile.size(walked[walked.index(tile.order[-1]) + 1 :])
        spread_over_banks(copy.held, copy.access.element_bytes, line * self.lanes)


def spread_over_banks(held: Stage, size: int, stride: int) -> None:
    """A thread's lanes lie in successive lines of a transposed tile. Those `stride` on need other banks."""
    unit = ALIGNED // size
    if stride % unit == 0 and (ways := math.gcd(BANK_ROW // ALIGNED, stride // unit)) > 1:
        held.swizzle(unit, ways, stride)
