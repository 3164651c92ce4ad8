"""The tensors of a graph of ATen ops that depend on no input, and so can be computed while compiling.

The graph is functional, so a node's value follows from its operands alone, however the user viewed or wrote to it.
"""

import operator
from collections import OrderedDict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of

aten = torch.ops.aten

_TAKE_ONLY_A_SHAPE = {aten.new_ones, aten.new_zeros, aten.new_full, aten.ones_like, aten.zeros_like, aten.full_like}
MOST_REMEMBERED = 8  # a bound on memory while compiling. A mask that is edited often needs only its latest values


def is_static(value: Any) -> bool:
    return isinstance(value, Tensor) and all(isinstance(size, int) for size in (*value.shape, *value.stride()))


def run(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


class KnownValues:
    """Serves a graph that is still growing."""

    def __init__(self) -> None:
        self._is_known: dict[fx.Node, bool] = {}
        self._literals: dict[fx.Node, Tensor] = {}
        self._latest: OrderedDict[fx.Node, Any] = OrderedDict()

    def of(self, node: fx.Node) -> Tensor | None:
        """None if it depends on an input or a random number, or if it fails, which is left to the real run."""
        for step in _steps_to(node, self._is_known):
            if (literal := private.traced_constant(step)) is not None:
                self._literals[step] = literal
            is_pure = step in self._literals or _is_pure(step)
            self._is_known[step] = is_pure and all(self._is_known[source] for source in _sources(step))
        if not self._is_known[node]:
            return None
        try:
            with private.real_tensors(), private.without_autocast(), torch.no_grad():
                return self._evaluate(node)
        except (RuntimeError, IndexError):
            return None

    def _evaluate(self, node: fx.Node) -> Tensor:
        values = dict(self._latest)
        steps = _steps_to(node, values)
        last_reader = {source: step for step in steps for source in _sources(step)}
        for step in steps:
            self._latest[step] = values[step] = self._literals[step] if step in self._literals else _value(step, values)
            if len(self._latest) > MOST_REMEMBERED:
                self._latest.popitem(last=False)
            for source in _sources(step):
                if last_reader[source] is step:
                    del values[source]
        return values[node]  # type: ignore[no-any-return]


def _steps_to(node: fx.Node, done: Container[fx.Node]) -> list[fx.Node]:
    """The node and all that it needs, in order, other than what is `done` and what only that needs."""
    found: set[fx.Node] = set()
    stack = [node]
    while stack:
        if (step := stack.pop()) not in found and step not in done:
            found.add(step)
            stack += _sources(step)
    return sorted(found)


def _sources(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[1:] if _takes_only_a_shape(node) else node.all_input_nodes


def _takes_only_a_shape(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _TAKE_ONLY_A_SHAPE and is_static(value_of(node.args[0]))


def _is_pure(node: fx.Node) -> bool:
    if not private.is_operator(node.target):
        return node.target is operator.getitem
    is_pytorchs = node.target.namespace in ("aten", "prims")  # type: ignore[union-attr]
    return is_pytorchs and not private.draws_random_numbers(node.target) and not private.mutates(node.target)


def _value(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if _takes_only_a_shape(node):
        like = value_of(model := node.all_input_nodes[0])
        values = values | {model: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)}
    return run(node, values)
