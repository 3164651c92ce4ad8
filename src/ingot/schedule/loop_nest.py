"""The loops of one Func, and the steps that shape them and bind them to hardware.

A position counts the loops from 0, outermost first. A negative one counts from the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from ingot.errors import ScheduleError
from ingot.index import ONE, ZERO, Loaded, Var, as_expr, ceildiv, stride_of
from ingot.ir.contractions import Role
from ingot.ir.funcs import Func, Scan, Scattered
from ingot.ir.fusion import domain
from ingot.ir.groups import TILE_HEIGHTS, row_groups
from ingot.ir.values import Load
from ingot.machines import Cpu, Machine
from ingot.schedule.groups import Bands, GroupSplit
from ingot.schedule.steps import step
from ingot.schedule.transforms import (
    Bound,
    Drop,
    Merge,
    Reverse,
    Shift,
    Sort,
    Split,
    Transform,
    Zigzag,
    ancestry,
    unwind,
)

if TYPE_CHECKING:
    from ingot.schedule.schedule import Schedule

GRID_AXES = ("block.x", "block.y", "block.z")  # along which blocks cannot meet
BLOCK_AXES = ("cluster", *GRID_AXES)  # the first varies fastest
THREAD_AXES = ("thread.x", "thread.y", "thread.z", "thread.w")
PRODUCER = "producer"  # the threads of the warp group that computes pipelined stages
UNROLL = "unroll"
VECTOR = "vector"
MOST_UNROLLED = 1024  # iterations of a loop that is written out, which bounds the time to compile it


class LoopNest:
    """The part of a `Stage` that knows nothing of other stages, or of where results are kept."""

    def __init__(self, schedule: Schedule, func: Func) -> None:
        self.schedule = schedule
        self.name = func.name
        self.axes = func.axes  # what a read of the stage gives an index for
        self.roots = domain(func)  # what the bodies are written in, and the loops derive from
        self.loops = list(self.roots)
        self.scatter = func.op if isinstance(func, Scattered) else None  # its loops over updates run in any order
        self.reducing = set() if self.scatter else set(self.roots) - set(self.axes)
        # What must run in order: a scan's axes, and on the CPU those along which a scatter's updates can collide.
        self.ordered_axes = set(func.along if isinstance(func, Scan) else ())
        self.ordered = set(self.ordered_axes)  # the loops
        self.history: list[Transform] = []
        self.bindings: dict[Var, str] = {}  # a hardware axis, UNROLL or VECTOR
        self.combined_along: Var | None = None  # the loop of `combine_runs`
        self.jammed: list[Var] = []  # the unrolled loops whose iterations are written out side by side

    @step
    def split(self, position: int, factor: int, inner: bool = True) -> None:
        """Makes two loops of one. The inner has `factor` iterations, or the outer if `inner` is false."""
        loop = self._free_loop(position, "split")
        if not 0 < factor < 2**31:
            self.refuse(f"split loop {position}", f"the factor is {factor!r}", "Give one from 1 to 2**31 - 1")
        extents = ceildiv(loop.extent, factor), as_expr(factor)
        self.apply(Split(loop, *(extents if inner else extents[::-1])))

    @step
    def merge(self, first: int, last: int | None = None) -> None:
        """Makes one loop of those from `first` to `last`, inclusive. By default `last` is the next loop."""
        start = self.loops.index(self._free_loop(first, "merge"))
        stop = self.loops.index(self._free_loop(start + 1 if last is None else last, "merge"))
        loops = tuple(self._free_loop(at, "merge") for at in range(start, stop + 1))
        if not loops:
            self.refuse(f"merge loops {first} to {last}", "the first is inside the last", "Swap the positions")
        action = f"merge loops {start} to {stop}"
        if len({loop in self.reducing for loop in loops}) > 1:
            reason = "some are reduction loops and some are not"
            self.refuse(action, reason, "Turn the reduction loops into plain ones with rfactor")
        if len({loop in self.ordered for loop in loops}) > 1:
            self.refuse(action, "only some must run in order", "Keep them apart")
        if len(loops) > 1:
            self.apply(Merge(loops))

    @step
    def reorder(self, order: Sequence[int]) -> None:
        """Puts the loops at these positions into this order. The others stay where they are."""
        chosen = self._distinct_loops(order, "reorder")
        for at, loop in zip(sorted(map(self.loops.index, chosen)), chosen, strict=True):
            self.loops[at] = loop

    @step
    def bound(self, position: int, most: int) -> None:
        """Runs a loop of symbolic extent up to a constant, so that it can be unrolled and its values held."""
        loop = self._free_loop(position, "bound")
        if not loop.extent.hi <= most < 2**62:
            known = "has no known maximum" if math.isinf(loop.extent.hi) else f"can reach {loop.extent.hi}"
            self.refuse(f"bound loop {position}", f"its extent {loop.extent} {known}", "Split it instead")
        self.apply(Bound(loop, as_expr(most)))

    @step
    def reverse(self, position: int) -> None:
        """Runs a loop from its last iteration to its first."""
        self.apply(Reverse(self._free_loop(position, "reverse")))

    @step
    def zigzag(self, position: int, run: int) -> None:
        """Reverses every other run of so many iterations, so that work of falling size is dealt out evenly."""
        loop = self._free_loop(position, "zigzag")
        if not 0 < run < 2**31:
            self.refuse(f"zigzag loop {position}", f"a run has {run} iterations", "Give a positive number below 2**31")
        self.apply(Zigzag(loop, run))

    @step
    def sort(self, position: int) -> None:
        """Runs the tiles of a chain's rows longest first, where a table on the device lists them so."""
        loop = self._free_loop(position, "sort")
        action = f"sort loop {position}"
        tile = self.schedule.fusion.tile
        if tile is None or (order := tile.order) is None:
            self.refuse(action, "no table lists its iterations", "Leave out the step")
        assert isinstance(order.entry, Load)
        sort = Sort(loop, order.rank, order.entry)
        if loop is not Split(tile.rows, order.rank.extent, as_expr(order.rows)).results[0]:
            self.refuse(action, f"the table lists tiles of {order.rows} rows", f"Split {tile.rows} by that first")
        if not self._can_apply(sort):
            self.refuse(action, "the table differs along axes that are no longer loops", "Sort before you merge")
        self.apply(sort)

    @step
    def split_groups(self, position: int, rows: int) -> None:
        """Splits the rows of a grouped matmul into tiles of so many, none of which spans two groups."""
        loop = self._free_loop(position, "split")
        action = f"split loop {position} by groups"
        values = unwind(self.history, {each: each * 1 for each in self.loops})
        groups = row_groups(self.schedule.fusion.values)
        group = next((each for each in groups if each.row.substitute(values) is loop * 1), None)
        if group is None:
            self.refuse(action, "it does not run over rows that come in groups", "Use split")
        if rows not in TILE_HEIGHTS:
            self.refuse(action, f"no table lists tiles of {rows!r} rows", f"Choose from {list(TILE_HEIGHTS)}")
        self.apply(GroupSplit(loop, group, rows))

    @step
    def band(self, position: int, width: int) -> None:
        """Merges a loop over the tiles of groups with the next loop, and walks them in bands of so many tiles."""
        tiles = self._free_loop(position, "band")
        other = self._free_loop(self.loops.index(tiles) + 1, "band")
        action = f"walk loop {position} in bands"
        split = next((each for each in self.history if isinstance(each, GroupSplit) and each.results[0] is tiles), None)
        if split is None or other in self.reducing:
            self.refuse(
                action, "that takes the tiles of split_groups, and then a loop that does not reduce", "Use merge"
            )
        if not 0 < width <= MOST_UNROLLED:
            self.refuse(action, f"a band has {width!r} tiles", f"Give from 1 to {MOST_UNROLLED}")
        self.apply(Bands(split, other, width))

    @step
    def align(self, position: int, buffer: str, lanes: int) -> None:
        """Starts an axis early, with masked iterations, so that it starts on a multiple of `lanes` in a buffer."""
        axis = self._free_loop(position, "align")
        action = f"align loop {position} to {buffer!r}"
        if not 0 < lanes <= MOST_UNROLLED:
            self.refuse(action, f"there are {lanes} lanes", f"Give from 1 to {MOST_UNROLLED}")
        along = [address for address in self.schedule.fusion.addresses(buffer) if stride_of(address, axis) is ONE]
        if axis not in self.roots or not along or any(isinstance(leaf, Loaded) for leaf in along[0].leaves):
            reason = "it is not an axis that runs along that buffer, from a start that is known beforehand"
            self.refuse(action, reason, "Take align first, and see `s.definition` for the addresses")
        if (lead := along[0].substitute({axis: ZERO}) % lanes) is ZERO:
            return
        if not self._can_apply(shift := Shift(axis, lead, lanes)):
            reason = f"its start {lead} varies within one result, or it has aligned or dropped another loop"
            self.refuse(action, reason, "Leave it as it is")
        self.apply(shift)

    @step
    def parallelize(self, position: int, axis: str) -> None:
        """Runs a loop's iterations on different blocks or threads. On the CPU, a block is a task for one core."""
        loop = self._free_loop(position, "parallelize")
        action = f"bind loop {position} to {axis}"
        offered = _axes_of(self.schedule.machine)
        if axis not in offered:
            self.refuse(action, f"{self.schedule.machine.name} has no such axis", f"Choose from {', '.join(offered)}")
        if axis in self.bindings.values():
            self.refuse(action, "another of its loops has that axis", "Merge the two loops, or choose another axis")
        if loop in self.ordered and axis not in ("cluster", *THREAD_AXES):
            self.refuse(action, "its iterations must run in order", "Choose a loop that is not marked `ordered`")
        if axis == PRODUCER and loop in self.reducing:
            self.refuse(action, "it is a reduction loop, and no reduction is pipelined", "Use thread.x")
        if not self.can_take(loop, axis):
            advice = 'Take the other reduction loops out with rfactor, and give that stage store_in("global")'
            self.refuse(action, "it is a reduction loop, and blocks cannot combine their results", advice)
        if axis not in GRID_AXES:
            self._require_constant(loop, action)
        self.bindings[loop] = axis

    @step
    def unroll(self, position: int) -> None:
        loop = self._free_loop(position, "unroll")
        self._require_constant(loop, f"unroll loop {position}")
        self.bindings[loop] = UNROLL

    @step
    def jam(self, position: int) -> None:
        """Unrolls a loop into the vector loop inside it, so that its iterations load and compute alike things once."""
        loop = self._free_loop(position, "jam")
        self._require_constant(loop, f"jam loop {position}")
        if loop in self.reducing | self.ordered:
            self.refuse(f"jam loop {position}", "its iterations depend on each other", "Unroll it instead")
        self.bindings[loop] = UNROLL
        self.jammed.append(loop)

    @step
    def vectorize(self, position: int) -> None:
        """On the CPU, runs the innermost loop as vector lanes. On a GPU, unrolls it and widens its memory accesses."""
        loop = self._free_loop(position, "vectorize")
        action = f"vectorize loop {position}"
        self._require_constant(loop, action)
        if loop is not self.loops[-1]:
            self.refuse(action, "it is not the innermost loop", "Reorder it to the end")
        if loop in self.ordered and not self.can_take(loop, VECTOR):
            self.refuse(action, "its iterations must run in order", "Unroll it instead")
        if not self.can_take(loop, VECTOR):
            self.refuse(action, "the lanes of a reduction loop share one accumulator", "Give each its own with rfactor")
        self.bindings[loop] = VECTOR

    @step
    def combine_runs(self, position: int) -> None:
        """Combines a scatter's consecutive updates of one element in registers, so that each run takes one atomic."""
        loop = self.loop_at(position, "combine runs along")
        action = f"combine runs along loop {position}"
        if self.scatter in (None, "set"):
            self.refuse(action, "it is no scatter within rows that combines its updates", "Leave out the step")
        if self.bindings.get(loop) not in (UNROLL, VECTOR):
            self.refuse(action, "a run waits in registers, which takes an unrolled loop", "Unroll it first")
        self.combined_along = loop

    # What the steps are made of

    @property
    def _on_cpu(self) -> bool:
        return isinstance(self.schedule.machine, Cpu)

    def roles(self, loop: Var) -> set[Role]:
        """In a fusion with matmuls: both halves of a split have their parent's roles, and a merge has the union."""
        axes = ancestry(self.history, self.roots)[loop]
        return {role for axis, role in self.schedule.roles.items() if axis in axes}

    def is_parallel(self, loop: Var) -> bool:
        return self.bindings.get(loop) in (*BLOCK_AXES, *THREAD_AXES, PRODUCER)

    def can_take(self, loop: Var, binding: str) -> bool:
        if binding == VECTOR:
            return not (self._on_cpu and loop in self.reducing | self.ordered)
        if loop in self.ordered and binding not in (UNROLL, "cluster", *THREAD_AXES):
            return False
        taken = binding != UNROLL and binding in self.bindings.values()
        return not taken and not (binding in (*GRID_AXES, PRODUCER) and loop in self.reducing)

    def required_order(self) -> list[Var]:
        """The ordered loops, nested so that they run through the ordered axes from first to last."""
        order = [axis for axis in self.roots if axis in self.ordered_axes]
        for transform in self.history:
            if (first := transform.sources[0]) not in order:
                continue
            span = slice(order.index(first), order.index(first) + len(transform.sources))
            if isinstance(transform, Reverse | Zigzag | Sort | Drop) or tuple(order[span]) != transform.sources:
                reason = "its elements would no longer come in order"
                self.refuse(f"reverse, zigzag, drop or merge loop {first}", reason, "Leave out that step")
            order[span] = transform.results
        return [loop for loop in order if loop in self.ordered]

    def take_loops_of(self, other: LoopNest) -> None:
        self.loops = list(other.loops)
        self.history = list(other.history)
        self.bindings = dict(other.bindings)

    def apply(self, transform: Transform) -> None:
        at = min(map(self.loops.index, transform.sources))
        self.loops = [loop for loop in self.loops if loop not in transform.sources]
        self.loops[at:at] = transform.results
        if transform.sources[0] in self.reducing:
            self.reducing = self.reducing - set(transform.sources) | set(transform.results)
        if transform.sources[0] in self.ordered:
            self.ordered = self.ordered - set(transform.sources) | set(transform.results)
        self.history.append(transform)

    def follow(self, reference: LoopNest, loops: Sequence[Var]) -> None:
        """Takes on as many of these loops of `reference` as it has the axes for, outermost, with their bindings."""
        needed = set(loops)
        replay = []
        for transform in reversed(reference.history):
            if needed.intersection(transform.results):
                needed.update(transform.sources)
                replay.append(transform)
        for transform in reversed(replay):
            free = all(source in self.loops and source not in self.bindings for source in transform.sources)
            if free and self._can_apply(transform):
                self.apply(transform)
        self.loops.sort(key=lambda loop: loops.index(loop) if loop in loops else len(loops))
        for loop in self.loops:
            binding = reference.bindings.get(loop) if loop in loops else None
            if binding == VECTOR and (loop is not self.loops[-1] or not self.can_take(loop, VECTOR)):
                binding = UNROLL
            if binding and loop not in self.bindings and self.can_take(loop, binding):
                self.bindings[loop] = binding

    def _can_apply(self, transform: Transform) -> bool:
        if isinstance(transform, Sort):  # `unwind` then knows the given axes in time
            return set(transform.given) <= set(self.loops) - self.reducing
        if not isinstance(transform, Shift):
            return len({(source in self.reducing, source in self.ordered) for source in transform.sources}) == 1
        # An accumulator must stand for the same result in every iteration of the reduction loops.
        steady = self.roots if transform.axis in self.reducing else set(self.axes).intersection(self.roots)
        if self.ordered_axes:  # and a scan's for the same row
            steady = {*steady} - (self.ordered_axes - {transform.axis})
        is_first = not any(isinstance(earlier, Shift | Drop) for earlier in self.history)
        return is_first and {transform.axis, *transform.given} <= set(steady)

    def loop_at(self, position: int, action: str) -> Var:
        if type(position) is not int or not -len(self.loops) <= position < len(self.loops):
            self.refuse(f"{action} loop {position!r}", f"it has {len(self.loops)} loops", "Print the stage to see them")
        return self.loops[position]

    def _free_loop(self, position: int, action: str) -> Var:
        loop = self.loop_at(position, action)
        if loop in self.bindings:
            reason = f"it is already {self.bindings[loop]}"
            self.refuse(f"{action} loop {position}", reason, "Bind each loop last, once")
        return loop

    def _distinct_loops(self, positions: Sequence[int], action: str) -> tuple[Var, ...]:
        loops = tuple(self.loop_at(position, action) for position in positions)
        if len(set(loops)) < len(loops):
            self.refuse(f"{action} loops {list(positions)}", "a loop is named twice", "Name each once")
        return loops

    def _require_constant(self, loop: Var, action: str) -> None:
        if loop.extent.constant is None:
            self.refuse(action, f"its extent {loop.extent} is symbolic", "Split it or bound it first")
        if loop.extent.hi > MOST_UNROLLED:
            self.refuse(action, f"its extent {loop.extent} is over {MOST_UNROLLED}", "Split it first")

    def refuse(self, action: str, reason: str, advice: str) -> NoReturn:
        raise ScheduleError(f"`{self.name}` cannot {action}: {reason}. {advice}.")


def _axes_of(machine: Machine) -> tuple[str, ...]:
    if isinstance(machine, Cpu):
        return GRID_AXES
    return (*(BLOCK_AXES if machine.has_clusters else GRID_AXES), *THREAD_AXES, PRODUCER)
