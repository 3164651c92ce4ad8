"""Lays out the gradients of the queries, keys and values as a chained kernel writes them, with the width innermost."""

from collections.abc import Iterator, Set

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import KEEP_VALUES, count_of, is_elementwise, op_of, value_of
from ingot.frontend.attention.matching import PRODUCTS, is_size
from ingot.frontend.attention.paths import REARRANGEMENTS
from ingot.frontend.attention.recompute import move_to_backward
from ingot.frontend.fx_passes.splicing import laid_like, splice

aten = torch.ops.aten


def lay_out_gradients(probabilities: fx.Node) -> None:
    """Takes the backward's probabilities, from which all of its products follow."""
    weighted = _weighted(probabilities)
    products = sorted({user for node in weighted for user in node.users if user.target in PRODUCTS})
    for product in products:
        if product.args[0] not in weighted:
            product = _transposed(product)
        for gradient in list(_returned(product)):
            _return_like_primal(gradient)


def _weighted(probabilities: fx.Node) -> Set[fx.Node]:
    found = {probabilities}
    stack = [probabilities]
    while stack:
        for user in stack.pop().users:
            is_between = is_elementwise(user) or op_of(user) in REARRANGEMENTS
            if is_between and user not in found and count_of(user) == count_of(probabilities):
                found.add(user)
                stack.append(user)
    return found


def _transposed(product: fx.Node) -> fx.Node:
    """Q.mT @ dS is (dS.mT @ Q).mT. The copy keeps the strides that later views assume, and the planner inlines it."""

    def swapped(left: Tensor, right: Tensor) -> list[Tensor]:
        multiply = torch.bmm if left.dim() == 3 else torch.mm
        return [multiply(right.mT, left.mT).mT.contiguous()]

    (result,) = splice(swapped, product.args, product, move_to_backward, given=())
    product.replace_all_uses_with(result)
    return result


def _returned(node: fx.Node) -> Iterator[fx.Node]:
    """The outputs of the graph that are this gradient, perhaps scaled or summed over the heads of a group."""
    for user in node.users:
        is_unary = all(each is node or is_size(each) or not count_of(each) for each in user.all_input_nodes)
        if user.op == "output":
            yield node
        elif is_unary and op_of(user) in REARRANGEMENTS | KEEP_VALUES | {aten.sum, aten.mul, aten.div}:
            yield from _returned(user)


def _return_like_primal(gradient: fx.Node) -> None:
    """Otherwise autograd would copy it into that layout."""
    output = gradient.graph.output_node()
    primal = private.primal_of(gradient)
    model = None if primal is None else value_of(primal)
    if model is None or model.dim() != value_of(gradient).dim() or 0 in private.hinted(model.stride()):
        return
    (laid,) = splice(lambda x: [laid_like(x, model)], [gradient], output, move_to_backward, model=gradient)
    output.replace_input_with(gradient, laid)
