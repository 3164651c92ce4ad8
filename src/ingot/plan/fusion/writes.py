"""A write to a region is a root like any other, whose result is stored in that region.

So it can share a kernel with what computes its value, and with other writes. No point of a kernel can wait for another,
so whatever else that kernel does to the same memory must provably stay out of the region.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ingot.index import Expr, dot
from ingot.ir.funcs import Func, Input, Map, View
from ingot.ir.graph import Node, Update, Write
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
    indices: tuple[Expr, ...] | None  # None for anywhere
    is_write: bool = False
    region: Region | None = None  # of a write to a part

    def may_overwrite(self, other: "_Touch") -> bool:
        if not self.is_write or self.memory is not other.memory:
            return False
        return self.region is None or other.indices is None or not self.region.misses(other.indices)


class Writes:
    """The updates of one graph."""

    def __init__(self, nodes: list[Node]) -> None:
        self.memory: dict[Func, Func] = {}  # for each version of an updated tensor, the first
        self.roots: dict[Write, Map] = {}
        self.parts: dict[Func, Input] = {}  # for each of those roots, what stands for its region in a kernel
        for node in nodes:
            if isinstance(node, Input) and isinstance(update := node.handle, Update):
                self.memory[node] = self.memory.setdefault(update.destination, update.destination)
                if isinstance(update, Write):
                    self._add(update, node)
        self.aliases = aliases_of(self.memory, nodes)
        self._shown: dict[Any, set[Func]] = {}  # the memory that each alias may show
        for version, aliases in self.aliases.items():
            for alias in aliases:
                self._shown.setdefault(alias, set()).add(self.memory[version])
        self._touches: dict[Func, list[_Touch]] = {}

    def _add(self, write: Write, result: Input) -> None:
        value: View = write.args[1]
        alike: dict[str, Any] = {"axes": value.axes, "strides": write.region.strides, "device": result.device}
        root = self.roots[write] = Map(
            name=f"{result.name}_part", body=value.at(value.axes), origin=write.origin, **alike
        )
        self.parts[root] = Input(name=f"{result.name}_region", handle=write, dtype=result.dtype, **alike)

    def definitions(self, write: Write, definition: Definition) -> Iterator[tuple[Func, Definition]]:
        """The write's root, and before it another that computes the value aside, if that needs more of the region
        than the one element that it replaces."""
        root = self.roots[write]
        old = write.destination
        own = dot(write.region.indices, old.layout)

        def in_step(_: Value, value: Value) -> Value:
            is_own = isinstance(value, Read) and value.func is old and dot(value.indices, old.layout) is own
            return read(self.parts[root], root.axes, 0, value.mask) if is_own else value  # type: ignore[attr-defined]

        direct = replace(definition, bodies=rewrite(definition.bodies, in_step))
        store = _Touch(root, self.memory[old], None, True, write.region)
        if any(map(store.may_overwrite, self._reads(root, direct))):
            aside = Map(name=f"{root.name}_value", axes=root.axes, body=root.body, device=root.device)
            yield aside, definition
            direct = Definition((read(aside, aside.axes),), {}, reduces=False)
        yield root, direct

    def objection(self, first: Group, second: Group) -> Objection | None:
        if not self.memory:
            return None
        ours, theirs = (list(self._touched_by(group)) for group in (first, second))
        for stores, others in ((ours, theirs), (theirs, ours)):
            for store in (touch for touch in stores if touch.is_write):
                if other := next(filter(store.may_overwrite, others), None):
                    return Objection("{} writes elements of {} that {} also uses", store.root, store.memory, other.root)
        return None

    def _touched_by(self, group: Group) -> Iterator[_Touch]:
        for member in group.members:
            root = member.func
            if root not in self._touches:
                touches = self._touches[root] = list(self._reads(root, member.definition))
                if root in self.parts:
                    write: Any = self.parts[root].handle
                    touches.append(
                        _Touch(root, self.memory[write.destination], write.region.indices, True, write.region)
                    )
                elif (whole := member.destination or root) in self.memory:
                    touches.append(_Touch(root, self.memory[whole], None, True))
            yield from self._touches[root]

    def _reads(self, root: Func, definition: Definition) -> Iterator[_Touch]:
        for access in reads_in(definition.bodies):
            if access.func in self.memory:
                yield _Touch(root, self.memory[access.func], access.indices)
            yield from (_Touch(root, memory, None) for memory in self._shown.get(access.func, ()))
