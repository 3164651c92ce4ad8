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
from dataclasses import dataclass, replace
from functools import cached_property

from ingot.index import Expr, Var, as_expr
from ingot.ir.funcs import Reduce
from ingot.ir.memory import ALIGNED
from ingot.ir.rewrite import walk
from ingot.machines import SECTOR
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
from ingot.strategies.orders import fastest_axis, strides_of
from ingot.strategies.problem import GlobalAccess, Problem, divide_up, most, power_of_two_above

BANK_ROW = 128  # bytes: one word from each bank of shared memory


@dataclass(frozen=True)
class Tile:
    problem: Problem
    lengths: dict[Var, int]  # along each axis. An axis that is not here is one element long
    order: tuple[Var, ...]  # in which the work walks those, outermost first

    def is_whole(self, axis: Var) -> bool:
        return self.lengths.get(axis, 1) == axis.extent.constant

    def size(self, axes: Sequence[Var]) -> int:
        return math.prod(self.lengths.get(axis, 1) for axis in axes)

    def count(self, axes: Sequence[Var]) -> int:
        """Of the tiles along some axes."""
        return math.prod(divide_up(most(axis.extent), self.lengths.get(axis, 1)) for axis in axes)

    @property
    def unfinished(self) -> list[Reduce]:
        """The reductions that go beyond a tile."""
        problem = self.problem
        return problem.crossing or ([] if all(map(self.is_whole, problem.columns)) else problem.reductions)

    @property
    def summed(self) -> tuple[Var, ...]:
        return self.unfinished[0].reduced if self.unfinished else ()

    @property
    def fast(self) -> list[Var]:
        """What thread.x walks. Rows and columns are never mixed, since threads combine only along the columns."""
        is_column = self.order[-1] in self.problem.columns
        return [axis for axis in self.order if (axis in self.problem.columns) == is_column]

    @property
    def slow(self) -> list[Var]:
        return [axis for axis in self.order if axis not in self.fast]

    def walk_of(self, access: GlobalAccess) -> list[Var]:
        """The tile's axes as they lie in its memory, outermost first."""
        return [axis for axis in reversed(strides_of(access.address)) if axis in self.lengths]

    def is_direct(self, access: GlobalAccess) -> bool:
        """Whether the work's own walk uses whole sectors of it, or no walk would."""
        own = self.walk_of(access)
        if len(own) < 2 or fastest_axis(access.address) is None or self.order[-1] not in own:
            return True
        walked = [axis for axis in self.fast if axis in own]
        common = [axis for at, axis in enumerate(reversed(walked), 1) if walked[-at:] == own[-at:]]
        return len(common) == len(own) or self.size(common) * access.element_bytes >= SECTOR

    @cached_property
    def staged(self) -> list[GlobalAccess]:
        """What goes through shared memory. A table of indices goes along with its gather."""
        problem = self.problem
        whole = [func for funcs in problem.passes for func in funcs]
        indices = set(walk(leaf.source for value in problem.fusion.values for leaf in value.loaded))  # type: ignore[misc]
        loads = set(walk(body for func in whole for body in func.bodies)) - indices
        found = (each for each in problem.accesses if (each.value in loads or each.func in whole))
        return list({each.value or each.func: each for each in found if not self.is_direct(each)}.values())

    def copied_along(self, access: GlobalAccess) -> list[Var]:
        """The axes of its copy in shared memory, outermost first. A load has none along which it is all the same."""
        walked = self.walk_of(access)
        varying = self.order if access.value is None else access.value.leaves
        return [axis for axis in self.order if axis not in walked and axis in varying] + walked

    @property
    def shared_bytes(self) -> int:
        funcs = [each.func for each in self.staged if each.func is not None]
        stored = sum(dtype.size for func in funcs for dtype in func.dtypes) * self.size(self.order)
        loads = (each for each in self.staged if each.value is not None)
        return stored + sum(self.size(self.copied_along(each)) * each.element_bytes for each in loads)

    def lanes(self, axes: Sequence[Var], accesses: Sequence[GlobalAccess]) -> int:
        """The longest vector along these axes of the tile, merged, that each of the accesses moves at once."""
        inner = {axis: Var(f"{axis}_inside", as_expr(length)) for axis, length in self.lengths.items()}
        places: dict[Var, Expr] = {
            axis: each * 1 if self.is_whole(axis) else axis * each.extent + each for axis, each in inner.items()
        }
        moved = (replace(each, address=each.address.substitute(places)) for each in accesses)
        walked = [inner[axis] for axis in axes]
        widths = (each.width(walked, ALIGNED // each.element_bytes) // each.element_bytes for each in moved)
        return min(widths, default=1)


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
        direct = [each for each in tile.problem.heavy if tile.is_direct(each) and tile.order[-1] in tile.walk_of(each)]
        own = power_of_two_above(tile.size(tile.order) // threads)
        self.lanes = min(most_lanes, tile.lanes(tile.fast, direct), own)
        self.threads_x, self.threads_y = _block_shape(tile, threads, self.lanes)
        self.trip: Var | None = None  # a block's loop over its tiles of a long sum
        self.part: Var = Var("part", as_expr(parts))
        self._inner: dict[Var, Var] = {}

    def across_tiles(self, stage: Stage) -> None:
        """Cuts the axes of the unfinished reductions, which must be factored before any other is cut."""
        if self.tile.summed and self.trip not in stage.loops:
            self.trip, self.part = split(stage, self._tiles(stage, self.tile.summed), self.parts)

    def _tiles(self, stage: Stage, axes: Sequence[Var]) -> Var:
        """One loop over the tiles along some axes."""
        outer = []
        for axis in axes:
            if axis not in self.tile.lengths:
                outer.append(axis)
            elif axis in self.tile.problem.columns and axis not in self.tile.summed:
                self._inner[axis] = axis
            else:
                tiles, self._inner[axis] = split(stage, axis, self.tile.lengths[axis])
                outer.append(tiles)
        return merged(stage, outer) if outer else self.part

    def _blocks(self, stage: Stage) -> dict[Var, str]:
        self.across_tiles(stage)
        kept = [axis for axis in self.tile.problem.axes if axis not in self.tile.summed]
        block = self._tiles(stage, kept)
        outer = {} if block is self.part else {block: "block.x"}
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


def _block_shape(tile: Tile, threads: int, lanes: int) -> tuple[int, int]:
    """The threads along the fast axes and along the slow ones: the shape that leaves the fewest idle."""
    if not tile.slow:
        return threads, 1
    vectors = divide_up(tile.size(tile.fast), lanes)
    lines = tile.size(tile.slow)

    def steps(x: int) -> tuple[int, int]:
        is_short = x * lanes < min(tile.size(tile.fast), SECTOR)
        return divide_up(vectors, x) * divide_up(lines, threads // x) * (1 + is_short), x

    x = min((1 << bit for bit in range(threads.bit_length())), key=steps)
    return x, threads // x
