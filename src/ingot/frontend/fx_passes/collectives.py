"""Orders a graph so that communication runs beside computation: collectives start early and are awaited late.

    gather a; wait; use a; gather b; wait; use b    ->    gather a; wait; gather b; use a; wait; use b

Collectives keep their order among themselves, which is what ranks must agree on.
"""

import operator
from collections.abc import Iterable

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of

MOST_IN_FLIGHT = 4  # a bound on memory, since each holds on to its operand and its result

_NAMESPACES = ("_c10d_functional", "_dtensor")


def overlap_collectives(graph: fx.Graph) -> None:
    nodes = [node for node in graph.nodes if node.op != "placeholder"]
    if any(map(_is_wait, nodes)):
        *body, output = nodes
        for node in _started_early(_awaited_late(body)):
            output.prepend(node)


def _awaited_late(nodes: list[fx.Node]) -> list[fx.Node]:
    """Puts off each wait, with the light work on its result, until heavier work needs it."""
    done: list[fx.Node] = []
    pending: dict[fx.Node, None] = {}

    def finish(wanted: Iterable[fx.Node]) -> None:
        needed = _with_sources(wanted, pending)
        done.extend(node for node in pending if node in needed)
        for node in needed:
            del pending[node]

    for node in nodes:
        if _is_wait(node) or (_is_light(node) and not pending.keys().isdisjoint(node.all_input_nodes)):
            pending[node] = None
            continue
        if _starts_collective(node):
            finish([*filter(_is_wait, pending)][: 1 - MOST_IN_FLIGHT])
        finish(pending if _is_fixed(node) else node.all_input_nodes)
        done.append(node)
    return [*done, *pending]


def _started_early(nodes: list[fx.Node]) -> list[fx.Node]:
    """Moves each collective, with what it needs, ahead of the rest. It passes no wait, which bounds the prefetching."""
    done: list[fx.Node] = []
    window: dict[fx.Node, None] = {}
    for node in nodes:
        if _starts_collective(node):
            needed = _with_sources(node.all_input_nodes, window)
            if any(map(_is_random, needed)):  # draws keep their order
                needed = _with_sources([*needed, *filter(_is_random, window)], window)
            done += [*(other for other in window if other in needed), node]
            window = {other: None for other in window if other not in needed}
        elif _is_wait(node) or _is_fixed(node):
            done += [*window, node]
            window = {}
        else:
            window[node] = None
    return [*done, *window]


def _with_sources(nodes: Iterable[fx.Node], among: dict[fx.Node, None]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    stack = list(nodes)
    while stack:
        if (node := stack.pop()) in among and node not in found:
            found.add(node)
            stack += node.all_input_nodes
    return found


def _communicates(node: fx.Node) -> bool:
    return private.is_operator(node.target) and node.target.namespace in _NAMESPACES  # type: ignore[union-attr]


def _is_wait(node: fx.Node) -> bool:
    return _communicates(node) and str(node.target).split(".")[1] == "wait_tensor"


def _starts_collective(node: fx.Node) -> bool:
    return _communicates(node) and not _is_wait(node) and not private.mutates(node.target)


def _is_random(node: fx.Node) -> bool:
    return private.draws_random_numbers(node.target)


def _is_light(node: fx.Node) -> bool:
    copies = node.target in (operator.getitem, torch.ops.aten._to_copy.default, torch.ops.aten.cat.default)
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not _is_random(node)
    return (copies or is_elementwise or private.is_view(node.target)) and not _is_fixed(node)


def _is_fixed(node: fx.Node) -> bool:
    """Whether nothing may pass it: it writes, checks or measures, or is unknown and so might communicate."""
    if node.op != "call_function" or node.target is operator.getitem or _starts_collective(node):
        return False
    if node.meta.get("unbacked_bindings") or not node.users or private.mutates(node.target):
        return True
    if private.is_operator(node.target):
        return node.target.namespace not in ("aten", "prims", "ingot")  # type: ignore[union-attr]
    return not isinstance(value_of(node), torch.SymInt)
