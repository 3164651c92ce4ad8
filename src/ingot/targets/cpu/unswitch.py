"""Finds the stretches of a loop in which a vector's masks are all true or all false.

A concatenation or a padding tests one position against a few bounds. For `cat([f(a), g(b)])` with 500 columns each:

    0 <= i + lane < 500       f(a), with no mask
    500 <= i + lane < 1000    g(b), with no mask
    any other vector          both, masked, and a select

A margin is an expression that must not be negative, as in `Predicate`.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from ingot.index import ALWAYS, ONE, ZERO, Expr, Loaded, Predicate, nonnegative
from ingot.ir.loops import Block, Let, Store
from ingot.machines import CACHE_LINE
from ingot.targets.cpu.indices import IndexScope

# Each stretch is another copy of the body, so these three bound the time to compile it.
MOST_STRETCHES = 4
MOST_STATEMENTS = 1024  # of all the copies
LEAST_SHARE = 1 / 8  # of the position's range

LINE_LANES = CACHE_LINE // 4  # of float32


@dataclass(frozen=True)
class Stretch:
    condition: Predicate  # which all lanes share
    decided: dict[Expr, Expr]  # for each margin, one that has the same sign there and is known


def stretches(body: Block, scope: IndexScope) -> list[Stretch]:
    """Those of the position that the body tests most often."""
    tests = Counter(margin for margin in _margins(body, scope) if _is_decidable(margin, scope))
    if scope.failed:
        return next((found for margin in tests if (found := _at_edge(margin, scope))), [])
    families: dict[Expr, list[Expr]] = {}
    for margin in tests:
        position = margin - margin.constant_term
        families.setdefault(-position if -position in families else position, []).append(margin)
    ranked = sorted(families, key=lambda position: -sum(tests[margin] for margin in families[position]))
    for position in ranked:
        found = _along(position, families[position], scope)
        # A test that all lanes share is cheap. Only the work that it rules out is worth saving.
        if len(found) >= (1 if scope.varies(position) else 2):
            return found[: min(MOST_STRETCHES, MOST_STATEMENTS // len(body))]
    return []


def _margins(body: Block, scope: IndexScope) -> list[Expr]:
    values = (statement.value for statement in body if isinstance(statement, Let | Store))
    masks = [part for value in values for part in value.indexing if isinstance(part, Predicate)]
    masks += [statement.mask for statement in body if isinstance(statement, Store)]
    return [margin for mask in masks for margin in scope.settle(mask).margins]


def _is_decidable(margin: Expr, scope: IndexScope) -> bool:
    """Whether it is unknown now, but known for all lanes before the body runs."""
    if any(isinstance(leaf, Loaded) for leaf in margin.leaves):
        return False
    shared, rest = scope.split(margin)
    return shared.constant is None and scope.pattern(rest) is not None


def _at_edge(margin: Expr, scope: IndexScope) -> list[Stretch]:
    """Where a row's length is known, so are the lanes of its last vector."""
    shared, rest = scope.split(margin)
    lanes = scope.lanes
    is_whole = nonnegative([shared - (lanes - 1)])
    is_tail = scope.pattern(rest) == list(range(0, -lanes, -1)) and scope.failed == is_whole.margins
    if not is_tail or (shared - shared.constant_term).divisor % lanes:
        return []
    last = shared.constant_term % lanes  # the only value of `shared` that is neither negative nor a whole vector's
    if scope.builder.isa.has_avx512 and (last + 1) % LINE_LANES:
        return []  # its masks are cheap, and only whole lines could be streamed without one
    return [Stretch(nonnegative([shared]), {margin: rest + last}), Stretch(ALWAYS, {margin: -ONE})]


def _along(position: Expr, margins: list[Expr], scope: IndexScope) -> list[Stretch]:
    """The long stretches between the places where a margin changes its sign, longest first."""
    shared, rest = scope.split(position)
    offsets = scope.pattern(rest)
    assert offsets is not None
    rises = {margin: (margin - position).constant is not None for margin in margins}
    cuts = {margin: -margin.constant_term if rises[margin] else margin.constant_term + 1 for margin in margins}

    def length(ends: tuple[float, float]) -> float:
        return min(ends[1], position.hi + 1) - max(ends[0], position.lo)

    whole = length((-math.inf, math.inf))
    least = max(max(offsets) - min(offsets) + 1, 0 if math.isinf(whole) else LEAST_SHARE * whole)
    spans = sorted(pairwise([-math.inf, *sorted(set(cuts.values())), math.inf]), key=length, reverse=True)
    found = []
    for start, stop in (ends for ends in spans if length(ends) >= least):
        above = [] if math.isinf(start) else [shared + min(offsets) - int(start)]
        below = [] if math.isinf(stop) else [int(stop) - 1 - shared - max(offsets)]
        decided = {margin: ZERO if (start >= cuts[margin]) == rises[margin] else -ONE for margin in margins}
        found.append(Stretch(nonnegative(above + below), decided))
    return found
