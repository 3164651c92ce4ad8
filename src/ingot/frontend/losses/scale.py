"""Finds the one number by which all of a region's gradients scale, such as the gradient of a mean loss.

The forward can then compute them for a scale of 1, while it has each chunk's logits, and no matmul is repeated. That
takes a backward that is linear in the scale. Autograd's own is, but a custom function may clip, so it is proved.
"""

from collections.abc import Iterator, Set

import torch
from torch import Tensor, fx

from ingot.frontend.analysis.nodes import KEEP_VALUES, ancestors, descendants, op_of, value_of
from ingot.frontend.attention.paths import REARRANGEMENTS, constant_of

aten = torch.ops.aten

# In float16 the scale is what keeps small gradients from flushing to zero, so it cannot come afterwards.
_FULL_RANGE = (torch.bfloat16, torch.float32, torch.float64)
_OF_FIRST = {aten.neg, aten.sum, aten.mean, aten.slice, aten.select, aten.gather, aten.index, aten.div}
_BACKWARDS = {aten.tanh_backward, aten.sigmoid_backward, aten.threshold_backward, aten._softmax_backward_data}
# An op is linear in any one of its groups of arguments, if the rest of that group is zeros.
_LINEAR_IN: dict[object, list[set[int]]] = {
    **{op: [{0}] for op in KEEP_VALUES | REARRANGEMENTS | _OF_FIRST | _BACKWARDS},
    **{op: [{0}, {1}] for op in (aten.mul, aten.mm)},
    **{op: [{0, 1}] for op in (aten.add, aten.sub, aten.slice_scatter, aten.select_scatter)},
    **{op: [{0, 3}] for op in (aten.scatter, aten.scatter_add)},
    aten.index_put: [{0, 2}],
    aten.where: [{1, 2}],
}


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    """The gradients of a joint graph's outputs."""
    return [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")]


def scales_of(graph: fx.Graph, exits: Set[fx.Node]) -> Iterator[fx.Node]:
    """The earliest first. That is mostly 1, or a power of two, and then every rounding is the one that eager makes."""
    needed = ancestors(exits)
    given = needed.intersection(tangents_of(graph))
    for node in sorted(descendants(given) & needed):
        is_number = isinstance(value := value_of(node), Tensor) and value.dim() == 0 and value.dtype in _FULL_RANGE
        if is_number and exits.isdisjoint(descendants(given - {node}, barrier=node)):
            scaled = descendants([node]) & needed
            if all(_is_linear(each, scaled) for each in scaled - {node}):
                yield node


def _is_linear(node: fx.Node, scaled: Set[fx.Node]) -> bool:
    if node.target is aten.view.dtype or node.kwargs.get("rounding_mode") or node.kwargs.get("reduce"):
        return False
    if not isinstance(value := value_of(node), Tensor) or value.dtype not in _FULL_RANGE:
        return False
    varying = {at for at, operand in enumerate(node.args) if isinstance(operand, fx.Node) and operand in scaled}
    groups = (group for group in _LINEAR_IN.get(op_of(node), ()) if varying and varying <= group)
    return any(all(constant_of(node.args[at]) == 0 for at in group - varying) for group in groups)
