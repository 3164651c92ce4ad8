"""Finds a few nodes of a graph with which a failure remains, by delta debugging along the graph's dependences."""

import operator
from collections.abc import Callable, Collection, Iterable
from functools import cache

from torch import fx

Nodes = frozenset[fx.Node]


def fewest_nodes(nodes: Iterable[fx.Node], fails: Callable[[Nodes], bool]) -> Nodes:
    """The failure must show with all of `nodes`. No single node can be dropped from the result.

    A failure usually needs a few neighbours, which a run of nodes in the program's order would part. So whole
    dependence cones go first, and then the nodes that are furthest from the results.
    """
    fails = cache(fails)
    everything = frozenset(nodes)
    results = _fewest(_results(everything), lambda some: fails(frozenset(_cone(some, everything))))
    kept = _cone(results, everything)
    while len(fewer := _fewest(kept, lambda some: fails(frozenset(some)))) < len(kept):
        kept = fewer
    return frozenset(kept)


def _fewest(nodes: list[fx.Node], fails: Callable[[list[fx.Node]], bool]) -> list[fx.Node]:
    """Drops runs of nodes, last first. The runs halve in length."""
    length = len(nodes) // 2
    while length:
        for end in range(len(nodes), 0, -length):
            rest = nodes[: max(end - length, 0)] + nodes[end:]
            if rest and fails(rest):
                nodes = rest
        length = min(length, len(nodes)) // 2
    return nodes


def _results(nodes: Nodes) -> list[fx.Node]:
    """Those that no other reads."""
    read = {source for node in nodes for source in _sources(node)}
    return sorted(nodes - read)


def _cone(results: list[fx.Node], within: Collection[fx.Node]) -> list[fx.Node]:
    """The results and all that they depend on, nearest first."""
    cone = list(results)
    seen = set(results)
    for node in cone:
        for source in _sources(node):
            if source in within and source not in seen:
                seen.add(source)
                cone.append(source)
    return cone


def _sources(node: fx.Node) -> list[fx.Node]:
    return [_whole(source) for source in node.all_input_nodes]


def _whole(node: fx.Node) -> fx.Node:
    return _whole(node.all_input_nodes[0]) if is_part(node) else node


def is_part(node: fx.Node) -> bool:
    """One of an op's several results, which stays or goes with the op."""
    return node.target is operator.getitem
