"""Spells flex attention out as ATen ops, so that its score and mask functions fuse with its softmax.

Where it is ours, that is the form that the planner chains. Elsewhere it is PyTorch's own reference, which stores the
scores, and so takes long sequences in chunks.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import Runner, outputs_of, value_of
from ingot.frontend.attention import flex, flex_chunks
from ingot.frontend.attention.choice import can_chain, has_several, prefers_ours
from ingot.frontend.attention.flex_blocks import following_lists
from ingot.frontend.attention.paths import unaliased
from ingot.frontend.costs import costs_on
from ingot.frontend.decompositions import decompositions
from ingot.frontend.fx_passes.splicing import splice
from ingot.options import Options

Build = Callable[[fx.GraphModule, Sequence[Any]], Runner]  # compiles a graph for its traced arguments


def spell_out_flex_attention(module: fx.GraphModule, options: Options, build: Build) -> None:
    """Edits a graph of ATen ops."""
    calls = [node for node in module.graph.nodes if private.flex_reference(node) is not None]
    for node in calls:
        call = _Call(module, node)
        if call.is_ours(options):
            call.replace_with(call.spelt(flex.backward if call.is_backward else flex.forward))
        elif (rows := call.chunk_rows()) is None:
            call.replace_with(call.spelt(private.flex_reference(node)))
        else:
            call.replace_with(call.looped(rows, build))
    if calls:
        module.graph.eliminate_dead_code()  # what makes the lists of blocks
        module.recompile()


def save_flex_statistics(graph: fx.Graph, options: Options) -> None:
    """Edits a joint graph. A backward of ours needs more than the log-sum-exp, which a score of -1e9 absorbs."""
    assert graph.owning_module is not None
    for node in [node for node in graph.nodes if private.higher_order_name(node.target) == "flex_attention_backward"]:
        call = _Call(graph.owning_module, node)
        lse = unaliased(node.args[4])
        if lse.target is not operator.getitem or not call.is_ours(options):
            continue
        forward: Any = lse.args[0]
        score_mod: Any = node.args[7]
        is_moderate = flex.has_moderate_scores(call.graphs[score_mod], fx.map_arg(node.args[12], value_of))
        rows = value_of(lse)
        forward.meta["val"] = (*value_of(forward)[:3], *(rows.new_empty(rows.shape) for _ in range(3)))
        saved = []
        for at in [flex.OFFSET] if is_moderate else [flex.TOP, flex.RECIPROCAL]:
            with graph.inserting_after(lse):
                saved.append(graph.call_function(operator.getitem, (forward, at)))
            saved[-1].meta = lse.meta | {"val": value_of(forward)[at]}
        node.update_arg(11, {flex.STATISTICS: saved})


class _Call:
    def __init__(self, module: fx.GraphModule, node: fx.Node) -> None:
        self.node = node
        inputs = node.all_input_nodes
        attributes = {each: operator.attrgetter(str(each.target))(module) for each in inputs if each.op == "get_attr"}
        self.graphs = {each: found for each, found in attributes.items() if isinstance(found, fx.GraphModule)}
        self.operands = [each for each in inputs if each not in self.graphs]
        self.picks = list(_picks(node, ()))
        self.results = [(pick, path) for pick, path in self.picks if isinstance(value_of(pick), Tensor)]
        self.is_backward = private.higher_order_name(node.target) == "flex_attention_backward"
        self.query, self.key, self.value = map(value_of, node.args[:3])
        self.table = decompositions() | {private.flex_scatter(): flex.scattered_sum}
        if self.is_backward:
            self._forget_absent_gradients()

    def _forget_absent_gradients(self) -> None:
        """Tracing gives every captured tensor a gradient, and the reference would then look for each."""
        *gradients, traced = value_of(self.node)
        joint: Any = self.node.args[8]
        made = outputs_of(self.graphs[joint].graph)[5:]  # after those of the score and its four indices
        kept = tuple(None if node is None else like for like, node in zip(traced, made, strict=True))
        self.node.meta["val"] = (*gradients, kept)

    def is_ours(self, options: Options) -> bool:
        query, value = self.query, self.value
        fits = query.dtype is self.key.dtype is value.dtype and can_chain(query, value, query.dtype)
        has_products = not self.is_backward or has_several(query.shape[2])  # for the keys' gradients
        return fits and has_products and prefers_ours(query.device, options)

    def chunk_rows(self) -> int | None:
        """None if all the scores are known to be few enough."""
        *heads, queries, _ = self.query.shape
        batch, count, keys, length = private.hinted((*heads, self.key.shape[2], queries))
        rows = max(1, costs_on(self.query.device).lowering.most_flex_scores // max(1, batch * count * keys))
        return None if isinstance(queries, int) and queries <= rows else min(rows, length)

    def _arguments(self, values: Sequence[Any]) -> list[Any]:
        meanings: dict[fx.Node, Any] = self.graphs | dict(zip(self.operands, values, strict=True))
        args: list[Any] = list(fx.map_arg(self.node.args, meanings.__getitem__))
        at = private.block_mask_position(self.node)
        args[at] = following_lists(args[at], args[1])
        return args

    def spelt(self, f: Callable[..., Any]) -> list[fx.Node]:
        def whole(*values: Any) -> list[Tensor]:
            everything = f(*self._arguments(values))
            return self._laid_out(*(_picked(everything, path) for _, path in self.results))

        return splice(whole, self.operands, self.node, table=self.table)

    def looped(self, rows: int, build: Build) -> list[fx.Node]:
        narrowed = flex_chunks.backward_chunk if self.is_backward else flex_chunks.forward_chunk

        def chunk(start: Tensor, *values: Any) -> list[Tensor]:
            everything = private.flex_reference(self.node)(*narrowed(self._arguments(values), start, rows))
            return [_picked(everything, path) for _, path in self.results]

        traced = [self.query.new_empty((), dtype=torch.int64), *map(value_of, self.operands)]
        run = build(private.trace_aten(chunk, traced, self.table), traced)
        by_row = [not self.is_backward or path == (0,) for _, path in self.results]
        add = self.node.graph.call_function
        with self.node.graph.inserting_before(self.node):
            loop = add(flex_chunks.chunk_loop(run, rows, by_row), (self.node.args[0], *self.operands))
            wholes = [add(operator.getitem, (loop, at)) for at in range(len(by_row))]
        for whole, (pick, _), has_rows in zip(wholes, self.results, by_row, strict=True):
            like = value_of(pick)
            whole.meta["val"] = like.new_empty(
                like.shape, dtype=like.dtype if has_rows else flex_chunks.summed_type(like)
            )
        loop.meta = {"val": list(map(value_of, wholes)), "stack_trace": self.node.meta.get("stack_trace")}
        return splice(self._laid_out, wholes, self.node)

    def _laid_out(self, *results: Tensor) -> list[Tensor]:
        """The graph goes on to take views that assume the traced strides."""
        models = [value_of(pick) for pick, _ in self.results]
        empty = (torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in models)
        return [place.copy_(result) for place, result in zip(empty, results, strict=True)]

    def replace_with(self, made: Sequence[fx.Node]) -> None:
        for (pick, _), new in zip(self.results, made, strict=True):
            pick.replace_all_uses_with(new)
        for node in [*reversed([pick for pick, _ in self.picks]), self.node]:
            node.graph.erase_node(node)


def _picks(node: fx.Node, path: tuple[int, ...]) -> Iterator[tuple[fx.Node, tuple[int, ...]]]:
    """The nodes that take parts out of a nested tuple, each with the indices of its part."""
    for user in node.users:
        if user.target is operator.getitem:
            step: Any = user.args[1]
            yield user, (*path, step)
            yield from _picks(user, (*path, step))


def _picked(tree: Any, path: tuple[int, ...]) -> Any:
    return _picked(tree[path[0]], path[1:]) if path else tree
