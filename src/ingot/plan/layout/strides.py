"""How a tensor lies in memory, whether tensor cores can load it so, and the padded strides with which they can."""

import math

from ingot.index import ONE, ZERO, Expr, Shape, ceildiv, dot, stride_of
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.graph import Call
from ingot.ir.memory import ALIGNED
from ingot.plan.sizes import Sizes

LINES = (128, 64, 32)  # bytes: a cache line, which is also what a bulk copy moves, and its sectors
MOST_WASTE = 1 / 8


def padded_extent(extent: Expr, dtype: DType) -> Expr:
    """The next multiple of the longest line that wastes little."""
    sizes = [ceildiv(extent, line // dtype.size) * (line // dtype.size) for line in (*LINES, ALIGNED)]
    if extent.constant is None:
        return sizes[0]
    return next((size for size in sizes if int(size) <= extent.constant * (1 + MOST_WASTE)), sizes[-1])


def memory_order(shape: Shape, strides: Shape, sizes: Sizes) -> list[int]:
    """The dimensions, innermost first."""
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] is ONE, sizes.of(strides[dim]), -dim))


def strides_for(shape: Shape, order: list[int], dtype: DType, line: int = 1) -> Shape:
    """The first `line` dimensions of `order` make a line, which is padded unless it is aligned. 0 pads nothing."""
    strides, step = {}, ONE
    for count, dim in enumerate(order, 1):
        strides[dim], step = step, step * shape[dim]
        if count == line and not _is_whole_vectors(step, dtype):
            step = padded_extent(step, dtype)
    return tuple(strides[dim] for dim in range(len(shape)))


def strides_of(view: View, layout: Shape | None = None) -> list[Expr | None]:
    """A view's strides if its Func lay as `layout` says. An axis that does not step evenly has none."""
    address = dot(view.indices, layout or view.func.layout)
    return [stride_of(address, axis) for axis in view.axes]


def contiguous_side(view: View, layout: Shape | None = None) -> int | None:
    """Which of a matrix's two dimensions, counted from the end, is contiguous."""
    strides = strides_of(view, layout)
    return next((side for side in (-1, -2) if strides[side] is ONE), None)


def _steps(view: View, layout: Shape | None) -> list[Expr | None]:
    """Where a matrix starts, and its strides but for the contiguous one. None stands for what rules vectors out."""
    start = dot(view.indices, layout or view.func.layout).substitute(dict.fromkeys(view.axes, ZERO))
    strides = strides_of(view, layout)
    if (side := contiguous_side(view, layout)) is not None:
        del strides[side]
    return [start, *strides, *([None] if side is None and view.shape[-2:] != (ONE, ONE) else [])]


def _is_whole_vectors(count: Expr | None, dtype: DType) -> bool:
    return count is not None and count.divisor * dtype.size % ALIGNED == 0


def is_aligned(view: View, layout: Shape | None = None) -> bool:
    """Whether our kernels can load a matrix as it lies: contiguous one way, and in whole vectors the others."""
    return all(_is_whole_vectors(step, view.dtype) for step in _steps(view, layout))


def traced_alignment(view: View, sizes: Sizes) -> int:
    """In bytes, and at the traced sizes, how well the starts of a matrix's lines are aligned."""
    steps = [sizes.of(step) if step is not None else 1 for step in _steps(view, None)]
    return math.gcd(ALIGNED, *(step * view.dtype.size for step in steps))


def contiguous_extents(call: Call) -> dict[str, Expr]:
    """Those of M, N and K along which an operand or the result is contiguous. The library wants them aligned too."""
    a, b = call.args[-2:]
    names = {"mk"[contiguous_side(a) or -1], "kn"[contiguous_side(b) or -1], "n"}
    return {name: extent for name, extent in extents_of(call).items() if name in names}


def extents_of(call: Call) -> dict[str, Expr]:
    """M, N and K, but for any that is 1."""
    a, b = call.args[-2:]
    return {name: n for name, n in zip("mkn", (*a.shape[-2:], b.shape[-1]), strict=True) if n is not ONE}


def library_alignment(call: Call, sizes: Sizes) -> int:
    """The widest access, in bytes, that the library's kernel can make at the traced sizes."""
    lengths = (sizes.of(extent) * call.args[-1].dtype.size for extent in contiguous_extents(call).values())
    return math.gcd(*lengths, *(traced_alignment(view, sizes) for view in call.args[-2:]))
