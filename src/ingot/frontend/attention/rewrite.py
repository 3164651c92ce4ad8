"""Marks the softmax of written-out attention, and derives a backward that saves one or two numbers for each row."""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot.frontend.analysis.aliases import aliases
from ingot.frontend.analysis.nodes import op_of, value_of
from ingot.frontend.attention.gradients import lay_out_gradients
from ingot.frontend.attention.matching import Attention, Backward, find_attention, forward_users, has_moderate_scores
from ingot.frontend.attention.paths import ALIASES, RESHAPES
from ingot.frontend.attention.recompute import Recomputed, copy_for_backward, move_to_backward
from ingot.frontend.attention.sdpa import SAVED_IN_EAGER
from ingot.frontend.attention.softmax import marked_softmax, row_term, saved_probabilities, score_gradient
from ingot.frontend.autograd.recompute import forward_nodes
from ingot.frontend.fx_passes.splicing import splice
from ingot.options import Options

aten = torch.ops.aten


def mark_attention(module: fx.GraphModule, options: Options) -> None:
    """Edits a graph that has no backward."""
    found = [each for each in find_attention(module.graph, set(module.graph.nodes), options) if not each.backward]
    for attention in found:
        _mark(attention)
    if found:
        module.graph.eliminate_dead_code()
        module.recompile()


def mark_joint_attention(graph: fx.Graph, forward_ends: Sequence[fx.Node], options: Options) -> None:
    forward = forward_nodes(graph, forward_ends)
    if not (found := find_attention(graph, forward, options)):
        return
    recomputed = Recomputed()
    for attention in found:
        recomputed.add(attention)
    twins: dict[fx.Node, fx.Node] = {}  # of the probabilities, in the backward
    wide: list[fx.Node] = []
    for attention in found:
        is_moderate = has_moderate_scores(attention)
        marked, top, reciprocal, offset = _mark(attention)
        probabilities, twins[marked] = _probabilities(attention, [offset] if is_moderate else [top, reciprocal])
        wide.append(probabilities)
        if attention.backward is not None:
            copies = _out_of_reach(_copies_of(attention.second, forward), forward_ends)
            _derive(attention.backward, probabilities, top, copies)
    nodes = sorted(recomputed.nodes - {attention.softmax for attention in found})
    copy_for_backward(nodes, twins, forward_nodes(graph, forward_ends))
    graph.eliminate_dead_code()
    for probabilities in wide:
        lay_out_gradients(probabilities)
    graph.eliminate_dead_code()


def _mark(attention: Attention) -> list[fx.Node]:
    """Returns the new probabilities, and each row's top, reciprocal and offset."""
    softmax = attention.softmax
    dtype = value_of(softmax).dtype

    def marked(scores: Tensor) -> list[Tensor]:
        parts = marked_softmax(scores, is_safe=softmax.target is aten._safe_softmax.default)
        return [parts.probabilities.to(dtype), parts.top, parts.reciprocal, parts.offset]

    # A checkpoint's policy for the result holds for the statistics too, since one kernel makes them all.
    made = splice(marked, softmax.args[:1], softmax, model=attention.second, given=(softmax.target, dtype))
    softmax.replace_all_uses_with(made[0])
    return made


def _probabilities(attention: Attention, statistics: list[fx.Node]) -> list[fx.Node]:
    """The backward's, in float32 and as the forward has them."""
    softmax = attention.softmax
    for statistic in statistics:
        statistic.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def again(scores: Tensor, *saved: Tensor) -> list[Tensor]:
        wide = saved_probabilities(scores, saved)
        return [wide, wide.to(value_of(softmax).dtype)]

    return splice(again, [softmax.args[0], *statistics], softmax, move_to_backward, given=value_of(softmax).dtype)


def _copies_of(result: fx.Node, forward: Set[fx.Node]) -> list[fx.Node]:
    """The path from a result to its last copy, which is the one that the kernel writes."""
    path = [result]
    while len(users := forward_users(path[-1], forward)) == 1 and users[0].target is not aten.view.dtype:
        if op_of(users[0]) not in ALIASES | RESHAPES | {aten.permute, aten.clone}:
            break
        path += users
    return _up_to_last_copy(path)


def _up_to_last_copy(path: list[fx.Node]) -> list[fx.Node]:
    return path if len(path) == 1 or op_of(path[-1]) is aten.clone else _up_to_last_copy(path[:-1])


def _out_of_reach(copies: list[fx.Node], forward_ends: Sequence[fx.Node]) -> list[fx.Node]:
    """A path to a copy that the backward can read. The caller may write to one that it gets, unless eager saves it."""
    result = copies[-1]
    views = set(aliases(result, fresh=set()))
    if views.isdisjoint(forward_ends) or any(view.meta.get(SAVED_IN_EAGER) for view in views):
        return copies
    if len(copies) > 1:
        return _up_to_last_copy(copies[:-1])
    product: Any = result.target
    (saved,) = splice(lambda *operands: [product(*operands)], result.args, result)
    result.target = aten.clone.default  # the node itself must stay, since it may be one of the ends
    result.args = (saved,)
    return [saved]


def _derive(backward: Backward, probabilities: fx.Node, top: fx.Node, copies: list[fx.Node]) -> None:
    """Replaces the softmax's backward, whose sum over the keys would need a pass of its own over the scores."""
    node = backward.softmax
    copies[-1].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def derived(weights: Tensor, gradient: Tensor, upstream: Tensor, rows: Tensor, *stages: Tensor) -> list[Tensor]:
        result = stages[-1]
        for step, before in reversed(list(zip(copies[1:], stages, strict=False))):
            result = _undone(step, result, before.shape)
        term = row_term(result, upstream).reshape(rows.shape)
        return [score_gradient(weights, gradient, term).to(value_of(node).dtype).contiguous()]

    operands = [probabilities, node.args[0], backward.product.args[0], top, *copies]
    given = value_of(node).dtype, *(str(step.target is aten.permute.default and step.args[1]) for step in copies[1:])
    (result,) = splice(derived, operands, node, move_to_backward, given=given)
    node.replace_all_uses_with(result)


def _undone(step: fx.Node, result: Tensor, shape: Sequence[Any]) -> Tensor:
    if step.target is not aten.permute.default:
        return result.reshape(shape)
    dims: Any = step.args[1]
    return result.permute(sorted(range(len(dims)), key=lambda at: dims[at] % len(dims)))
