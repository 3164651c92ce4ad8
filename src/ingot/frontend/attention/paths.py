"""Proves that a path of ops only reshapes, rounds and scales its operand, element by element.

Two such paths with the same factors are the same diagonal map. That is how a backward is known to mirror its forward,
whatever hooks and custom functions the program has.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import KEEP_VALUES, op_of, value_of

aten = torch.ops.aten

ALIASES = {aten.alias, aten.detach}
RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze}
REARRANGEMENTS = ALIASES | RESHAPES | {aten.permute, aten.expand, aten.clone}
_FILL_POSITIONS: dict[object, int] = {aten.scalar_tensor: 0, aten.full: 1, aten.full_like: 1}  # among the arguments


@dataclass
class Factors:
    number: float = 1.0
    tensors: Counter[object] = field(default_factory=Counter)

    def equals(self, other: "Factors") -> bool:
        return self.tensors == other.tensors and math.isclose(self.number, other.number, rel_tol=1e-6)


def factors_along(path: Sequence[fx.Node]) -> Factors | None:
    """Each node is an operand of the next. None, unless the last has the first's elements in row-major order."""
    factors = Factors()
    order = list(range(_long_dims(path[0])))  # of the dims that are not of size 1, since the last reshape
    for operand, node in pairwise(path):
        op = op_of(node)
        before, after = value_of(operand), value_of(node)
        if not private.is_plain(after) or not after.is_floating_point() or after.device != before.device:
            return None
        if after.itemsize == 1:  # rounding to float8 is quantisation, which the program means
            return None
        if not private.same_size(before.numel(), after.numel()):
            return None
        if op is aten.permute:
            long = [dim for dim, size in enumerate(before.shape) if not private.same_size(size, 1)]
            dims = (dim % before.dim() for dim in node.args[1])  # type: ignore[union-attr]
            order = [order[long.index(dim)] for dim in dims if dim in long]
        elif op not in KEEP_VALUES | {aten.clone, aten.expand, aten.squeeze, aten.unsqueeze}:
            is_known = node.target is not aten.view.dtype and (op in RESHAPES or _note_factor(node, operand, factors))
            if not is_known or order != sorted(order):
                return None
            order = list(range(_long_dims(node)))
        if len(order) != _long_dims(node):
            return None
    return factors if order == sorted(order) else None


def _long_dims(node: fx.Node) -> int:
    return sum(not private.same_size(size, 1) for size in value_of(node).shape)


def _note_factor(node: fx.Node, operand: fx.Node, factors: Factors) -> bool:
    others: list[Any] = [each for each in node.args if each is not operand]
    op = op_of(node)
    role = None
    if len(others) != len(node.args) - 1 or node.kwargs:
        return False
    if op is aten.div and isinstance(node.args[1], float | int) and node.args[1]:
        others = [1 / others[0]]
    elif op is aten.where and node.args[0] is not operand and constant_of(others[1]) == 0:
        role = node.args.index(operand)
        others = others[:1]
    elif op is not aten.mul and not (op is aten.native_dropout_backward and node.args[0] is operand):
        return False
    for other in others:
        if isinstance(other, fx.Node):  # the shape says how it is broadcast
            factors.tensors[unaliased(other), role, str(value_of(node).shape)] += 1
        else:
            factors.number *= other
    return True


def unaliased(node: fx.Node) -> fx.Node:
    while op_of(node) in ALIASES:
        node = node.all_input_nodes[0]
    return node


def constant_of(operand: Any) -> float | None:
    """The number in every element, before any rounding, if the graph spells one."""
    while isinstance(operand, fx.Node) and op_of(operand) in REARRANGEMENTS | KEEP_VALUES:
        operand = None if operand.target is aten.view.dtype else operand.args[0]
    if isinstance(operand, fx.Node):
        position = _FILL_POSITIONS.get(op_of(operand))
        is_zeros = op_of(operand) in (aten.zeros, aten.new_zeros)
        operand = 0 if is_zeros else None if position is None else operand.args[position]
    return operand if isinstance(operand, float | int) else None
