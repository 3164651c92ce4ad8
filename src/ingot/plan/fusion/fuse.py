"""Joins groups greedily: first those that would otherwise pass the most bytes through memory."""

from collections import Counter
from collections.abc import Iterator

from ingot import strategies
from ingot.ir.funcs import Func, Input
from ingot.ir.graph import Argument, Call
from ingot.ir.groups import GroupTable
from ingot.ir.plan import Note, Topic
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.dependencies import Task
from ingot.plan.fusion.group import Group, align
from ingot.plan.fusion.legality import objections
from ingot.plan.fusion.memo import Memo
from ingot.plan.fusion.pricing import JoinPricer, Prices
from ingot.plan.fusion.topological_order import Order
from ingot.plan.memory.crowding import Crowding
from ingot.strategies.problem import power_of_two_above
from ingot.strategies.proposal import Objection

NEAREST_SIBLINGS = 6  # how many of a tensor's later readers each reader is tried with, which keeps planning linear


def _name(node: Task) -> str:
    while isinstance(node, Call) and not node.is_library and node.args and isinstance(node.args[0], Call):
        node = node.args[0]  # the call whose result it picks
    if isinstance(node, Group):
        return str(node)
    return node.origin.op if isinstance(node, Call) and node.origin else "a step on the host"


class Fuser:
    def __init__(
        self, order: Order[Task], boundary: Boundary, context: Context, memo: Memo, crowding: Crowding | None
    ) -> None:
        self.crowding = crowding
        self.order = order
        self.aliases = boundary.aliases
        self.writes = boundary.writes
        self._pricer = JoinPricer(boundary, Prices(context, memo))
        self.context = context
        self.memo = memo
        groups = [node for node in order.sorted() if isinstance(node, Group)]
        self._group_of = {group.members[0].func: group for group in groups}
        self._refused: dict[tuple[Group, Group], Objection] = {}
        candidates = sorted(self._candidates(groups), key=lambda candidate: -candidate[0])
        self._pairs = list(dict.fromkeys((a, b) for _, a, b in candidates))

    def run(self) -> list[Note]:
        """Fuses, and returns why the neighbours that remain are apart."""
        while sum(self._join(self._group_of[a], self._group_of[b]) for a, b in self._pairs):
            pass
        self._fuse_horizontally()
        pairs = [pair for pair in self._refused if all(group in self.order.position for group in pair)]
        return [
            Note(Topic.FUSION, tuple(group.members[0].func.name for group in pair), str(self._refused[pair]))
            for pair in pairs
        ]

    def _fuse_horizontally(self) -> None:
        """Lets unrelated elementwise groups of one shape share a launch, where they are too few for a batch."""
        latest: dict[object, Group] = {}
        groups = [node for node in self.order.sorted() if isinstance(node, Group)]
        updates = {group for group in groups if group.updates_in_place}
        small = list(filter(self._is_small, groups))
        alike = Counter(map(self._spelling_if_free, small))
        for group in small:
            costs = self.context.costs(group.device)
            spelling = self._spelling_if_free(group)
            if (
                max(len(updates) * (group in updates), alike[spelling] * bool(spelling))
                >= costs.memory.least_batch_rows
            ):
                continue  # a long list, such as an optimiser's or a model's weights, makes fewer kernels as a batch
            func = group.members[0].func
            kind = group.device, func.shape, func.layout
            earlier = latest.get(kind)
            latest[kind] = group
            if earlier is None or (earlier, group) in self._refused:
                continue
            fits = len(earlier.accesses) + len(group.accesses) <= costs.fusion.most_horizontal_tensors
            if fits and self._join(earlier, group):
                latest[kind] = self._group_of[func]
            self._refused.pop((earlier, group), None)  # they are no neighbours

    def _spelling_if_free(self, group: Group) -> tuple[str, ...]:
        """Its ops, if it reads only the program's arguments, or nothing reads it. Such launches can be gathered."""
        sources = group.accesses.keys() - {member.func for member in group.members}
        is_early = all(isinstance(func, Input) and isinstance(func.handle, Argument) for func in sources)
        return tuple(origin.op for origin in group.origins) if is_early or self.order.is_last(group) else ()

    def _is_small(self, group: Group) -> bool:
        """Whether a GPU takes about as long to start it as to run it, and all its tensors lie alike."""
        machine = self.context.machine(group.device)
        if not isinstance(machine, Gpu) or group.reduces:
            return False
        own = group.members[0].write.address
        addresses = (access.address for found in group.accesses.values() for access in found)
        if not all(address is own or address.constant is not None for address in addresses):
            return False
        # Rounded, so that no plan depends on the last digits of a measured rate.
        most_bytes = power_of_two_above(machine.rates.launch_bytes)
        return sum(self._bytes(group, func) for func in group.accesses) <= most_bytes

    def _candidates(self, groups: list[Group]) -> Iterator[tuple[float, Func, Func]]:
        """A root with each of its readers, and readers of one tensor with each other, by the bytes that it saves."""
        readers: dict[Func, list[Group]] = {}
        for group in groups:
            (member,) = group.members
            for func in dict.fromkeys(access.func for access in member.reads):
                if not isinstance(func, GroupTable):
                    readers.setdefault(func, []).append(group)
                if func in self._group_of:
                    yield 2 * self._bytes(group, func), func, member.func  # a write and a read
        for func, users in readers.items():
            for at, first in enumerate(users):
                for second in users[at + 1 : at + 1 + NEAREST_SIBLINGS]:
                    shared = min(self._bytes(first, func), self._bytes(second, func))
                    if self._are_siblings(first, second, shared):
                        yield shared, first.members[0].func, second.members[0].func

    def _are_siblings(self, first: Group, second: Group, shared_bytes: int) -> bool:
        """Whether two readers of one tensor are worth a try: they share enough of it, or both are GEMMs."""
        machine = self.context.machine(first.device)
        smaller = min(self.context.sizes.count(group.axes) for group in (first, second))
        if shared_bytes >= machine.planning.fusion.least_shared_share * smaller:
            return True
        return all(strategies.is_gemm(group.members, machine) for group in (first, second))

    def _bytes(self, group: Group, func: Func) -> int:
        access = group.accesses[func][0]
        sizes = self.context.sizes
        return access.size * min(sizes.count(func.axes), sizes.count(access.address.leaves))

    def _join(self, a: Group, b: Group) -> bool:
        first, second = self.order.sorted([a, b])
        assert isinstance(first, Group) and isinstance(second, Group)
        if first is second or (first, second) in self._refused:
            return False
        joined = self._joined(first, second)
        if isinstance(joined, Objection):
            self._refused[first, second] = joined
            return False
        self.order.merge(first, second, joined)
        self._group_of.update({member.func: joined for member in joined.members})
        return True

    def _joined(self, first: Group, second: Group) -> Group | Objection:
        if first.device != second.device:
            return Objection("they are on different devices")
        if (obstacle := self.order.obstacle(first, second)) is not None:
            return Objection("{} must run between them", _name(obstacle))
        if objection := self.writes.objection(first, second):
            return objection
        joined = self.memo.joined(first, second, self.aliases, lambda: self._in_one_frame(first, second))
        if isinstance(joined, Objection):
            return joined
        crowding = self.crowding and self.crowding.objection(first, second, self.order.reorders(first, second))
        return crowding or self._pricer.objection(first, second, joined) or joined

    def _in_one_frame(self, first: Group, second: Group) -> Group | Objection:
        produced = {member.func for member in first.members}
        shared = [func for func in first.accesses if func in second.accesses]
        shared.sort(key=lambda func: (func not in produced, -self._bytes(second, func)))
        first, second = align(first, second, shared)
        reasons = objections(first, second, self.aliases, self.context)
        return next(reasons, None) or Group(first.members + second.members)
