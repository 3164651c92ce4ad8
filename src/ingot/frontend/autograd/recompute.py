"""Has the backward recompute what it would otherwise read beside the very tensor that it came from.

PyTorch's partitioner counts the bytes that are kept, and a tensor that is kept anyway costs it nothing. But each kernel
that reads one pays for it. The backward of `relu(batch_norm(x))` reads `x` twice, and need not read the result as well.
It also takes every elementwise result to be fused away, so it would save a normalised copy of a residual stream that
the forward must store in any case. And it saves a gather of many times its source, which the backward can repeat.
"""

from collections.abc import Sequence, Set

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot.frontend import private
from ingot.frontend.analysis.aliases import base_of
from ingot.frontend.analysis.nodes import KEEP_VALUES, ancestors, bytes_of, count_of, is_elementwise, op_of

aten = torch.ops.aten

_CHEAP = KEEP_VALUES | {aten.add, aten.sub, aten.mul, aten.neg, aten.relu, aten.clamp, aten.hardtanh}
_REDUCTIONS = {aten.sum, aten.mean, aten.var, aten.var_mean}
_HEAVY = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution}
_GATHERS = {aten.index, aten.index_select, aten.gather}
# These say what the pattern is: a norm's few ops, and its statistics. They hold on any machine.
MOST_RECOMPUTED = 10  # ops
SMALL = 1 / 16  # a tensor with at most this share of the result's elements is read for free
MOST_OPS_BEFORE_REDUCTION = 3  # such as the cast and the square of an RMS norm
LEAST_REPEATS = 2  # a gather that is so many times its operands costs less to repeat than to write and read


def forward_nodes(graph: fx.Graph, ends: Sequence[fx.Node]) -> set[fx.Node]:
    """Those of a joint graph that the forward needs, for the outputs and effects that are its `ends`."""
    return {*graph.find_nodes(op="placeholder"), *ancestors(ends)}


def recompute_beside_sources(graph: fx.Graph, forward: Set[fx.Node]) -> None:
    """Edits a joint graph."""
    writes = [node for node in graph.nodes if private.mutates(node.target)]
    carried = _carried_past_calls([node for node in graph.nodes if node in forward])
    for run in _elementwise_runs([node for node in graph.nodes if node not in forward]):
        given = dict.fromkeys(_unaliased(read) for node in run for read in node.all_input_nodes if read in forward)
        for result in given:
            sources = {_origin(other) for other in given} - {_origin(result)}
            source, steps = _steps_from(sources if _is_stored(result) else carried, result)
            if _repeats_its_source(result):
                source, steps = result.all_input_nodes[0], [result]
            needs = {base_of(operand) for step in steps for operand in step.all_input_nodes}
            if source is not None and needs.isdisjoint(write.args[0] for write in writes):
                if source in carried:
                    source.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                if steps:
                    _recompute(steps, run)


def _repeats_its_source(node: fx.Node) -> bool:
    """Whether it is a gather that is much larger than its operands, as one over a graph's edges is."""
    if op_of(node) not in _GATHERS or "recompute" in node.meta:
        return False
    return LEAST_REPEATS * sum(bytes_of(base_of(operand)) for operand in node.all_input_nodes) <= bytes_of(node)


def _carried_past_calls(forward: list[fx.Node]) -> set[fx.Node]:
    """The elementwise results that a reduction reads, and that are needed again after a library call."""
    calls_before = {}
    calls = 0
    for node in forward:
        calls_before[node] = calls = calls + (op_of(node) in _HEAVY)
    return {
        node
        for node in forward
        if is_elementwise(node) and _origin(node) is node and "recompute" not in node.meta
        if any(calls_before.get(user, 0) > calls_before[node] for user in node.users) and _feeds_reduction(node)
        if not _follows_one_call(node)
    }


def _follows_one_call(result: fx.Node) -> bool:
    """Whether a few ops make it of small tensors and one library call's result, which serves as well in its place."""
    large: set[fx.Node] = set()
    steps: set[fx.Node] = set()
    stack = [result]
    while stack and len(steps) <= MOST_RECOMPUTED:
        node = stack.pop()
        if count_of(node) > SMALL * count_of(result) and node not in steps:
            (steps if is_elementwise(node) else large).add(node)
            stack += node.all_input_nodes * is_elementwise(node)
    return (
        not stack
        and len(large) == 1
        and all(op_of(each) in _HEAVY and bytes_of(each) <= bytes_of(result) for each in large)
    )


def _feeds_reduction(node: fx.Node, depth: int = MOST_OPS_BEFORE_REDUCTION) -> bool:
    through = (user for user in node.users if depth and is_elementwise(user) and len(user.all_input_nodes) == 1)
    is_reduced = any(op_of(user) in _REDUCTIONS for user in node.users)
    return is_reduced or any(_feeds_reduction(user, depth - 1) for user in through)


def _is_stored(node: fx.Node) -> bool:
    """Whether it is written to memory whatever the backward does. Otherwise the partitioner's choice is right."""
    return any(_is_stored(user) if _unaliased(user) is not user else not _is_fused(user) for user in node.users)


def _is_fused(node: fx.Node) -> bool:
    return is_elementwise(node) or private.is_view(node.target) or op_of(node) in _REDUCTIONS


def _elementwise_runs(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """Connected elementwise ops of one size, which will be fused."""
    run_of: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        if is_elementwise(node):
            run = run_of[node] = [node]
            for source in node.all_input_nodes:
                if (other := run_of.get(source, run)) is not run and count_of(source) == count_of(node):
                    other += run
                    run_of.update(dict.fromkeys(run, other))
                    run = other
    return [sorted(run) for run in {id(run): run for run in run_of.values()}.values()]


def _steps_from(sources: set[fx.Node], result: fx.Node) -> tuple[fx.Node | None, list[fx.Node]]:
    """The one of `sources` of which cheap ops and small tensors make `result`, if there is one, and those ops."""
    steps: set[fx.Node] = set()
    large: set[fx.Node] = set()
    stack = [result]
    while stack:
        node = stack.pop()
        if count_of(node) <= SMALL * count_of(result):
            continue
        if _origin(node) in sources:
            large.add(_origin(node))
        elif op_of(node) in _CHEAP and "recompute" not in node.meta and len(steps) < MOST_RECOMPUTED:
            steps.add(node)
            stack += node.all_input_nodes
        else:
            return None, []
    return (large.pop(), sorted(steps)) if len(large) == 1 else (None, [])


def _recompute(steps: list[fx.Node], run: list[fx.Node]) -> None:
    """Aliases are left as they are, since a library call that reads one still wants the stored tensor."""
    graph = steps[-1].graph
    result = steps[-1]
    copies: dict[fx.Node, fx.Node] = {}
    for node in (node for node in run if op_of(node) not in KEEP_VALUES):
        for source in (source for source in node.all_input_nodes if _unaliased(source) is result):
            with graph.inserting_before(node):
                for step in (step for step in steps if step not in copies):
                    copies[step] = graph.node_copy(step, lambda operand: copies.get(operand, operand))
                    private.keep_in_backward(copies[step])
            node.replace_input_with(source, copies[result])


def _unaliased(node: fx.Node) -> fx.Node:
    while op_of(node) in (aten.alias, aten.detach):
        node = node.all_input_nodes[0]
    return node


def _origin(node: fx.Node) -> fx.Node:
    """What a node is an alias or a widened copy of."""
    while op_of(node) in KEEP_VALUES and node.meta["val"].itemsize >= node.all_input_nodes[0].meta["val"].itemsize:
        node = node.all_input_nodes[0]
    return node
