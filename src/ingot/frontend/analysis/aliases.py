"""Which traced nodes show the memory of which, and which depend on more of it than their elements."""

import operator
from collections.abc import Iterator, Set
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of

aten = torch.ops.aten

_ADDRESSES_STORAGE = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def viewed(node: Any) -> Iterator[fx.Node]:
    """The node, what it is a view of, and so on."""
    while isinstance(node, fx.Node):
        yield node
        is_part = node.target is operator.getitem and private.is_view(node.all_input_nodes[0].target)
        node = node.args[0] if is_part or private.is_view(node.target) else None


def base_of(node: fx.Node) -> fx.Node:
    *_, base = viewed(node)
    return base


def aliases(node: fx.Node, fresh: Set[fx.Node]) -> Iterator[fx.Node]:
    """The node and all later ones that may show its memory. The results of the `fresh` nodes do not count."""
    seen = {node}
    stack = [node]
    while stack:
        yield (alias := stack.pop())
        found = {user for user in alias.users if user.op != "output" and private.may_alias(user.target)} - fresh - seen
        seen |= found
        stack += found


def users_of_memory(node: fx.Node, fresh: Set[fx.Node]) -> Iterator[fx.Node]:
    return (user for alias in aliases(node, fresh) for user in alias.users)


def needing_real_memory(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that ATen must run, because the program depends on more of their memory than a Func describes."""
    # A change of dtype is lowered as a copy, but an output must share memory with its base.
    found = {n for out in graph.output_node().all_input_nodes for n in viewed(out) if n.target is aten.view.dtype}
    # `as_strided` can reach what lies before and between a tensor's elements, which a scatter carries over.
    for node in graph.nodes:
        if node.target in _ADDRESSES_STORAGE:
            *views, base = viewed(node.args[0])
            found.update(view for view in views if view.target is aten.view.dtype)
            if not private.fills_storage(value_of(base)):
                found.add(base)
    return found


def is_bare_storage(node: fx.Node) -> bool:
    """Whether it is the base that AOTAutograd passes for overlapping arguments, or an update of that.

    Nothing guards its size, so it may be another than the traced one, and only the host can handle it.
    """
    while node.target is aten.as_strided_scatter.default:
        node = node.all_input_nodes[0]
    targets = (user.target for user in node.users if user.args[:1] == (node,))
    return node.op == "placeholder" and aten.as_strided_scatter.default in targets
