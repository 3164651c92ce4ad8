"""Finds the common case of a vector loop whose indices wrap or clamp.

A loop over a flattened tensor reads `(i + lane) // n * stride + (i + lane) % n`, which is a gather. But most vectors
lie within one row, and there the index is `i // n * stride + i % n + lane`, which is one load. So the loop is printed
twice: straightened, under the conditions that make that equal, and as it stands.
"""

from ingot.index import (
    Atom,
    Binary,
    Expr,
    FloorDiv,
    Loaded,
    Max,
    Min,
    Mod,
    Predicate,
    Scaled,
    nonnegative,
    product,
    scale_divisions,
    total,
)
from ingot.ir.loops import Block, Let, Store
from ingot.targets.cpu.indices import IndexScope


def straighten(body: Block, scope: IndexScope) -> tuple[Predicate, dict[Expr, Expr]]:
    """A condition that all lanes share, and what the body's indices and margins equal when it holds."""
    straightener = _Straightener(scope)
    simpler = {}
    for statement in body:
        assert isinstance(statement, Let | Store)
        own = (statement.index, statement.mask) if isinstance(statement, Store) else ()
        for part in own + statement.value.indexing:
            for e in scope.settle(part).margins if isinstance(part, Predicate) else (scope.settle(part),):
                if (straight := straightener.expression(e)) is not e:
                    simpler[e] = straight
    return nonnegative(straightener.margins), simpler


class _Straightener:
    def __init__(self, scope: IndexScope) -> None:
        self.scope = scope
        self.margins: list[Expr] = []

    def expression(self, e: Expr) -> Expr:
        atoms = {atom: self.atom(atom) for monomial, _ in e.terms for atom in monomial}
        if all(new is old for old, new in atoms.items()):
            return e
        return total(product([coefficient, *map(atoms.__getitem__, monomial)]) for monomial, coefficient in e.terms)

    def atom(self, atom: Atom) -> Expr:
        lane = self.scope.lane
        if not isinstance(atom, Binary) or lane not in atom.leaves or atom.leaves == {lane}:
            return atom
        if any(isinstance(leaf, Loaded) for leaf in atom.leaves):  # not known until the body runs
            return atom
        moving = atom.left
        fixed = atom.right
        if isinstance(atom, Min | Max) and lane in fixed.leaves:
            moving, fixed = fixed, moving
        if lane in fixed.leaves:
            return atom
        moving = self.expression(moving)
        shared, rest = self.scope.split(moving)
        if (offsets := self.scope.pattern(rest)) is None:
            return atom
        least = shared + min(offsets)
        spread = max(offsets) - min(offsets)
        if isinstance(atom, Min | Max):  # no lane is clamped
            self.margins.append(fixed - least - spread if isinstance(atom, Min) else least - fixed)
            return moving
        if isinstance(atom, FloorDiv | Mod) and fixed.lo >= 0 and fixed.hi > spread:  # all lanes have one quotient
            known = {fixed: atom.reciprocal} if isinstance(atom, Scaled) else {}
            whole, left = (scale_divisions(e, known, only_these=True) for e in (least // fixed, least % fixed))
            self.margins += [fixed - 1, fixed - 1 - left - spread]
            return whole if isinstance(atom, FloorDiv) else left + (moving - least)
        return atom
