"""Flex attention and its backward in the planner's form. They take and give what PyTorch's higher-order ops do."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.attention.flex_blocks import BlockMask
from ingot.frontend.attention.matching import MODERATE
from ingot.frontend.attention.sdpa import repeated_heads
from ingot.frontend.attention.softmax import marked_softmax, row_term, saved_probabilities, score_gradient
from ingot.ir.softmax import LOG2_E

Captured = Sequence[Any]  # by the score function, or by the mask function

STATISTICS = "ingot_statistics"  # the key among the backward's kernel options of what the forward saved for it
OFFSET, TOP, RECIPROCAL = range(3, 6)  # their places among the forward's results, after PyTorch's own


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: BlockMask,
    scale: float,
    _: Any,
    captured: Captured = (),
    mask_captured: Captured = (),
) -> tuple[Tensor, ...]:
    """The log-sum-exp and the largest score are in units of log(2)."""
    scores = (query @ _for_each_head(key, query).mT).float() * scale
    seen = private.flex_over_scores(block_mask[-1], scores, [], [], mask_captured)
    modified = private.flex_over_scores(score_mod, scores, [scores], [], captured)
    softmax = marked_softmax(torch.where(seen, modified.float(), -math.inf), is_safe=True)
    result = softmax.probabilities.to(query.dtype) @ _for_each_head(value, query)
    rows = softmax.lse * LOG2_E, softmax.top * LOG2_E, softmax.offset, softmax.top, softmax.reciprocal
    return result, *(each.squeeze(-1) for each in rows)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    _: Tensor,
    gradient: Tensor | None,
    lse_gradient: Tensor | None,
    score_mod: fx.GraphModule,
    joint: Callable[..., Any],
    block_mask: BlockMask,
    scale: float,
    kernel_options: Mapping[str, Any],
    captured: Captured = (),
    mask_captured: Captured = (),
) -> tuple[Any, ...]:
    gradient = torch.zeros_like(result) if gradient is None else gradient
    term = row_term(result, gradient)
    if lse_gradient is not None:
        term = term - lse_gradient[..., None] * LOG2_E
    keys, values = (_for_each_head(x, query) for x in (key, value))
    scores = (query @ keys.mT).float() * scale
    seen = private.flex_over_scores(block_mask[-1], scores, [], [], mask_captured)
    modified = private.flex_over_scores(score_mod, scores, [scores], [], captured)
    masked = torch.where(seen, modified.float(), -math.inf)
    saved = [each[..., None] for each in kernel_options.get(STATISTICS, ())]
    weights = saved_probabilities(masked, saved) if saved else marked_softmax(masked, is_safe=True).probabilities
    outer = score_gradient(weights, gradient @ values.mT, term)
    inner, _, _, _, _, *of_captured = private.flex_over_scores(joint, scores, [scores], [outer], captured)
    if any(node.op == "call_function" for node in score_mod.graph.nodes):  # it may give NaN where nothing is seen
        inner = torch.where(seen, inner, 0)
    narrow = (inner * scale).to(query.dtype)
    of_query = narrow @ keys
    of_keys = narrow.mT @ query
    of_values = weights.to(query.dtype).mT @ gradient
    return of_query, _summed_like(of_keys, key), _summed_like(of_values, value), of_captured


def has_moderate_scores(score_mod: fx.GraphModule, captured: Captured) -> bool:
    """Whether the score function is sure not to fill a row with a number that would absorb log(total)."""
    numbers = (each for node in score_mod.graph.nodes for each in node.args if isinstance(each, int | float))
    is_plain = not any(torch.is_tensor(each) and each.is_floating_point() for each in captured)
    return is_plain and not any(MODERATE < abs(number) < math.inf for number in numbers)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return repeated_heads(x, query.shape[1]).expand(query.shape[0], -1, -1, -1)


def _summed_like(gradient: Tensor, shared: Tensor) -> Tensor:
    if gradient.shape[1] != shared.shape[1]:
        gradient = gradient.unflatten(1, (shared.shape[1], -1)).sum(2)
    return gradient.sum_to_size(shared.shape)


def scattered_sum(shape: Sequence[Any], indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """The gradient of a captured tensor. What goes to one place is summed first, over the batch as the planner can."""
    same = [dim for dim in range(values.dim()) if all(private.same_size(index.stride(dim), 0) for index in indices)]
    total = values.to(torch.promote_types(values.dtype, torch.float32))
    tile = values.dim() - 2
    for dims in ([dim for dim in same if dim < tile], [dim for dim in same if dim >= tile]):
        total = total.sum(dims, keepdim=True) if dims else total
    first = tuple(slice(1) if dim in same else slice(None) for dim in range(values.dim()))
    return total.new_zeros(shape).index_put(tuple(index[first] for index in indices), total, True).to(values.dtype)
