"""What the passes over statements need to know about them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ingot.index import Expr, Loaded, Predicate, Var
from ingot.ir.instructions import Instruction
from ingot.ir.loops import Block, Declare, For, If, Let, Move, Statement, Store, statements
from ingot.ir.memory import Buffer
from ingot.ir.rewrite import substitute, walk
from ingot.ir.values import Load, Value, load


def own_indexing(statement: Statement) -> tuple[Expr | Predicate, ...]:
    match statement:
        case For(var=var):
            return (var.extent,)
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


def declared(block: Block) -> list[Buffer]:
    return list(dict.fromkeys(statement.buffer for statement in statements(block) if isinstance(statement, Declare)))


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """`statement`, with `change` applied to the blocks directly inside it."""
    if isinstance(statement, For):
        return replace(statement, body=change(statement.body))
    if isinstance(statement, If):
        return replace(statement, then=change(statement.then), otherwise=change(statement.otherwise))
    return statement


def substituted(block: Block, counters: dict[Var, Expr]) -> Block:
    """For a block that has no `Move`s yet, and in which no loop's extent depends on those counters."""
    body: list[Statement] = []
    for statement in block:
        if isinstance(statement, Store):
            place = substitute(load(statement.buffer, statement.index, statement.mask), counters)
            if not isinstance(place, Load):  # the mask never holds
                continue
            statement = replace(statement, index=place.index, mask=place.mask)
        if isinstance(statement, Let | Store):
            statement = replace(statement, value=substitute(statement.value, counters))
        elif isinstance(statement, If):
            statement = replace(statement, condition=statement.condition.substitute(counters))
        elif isinstance(statement, Instruction):
            statement = statement.substitute(counters)
        body.append(map_blocks(statement, lambda inner: substituted(inner, counters)))
    return tuple(body)
