"""Keeps our calls of cuDNN's attention clear of a fault in PyTorch's cache of its plans.

In torch 2.11 a backward's plan has the gradient's strides built in, but they are not in its key. So a call reads its
gradient as the first call of those sizes had it, be that ours or eager's. Two changes make that harmless:
our gradient always lies as the result does, and our calls have keys that eager's never have.
"""

import numpy as np
import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of

aten = torch.ops.aten

_FORWARD = aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default


def isolate_cudnn_attention(joint: fx.Graph) -> None:
    for call in [node for node in joint.nodes if node.target in (_FORWARD, _BACKWARD)]:
        given = private.named_arguments(call)
        if call.target is _BACKWARD:
            call.update_arg(0, _laid_like(given["grad_out"], given["out"], call))
        if "dropout_p" in given and (call.target is _BACKWARD or given["dropout_p"]):
            call.update_arg(list(given).index("dropout_p"), _twin(given["dropout_p"]))


def _twin(probability: float) -> float:
    """A probability that acts alike, and has other bits as a float32. The key holds those bits."""
    return float(np.nextafter(np.float32(probability), np.float32(0))) if probability else -0.0


def _laid_like(gradient: fx.Node, result: fx.Node, call: fx.Node) -> fx.Node:
    model = value_of(result)
    if private.same_strides(value_of(gradient), model):
        return gradient
    with call.graph.inserting_before(call):
        copy = call.graph.call_function(aten.copy.default, (result, gradient))
    copy.meta = call.meta | {"val": torch.empty_like(model), "original_aten": aten.copy.default}
    copy.meta.pop("unbacked_bindings", None)
    return copy
