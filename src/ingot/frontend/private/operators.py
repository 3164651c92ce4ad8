"""What an op declares."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload)


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.is_view


def mutates(target: Any) -> bool:
    return target._schema.is_mutable if isinstance(target, OpOverload) else hasattr(target, "overwrites")


def higher_order_name(target: Any) -> str | None:
    return target.name() if isinstance(target, HigherOrderOperator) else None


def draws_random_numbers(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def synchronises(target: Any) -> bool:
    return higher_order_name(target) == "control_deps" or (is_operator(target) and target.namespace == "streams")


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """Those that a call of an op gives."""
    names = (argument.name for argument in node.target._schema.arguments)  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def scalar_parameters(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The numbers that a call's kernel converts to its dtype. A second operand is promoted instead."""
    found: list[Any] = []
    for at, name in _scalar_parameters(op):
        given = args[at] if at < len(args) else kwargs.get(name)
        found += given if isinstance(given, list | tuple) else [given]
    return found


@cache
def _scalar_parameters(op: OpOverload) -> list[tuple[int, str]]:
    declared = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in declared if "number" in str(each.type) and each.name != "other"]


def qualified_name(target: Any) -> str:
    return f"torch.ops.{target}" if isinstance(target, OpOverload) else torch.fx.node._get_qualified_name(target)


def may_alias(target: Any) -> bool:
    """Whether a result can share memory with an operand. Only ATen's schemas are taken at their word."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return True
    # These return their operand's memory without saying so.
    undeclared = torch.Tag.maybe_aliasing_or_mutating in target.tags or "unsafe" in target.name()
    composite = torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), "CompositeImplicitAutograd")
    return undeclared or composite or any(result.alias_info is not None for result in target._schema.returns)
