"""Finds each projection whose result is only ever reduced: along its rows by a loss, and across them by a gradient."""

import operator
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import is_elementwise, op_of, value_of
from ingot.frontend.losses.forms import (
    Form,
    NotByRows,
    after_permute,
    after_reshape,
    cut_of,
    reshaped_operand,
    shape_of,
    sliced_dim,
)

aten = torch.ops.aten

PROJECTIONS = (aten.mm.default, aten.addmm.default)
REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.amin, aten.argmax, aten.argmin}
WITH_PLACES = (aten.max.dim, aten.min.dim)
# These work along their `dim`, on operands whose other dims are alike.
ALONG_A_DIM = {aten._softmax, aten._softmax_backward_data, aten.gather, aten.scatter, aten.scatter_add}
# These take only a type or a size from their first operand.
DESCRIBERS = {aten.new_zeros, aten.full_like, aten.sym_size}


@dataclass
class Region:
    projections: list[fx.Node]  # two, where a student's logits meet a teacher's
    wide: dict[fx.Node, Form]  # the logits, and what is made of them without reducing
    exits: dict[fx.Node, fx.Node]  # each op that reduces one of those, and which one


def find_regions(graph: fx.Graph, forward: Set[fx.Node], is_large: Callable[[fx.Node], bool]) -> list[Region]:
    regions: list[Region] = []
    for node in graph.nodes:
        if node.target in PROJECTIONS and node in forward and is_large(node):
            with suppress(NotByRows):  # as most matmuls' results are not
                region = _region_of(node, forward)
                for other in [each for each in regions if not each.wide.keys().isdisjoint(region.wide)]:
                    regions.remove(other)
                    projections = other.projections + region.projections
                    region = Region(projections, other.wide | region.wide, other.exits | region.exits)
                regions.append(region)
    return [region for region in regions if not forward.isdisjoint(region.exits)]


def _region_of(projection: fx.Node, forward: Set[fx.Node]) -> Region:
    region = Region([projection], {projection: Form(-1)}, {})
    stack = [projection]
    while stack:
        source = stack.pop()
        for user in source.users:
            if op_of(user) in DESCRIBERS or user in region.wide:
                continue
            if user.target in WITH_PLACES:
                region.exits |= {part: source for part in user.users if part.target is operator.getitem}
            elif op_of(user) in (*REDUCTIONS, aten.gather, aten.index) or _is_gradient(user, forward):
                region.exits[user] = source
            else:
                region.wide[user] = _form_after(user, source, region.wide[source])
                stack.append(user)
    return region


def _is_gradient(node: fx.Node, forward: Set[fx.Node]) -> bool:
    """A product in the forward would make this an MLP's hidden layer, or attention's scores."""
    return node.target is aten.mm.default and node not in forward


def _form_after(node: fx.Node, source: fx.Node, form: Form) -> Form:
    """A guess, which `body.py` proves as it works back to the projection."""
    op = op_of(node)
    if reshaped_operand(node) is source:
        return after_reshape(form, shape_of(source), shape_of(node))
    if op is aten.permute:
        return after_permute(form, shape_of(source), private.named_arguments(node)["dims"])
    if op in (aten.slice, aten.slice_scatter):
        if sliced_dim(node) == form.axis:
            return form.along(shape_of(node), form.axis)
        return replace(form, cut=cut_of(node, form) if op is aten.slice else None)
    if op in ALONG_A_DIM or is_pure_elementwise(node):
        return form
    raise NotByRows(f"{node.name} needs all of {source.name}")


def is_pure_elementwise(node: fx.Node) -> bool:
    has_effects = private.draws_random_numbers(node.target) or private.mutates(node.target)
    return is_elementwise(node) and not has_effects and private.is_plain(value_of(node))
