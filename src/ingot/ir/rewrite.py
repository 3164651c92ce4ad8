"""Walking and rewriting DAGs of values. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ingot.index import ALWAYS, Expr, Loaded, Predicate, as_expr, provably_within
from ingot.ir.values import Const, IndexValue, Masked, Value


def walk(roots: Iterable[Value], enter: Callable[[Value], bool] | None = None) -> list[Value]:
    """Every value under `roots`, once, children first. Values that fail `enter` are listed but not opened."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack: list[tuple[Any, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        for value in stack[-1][1]:
            if value not in seen:
                seen.add(value)
                if (enter is None or enter(value)) and value.children:
                    stack.append((value, iter(value.children)))
                    break
                order.append(value)
        else:
            order.append(stack.pop()[0])
    order.pop()  # what stood above the roots
    return order


def index_from(source: Value, extent: Expr) -> Expr:
    """An integer value, known to lie in [0, extent), as an index."""
    if isinstance(source, Const):
        return as_expr(source.value)
    if isinstance(source, IndexValue) and provably_within(source.expr, extent):
        return source.expr
    return Loaded(source, extent)


def rewrite(
    roots: Sequence[Value],
    change: Callable[[Value, Value], Value] | None = None,
    indices: Mapping[Any, Expr] | None = None,
    replace: Mapping[Value, Value] | None = None,
) -> tuple[Value, ...]:
    """Rebuilds a DAG from the leaves up.

    `replace` swaps whole values, and `indices` substitutes for variables and symbols. Then `change(old, new)` has
    the last word on each other node, given the node as it was and as rebuilt.
    """
    done = dict(replace or {})
    indices = indices or {}
    is_untouched = indices.keys().isdisjoint
    only_indices = change is None and not done
    enter = (lambda v: not is_untouched(v.leaves)) if only_indices else (lambda v: v not in done) if done else None
    for old in walk(roots, enter):
        if old in done:
            continue
        if only_indices:
            done[old] = old if is_untouched(old.leaves) else rebuilt(old, done, indices)
            continue
        new = old
        if not is_untouched(old.leaves) or tuple(map(done.__getitem__, old.children)) != old.children:
            new = rebuilt(old, done, indices)
        is_operand = type(new) is not type(old) and isinstance(new, Masked)  # what `old` folded to, changed already
        done[old] = change(old, new) if change and not is_operand else new
    return tuple(done[root] for root in roots)


def rebuilt(value: Value, children: Mapping[Value, Value], indices: Mapping[Any, Expr]) -> Value:
    """One node, with its children replaced and `indices` substituted into its own index expressions."""
    if value.loaded:
        sources = {leaf: index_from(children[leaf.source], leaf.extent.substitute(indices)) for leaf in value.loaded}  # type: ignore[index]
        indices = {**indices, **sources}
    return value.rebuild(tuple(map(children.__getitem__, value.operands)), lambda part: part.substitute(indices))


def substitute(value: Value, indices: Mapping[Any, Expr]) -> Value:
    return rewrite([value], indices=indices)[0]


def masked(value: Value, mask: Predicate) -> Value:
    """`value`, with nothing read or checked outside `mask`."""
    if mask is ALWAYS:
        return value
    return rewrite([value], lambda _, new: new.with_mask(new.mask & mask) if isinstance(new, Masked) else new)[0]
