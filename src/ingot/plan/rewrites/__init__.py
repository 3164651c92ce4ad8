"""Rewrites of a graph that save passes or instructions. They see Funcs, so it does not matter which ops spelt them.

A rule returns replacements for some nodes, which compute the same tensors. To add one, state its identity in its
docstring and list it below. `matching.py` has the means to look through Maps at what a value is made of.
"""

from collections.abc import Callable

from ingot.ir.funcs import Reduce
from ingot.ir.graph import Graph
from ingot.plan.context import Context
from ingot.plan.editing import Replacements, with_replacements
from ingot.plan.rewrites.biases import move_biases
from ingot.plan.rewrites.copies import skip_copies, skip_round_trips
from ingot.plan.rewrites.nested_sums import sum_of_sums
from ingot.plan.rewrites.projections import pick_in_epilogue, reduce_whole_projection
from ingot.plan.rewrites.reductions import fold_one_hot_sum, reduce_across_memory_first, reduce_rows_first
from ingot.plan.rewrites.scatters import scatter_by_rows
from ingot.plan.rewrites.single_pass import online_softmax, running_variance, sum_below_maximum, sum_of_distances
from ingot.plan.rewrites.tanh import shorten_tanh
from ingot.plan.rewrites.windows import separate_window

__all__ = ["rewrite_graph"]

# Each rule sees what those before it have made.
REDUCTION_RULES = (
    fold_one_hot_sum,
    online_softmax,
    sum_below_maximum,
    running_variance,
    sum_of_distances,
    separate_window,
    reduce_across_memory_first,
    reduce_rows_first,
)
GRAPH_RULES = (
    reduce_whole_projection,
    pick_in_epilogue,
    move_biases,
    shorten_tanh,
    skip_copies,
    skip_round_trips,
    scatter_by_rows,
    sum_of_sums,
)


def rewrite_graph(graph: Graph, context: Context) -> Graph:
    for rule in REDUCTION_RULES:
        graph = with_replacements(graph, _at_each_reduction(rule, graph, context))
    for graph_rule in GRAPH_RULES:
        graph = with_replacements(graph, graph_rule(graph, context))
    return graph


def _at_each_reduction(rule: Callable[[Reduce, Context], Replacements], graph: Graph, context: Context) -> Replacements:
    """Of two matches that replace the same Func, the first wins."""
    replacements: Replacements = {}
    for node in graph.nodes:
        if isinstance(node, Reduce) and (found := rule(node, context)).keys().isdisjoint(replacements):
            replacements |= found
    return replacements
