"""How passes look into statements, and the one way in which they rebuild them."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from functools import partial
from typing import Any

from ingot.index import NEVER, Expr, Leaf, Loaded, Predicate, Var, extreme
from ingot.ir.instructions import Instruction
from ingot.ir.loops import Block, Declare, For, If, Let, Move, Specialise, Statement, Store, statements
from ingot.ir.memory import Buffer
from ingot.ir.rewrite import index_from, substitute, walk
from ingot.ir.values import Load, Reindex, Value


def own_indexing(statement: Statement) -> tuple[Expr | Predicate, ...]:
    match statement:
        case For(var=var, bounds=bounds):
            return (var.extent, *(bounds or ()))
        case If(condition=condition):
            return (condition,)
        case Store(index=index, mask=mask):
            return index, mask
        case Move(to=to, start=start, mask=mask):
            return to, start, mask
        case Instruction():
            return tuple(statement.parts(Expr | Predicate))
    return ()


def own_values(statement: Statement) -> list[Value]:
    """The values that a statement computes itself, leaving out those of the statements inside it."""
    loaded = {leaf for part in own_indexing(statement) for leaf in part.leaves if isinstance(leaf, Loaded)}
    sources: list[Value] = [leaf.source for leaf in sorted(loaded, key=str)]  # type: ignore[misc]
    return [*sources, statement.value] if isinstance(statement, Let | Store) else sources


def values(block: Block) -> list[Value]:
    return walk(value for statement in statements(block) for value in own_values(statement))


def expressions(block: Block) -> Iterator[Expr | Predicate]:
    for statement in statements(block):
        yield from own_indexing(statement)
    for value in values(block):
        yield from value.indexing


def loaded_buffers(block: Block) -> set[Buffer]:
    moved = {statement.source for statement in statements(block) if isinstance(statement, Move)}
    moved.update(b for s in statements(block) if isinstance(s, Instruction) for b in s.parts(Buffer, s.loads))
    return moved | {value.buffer for value in values(block) if isinstance(value, Load)}


def stored_buffers(block: Block) -> set[Buffer]:
    moved = {statement.destination for statement in statements(block) if isinstance(statement, Move)}
    moved.update(b for s in statements(block) if isinstance(s, Instruction) for b in s.parts(Buffer, s.stores))
    return moved | {statement.buffer for statement in statements(block) if isinstance(statement, Store)}


def contains(block: Block, kind: type[Statement]) -> bool:
    return any(isinstance(statement, kind) for statement in statements(block))


def margins(block: Block) -> set[Expr]:
    """Of all its masks and conditions."""
    return {margin for part in expressions(block) if isinstance(part, Predicate) for margin in part.margins}


def extreme_over(e: Expr, counters: Set[Leaf], upper: bool) -> Expr | None:
    """A bound on `e` while these counters run, and with them each index that is loaded from where they point."""

    def varies(leaf: Leaf) -> bool:
        return leaf in counters or (isinstance(leaf, Loaded) and not counters.isdisjoint(leaf.source.leaves))  # type: ignore[attr-defined]

    return extreme(e, varies, upper)


def declared(block: Block) -> list[Buffer]:
    return list(dict.fromkeys(statement.buffer for statement in statements(block) if isinstance(statement, Declare)))


def _same(part: Any) -> Any:
    return part


def map_statement(
    statement: Statement,
    index: Reindex = _same,
    value: Callable[[Value], Value] = _same,
    block: Callable[[Block], Block] = _same,
) -> Statement:
    """The one mapper: `statement` with a function applied to each of its own parts, by kind.

    `index` gets the indices and masks, `value` the values, those that an index is loaded from among them, and `block`
    the blocks directly inside. A loop's counter names the loop, and so stays as it is.
    """

    def reindex(part: Any) -> Any:
        part = index(part)
        loaded = [leaf for leaf in part.leaves if isinstance(leaf, Loaded)] if value is not _same else []
        return part.substitute({leaf: index_from(value(leaf.source), leaf.extent) for leaf in loaded})  # type: ignore[arg-type]

    match statement:
        case For(var, kind, body, bounds):
            return For(var, kind, block(body), bounds and (reindex(bounds[0]), reindex(bounds[1])))
        case If(condition, then, otherwise):
            return If(reindex(condition), block(then), block(otherwise))
        case Specialise(roles):
            return Specialise(tuple(replace(role, body=block(role.body)) for role in roles))
        case _ if index is _same and value is _same:
            return statement
        case Let(temp, bound):
            return Let(temp, value(bound))
        case Store(buffer, at, stored, mask, scatter):
            return Store(buffer, reindex(at), value(stored), reindex(mask), scatter)
        case Move(to=to, start=start, mask=mask):
            return replace(statement, to=reindex(to), start=reindex(start), mask=reindex(mask))
        case Instruction():
            return statement.with_indices(reindex)
    return statement


def map_block(block: Block, index: Reindex = _same, value: Callable[[Value], Value] = _same) -> Block:
    """`map_statement` at every depth."""
    return tuple(map_statement(each, index, value, lambda inner: map_block(inner, index, value)) for each in block)


def substituted(block: Block, counters: dict[Var, Expr]) -> Block:
    """A loop whose extent depends on those counters gets a new one. A store whose mask can no longer hold goes."""
    body: list[Statement] = []
    for statement in block:
        inside = counters
        if isinstance(statement, For) and not statement.var.extent.leaves.isdisjoint(counters):
            counter = Var(statement.var.name, statement.var.extent.substitute(counters))
            inside = counters | {statement.var: counter * 1}
            statement = replace(statement, var=counter)
        statement = map_statement(
            statement,
            index=lambda part: part.substitute(counters),
            value=lambda value: substitute(value, counters),
            block=partial(substituted, counters=inside),
        )
        if not (isinstance(statement, Store) and statement.mask is NEVER):
            body.append(statement)
    return tuple(body)
