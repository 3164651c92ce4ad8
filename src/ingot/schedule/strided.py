"""Sees an address as that of a strided tensor, which is what TMA can walk."""

from collections.abc import Sequence
from typing import NamedTuple

from ingot.index import ALWAYS, ONE, Counted, Expr, Loaded, Predicate, Var, provably_at_most, separate, stride_of
from ingot.ir.memory import ALIGNED, Buffer
from ingot.schedule.transforms import Merge, Transform

MOST_DIMENSIONS = 5  # of a tensor map


def tensor_view(
    history: Sequence[Transform], axes: Sequence[Var], address: Expr
) -> tuple[Expr, dict[Var, Expr]] | None:
    """The offset, and the stride of each axis. Axes that `history` merges are one, if they lie that way in memory."""
    current = list(axes)
    for merge in history:
        if isinstance(merge, Merge) and all(loop in current for loop in merge.loops):
            joined = address.substitute(dict(zip(merge.loops, merge.backward(merge.results), strict=True)))
            if stride_of(joined, merge.results[0]) is not None:
                address = joined
                current = [axis for axis in current if axis not in merge.loops] + [*merge.results]
    offset = separate(address, current)[0]
    strides = {axis: stride_of(address, axis) for axis in current if axis in address.leaves}
    known = {axis: stride for axis, stride in strides.items() if stride is not None}
    if len(known) < len(strides) or any(isinstance(x, Counted) for e in (offset, *known.values()) for x in e.leaves):
        return None
    return offset, known


def is_mappable(buffer: Buffer, offset: Expr, strides: dict[Var, Expr]) -> bool:
    """Whether a tensor map can describe it."""
    outer = [stride for stride in strides.values() if stride is not ONE]
    aligned = all(e.divisor * buffer.dtype.size % ALIGNED == 0 and e.lo >= 0 for e in (offset, *outer))
    sized = all(0 < axis.extent.lo <= axis.extent.hi < 2**31 for axis in strides)
    return aligned and sized and buffer.alignment >= ALIGNED and len(outer) == len(strides) - 1 < MOST_DIMENSIONS


class Coordinates(NamedTuple):
    """An address over the axes of a tensor map. Some of these are not loops' own, and have their `values` from data."""

    address: Expr
    values: dict[Var, Expr]

    def axes(self, own: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(dict.fromkeys((*own, *self.values)))


def coordinates_of(address: Expr, mask: Predicate = ALWAYS) -> Coordinates | None:
    """Each index from data gets an axis. A mask that hides the start of an axis moves that start to the map's edge.

    w[group*s + n]                                      (group, n), with the strides (s, 1)
    x[(start + k - lead)*s + n] if k >= lead            (start, k - lead, n), with (s, s, 1): TMA fills in the zeros
    """
    values: dict[Var, Expr] = {}
    if mask is not ALWAYS:
        (margin, *others) = mask.margins
        axes = [leaf for leaf in margin.leaves if isinstance(leaf, Var)]
        is_from_data = any(isinstance(leaf, Loaded) for leaf in margin.leaves)
        if others or len(axes) != 1 or stride_of(margin, axes[0]) is not ONE or not is_from_data:
            return None
        (axis,) = axes
        if not provably_at_most(margin - axis, 0):  # or the far edge would cut off what the mask lets through
            return None
        address = address.substitute({axis: axis - (margin - axis)})
        values[axis] = margin
    loaded = sorted((leaf for leaf in address.leaves if isinstance(leaf, Loaded)), key=str)
    fresh = {leaf: Var(f"loaded{at}", leaf.extent) for at, leaf in enumerate(loaded)}
    return Coordinates(address.substitute(fresh), values | {axis: leaf for leaf, axis in fresh.items()})
