"""Lets a user's custom op or Triton kernel write to its operand where that lies.

AOTAutograd has such an op write to a copy, and copies the result back if the operand was an argument. For a cache of
keys and values, that is two passes over the whole cache for each token.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.aliases import aliases, users_of_memory
from ingot.frontend.analysis.nodes import EMPTY, op_of

aten = torch.ops.aten


def skip_protective_copies(module: fx.GraphModule) -> list[int]:
    """Edits a graph of ATen ops. Returns the positions of the arguments that its calls now write to."""
    graph = module.graph
    written = set()
    arguments = graph.find_nodes(op="placeholder")
    calls = [node for node in graph.nodes if private.protected_operands(node)]
    for call in calls:
        spared = set()
        for key, operand in private.protected_operands(call).items():
            if _uses(call, operand) > 1:
                continue
            if op_of(operand) in EMPTY and len(operand.users) == 1:
                operand.target = _unlowered(operand.target)
                spared.add(key)
            elif operand in arguments and _write_through(call, key, operand, calls):
                written.add(arguments.index(operand))
                spared.add(key)
        if spared:
            call.target = private.without_protection(call, spared)
    if calls:
        module.recompile()
    return sorted(written)


def _write_through(call: fx.Node, key: Any, argument: fx.Node, calls: list[fx.Node]) -> bool:
    """Has the readers of the new contents read the argument, if nothing wants the old ones or keeps the new ones."""
    new = next((user for user in call.users if user.target is operator.getitem and user.args[1] == key), None)
    copy = next((u for u in argument.users if u.target is aten.copy_.default and u.args[0] is argument), None)
    if new is None or copy is None:
        return False
    fresh = {copy, *calls}
    if any(user is not copy and user > call for user in users_of_memory(argument, fresh)):
        return False
    if any(source is not argument and source in call.all_input_nodes for source in aliases(argument, fresh)):
        return False
    if any(user.op == "output" for user in users_of_memory(new, fresh)):
        return False
    new.replace_all_uses_with(argument)
    call.graph.erase_node(new)
    if copy.args[1] is argument:
        copy.replace_all_uses_with(argument)
        call.graph.erase_node(copy)
    return True


def _uses(call: fx.Node, operand: fx.Node) -> int:
    mentioned: list[fx.Node] = []
    fx.map_arg((call.args, call.kwargs), mentioned.append)
    return mentioned.count(operand)


def _unlowered(op: Any) -> Callable[..., Any]:
    """ATen then allocates the tensor, and no kernel fills it."""

    def allocate(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    allocate.__name__ = str(op)
    return allocate
