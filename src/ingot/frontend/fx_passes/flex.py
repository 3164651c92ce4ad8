"""Spells flex attention out as ATen ops, so that its score and mask functions fuse with its softmax.

The spelling is PyTorch's own reference, traced. It stores the scores, so its memory is quadratic in the length.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of
from ingot.frontend.decompositions import decompositions

_NO_BLOCKS = 1 << 30  # the size of a block, where the call has no BlockMask


def spell_out_flex_attention(module: fx.GraphModule) -> None:
    """Edits a graph of ATen ops."""
    calls = [node for node in module.graph.nodes if private.flex_reference(node) is not None]
    for call in calls:
        _spell_out(module, call)
    if calls:
        module.graph.eliminate_dead_code()  # what makes the lists of blocks
        module.recompile()


def _spell_out(module: fx.GraphModule, call: fx.Node) -> None:
    graph = module.graph
    reference = private.flex_reference(call)
    constants = {n: operator.attrgetter(str(n.target))(module) for n in call.all_input_nodes if n.op == "get_attr"}
    operands = [node for node in call.all_input_nodes if not isinstance(constants.get(node), fx.GraphModule)]
    picks = list(_picks(call, ()))
    results = [(node, path) for node, path in picks if isinstance(value_of(node), Tensor)]

    def whole(*values: Any) -> list[Tensor]:
        args: list[Any] = list(fx.map_arg(call.args, (constants | dict(zip(operands, values, strict=True))).get))
        at = private.block_mask_position(call)
        args[at] = _following_block_lists(args[at], args[0], args[1])
        everything = reference(*args)
        return [_laid_out(_picked(everything, path), node.meta["val"]) for node, path in results]

    traced = private.trace_aten(whole, [node.meta["val"] for node in operands], decompositions())
    for node in traced.graph.nodes:
        node.meta["stack_trace"] = call.meta.get("stack_trace")
        if node.op == "get_attr":
            name = f"{call.name}{node.target}"
            module.register_buffer(name, getattr(traced, str(node.target)))
            node.target = name
    given = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        made: Any = graph.graph_copy(traced.graph, given)
    for (node, _), new in zip(results, made, strict=True):
        node.replace_all_uses_with(new)
    for node in [*reversed([node for node, _ in picks]), call]:
        graph.erase_node(node)


def _following_block_lists(block_mask: tuple[Any, ...], query: Tensor, key: Tensor) -> tuple[Any, ...]:
    """The reference looks only at the mask function. A compiled kernel visits the blocks that are listed, and applies
    that function to those that are not listed as full.
    """
    _, _, partial_counts, partial_blocks, full_counts, full_blocks, *_, rows, columns, mask_mod = block_mask
    if isinstance(rows, int) and rows == columns == _NO_BLOCKS:
        return block_mask
    shape = (*query.shape[:2], -(-query.shape[2] // rows), -(-key.shape[2] // columns))
    is_partial = _listed(partial_counts, partial_blocks, shape)
    is_full = None if full_counts is None else _listed(full_counts, full_blocks, shape)

    def sees(b: Tensor, h: Tensor, m: Tensor, n: Tensor, *captured: Any) -> Tensor:
        block = b, h, m // rows, n // columns
        seen: Tensor = is_partial[block] & mask_mod(b, h, m, n, *captured)
        return seen if is_full is None else seen | is_full[block]

    return (*block_mask[:-1], sees)


def _listed(counts: Tensor, blocks: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """For each batch, head, block of queries and block of keys: whether the last is among the first `counts`."""
    counted = torch.arange(blocks.shape[-1], device=blocks.device) < counts[..., None]
    wanted = torch.arange(shape[3], device=blocks.device)
    table = (counted[..., None, :] & (blocks[..., None, :] == wanted[:, None])).any(-1)
    batches, heads = (torch.arange(shape[dim], device=blocks.device) % table.shape[dim] for dim in (0, 1))
    return table[batches[:, None], heads]


def _picks(node: fx.Node, path: tuple[int, ...]) -> Iterator[tuple[fx.Node, tuple[int, ...]]]:
    """The nodes that take parts out of a nested tuple, each with the indices of its part."""
    for user in node.users:
        if user.target is operator.getitem:
            step: Any = user.args[1]
            yield user, (*path, step)
            yield from _picks(user, (*path, step))


def _picked(tree: Any, path: tuple[int, ...]) -> Any:
    return _picked(tree[path[0]], path[1:]) if path else tree


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    """The graph goes on to take views that assume the traced strides."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device).copy_(result)
