"""Index expressions and predicates as instructions."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from ingot.index import (
    Atom,
    Binary,
    Expr,
    FloorDiv,
    Leaf,
    Loaded,
    Max,
    Min,
    Predicate,
    Scaled,
    Var,
    Xor,
    evaluate,
    scaled_quotient,
    separate,
)
from ingot.ir.dtypes import DType
from ingot.targets.cpu.arithmetic import maximum, minimum, quotient
from ingot.targets.cpu.builder import Builder, Reg

Indexing = TypeVar("Indexing", Expr, Predicate)


@dataclass(frozen=True)
class Mask:
    """A predicate, taken apart by when each part is known. A lane passes if it passes all three."""

    live: tuple[bool, ...]  # for each lane, at compile time
    uniform: Reg  # one answer for all lanes
    varying: tuple[Expr, ...]  # the margins that remain


@dataclass(frozen=True)
class IndexScope:
    """What names mean at one place in a kernel."""

    builder: Builder
    registers: dict[Any, Reg]  # for symbols, the counters of serial loops, and temps
    unrolled: dict[Var, Expr] = field(default_factory=dict)
    lane: Var | None = None
    simpler: dict[Expr, Expr] = field(default_factory=dict)  # what some expressions equal here: see `straighten`
    decided: dict[Expr, Expr] = field(default_factory=dict)  # known stand-ins for margins: see `unswitch`
    failed: tuple[Expr, ...] = ()  # at the ragged edge of a loop, the margins of which one is negative
    done: dict[Any, Any] = field(default_factory=dict)  # loads and hints that every way to here has made

    @property
    def lanes(self) -> int:
        return 1 if self.lane is None else int(self.lane.extent)

    def nested(self, **changes: Any) -> IndexScope:
        return replace(self, registers=dict(self.registers), **changes)

    def branched(self, **changes: Any) -> IndexScope:
        """For code that may not run."""
        return self.nested(done=dict(self.done), **changes)

    def settle(self, indexing: Indexing) -> Indexing:
        """Puts in what is known here, such as the counters of unrolled loops. The other methods take the result."""
        settled = indexing.substitute(self.unrolled)
        if isinstance(settled, Predicate):
            margins = (self.simpler.get(margin, margin) for margin in settled.margins)
            return Predicate(tuple(self.decided.get(margin, margin) for margin in margins))
        return self.simpler.get(settled, settled)

    def split(self, e: Expr) -> tuple[Expr, Expr]:
        """The part of a sum that all lanes share, and the rest."""
        return separate(e, [leaf for leaf in e.leaves if self._varies(leaf)])

    def pattern(self, e: Expr) -> list[int] | None:
        """The value in each lane, if that is known at compile time."""
        if e.constant is not None:
            return [e.constant] * self.lanes
        if e.leaves != {self.lane}:
            return None
        with np.errstate(all="ignore"):
            return list(evaluate(e, {self.lane: np.arange(self.lanes)}).tolist())

    def varies(self, e: Expr) -> bool:
        return self.lane is not None and any(map(self._varies, e.leaves))

    def _varies(self, leaf: Leaf) -> bool:
        return leaf is self.lane or (isinstance(leaf, Loaded) and self.registers[leaf.source].lanes > 1)

    def index(self, e: Expr, dtype: DType | None = None) -> Reg:
        """Scalars are int64, as addresses are, and vectors are int32 where that is enough.

        Sums and products wrap, so a narrow `dtype` is right whenever the result fits it.
        """
        if e.constant is not None:
            return self.builder.constant(e.constant, dtype or DType.I64)
        if not self.varies(e):
            return self._polynomial(e, DType.I64) if dtype in (None, DType.I64) else self.index(e).resize(DType.I32)
        dtype = dtype or (DType.I32 if e.fits_32_bits else DType.I64)
        shared, rest = self.split(e)
        known = self.pattern(rest)
        own = self._polynomial(rest, dtype) if known is None else self.builder.constants(known, dtype)
        return own if shared.constant == 0 else own + self.index(shared, dtype)

    def _polynomial(self, e: Expr, dtype: DType) -> Reg:
        terms = []
        for monomial, coefficient in e.terms:
            factors = [self._atom(atom).resize(dtype) for atom in sorted(monomial, key=self.varies)]
            scale = [self.builder.constant(coefficient, dtype)] if coefficient != 1 or not factors else []
            terms.append(reduce(operator.mul, scale + factors))
        return reduce(operator.add, terms)

    def _atom(self, atom: Atom) -> Reg:
        if atom is self.lane:
            return self.builder.constants(range(self.lanes), DType.I32)
        if not isinstance(atom, Binary):
            return self.registers[atom.source if isinstance(atom, Loaded) else atom]
        dtype = DType.I32 if atom.fits_32_bits and self.varies(atom) else DType.I64
        left = self.index(atom.left, dtype)
        right = self.index(atom.right, dtype)
        if isinstance(atom, Min | Max):
            return (minimum if isinstance(atom, Min) else maximum)(left, right)
        if isinstance(atom, Xor):
            return left ^ right
        if isinstance(atom, Scaled):
            wide = left.resize(DType.U32).resize(DType.U64) if dtype is DType.I32 else left.resize(DType.U64)
            reciprocal = self.registers[atom.reciprocal].resize(DType.U64)
            whole: Reg = scaled_quotient(wide, reciprocal, atom.left.fits_32_bits).resize(dtype)
        else:
            whole = _floor_quotient(atom, left, right)
        return whole if isinstance(atom, FloorDiv) else left - whole * right

    def mask(self, predicate: Predicate) -> Mask:
        live = [True] * self.lanes
        uniform = []
        varying = []
        for margin in predicate.margins:
            if (known := self.pattern(margin)) is not None:
                live = [alive and value >= 0 for alive, value in zip(live, known, strict=True)]
            elif self.varies(margin):
                varying.append(margin)
            else:
                uniform.append(margin)
        return Mask(tuple(live), self.holds(uniform), tuple(varying))

    def holds(self, margins: Iterable[Expr]) -> Reg:
        tests = [self._nonnegative(margin) for margin in margins]
        return reduce(operator.and_, tests) if tests else self.builder.constant(True, DType.BOOL)

    def _nonnegative(self, margin: Expr) -> Reg:
        if margin.constant is not None:
            return self.builder.constant(margin.constant >= 0, DType.BOOL)
        if self.varies(margin):
            shared, rest = self.split(margin)
            if rest.magnitude < 2**30:  # clamping the scalar changes no answer, and lets the lanes be narrow
                bound = self.index(shared)
                if not shared.fits_32_bits:
                    bound = minimum(maximum(bound, -(2**30)), 2**30)
                return self.index(-rest, DType.I32) <= bound.resize(DType.I32)
        return self.index(margin) >= 0

    def holds_in_every_lane(self, margins: Iterable[Expr]) -> Reg:
        """A scalar test of the worst lane, where it is known which that is."""
        tests = []
        for margin in margins:
            shared, rest = self.split(margin)
            known = self.pattern(rest)
            if known is None:
                tests.append(~(~self._nonnegative(margin)).any())
            else:
                tests.append(self._nonnegative(shared + min(known)))
        return reduce(operator.and_, tests)


def _floor_quotient(atom: Binary, left: Reg, right: Reg) -> Reg:
    """Masked code may divide by zero, which gives 0 here."""
    divisor = atom.right.constant
    if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
        return left >> divisor.bit_length() - 1
    if atom.right.lo < 0:
        whole = quotient(left, right)
        return whole - ((whole * right).differs(left) & ((left ^ right) < 0)).resize(whole.dtype)
    unsigned = DType.U32 if atom.fits_32_bits else DType.U64
    by = right.resize(unsigned) if divisor is None else right.builder.constant(divisor, unsigned)
    if atom.left.lo >= 0:
        return quotient(left.resize(unsigned), by).resize(left.dtype)
    sign = left >> left.dtype.bits - 1  # x // d == ~(~x // d), and ~x is not negative when x is
    return quotient((left ^ sign).resize(unsigned), by).resize(left.dtype) ^ sign
