"""Frees an unrolled loop's first iterations of the guards that the least value of a symbolic size already settles.

    for k in unrolled(32):                          for k in unrolled(16): y[k*8 + thread] = ...
        y[k*8 + thread] = ... if < n, n > 128  ->   for k in unrolled(16): y[128 + k*8 + thread] = ... if < n

A GPU keeps a predicate for each guard, and NVRTC does not draw this conclusion by itself.
"""

from ingot.index import Expr, Symbol, Var, as_expr, provably_nonnegative
from ingot.ir.loops import Block, Declare, For, Let, LoopKind, Statement, Store, statements
from ingot.lower.visit import map_statement, margins, substituted


def peel_certain_iterations(block: Block) -> Block:
    body: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and statement.kind is LoopKind.UNROLLED and (certain := _certain(statement)):
            body += _part(statement, 0, certain) + _part(statement, certain, int(statement.var.extent))
        else:
            body.append(map_statement(statement, block=peel_certain_iterations))
    return tuple(body)


def _certain(loop: For) -> int:
    """How many iterations come before the first that needs one of the guards on sizes."""
    if not all(isinstance(each, For | Declare | Let | Store) for each in statements(loop.body)):
        return 0
    guards = [margin for margin in margins(loop.body) if loop.var in margin.leaves]
    on_sizes = [margin for margin in guards if any(isinstance(leaf, Symbol) for leaf in margin.leaves)]
    firsts = [_first_in_doubt(margin, loop.var) for margin in on_sizes]
    return min((first for first in firsts if first), default=0)


def _first_in_doubt(margin: Expr, counter: Var) -> int | None:
    iterations = range(int(counter.extent))
    return next((n for n in iterations if not provably_nonnegative(margin.substitute({counter: as_expr(n)}))), None)


def _part(loop: For, start: int, stop: int) -> Block:
    counter = Var(f"{loop.var}_{start}", as_expr(stop - start))
    return (For(counter, loop.kind, substituted(loop.body, {loop.var: counter + start})),)
