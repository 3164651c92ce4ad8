"""Saves less for the backward of max pooling: nothing of the operand, and its indices in as few bits as hold them."""

import math
from collections.abc import Set

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot.frontend import private

aten = torch.ops.aten

_RANKS = {aten.max_pool2d_with_indices_backward.default: 2, aten.max_pool3d_with_indices_backward.default: 3}


def save_less_for_pooling(graph: fx.Graph, forward: Set[fx.Node]) -> None:
    """Edits a joint graph. A backward among the `forward` nodes, as `torch.func.grad` makes, is left alone."""
    for node in [node for node in graph.nodes if node.target in _RANKS and not node.kwargs and node not in forward]:
        operand = node.args[1]
        indices = node.args[-1]
        assert isinstance(operand, fx.Node) and isinstance(indices, fx.Node)
        traced = operand.meta["val"]
        if not all(isinstance(size, int) for size in (*traced.shape, *traced.stride())) or "recompute" in indices.meta:
            continue
        with graph.inserting_before(node):
            layout = (list(traced.shape), list(traced.stride()))
            kind = {"dtype": traced.dtype, "device": traced.device}
            stand_in = graph.call_function(aten.empty_strided.default, layout, kind)  # only its layout is looked at
            stand_in.meta["val"] = traced.new_empty_strided(*layout)
            private.keep_in_backward(stand_in)
            node.update_arg(1, stand_in)
        plane = math.prod(traced.shape[-_RANKS[node.target] :])
        narrow = next((dtype for dtype in (torch.int16, torch.int32) if plane <= torch.iinfo(dtype).max), None)
        if narrow and not forward.isdisjoint(indices.all_input_nodes):  # the forward computes them
            with graph.inserting_after(indices):
                kept = _converted(indices, narrow)
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            with graph.inserting_before(node):
                node.update_arg(len(node.args) - 1, widened := _converted(kept, torch.int64))
                private.keep_in_backward(widened)


def _converted(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    converted = node.graph.call_function(aten._to_copy.default, (node,), {"dtype": dtype})
    converted.meta |= {"val": node.meta["val"].to(dtype), "stack_trace": node.meta.get("stack_trace")}
    return converted
