"""Steps through a ring of slots by counting, since a division in each step would leave the tensor cores waiting.

for (k = 0; k < n; k++)                for (k = 0, lap = s / 5, slot = s % 5; k < n; k++, next slot)
  wait((s + k) % 5, (s + k) / 5)  ->     wait(slot, lap)
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ingot.index import ONE, Expr, Mod, Var, as_expr, stride_of
from ingot.ir.instructions import MbarrierWait
from ingot.ir.loops import For
from ingot.targets.cuda.indices import index


@dataclass(frozen=True)
class RingWalk:
    counter: Expr  # the loop's, in terms of the lap and the slot
    start: str
    step: str


def ring_walk(loop: For, known: Mapping[Var, Expr]) -> RingWalk | None:
    """If the loop waits for one slot after another. A ring of a power of two has no need of it."""
    if loop.bounds is not None:
        return None
    for place in (each.mbarrier.index.substitute(known) for each in loop.body if isinstance(each, MbarrierWait)):
        if not isinstance(place, Mod) or stride_of(place.left, loop.var) is not ONE or not place.left.fits_32_bits:
            continue
        if (slots := place.right.constant) and slots.bit_count() > 1 and (first := place.left - loop.var).lo >= 0:
            lap = Var(f"{loop.var}_lap", as_expr(int(place.left.hi) // slots + 1))
            slot = Var(f"{loop.var}_slot", as_expr(slots))
            start = f", {lap} = {index(first // slots)}, {slot} = {index(first % slots)}"
            step = f", {lap} += {slot} == {slots - 1}, {slot} = {slot} == {slots - 1} ? 0 : {slot} + 1"
            return RingWalk(lap * slots + slot - first, start, step)
    return None
