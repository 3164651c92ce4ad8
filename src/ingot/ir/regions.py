"""Parts of a tensor's memory that are written in place."""

from collections.abc import Sequence
from dataclasses import dataclass

from ingot.index import ZERO, Expr, Shape, Symbol, Var, axes_of, dot, provably_at_most, provably_within, span, stride_of
from ingot.ir.funcs import View


@dataclass(frozen=True)
class Region:
    """Its element at `axes` is the tensor's at `indices`, and lies at `offset + dot(axes, strides)`."""

    shape: Shape
    indices: tuple[Expr, ...]
    strides: Shape
    offset: Expr

    @property
    def axes(self) -> tuple[Var, ...]:
        return axes_of(self.shape)

    def indices_at(self, position: Sequence[Expr]) -> tuple[Expr, ...]:
        values = dict(zip(self.axes, position, strict=True))
        return tuple(index.substitute(values) for index in self.indices)

    def lies_apart_from(self, other: "Region") -> bool:
        """Whether one provably ends before the other starts."""
        pairs = (self, other), (other, self)
        return any(provably_at_most(a.offset + span(a.shape, a.strides), b.offset) for a, b in pairs)

    def misses(self, indices: Sequence[Expr]) -> bool:
        """Whether it provably holds none of the elements at `indices`: along some dim, they lie to one side."""
        pairs = zip(self.indices_at(axes_of(self.shape, "region")), indices, strict=True)
        return any(provably_at_most(own + 1, other) or provably_at_most(other + 1, own) for own, other in pairs)

    def position_of(self, indices: Sequence[Expr]) -> tuple[Expr, ...] | None:
        """Where the tensor's element at `indices` is, if the region is a box that provably holds it."""
        position = []
        for axis in self.axes:
            found = (
                other - (own - axis) for own, other in zip(self.indices, indices, strict=True) if axis in own.leaves
            )
            position.append(next(found, ZERO))
        is_inside = all(map(provably_within, position, self.shape))
        agrees = all(own * 1 is other * 1 for own, other in zip(self.indices_at(position), indices, strict=True))
        return tuple(position) if is_inside and agrees else None


def address_of(view: View) -> Expr:
    """Of its element at `view.axes`, in the memory of its Func."""
    return dot(view.indices, view.func.layout)


def region_of(view: View) -> Region | None:
    """Where a view lies in the memory of its Func, if strides can say so."""
    address = address_of(view)
    offset = address.substitute(dict.fromkeys(view.axes, ZERO))
    strides = []
    for axis, traced in zip(view.axes, view.strides or view.shape, strict=True):
        stride = traced if axis.extent.hi <= 1 else stride_of(address, axis)
        if stride is None or (stride is ZERO and axis.extent.hi > 1):
            return None
        strides.append(stride)
    if any(not isinstance(leaf, Symbol) for e in (offset, *strides) for leaf in e.leaves):
        return None
    return Region(view.shape, view.indices, tuple(strides), offset)
