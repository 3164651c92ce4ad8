"""Joins groups greedily: first those that would otherwise pass the most bytes through memory."""

from collections.abc import Callable, Iterator

from ingot.ir.funcs import Func
from ingot.ir.graph import Call
from ingot.ir.plan import Note, Topic
from ingot.machines import Cpu, Machine
from ingot.plan.fusion.contractions import product_roles
from ingot.plan.fusion.dependencies import Task
from ingot.plan.fusion.group import Group, align
from ingot.plan.fusion.legality import objections
from ingot.plan.fusion.memo import Precedents
from ingot.plan.fusion.topological_order import Order
from ingot.plan.memory.multi_tensor import LEAST_ROWS
from ingot.plan.sizes import Sizes

NEAREST_SIBLINGS = 6  # how many of a tensor's later readers each reader is tried with
LAUNCH_BYTES = 8 << 20  # that a GPU moves in the time of a launch
MOST_BATCHED = 16  # tensors, whose elements a thread holds all at once
LEAST_SHARED = 1 / 8  # siblings must share this much of the smaller one's domain


def _name(node: Task) -> str:
    while isinstance(node, Call) and not node.is_library and node.args and isinstance(node.args[0], Call):
        node = node.args[0]  # the call whose result it picks
    if isinstance(node, Group):
        return str(node)
    return node.origin.op if isinstance(node, Call) and node.origin else "a step on the host"


class Fuser:
    def __init__(
        self,
        order: Order[Task],
        aliases: dict[Func, set[Func]],
        sizes: Sizes,
        machine_of: Callable[[str], Machine],
        precedents: Precedents,
    ) -> None:
        self.order, self.aliases, self.sizes = order, aliases, sizes
        self.machine_of, self.precedents = machine_of, precedents
        groups = [node for node in order.sorted() if isinstance(node, Group)]
        self._group_of = {group.members[0].func: group for group in groups}
        self._refused: dict[tuple[Group, Group], str] = {}
        candidates = sorted(self._candidates(groups), key=lambda candidate: -candidate[0])
        self._pairs = list(dict.fromkeys((a, b) for _, a, b in candidates))

    def run(self) -> list[Note]:
        """Fuses, and returns why the neighbours that remain are apart."""
        while sum(self._join(self._group_of[a], self._group_of[b]) for a, b in self._pairs):
            pass
        self._batch_small_groups()
        pairs = [pair for pair in self._refused if all(group in self.order.position for group in pair)]
        return [
            Note(Topic.FUSION, tuple(group.members[0].func.name for group in pair), self._refused[pair])
            for pair in pairs
        ]

    def _batch_small_groups(self) -> None:
        """Lets unrelated elementwise groups of one shape share a launch, as the casts of a model's weights can."""
        latest: dict[object, Group] = {}
        groups = [node for node in self.order.sorted() if isinstance(node, Group)]
        updates = {group for group in groups if group.updates_in_place}
        for group in groups:
            # A long list of updates, such as an optimiser's, makes fewer kernels as the rows of a batch.
            if self._is_small(group) and not (group in updates and len(updates) >= LEAST_ROWS):
                kind = group.device, group.members[0].func.shape, group.members[0].func.layout
                earlier, latest[kind] = latest.get(kind), group
                if earlier is None or (earlier, group) in self._refused:
                    continue
                if len(earlier.accesses) + len(group.accesses) <= MOST_BATCHED and self._join(earlier, group):
                    latest[kind] = self._group_of[group.members[0].func]
                self._refused.pop((earlier, group), None)  # they are no neighbours

    def _is_small(self, group: Group) -> bool:
        """Whether a GPU takes about as long to start it as to run it, and all its tensors lie alike."""
        address = group.members[0].write.address
        accesses = [access for found in group.accesses.values() for access in found]
        return (
            not isinstance(self.machine_of(group.device), Cpu)
            and not group.reduces
            and all(access.address is address or access.address.constant is not None for access in accesses)
            and sum(self._bytes(group, func) for func in group.accesses) <= LAUNCH_BYTES
        )

    def _candidates(self, groups: list[Group]) -> Iterator[tuple[float, Func, Func]]:
        readers: dict[Func, list[Group]] = {}
        for group in groups:
            (member,) = group.members
            for func in dict.fromkeys(access.func for access in member.reads):
                readers.setdefault(func, []).append(group)
                if func in self._group_of:
                    yield 2 * self._bytes(group, func), func, member.func
        for func, users in readers.items():
            for at, first in enumerate(users):
                for second in users[at + 1 : at + 1 + NEAREST_SIBLINGS]:
                    shared = min(self._bytes(first, func), self._bytes(second, func))
                    least = LEAST_SHARED * min(self.sizes.count(first.axes), self.sizes.count(second.axes))
                    machine = self.machine_of(first.device)
                    if shared >= least or (product_roles(first, machine) and product_roles(second, machine)):
                        yield shared, first.members[0].func, second.members[0].func

    def _bytes(self, group: Group, func: Func) -> int:
        access = group.accesses[func][0]
        return access.size * min(self.sizes.count(func.axes), self.sizes.count(access.address.leaves))

    def _join(self, a: Group, b: Group) -> bool:
        first, second = self.order.sorted([a, b])
        assert isinstance(first, Group) and isinstance(second, Group)
        if first is second or (first, second) in self._refused:
            return False
        joined = self._joined(first, second)
        if isinstance(joined, str):
            self._refused[first, second] = joined
            return False
        self.order.merge(first, second, joined)
        self._group_of.update({member.func: joined for member in joined.members})
        return True

    def _joined(self, first: Group, second: Group) -> Group | str:
        if first.device != second.device:
            return "they are on different devices"
        if (obstacle := self.order.obstacle(first, second)) is not None:
            return f"{_name(obstacle)} must run between them"
        return self.precedents.joined(first, second, self.aliases, lambda: self._in_one_frame(first, second))

    def _in_one_frame(self, first: Group, second: Group) -> Group | str:
        produced = {member.func for member in first.members}
        shared = [func for func in first.accesses if func in second.accesses]
        shared.sort(key=lambda func: (func not in produced, -self._bytes(second, func)))
        first, second = align(first, second, shared)
        reasons = objections(first, second, self.aliases, self.sizes, self.machine_of(first.device))
        return next(reasons, None) or Group(first.members + second.members)
