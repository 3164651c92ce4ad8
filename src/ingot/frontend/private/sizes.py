"""Symbolic sizes and strides. Nothing here adds a guard."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch._prims_common import make_contiguous_strides_for, suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map_only


def is_size(traced: Any) -> TypeGuard[torch.SymInt]:
    """Whether it is a symbolic int. The size of a nested tensor's ragged dim has that type, but is no number."""
    return isinstance(traced, torch.SymInt) and not traced.node.is_nested_int()


def expression(size: torch.SymInt) -> Any:
    """The sympy expression."""
    return size.node.expr


def hint(size: torch.SymInt) -> int | None:
    """The value at trace time, unless it depends on data."""
    return None if size.node.hint is None or size.node.is_nested_int() else int(size.node.hint)


def is_one(size: torch.SymInt) -> bool:
    """Whether a guard or a check says so. PyTorch then broadcasts it, but goes on spelling it as, say, `s // 5`."""
    return size.node.hint in (1, None) and statically_known_true(size == 1)


def same_size(a: Any, b: Any) -> bool:
    """Whether they provably are."""
    return statically_known_true(a == b)


def guarded_equal(a: Any, b: Any) -> bool:
    """Also if a guard says so. PyTorch merges two symbols that are equal, but not two products."""
    if same_size(a, b):
        return True
    if not is_size(gap := a - b) or hint(gap) != 0:
        return False
    known = (guard.expr for guard in gap.node.shape_env.guards if guard.expr.is_Equality)
    gaps = (gap.node.shape_env.replace(each.lhs - each.rhs) for each in known)
    return any(each != 0 and (expression(gap) / each).cancel().is_Rational for each in gaps)


def has_hints(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) or hint(size) is not None for size in tensor.shape)


def hinted(tree: Any, symbols: Mapping[Any, int] | None = None) -> Any:
    """`tree` with plain numbers: under these `symbol_values`, or else as traced. One that depends on data is 1."""

    def plain(number: Any) -> Any:
        if symbols and (value := number.node.expr.subs(symbols)).is_Integer:
            return int(value)
        return 1 if number.node.hint is None else number.node.pytype(number.node.hint)

    return tree_map_only((torch.SymInt, torch.SymFloat, torch.SymBool), plain, tree)


def symbol_values(traced: Iterable[Any], given: Iterable[Any]) -> dict[Any, int]:
    """What the arguments of a call tell about the symbols among the traced ones."""
    pairs = zip(traced, given, strict=True)
    return {size.node.expr: n for size, n in pairs if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol}


def hinted_count(tensor: torch.Tensor) -> int:
    """How many elements it had at trace time. A size that depends on data counts as 1."""
    return math.prod(size if isinstance(size, int) else hint(size) or 1 for size in tensor.shape)


def value_range(size: torch.SymInt) -> tuple[float, float]:
    known = size.node.shape_env.bound_sympy(size.node.expr)
    return (
        int(known.lower) if known.lower.is_Integer else -math.inf,
        int(known.upper) if known.upper.is_Integer else math.inf,
    )


def _has_strides(traced: torch.Tensor, strides: Sequence[Any]) -> bool:
    dims = zip(traced.shape, traced.stride(), strides, strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in dims)


def is_row_major(traced: torch.Tensor) -> bool:
    """Whether it provably is. Unlike `is_contiguous`, this adds no guard."""
    return _has_strides(traced, make_contiguous_strides_for(traced.shape))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return _has_strides(a, b.stride())


def memory_format_of(traced: torch.Tensor) -> torch.memory_format:
    return suggest_memory_format(traced)


def cannot_overlap(traced: torch.Tensor) -> bool:
    """Whether each element provably has an address of its own."""
    span: Any = 1
    for size, stride in sorted(zip(traced.shape, traced.stride(), strict=True), key=lambda dim: hinted(dim[1])):
        if not (statically_known_true(size == 1) or statically_known_true(stride >= span)):
            return False
        span += (size - 1) * stride
    return True


def fills_storage(traced: Any) -> bool:
    """Whether it is provably a tensor whose elements are all that its storage holds."""
    if not isinstance(traced, torch.Tensor) or traced.layout is not torch.strided:
        return False
    return statically_known_true(traced.untyped_storage().nbytes() == traced.numel() * traced.element_size())
