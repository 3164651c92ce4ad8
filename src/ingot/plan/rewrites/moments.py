"""The state of a variance that is taken in one pass.

It is a count, a sum, and the sum of the squared distances from the mean, as Youngs and Cramer update them. Unlike
Welford's running mean, the plain sum keeps infinities as they are.

Beside a large mean, the rounding of that sum would swamp the spread. So unless the elements have bits to spare, the
state has a *pivot* after its count, and sums the distances from that. The pivot is the element nearest to zero, so no
distance is more than twice its element, and the sum is never less accurate than a plain one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ingot.ir.combiners import Combiner, states
from ingot.ir.dtypes import DType
from ingot.ir.values import Value, apply, const, select

State = Sequence[Value]


@dataclass(frozen=True)
class Moments:
    dtype: DType
    has_pivot: bool

    @property
    def name(self) -> str:
        return "pivoted_moments" if self.has_pivot else "moments"

    def of(self, x: Value) -> tuple[Value, ...]:
        """The state of one element."""
        nothing = const(-0.0, self.dtype)  # adding this folds away
        return const(1, self.dtype), x, *[nothing] * (1 + self.has_pivot)

    def total(self, count: Value, state: State) -> Value:
        return apply("fma", count, state[1], state[2]) if self.has_pivot else state[1]

    def mean_less(self, center: Value, count: Value, state: State) -> Value:
        """The mean less `center`, without rounding the mean itself."""
        if not self.has_pivot:
            return apply("sub", apply("div", state[1], count), center)
        return apply("add", apply("sub", state[1], center), apply("div", state[2], count))

    @property
    def combiner(self) -> Combiner:
        zero = const(0, self.dtype)
        a, b = states([self.dtype] * (3 + self.has_pivot))
        count = apply("add", a[0], b[0])
        if not self.has_pivot:
            merged = count, apply("add", a[1], b[1]), self._squares(a, b, count)
            return Combiner(self.name, (zero, zero, zero), merged, self._squares(b, a, b[0]))
        pivot = select(apply("lt", apply("abs", b[1]), apply("abs", a[1])), b[1], a[1])
        left = _measured_from(pivot, a)
        right = _measured_from(pivot, b)
        result = count, pivot, apply("add", left[1], right[1]), self._squares(left, right, count)
        # An empty state's pivot gives way to any element, but its distance from one must be finite.
        far = const(2.0 ** (1022 if self.dtype is DType.F64 else 126), self.dtype)
        second_pass = self._squares((b[0], b[2], b[3]), _measured_from(b[1], a), b[0])
        return Combiner(self.name, (zero, far, zero, zero), result, second_pass)

    def _squares(self, many: State, few: State, divisor: Value) -> Value:
        """Of two states without pivots. It adds zero beside an empty one."""
        other = apply("mul", few[0], many[1])
        # Equal means give a gap of zero, if both products are rounded or neither is.
        if divisor is many[0]:  # a second pass takes one element at a time
            gap = apply("fma", many[0], few[1], apply("neg", other))
        else:
            gap = apply("sub", apply("mul", many[0], few[1]), other)
        one = const(1, self.dtype)
        scale = apply("max", apply("mul", apply("mul", many[0], few[0]), divisor), one)
        inverse = apply("fast_reciprocal", scale) if self.dtype is DType.F32 else apply("div", one, scale)
        return apply("fma", gap, apply("mul", gap, inverse), apply("add", many[2], few[2]))


def _measured_from(pivot: Value, state: State) -> State:
    """A state with a pivot, as one without whose elements are the distances from `pivot`."""
    count, own, total, squares = state
    return count, apply("fma", count, apply("sub", own, pivot), total), squares
