"""A stage: one Func's loops, with the steps that nest it among others and say where its results are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ingot.index import Leaf, Var
from ingot.ir.combiners import Combiner
from ingot.ir.contractions import Role
from ingot.ir.funcs import Bundle, Func, Map, Reduce, Scan
from ingot.ir.groups import leaves_within_group
from ingot.ir.memory import Memory
from ingot.ir.rewrite import walk
from ingot.ir.values import Load, Read, Value, read
from ingot.machines import Cpu, Machine
from ingot.schedule.factoring import factor_reduction, factor_scan
from ingot.schedule.groups import GroupSplit
from ingot.schedule.hints import HintedNest
from ingot.schedule.launches import earlier
from ingot.schedule.loop_nest import UNROLL
from ingot.schedule.online import go_online
from ingot.schedule.scatters import destination
from ingot.schedule.steps import step
from ingot.schedule.substitution import inline_stage
from ingot.schedule.sums import absorbable
from ingot.schedule.transforms import Drop, ancestry

if TYPE_CHECKING:
    from ingot.schedule.schedule import Schedule


@dataclass(frozen=True)
class Swizzle:
    """Each run of `unit * ways` elements has its chunks of `unit` permuted, by xor with `address // stride % ways`."""

    unit: int
    ways: int
    stride: int


class LoopsOf(NamedTuple):
    stage: Stage
    loops: tuple[Var, ...]


class Tensorized(NamedTuple):
    instruction: str
    loops: tuple[Var, ...]  # that it replaces


class Stage(HintedNest):
    def __init__(self, schedule: Schedule, func: Func) -> None:
        super().__init__(schedule, func)
        self.func = func  # what a `Read` of this stage names
        self.combiner: Combiner | None = func.combiner if isinstance(func, Reduce) else None
        self.running: Combiner | None = func.combiner if isinstance(func, Scan) else None
        self.initial: tuple[Value, ...] = ()  # what a reduction or a scan starts from, if not its identity
        self.decay: tuple[Value, ...] = ()  # what `online` has a sum multiplied by, before each block
        self.decays_along: Var | None = None  # the loop over those blocks
        self.skipping: list[Var] = []  # the loops whose hidden iterations do not run
        self.attach_point: LoopsOf | None = None  # that this stage sits in
        self.memory = Memory.REGISTERS
        self.storage_order: LoopsOf | None = None
        self.swizzled: Swizzle | None = None
        self.tensorized: Tensorized | None = None
        self.slots = 0  # of the ring, if it is pipelined
        self.deferred: Var | None = None  # the loop whose iterations run between the next tile's steps
        self.staggered: Var | None = None  # the loop in which warp groups take turns at the tensor cores

    # Reductions

    @step
    def rfactor(self, positions: Sequence[int]) -> Stage:
        """Returns a new stage that reduces over these loops only. This stage then combines its partial results.

        A scan keeps just these loops in order, and starts each run of them from a scan of those results.
        """
        factored = self._distinct_loops(positions, "rfactor")
        if self.running is not None and factored:
            return factor_scan(self, factored)
        for position, loop in zip(positions, factored, strict=True):
            if loop not in self.reducing:
                reason = "it is not a reduction loop"
                self.refuse(f"rfactor loop {position}", reason, "Choose among those marked `reduce`")
        return factor_reduction(self, factored)

    @step
    def online(self, position: int) -> list[Stage]:
        """Lets the sums of a softmax use this maximum as it grows along a loop over blocks, and rescale when it does.

        Returns four new stages: each block's own maximum, that of the earlier blocks, that of both, and the factor.
        """
        return go_online(self, self._free_loop(position, "go online along"))

    @step
    def absorb(self, addition: Value | str) -> None:
        """Starts this sum from the other operand of an addition, so that summed products share one accumulator."""
        current = self.schedule.resolve(addition)
        if (found := absorbable(self, current)) is None:
            reason = "that is not the only use of this sum, adding to it a value over the same axes"
            self.refuse(f"absorb {self.schedule.spell(addition)}", reason, "Choose such an `add` from `s.definition`")
        start, rest = found
        self.initial = (start,)
        self.schedule.replace(current, rest, after=self)

    # Nesting

    @step
    def compute_at(self, consumer: Stage, position: int) -> None:
        """Computes this stage inside a loop of a stage that uses it, taking over that stage's splits and bindings."""
        if self not in self.schedule.ancestors(consumer):
            reason = f"`{consumer.name}` does not use it"
            self.refuse(f"compute at loop {position} of `{consumer.name}`", reason, "Use compute_with for siblings")
        self.compute_with(consumer, position)

    @step
    def compute_with(self, other: Stage, position: int) -> None:
        """Shares the loops of any other stage, down to and including `position`."""
        shared = tuple(other.loops[: other.loops.index(other.loop_at(position, "share")) + 1])
        outer: Stage | None = other
        while outer is not None:
            if outer is self:
                reason = f"`{other.name}` is this stage, or already inside it"
                self.refuse(f"compute at loop {position} of `{other.name}`", reason, "Nest them in one direction only")
            outer = outer.attach_point.stage if outer.attach_point else None
        self.follow(other, shared if self.history or self.bindings else other.loops)
        self.attach_point = LoopsOf(other, shared)

    @step
    def inline(self) -> None:
        """Has each reader compute what it reads of this stage, which then is no more. A reduction is written out."""
        inline_stage(self)

    @step
    def skip(self, position: int) -> None:
        """Leaves out the iterations of a loop in which a mask hides all the work, for every stage that shares it.

        Those in which it hides nothing run without the mask.
        """
        loop = self._free_loop(position, "skip iterations of")
        if self._on_cpu:
            self.refuse(f"skip iterations of loop {position}", "that takes a GPU", "Leave out the step")
        self.skipping.append(loop)

    # Storage

    @step
    def drop(self, position: int) -> None:
        """Removes a loop that the values do not depend on. Every reader then shares the one copy."""
        loop = self._free_loop(position, "drop")
        axes = ancestry(self.history, self.roots)[loop]
        needed = {leaf for body in self.values for leaf in self._leaves_along(loop, body)}
        needed.update(axis for transform in self.history for axis in transform.given)
        if self.outputs or not axes <= set(self.axes) - needed:
            self.refuse(f"drop loop {position}", "its iterations differ, or are all stored", "Keep the loop")
        self.apply(Drop(loop))

    @step
    def cache(self, value: Value | str, narrow: bool = False) -> Stage:
        """Returns a new stage that holds a value which this stage uses. Its other users read it there too.

        The new stage has all this stage's axes, or with `narrow` only those that the value depends on.
        """
        current = self.schedule.resolve(value)
        if not self.uses(value):
            self.refuse(f"cache {self.schedule.spell(value)}", "it does not use that value", "See `s.definition`")
        axes = tuple(axis for axis in self.roots if axis in current.leaves or not narrow)
        return self.schedule.extract(
            Map(name=self.schedule.fresh_name("cached"), axes=axes, body=current), earlier(self)
        )

    @step
    def cache_read(self, source: Stage | str, which: int = 0) -> Stage:
        """Returns a new stage that copies what this stage reads of a producer, or of an input such as "in0".

        If it reads that in several places, as `x + x.T` does, `which` picks one.
        """
        accesses: dict[Stage | str, list[Value]] = {}
        for value in walk(self.bodies):
            if isinstance(value, Load | Read):
                origin = value.buffer.name if isinstance(value, Load) else self.schedule.stage_of(value.func)
                accesses.setdefault(origin, []).append(value)
        name = getattr(source, "name", source)
        if source not in accesses:
            known = ", ".join(f"`{o.name}`" if isinstance(o, Stage) else repr(o) for o in accesses) or "another stage"
            self.refuse(f"cache {name}", "it does not read that", f"Choose from {known}")
        if which not in range(count := len(accesses[source])):
            self.refuse(f"cache read {which} of {name}", f"it has {count}", "Count them from 0")
        access = accesses[source][which]
        axes = tuple(axis for axis in self.roots if axis in access.leaves or axis.extent.constant == 1)
        return self.schedule.extract(Map(name=self.schedule.fresh_name(f"{name}_cache"), axes=axes, body=access))

    @step
    def cache_write(self) -> Stage:
        """Returns a new stage that takes over the computing, with the loops so far. This stage then only copies."""
        if self.combiner is not None or self.scatter:
            return self.rfactor([at for at, loop in enumerate(self.loops) if loop in self.reducing])
        func = Bundle(name=self.schedule.fresh_name(f"{self.name}_staged"), axes=self.axes, parts=self.bodies)
        staged = self.schedule.insert(func, before=self)
        staged.take_loops_of(self)
        self.copy_from(staged, self.loops)
        return staged

    @step
    def store_in(self, memory: str) -> None:
        """Chooses "registers", "shared" or "global". Readers of a stage in global memory run in a later launch."""
        offered = ["registers", "global"] if self._on_cpu else ["registers", "global", "shared"]
        if memory not in offered:
            reason = f"{self.schedule.machine.name} has no such memory"
            self.refuse(f"use {memory!r} memory", reason, f"Choose from {', '.join(offered)}")
        if self.slots and memory != "shared":
            self.refuse(f"use {memory!r} memory", "it is pipelined, into shared memory", "Leave out one of the steps")
        self.memory = Memory(memory)

    @step
    def order_storage(self, order: Sequence[int] | Stage) -> None:
        """Lays out the stored loops in this order, or as the loops of another stage over the same axes."""
        if not isinstance(order, Stage):
            chosen = self._distinct_loops(order, "order the storage by")
            self.storage_order = LoopsOf(self, (*(loop for loop in self.loops if loop not in chosen), *chosen))
        elif set(order.roots) != set(self.axes):
            self.refuse(f"take the layout of `{order.name}`", "their axes differ", "Give a list of positions instead")
        else:
            self.storage_order = LoopsOf(order, tuple(order.loops))

    @step
    def swizzle(self, unit: int, ways: int, stride: int) -> None:
        """Permutes chunks of `unit` elements among `ways` places, differently every `stride` elements.

        A column of the stored tile then lies in different banks of shared memory.
        """
        if min(unit, ways, stride) < 1 or ways.bit_count() > 1 or stride % (unit * ways):
            advice = "Make `ways` a power of two, and `stride` a multiple of `unit * ways`"
            self.refuse(f"swizzle by ({unit}, {ways}, {stride})", "that is no permutation", advice)
        self.swizzled = Swizzle(unit, ways, stride)

    # Special instructions

    @step
    def tensorize(self, position: int, instruction: str) -> None:
        """Has one instruction do the loops from `position` on: "wgmma" or "mma" for a product, "tma" for a copy.

        Compiling refuses it unless those loops, and the layouts that they touch, say what the instruction does.
        """
        machine = self.schedule.machine
        action = f"run loop {position} as {instruction!r}"
        offered = _instructions_of(machine)
        if instruction not in offered:
            self.refuse(action, f"{machine.name} has no such instruction", f"It has {', '.join(offered) or 'none'}")
        if (instruction == "tma") != (self.combiner is None):
            advice = 'Use "tma" for a copy, and the others for a product'
            self.refuse(action, "that is for another kind of stage", advice)
        inner = self.loops[self.loops.index(self._free_loop(position, "tensorize")) :]
        inner = [loop for loop in inner if not self.is_parallel(loop)]
        for loop in inner:
            self._require_constant(loop, action)
        self.bindings |= dict.fromkeys(inner, UNROLL)
        self.tensorized = Tensorized(instruction, tuple(inner))

    @step
    def pipeline(self, slots: int) -> None:
        """Has a warp group of its own compute this stage, up to `slots` iterations ahead of its readers.

        The stage goes into a ring in shared memory, with zeros wherever a ragged split runs out of range.
        """
        if self._on_cpu or slots < 1:
            self.refuse(f"be pipelined over {slots} slots", "that takes a GPU and a slot", "Use compute_at alone")
        self.memory = Memory.SHARED
        self.slots = slots

    @step
    def defer(self, position: int) -> None:
        """Runs the loops that end a tile's work one tile late, with some of that tile's pipelined steps in each
        iteration of this one. The tensor cores then work on while an epilogue waits for memory.
        """
        loop = self.loop_at(position, "defer")
        if self._on_cpu or self.is_parallel(loop):
            self.refuse(f"defer loop {position}", "that takes a GPU and a loop of one thread", "Leave out the step")
        self.deferred = loop

    @step
    def stagger(self, position: int) -> None:
        """Has the warp groups take turns at the wgmmas of a pipelined loop. One's run beside the others' other work."""
        loop = self.loop_at(position, "stagger")
        if self._on_cpu or self.is_parallel(loop):
            self.refuse(f"stagger loop {position}", "that takes a GPU and a loop of one thread", "Leave out the step")
        self.staggered = loop

    # What the steps are made of

    @property
    def values(self) -> tuple[Value, ...]:
        """All that it computes."""
        return self.bodies + self.initial + self.decay + destination(self)

    @property
    def reads(self) -> list[Read]:
        return [value for value in walk(self.values) if isinstance(value, Read)]

    def _leaves_along(self, loop: Var, value: Value) -> frozenset[Leaf]:
        """The rows of one tile share their group."""
        is_in_tile = any(isinstance(each, GroupSplit) and each.results[1] is loop for each in self.history)
        return leaves_within_group(value) if is_in_tile else value.leaves

    def uses(self, value: Value | str) -> bool:
        return self.schedule.resolve(value) in walk(self.bodies)

    def overwrites(self, other: Stage) -> bool:
        """Whether this stage stores to a buffer whose old contents `other` loads."""
        written = {output.buffer for output in self.outputs} & self.schedule.fusion.updated
        values = walk(other.values) if written else []
        return any(isinstance(value, Load) and value.buffer in written for value in values)

    def copy_from(self, source: Stage, loops: list[Var]) -> None:
        """Makes this stage a reader of `source`, at the same point, that keeps these of its loops."""
        self.roots = source.axes
        self.loops = list(loops)
        self.bodies = tuple(read(source.func, source.axes, part) for part in range(len(self.bodies)))
        self.reducing &= set(loops)
        self.bindings = {loop: binding for loop, binding in self.bindings.items() if loop in loops}
        derived = set(self.roots)
        history = []
        for transform in self.history:
            if derived.issuperset(transform.sources):
                derived.update(transform.results)
                history.append(transform)
        self.history = history

    def __repr__(self) -> str:
        inside = self.attach_point
        place = f", inside {len(inside.loops)} loops of {inside.stage.name}" if inside else ""
        lines = [f"{self.name} ({self.memory.value}{place})"]
        for at, loop in enumerate(self.loops):
            lines.append(f"  {at}: {loop} < {loop.extent}  {' '.join(self._marks(loop))}".rstrip())
        return "\n".join(lines)

    def _marks(self, loop: Var) -> list[str]:
        marks = [role.value for role in Role if role in self.roles(loop)]
        marks += [mark for mark, loops in (("reduce", self.reducing), ("ordered", self.ordered)) if loop in loops]
        if self.tensorized and loop in self.tensorized.loops:
            return [*marks, self.tensorized.instruction]
        return [*marks, self.bindings.get(loop, "")]


def _instructions_of(machine: Machine) -> tuple[str, ...]:
    if isinstance(machine, Cpu):
        return ()
    return (*sorted(machine.features.matrix_instructions), *["tma"] * machine.features.tma)
