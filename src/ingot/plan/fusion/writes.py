"""A write to a region is a root like any other, whose result is stored in that region.

So it can share a kernel with what computes its value, and with other writes. The kernel gets the region as a buffer of
its own, and the steps of a loop compile once. No other buffer of that kernel may overlap it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from ingot.index import ZERO, dot
from ingot.ir.funcs import Func, Input, Map, View
from ingot.ir.graph import Node, Update, Write
from ingot.ir.groups import row_groups
from ingot.ir.regions import Region
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Read, Value, read
from ingot.plan.aliases import aliases_of
from ingot.plan.fusion.group import Group
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.strategies.proposal import Objection


@dataclass(frozen=True)
class _Touch:
    """A root's access to memory that is updated in place."""

    root: Func
    memory: Func
    is_write: bool
    region: Region | None = None  # None for the whole

    def collides(self, other: "_Touch", may_interleave: bool) -> bool:
        if self.memory is not other.memory or not (self.is_write or other.is_write):
            return False
        if self.region is None or other.region is None:
            return True
        are_apart = self.region.lies_apart_from(other.region)
        return not (are_apart or (may_interleave and self.region.misses(other.region.indices)))


class Writes:
    """The updates of one graph."""

    def __init__(self, nodes: list[Node]) -> None:
        self.memory: dict[Func, Func] = {}  # for each version of an updated tensor, the first
        self.roots: dict[Write, Map] = {}
        self.of_root: dict[Func, Write] = {}
        self.parts: dict[Func, Input] = {}  # for each of those roots, what stands for its region in a kernel
        for node in nodes:
            if isinstance(node, Input) and isinstance(update := node.handle, Update):
                self.memory[node] = self.memory.setdefault(update.destination, update.destination)
                if isinstance(update, Write):
                    self._add(update, node)
        self.aliases = aliases_of(self.memory, nodes)
        self._shown = {version: {first} for version, first in self.memory.items()}  # the memory that a Func may show
        for version, aliases in self.aliases.items():
            for alias in aliases:
                self._shown.setdefault(alias, set()).add(self.memory[version])

    def _add(self, write: Write, result: Input) -> None:
        value: View = write.args[1]
        alike: dict[str, Any] = {"axes": value.axes, "strides": write.region.strides, "device": result.device}
        root = Map(name=f"{result.name}_part", body=value.at(value.axes), origin=write.origin, **alike)
        self.roots[write] = root
        self.of_root[root] = write
        self.parts[root] = Input(name=f"{result.name}_region", handle=write, dtype=result.dtype, **alike)

    def definitions(self, write: Write, definition: Definition) -> Iterator[tuple[Func, Definition]]:
        """The write's root. If it needs more old elements than the one that it replaces, its value comes first."""
        root = self.roots[write]
        old = write.destination
        own = dot(write.region.indices, old.layout)

        def in_step(_: Value, value: Value) -> Value:
            if isinstance(value, Read) and value.func is old and dot(value.indices, old.layout) is own:
                return read(self.parts[root], root.axes, 0, value.mask)
            return value

        direct = replace(definition, bodies=rewrite(definition.bodies, in_step))
        if any(self.memory[old] in self._shown.get(access.func, ()) for access in reads_in(direct.bodies)):
            aside = Map(name=f"{root.name}_value", axes=root.axes, body=root.body, device=root.device)
            yield aside, definition
            direct = Definition((read(aside, aside.axes),), {}, reduces=False)
        yield root, direct

    def objection(self, first: Group, second: Group) -> Objection | None:
        if not self.memory:
            return None
        ours, theirs = list(self._touches(first)), list(self._touches(second))
        union = Group(first.members + second.members)
        are_grouped = all(row_groups(member.definition.bodies) for member in union.products)  # or there are none
        may_interleave = are_grouped and union.accesses.keys().isdisjoint(map(self.parts.get, union.accesses))
        # Writes that interleave in either group already must be allowed to in the union.
        stores = [] if may_interleave else [touch for touch in ours + theirs if touch.region]
        for a, b in (*product(ours, theirs), *combinations(stores, 2)):
            if a.collides(b, may_interleave):
                return Objection("{} and {} overlap in {}, which is written in place", a.root, b.root, a.memory)
        return None

    def in_shared_buffers(self, group: Group) -> Group:
        """Regions that interleave, as columns do, are written through one buffer for all of their tensor."""
        stores = [touch for touch in self._touches(group) if touch.region]
        interleaved = {a.memory for a, b in combinations(stores, 2) if a.collides(b, may_interleave=False)}
        if not interleaved:
            return group
        members = {member.func: member for member in group.members}
        buffers: dict[Func, Input] = {}
        for store in (touch for touch in stores if touch.memory in interleaved):
            memory, write, member = store.memory, self.of_root[store.root], members[store.root]
            whole = replace(write, region=Region(memory.shape, memory.axes, memory.layout, ZERO))
            buffer = replace(self.parts[store.root], axes=memory.axes, strides=memory.layout, handle=whole)
            access = replace(member.write, address=member.write.address + write.region.offset)
            members[store.root] = replace(member, destination=buffers.setdefault(memory, buffer), write=access)
        return Group(list(members.values()))

    def _touches(self, group: Group) -> Iterator[_Touch]:
        for member in group.members:
            root = member.func
            for access in member.reads:
                yield from (_Touch(root, memory, is_write=False) for memory in self._shown.get(access.func, ()))
            if write := self.of_root.get(root):
                yield _Touch(root, self.memory[write.destination], is_write=True, region=write.region)
            elif (whole := member.destination or root) in self.memory:
                yield _Touch(root, self.memory[whole], is_write=True)
