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
        self._rank: dict[Node, int] = {}  # where the program had a node, or the last that went into it
        self._serials = count()

    def append(self, node: Node, needs: Iterable[Node]) -> None:
        self._rank[node] = next(self._serials)
        self._add(node, (self._rank[node],), set(needs), set())

    def _add(self, node: Node, position: tuple[int, ...], before: set[Node], after: set[Node]) -> None:
        self.position[node] = position
        self._before[node] = before
        self._after[node] = after
        for other in before:
            self._after[other].add(node)
        for other in after:
            self._before[other].add(node)

    def is_last(self, node: Node) -> bool:
        """Whether no other needs it."""
        return not self._after[node]

    def sorted(self, nodes: Iterable[Node] | None = None) -> list[Node]:
        return self._as_written() if nodes is None else sorted(nodes, key=self.position.__getitem__)

    def _as_written(self) -> list[Node]:
        """The program's own order, with a node earlier only where another needs it, so that results live briefly."""
        done: dict[Node, None] = {}
        stack = sorted(self.position, key=self._rank.__getitem__, reverse=True)
        while stack:
            if waiting := [node for node in self._before[stack[-1]] if node not in done]:
                stack += sorted(waiting, key=self._rank.__getitem__, reverse=True)
            else:
                done[stack.pop()] = None
        return list(done)

    def _between(self, first: Node, second: Node) -> set[Node]:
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
        return next(iter(self.sorted(self._between(first, second) & self._before[second])), None)

    def reorders(self, first: Node, second: Node) -> bool:
        """Whether the program needs one of them before it gets to the other, so that their union must run early."""
        early, late = sorted((first, second), key=self._rank.__getitem__)
        return any(self._rank[node] < self._rank[late] for node in self._after[early])

    def merge(self, first: Node, second: Node, merged: Node) -> None:
        """Puts `merged` where `second` was. There must be no obstacle."""
        position = self.position[second]
        serial = next(self._serials)
        for at, node in enumerate(self.sorted(self._between(first, second))):
            self.position[node] = (*position, -serial, at)
        pair = {first, second}
        before = (self._before.pop(first) | self._before.pop(second)) - pair
        after = (self._after.pop(first) | self._after.pop(second)) - pair
        for node in before:
            self._after[node] -= pair
        for node in after:
            self._before[node] -= pair
        del self.position[first], self.position[second]
        self._rank[merged] = max(self._rank.pop(first), self._rank.pop(second))
        self._add(merged, position, before, after)
