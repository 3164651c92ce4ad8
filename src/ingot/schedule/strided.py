"""Sees an address as that of a strided tensor, which is what TMA can walk."""

from collections.abc import Sequence

from ingot.index import ONE, Counted, Expr, Var, separate, stride_of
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
