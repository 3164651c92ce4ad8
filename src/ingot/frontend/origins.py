"""Which of the user's ops a traced node is, or is a part of."""

from typing import Any

from torch import fx

from ingot.frontend import private
from ingot.ir.funcs import Origin


def name_of(target: Any) -> str:
    return str(target) if private.is_operator(target) else getattr(target, "__name__", str(target))


def is_decomposed(node: fx.Node) -> bool:
    """By name, since tracing copies the op's object."""
    return name_of(node.meta.get("original_aten") or node.target) != name_of(node.target)


def origin_of(node: fx.Node) -> Origin:
    whole = name_of(node.meta["original_aten"]) if is_decomposed(node) else ""
    return Origin(name_of(node.target), node.name, node.meta.get("stack_trace") or "", whole)
