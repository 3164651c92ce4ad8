"""How the host gets to see a View: as a strided view of a stored Func, or else as a copy."""

from dataclasses import dataclass

from ingot.index import ZERO, Expr, Shape, Symbol, dot, row_major, stride_of
from ingot.ir.funcs import Func, Input, Map, Origin, View
from ingot.ir.graph import Argument


@dataclass(frozen=True)
class Exposed:
    func: Func
    shape: Shape
    strides: Shape
    offset: Expr

    @property
    def is_whole(self) -> bool:
        return self.offset is ZERO and (self.shape, self.strides) == (self.func.shape, self.func.layout)


def expose(view: View) -> Exposed:
    """The result's Func is the view's own, or a new one that copies from it."""
    if view.shape == view.func.shape and view.strides in (None, view.func.layout) and _is_identity(view):
        return Exposed(view.func, view.shape, view.func.layout, ZERO)
    if (strided := _as_strided(view)) is not None:
        return strided
    overlaps = view.strides is None or any(stride is ZERO for stride in view.strides)
    copy = Map(
        name=f"{view.func.name}_copy",
        axes=view.axes,
        body=view.at(view.axes),
        device=view.func.device,
        strides=row_major(view.shape) if overlaps else view.strides,
        origin=Origin("aten.clone.default"),
    )
    return Exposed(copy, copy.shape, copy.layout, ZERO)


def _is_identity(view: View) -> bool:
    return all(index * 1 is axis * 1 for index, axis in zip(view.indices, view.axes, strict=True))


def _as_strided(view: View) -> Exposed | None:
    wanted = view.strides or row_major(view.shape)
    if any(extent is ZERO for extent in view.shape):
        return Exposed(view.func, view.shape, wanted, ZERO)
    address = dot(view.indices, view.func.layout)
    offset = address.substitute(dict.fromkeys(view.axes, ZERO))
    # AOTAutograd rebuilds a view of an argument from the layout that it is given, so a copy will not do. Where symbolic
    # sizes defeat the algebra, ATen's word for the strides is enough.
    is_argument = isinstance(view.func, Input) and isinstance(view.func.handle, Argument)
    is_trusted = is_argument and view.strides is not None and any(isinstance(leaf, Symbol) for leaf in address.leaves)
    strides = []
    for axis, traced in zip(view.axes, wanted, strict=True):
        stride = traced if axis.extent.hi <= 1 or is_trusted else stride_of(address, axis)
        if stride is None or stride.hi < 0 or (view.strides is not None and _differ(stride, traced)):
            return None
        strides.append(stride)
    if any(not isinstance(leaf, Symbol) for e in (offset, *strides) for leaf in e.leaves):
        return None
    return Exposed(view.func, view.shape, tuple(strides), offset)


def _differ(a: Expr, b: Expr) -> bool:
    """Symbolic strides have several spellings, such as `n` and `max(1, n)`, so only constants are compared."""
    return a is not b and (a.constant is not None or b.constant is not None)
