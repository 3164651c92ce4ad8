"""Splits a joint graph into its forward and its backward, so that each random number is drawn once.

PyTorch's partitioner knows only some of the ops that draw. It merges two calls of `randn_like`, and under a memory
budget it has the backward draw again.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import fx
from torch._functorch import partitioners
from torch._functorch.compile_utils import fx_graph_cse

from ingot.frontend.private.operators import draws_random_numbers, named_arguments
from ingot.frontend.private.patching import replaced

# What we fuse, and Inductor takes apart first or does not fuse.
_VIEWS = "view_as_complex view_as_real _conj _neg_view"
_CHEAP = """
    complex polar hardswish leaky_relu tril flip roll constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
"""
_FUSIBLE = """
    elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
    mish_backward softplus_backward softshrink_backward all amin aminmax argmin linalg_vector_norm nansum prod std_mean
"""


def eliminate_common_subexpressions(joint: fx.GraphModule) -> None:
    hidden: dict[Callable[..., Any], Any] = {}  # each call that must stay has a target of its own meanwhile
    for node in {*filter(_draws, joint.graph.nodes), *_returned_in_part(joint.graph)}:
        hidden[stand_in := lambda: None] = node.target
        node.target = stand_in
    graph = fx_graph_cse(joint.graph)
    for node in graph.nodes:
        node.target = hidden.get(node.target, node.target)
    joint.graph = _copied(graph) if hidden else graph  # a graph finds its nodes by the targets that they came with


def _returned_in_part(graph: fx.Graph) -> list[fx.Node]:
    """PyTorch keeps apart the results that the caller gets, but not the calls of several results that make them."""
    returned = set(map(_storage, graph.output_node().all_input_nodes)) - {None}
    parts = graph.find_nodes(op="call_function", target=operator.getitem)
    return [part.all_input_nodes[0] for part in parts if _storage(part) in returned]


def _storage(node: fx.Node) -> torch.UntypedStorage | None:
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, torch.Tensor) and value.layout is torch.strided else None


def _copied(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    nodes = dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        nodes[node] = copy.node_copy(node, nodes.__getitem__)
    return copy


def split(joint: fx.GraphModule, inputs: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    choose = partitioners.choose_saved_values_set

    def choose_with_draws(graph: fx.Graph, facts: Any, **budget: Any) -> list[fx.Node]:
        """What the backward turns out not to read is dropped again. A checkpoint repeats its own draws."""
        draws = [node for node in graph.nodes if _draws(node) and facts.is_required_fw(node)]
        drawn = [part for node in draws if not partitioners.must_recompute(node) for part in _results(node)]
        return list(dict.fromkeys([*choose(graph, facts, **budget), *drawn]))

    with (
        torch._functorch.config.patch(cse=False),
        replaced(partitioners, "choose_saved_values_set", choose_with_draws),
        replaced(partitioners, "get_default_op_list", partial(_with_our_ops, partitioners.get_default_op_list)),
    ):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)


def _with_our_ops(stock: Callable[[], Any]) -> Any:
    """It takes an op that it does not know for a library call, and would save that call's operands and results."""
    kinds = stock()
    views, cheap, others = ([getattr(torch.ops.aten, op) for op in ops.split()] for ops in (_VIEWS, _CHEAP, _FUSIBLE))
    kinds.view_ops.update(views)
    kinds.recomputable_ops.update([*views, *cheap, torch.ops.ingot.interpolate])
    kinds.fusible_ops.update([*kinds.recomputable_ops, *others])
    return kinds


def _draws(node: fx.Node) -> bool:
    """Attention carries the tag with or without dropout."""
    if not draws_random_numbers(node.target):
        return False
    return "attention" not in str(node.target) or bool(named_arguments(node).get("dropout_p"))


def _results(node: fx.Node) -> list[fx.Node]:
    parts = [node, *(user for user in node.users if user.target is operator.getitem)]
    return [part for part in parts if isinstance(part.meta.get("val"), torch.Tensor)]
