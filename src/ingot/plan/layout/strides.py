"""How a tensor lies in memory, whether tensor cores can load it so, and the padded strides with which they can."""

import math

from ingot.index import ONE, ZERO, Expr, Shape, ceildiv, dot, stride_of
from ingot.ir.contractions import Role
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.graph import FACTORS, Matmul, MatmulArg
from ingot.ir.memory import ALIGNED
from ingot.machines.costs.planning import LayoutCosts
from ingot.plan.sizes import Sizes


def padded_extent(extent: Expr, dtype: DType, costs: LayoutCosts) -> Expr:
    """The next multiple of the longest line that wastes little."""
    lines = [line // dtype.size for line in (*costs.line_bytes, ALIGNED)]
    padded = [ceildiv(extent, line) * line for line in lines]
    if extent.constant is None:
        return padded[0]
    return next((each for each in padded if int(each) <= extent.constant * (1 + costs.most_pad_share)), padded[-1])


def memory_order(shape: Shape, strides: Shape, sizes: Sizes) -> list[int]:
    """The dimensions, innermost first."""
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] is ONE, sizes.of(strides[dim]), -dim))


def matrix_order(rank: int, column_major: bool) -> list[int]:
    """The memory order of a batch of matrices."""
    order = list(reversed(range(rank)))
    return [order[1], order[0], *order[2:]] if column_major else order


def with_innermost(dim: int, order: list[int]) -> list[int]:
    return [dim, *(other for other in order if other != dim)]


def dense_strides(shape: Shape, order: list[int]) -> Shape:
    strides = {}
    step = ONE
    for dim in order:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides[dim] for dim in range(len(shape)))


def padded_strides(shape: Shape, order: list[int], dtype: DType, costs: LayoutCosts, line_dims: int = 1) -> Shape:
    """The first `line_dims` dimensions of `order` make a line, which is padded unless it is whole vectors."""
    strides = {}
    step = ONE
    for count, dim in enumerate(order, 1):
        strides[dim] = step
        step *= shape[dim]
        if count == line_dims and not _is_whole_vectors(step, dtype):
            step = padded_extent(step, dtype, costs)
    return tuple(strides[dim] for dim in range(len(shape)))


def strides_of(view: View, layout: Shape | None = None) -> list[Expr | None]:
    """A view's strides if its Func lay as `layout` says. An axis that does not step evenly has none."""
    address = dot(view.indices, layout or view.func.layout)
    return [stride_of(address, axis) for axis in view.axes]


def _contiguous_dim(strides: list[Expr | None]) -> int | None:
    """Which of a matrix's two dimensions is contiguous, counted from the end."""
    return next((dim for dim in (-1, -2) if strides[dim] is ONE), None)


def contiguous_role(matmul: Matmul, factor: MatmulArg, layout: Shape | None = None) -> Role | None:
    """Along which of M, N and K a factor is contiguous, if its Func lay as `layout` says."""
    dim = _contiguous_dim(strides_of(matmul.operands[factor], layout))
    return None if dim is None else factor.value[dim]


def is_vector(view: View) -> bool:
    """Whether a matrix is a single row or column, and so both row-major and column-major."""
    return ONE in view.shape[-2:]


def _steps(view: View, layout: Shape | None) -> list[Expr | None]:
    """Where a matrix starts, and its strides but for the contiguous one. None stands for what rules vectors out."""
    start = dot(view.indices, layout or view.func.layout).substitute(dict.fromkeys(view.axes, ZERO))
    strides = strides_of(view, layout)
    if (dim := _contiguous_dim(strides)) is not None:
        del strides[dim]
    elif view.shape[-2:] != (ONE, ONE):
        strides.append(None)
    return [start, *strides]


def _is_whole_vectors(count: Expr | None, dtype: DType) -> bool:
    return count is not None and count.divisor * dtype.size % ALIGNED == 0


def is_aligned(view: View, layout: Shape | None = None) -> bool:
    """Whether our kernels can load a matrix as it lies: with one stride of 1, and the others whole vectors."""
    return all(_is_whole_vectors(step, view.dtype) for step in _steps(view, layout))


def is_loadable(matmul: Matmul, factor: MatmulArg, layout: Shape | None = None) -> bool:
    """Whether it is aligned, and lies as our tensor cores read it. They transpose only 16-bit types."""
    view = matmul.operands[factor]
    along_k = contiguous_role(matmul, factor, layout) is Role.K or is_vector(view)
    return is_aligned(view, layout) and (view.dtype.is_half or along_k)


def traced_alignment(view: View, sizes: Sizes) -> int:
    """In bytes, and at the traced sizes, how well the starts of a matrix's lines are aligned."""
    steps = [sizes.of(step) if step is not None else 1 for step in _steps(view, None)]
    return math.gcd(ALIGNED, *(step * view.dtype.size for step in steps))


def contiguous_extents(matmul: Matmul) -> dict[Role, Expr]:
    """Those of M, N and K along which a factor or the result is contiguous. The library wants them aligned too."""
    lhs = contiguous_role(matmul, MatmulArg.LHS) or Role.K
    rhs = contiguous_role(matmul, MatmulArg.RHS) or Role.N
    return {role: n for role, n in matmul.extents.items() if role in (lhs, rhs, Role.N) and n is not ONE}


def library_alignment(matmul: Matmul, sizes: Sizes) -> int:
    """The widest access, in bytes, that the library's kernel can make at the traced sizes."""
    lengths = (sizes.of(extent) * matmul.dtype.size for extent in contiguous_extents(matmul).values())
    return math.gcd(*lengths, *(traced_alignment(matmul.operands[arg], sizes) for arg in FACTORS))
