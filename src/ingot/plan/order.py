"""A dependency graph that stays topologically sorted while its nodes are merged."""

from collections.abc import Hashable, Iterable
from itertools import count
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class Order(Generic[Node]):
    def __init__(self) -> None:
        self.position: dict[Node, tuple[int, ...]] = {}  # tuples, so that there is always room just after a node
        self._before: dict[Node, set[Node]] = {}
        self._after: dict[Node, set[Node]] = {}
        self._serials = count()

    def append(self, node: Node, needs: Iterable[Node]) -> None:
        self._add(node, (next(self._serials),), set(needs), set())

    def _add(self, node: Node, position: tuple[int, ...], before: set[Node], after: set[Node]) -> None:
        self.position[node], self._before[node], self._after[node] = position, before, after
        for other in before:
            self._after[other].add(node)
        for other in after:
            self._before[other].add(node)

    def sorted(self, nodes: Iterable[Node] | None = None) -> list[Node]:
        return sorted(self.position if nodes is None else nodes, key=self.position.__getitem__)

    def between(self, first: Node, second: Node) -> set[Node]:
        """What depends on `first`, and comes before `second`."""
        found: set[Node] = set()
        stack = [first]
        while stack:
            for node in self._after[stack.pop()]:
                if node not in found and self.position[node] < self.position[second]:
                    found.add(node)
                    stack.append(node)
        return found

    def obstacle(self, first: Node, second: Node) -> Node | None:
        """Something that must run after `first` and before `second`."""
        return next(iter(self.sorted(self.between(first, second) & self._before[second])), None)

    def merge(self, first: Node, second: Node, merged: Node) -> None:
        """Puts `merged` where `second` was. There must be no obstacle."""
        position, serial = self.position[second], next(self._serials)
        for at, node in enumerate(self.sorted(self.between(first, second))):
            self.position[node] = (*position, -serial, at)
        pair = {first, second}
        before = (self._before.pop(first) | self._before.pop(second)) - pair
        after = (self._after.pop(first) | self._after.pop(second)) - pair
        for node in before:
            self._after[node] -= pair
        for node in after:
            self._before[node] -= pair
        del self.position[first], self.position[second]
        self._add(merged, position, before, after)
