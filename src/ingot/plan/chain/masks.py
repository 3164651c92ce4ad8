"""Finds what hides a score, so that a kernel can skip the tiles that are hidden, and leave the mask out of whole ones.

    score = select(j <= i, s, -inf) + padding[b, j]         terms:  j <= i,   padding[b, j]

A term on positions alone bounds the kernel's loops by itself. The others go into a table of tiles.

A *soft* mask is a finite number, such as finfo.min. It hides a score only if its row sees something else: a row that
sees nothing is the mean of all the values.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ingot.index import ALWAYS, ONE, ZERO, Predicate, Var, less, stride_of, within
from ingot.ir.dtypes import DType
from ingot.ir.rewrite import walk
from ingot.ir.values import FALSE, TRUE, Apply, Cast, Const, Holds, Read, Value, apply, cast, const
from ingot.plan.chain.frame import Frame

NO_WEIGHT_BELOW = -1e30  # no other score of a row can be so low that this one would count beside it


@dataclass(frozen=True)
class Term:
    value: Value
    neutral: Const  # what it is where it hides nothing and adds nothing
    visible: Value
    is_soft: bool

    @property
    def is_neutral(self) -> Value:
        return self.visible if self.value.dtype is DType.BOOL else apply("eq", self.value, self.neutral)

    @property
    def predicate(self) -> Predicate | None:
        """Where it is neutral, if that is a matter of positions."""
        if not isinstance(self.value, Holds):
            return None
        margins = self.value.predicate.margins
        return self.value.predicate if self.neutral is TRUE else less(margins[0], 0) if len(margins) == 1 else None


@dataclass(frozen=True)
class Mask:
    by_position: Predicate  # outside it, nothing counts
    settled: dict[Value, Value]  # what some terms are inside it
    by_table: list[Term]
    keys: Var | None  # if a row may see nothing and then sees everything, the axis along which it looks
    provisos: tuple[Value, ...] = ()  # a row is sure to see something only if these hold all along it


def find_mask(score: Value, is_score: Callable[[Value], bool], frame: Frame, keys: Var, dtype: DType) -> Mask:
    """`frame` has the heads as its last outer axis."""
    floor = max(NO_WEIGHT_BELOW, -65504 if dtype is DType.F16 else -math.inf)
    finder = _Finder(is_score, frame, floor)
    terms = list(dict.fromkeys(finder.terms(score)))
    # No table can then tell which rows see nothing, or not for less than the attention costs.
    if any(is_score(each) or (len(frame.outer) > 1 and each.leaves >= set(frame.axes)) for each in finder.suspects):
        terms = [term for term in terms if not term.is_soft]
    affine = [term for term in terms if term.predicate is not None]
    is_plain = len(affine) == len(terms) and not finder.suspects
    if any(term.is_soft for term in terms) and not (is_plain and _sees_something(_joint(affine), keys)):
        affine = [term for term in affine if not term.is_soft]
        limit = const(-floor / 4, DType.F32)
        provisos = tuple(apply("lt", apply("abs", cast(each, DType.F32)), limit) for each in finder.suspects)
        return Mask(_joint(affine), _settled(affine), terms, keys, provisos)
    return Mask(_joint(affine), _settled(affine), [term for term in terms if term not in affine], None)


def _settled(terms: list[Term]) -> dict[Value, Value]:
    return {term.value: term.neutral for term in terms}


def _joint(terms: list[Term]) -> Predicate:
    joint = ALWAYS
    for term in terms:
        joint &= term.predicate or ALWAYS
    return joint


def _sees_something(mask: Predicate, keys: Var) -> bool:
    """Tries the first key, the last, and those at the edges of the mask."""
    slopes = {margin: stride_of(margin, keys) for margin in mask.margins}
    edges = [keys - margin * slope for margin, slope in slopes.items() if slope in (ONE, -ONE)]
    witnesses = (ZERO, keys.extent - 1, *edges)
    return any(mask.substitute({keys: key}) & within(key, keys.extent) is ALWAYS for key in witnesses)


@dataclass(frozen=True)
class _Finder:
    is_score: Callable[[Value], bool]
    frame: Frame
    floor: float  # at or below which a score is hidden
    suspects: list[Value] = field(default_factory=list)  # parts of the score that are no terms, and yet may hide it

    def terms(self, value: Value, is_soft: bool = False) -> Iterator[Term]:
        """Those that hide the score whatever the others are. Under a soft fill, even -inf may become finite."""
        match value:
            case Apply("select", (condition, a, b)) if self._hides(a) != self._hides(b) and not self.is_score(
                condition
            ):
                shown, hidden = (a, b) if self._hides(b) else (b, a)
                assert isinstance(hidden, Const)
                is_soft |= hidden.value != -math.inf
                yield from _conjuncts(condition, shown is a, is_soft)
                yield from self.terms(shown, is_soft)
            case Apply("add", (a, b)):
                yield from self.terms(a, is_soft)
                yield from self.terms(b, is_soft)
            case Cast(source) if source.dtype.is_float and not isinstance(source, Read):
                yield from self.terms(source, is_soft)
            case _ if self._may_be_mask(value) and not value.dtype.is_half:
                visible = apply("not", apply("le", value, const(self.floor, value.dtype)))
                yield Term(value, const(-0.0, value.dtype), visible, is_soft=True)
            case _ if not value.leaves.isdisjoint(self.frame.axes) and self._may_hide(value):
                self.suspects.append(value)

    def _may_hide(self, value: Value) -> bool:
        """Whether it has a huge constant, or adds a tensor. A product of data, such as ALiBi's, is moderate."""
        numbers = (each.value for each in walk([value]) if isinstance(each, Const) and each.dtype.is_float)
        if any(abs(number) >= -self.floor for number in numbers):
            return True
        tensors = (each for each in walk([value], _passes_on) if isinstance(each, Read))
        return any(each.dtype.is_float and not self.is_score(each) for each in tensors)

    def _hides(self, value: Value) -> bool:
        return isinstance(value, Const) and value.value <= self.floor

    def _may_be_mask(self, value: Value) -> bool:
        """A tensor that is added may hold anything. One that all heads share is likely a mask, and cheap to scan."""
        frame = self.frame
        along = value.leaves & {frame.rows, frame.columns}
        if self.is_score(value) or not along or not value.leaves.isdisjoint(frame.outer[1:][-1:]):
            return False
        return len(along) == 1 or isinstance(value.source if isinstance(value, Cast) else value, Read)


def _passes_on(value: Value) -> bool:
    """Whether a huge operand alone makes it huge."""
    if not isinstance(value, Apply):
        return isinstance(value, Cast)
    is_scaling = value.op in ("mul", "div") and any(isinstance(each, Const) for each in value.operands)
    return is_scaling or value.op in ("add", "sub", "neg", "min", "max", "select")


def _conjuncts(condition: Value, wanted: bool, is_soft: bool) -> Iterator[Term]:
    match condition:
        case Apply("not", (inner,)):
            yield from _conjuncts(inner, not wanted, is_soft)
        case Apply(op, parts) if op == ("and" if wanted else "or"):
            for part in parts:
                yield from _conjuncts(part, wanted, is_soft)
        case _:
            yield Term(condition, TRUE if wanted else FALSE, condition if wanted else apply("not", condition), is_soft)
