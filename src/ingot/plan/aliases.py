"""What else may show a Func's memory, because a call has been given it."""

from collections.abc import Iterable
from typing import Any

from ingot.ir.funcs import Func, Input, View
from ingot.ir.graph import Call, Handle, Node, Update, operands_in


def aliases_of(targets: Iterable[Func], nodes: Iterable[Node]) -> dict[Func, set[Any]]:
    """For each target, the other Inputs and the handles that may share its memory. Later versions do not count."""
    bases: dict[Any, set[Func]] = {each.handle if isinstance(each, Input) else each: {each} for each in targets}
    for node in nodes if bases else ():
        if isinstance(node, Input) and node.handle in bases:
            bases[node] = bases[node.handle]
        elif isinstance(node, Call) and (node.may_alias or not node.is_library) and not isinstance(node, Update):
            shown = set().union(*(bases.get(operand, ()) for operand in taken_by((node.args, node.kwargs))))
            bases[node] = shown | bases.get(node, set())
    aliases: dict[Func, set[Any]] = {}
    for alias, shown in bases.items():
        for target in shown - {alias}:
            aliases.setdefault(target, set()).add(alias)
    return aliases


def taken_by(tree: Any) -> list[Func | Handle]:
    """The Funcs and the handles among a call's operands."""
    return [each.func if isinstance(each, View) else each for each in operands_in(tree, View | Handle)]


def is_fresh(handle: object) -> bool:
    """Whether it is memory that a library call allocated, perhaps picked from a tuple of results."""
    while isinstance(handle, Call) and not handle.is_library and handle.args:
        handle = handle.args[0]
    return isinstance(handle, Call) and not handle.may_alias
