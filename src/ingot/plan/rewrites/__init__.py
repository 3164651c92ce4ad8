"""Rewrites of a graph that save passes or instructions. They see Funcs, so it does not matter which ops spelt them."""

from collections.abc import Callable

from ingot.ir.funcs import Reduce
from ingot.ir.graph import Graph
from ingot.machines import Machine
from ingot.plan.rewrites.biases import move_biases
from ingot.plan.rewrites.copies import skip_copies
from ingot.plan.rewrites.editing import Replacements, replace_funcs
from ingot.plan.rewrites.reductions import fold_one_hot_sum, reduce_across_memory_first
from ingot.plan.rewrites.single_pass import online_softmax, running_variance, sum_of_distances
from ingot.plan.rewrites.tanh import shorten_tanh
from ingot.plan.sizes import Sizes

__all__ = ["rewrite_graph"]

RULES = (fold_one_hot_sum, online_softmax, running_variance, sum_of_distances, reduce_across_memory_first)


def rewrite_graph(graph: Graph, machine_of: Callable[[str], Machine]) -> None:
    """Edits `graph`, which then computes the same tensors."""
    sizes = Sizes(graph.hints)
    for rule in RULES:
        replacements: Replacements = {}
        for node in graph.nodes:
            if isinstance(node, Reduce):
                found = rule(node, graph, sizes, machine_of(node.device))
                if found.keys().isdisjoint(replacements):
                    replacements |= found
        if replacements:
            replace_funcs(graph, replacements)
    move_biases(graph, sizes, machine_of)
    shorten_tanh(graph, machine_of)
    skip_copies(graph)
