"""Saves a matmul's factor as it was before it was widened to float32.

The partitioner saves the wide one, since a library call would need that stored. But tensor cores can take the narrow
one as it is (`plan/matmul/splitting.py`). If the caller may write to that before the backward, a copy of it is saved.
"""

from collections.abc import Sequence, Set

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot.frontend import private
from ingot.frontend.analysis.aliases import base_of
from ingot.frontend.analysis.nodes import KEEP_VALUES, op_of, value_of
from ingot.frontend.autograd.recompute import forward_nodes
from ingot.frontend.matmuls import allows_tf32
from ingot.machines import Gpu
from ingot.options import Options
from ingot.runtime.devices import target_for

aten = torch.ops.aten


def save_narrow_factors(graph: fx.Graph, forward_ends: Sequence[fx.Node], options: Options) -> None:
    """Edits a joint graph."""
    if options.matmul == "library" or allows_tf32():
        return
    forward = forward_nodes(graph, forward_ends)
    exposed = _exposed(graph, forward, forward_ends)
    written = {node.args[0] for node in graph.nodes if private.mutates(node.target)}
    for matmul in [node for node in graph.nodes if op_of(node) in (aten.mm, aten.bmm) and node not in forward]:
        for factor in matmul.all_input_nodes:
            steps = _from_narrow(factor)
            if not steps or steps[0] not in forward or base_of(narrow := steps[0].all_input_nodes[0]) in written:
                continue
            machine = target_for(str(value_of(factor).device), options.target).machine
            if isinstance(machine, Gpu) and machine.has_wgmma:
                if base_of(narrow) in exposed:
                    _save_copy(steps[0])
                copies: dict[fx.Node, fx.Node] = {}
                with graph.inserting_before(matmul):
                    for step in steps:
                        copies[step] = graph.node_copy(step, lambda each, made=copies: made.get(each, each))  # type: ignore[misc]
                        private.keep_in_backward(copies[step])
                matmul.replace_input_with(factor, copies[factor])


def _exposed(graph: fx.Graph, forward: Set[fx.Node], forward_ends: Sequence[fx.Node]) -> set[fx.Node]:
    """The tensors that the caller holds and is free to write to, since eager does not save them. Weights stay put."""
    read = (
        operand
        for node in graph.nodes
        if node not in forward and node.op != "output"
        for operand in node.all_input_nodes
    )
    held = {*graph.find_nodes(op="placeholder"), *map(base_of, forward_ends)}
    return held - set(map(base_of, read)) - private.weights_of(graph)


def _save_copy(widening: fx.Node) -> None:
    """The forward widens the copy too, or the partitioner would leave the copying to the backward."""
    narrow = widening.all_input_nodes[0]
    with widening.graph.inserting_before(widening):
        copy = widening.graph.call_function(aten.clone.default, (narrow,))
    value = private.fake_result(value_of(narrow), aten.clone.default, [value_of(narrow)], {})
    copy.meta = widening.meta | {"val": value, "original_aten": copy.target, "recompute": CheckpointPolicy.MUST_SAVE}
    widening.replace_input_with(narrow, copy)


def _from_narrow(factor: fx.Node) -> list[fx.Node]:
    """The cast from bfloat16 and the views that make a float32 factor, if those are all."""
    steps: list[fx.Node] = []
    node = factor
    while getattr(value_of(node), "dtype", None) is torch.float32 and "recompute" not in node.meta:
        if not (op_of(node) in KEEP_VALUES or private.is_view(node.target) or op_of(node) is aten._unsafe_view):
            return []
        steps.insert(0, node)
        node = node.all_input_nodes[0]
    is_narrow = getattr(value_of(node), "dtype", None) is torch.bfloat16
    return steps if is_narrow and value_of(node).device == value_of(factor).device else []
