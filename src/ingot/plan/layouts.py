"""Aligns the operands of our matmuls: by padded strides where we write them anyway, and otherwise by a copy."""

from ingot.index import ONE, Expr, Shape, ceildiv, dot, row_major, stride_of
from ingot.ir.funcs import Func, Input, Map, Origin, View
from ingot.ir.graph import Call, Graph, operands_in
from ingot.ir.instructions import SWIZZLE_BYTES
from ingot.ir.memory import ALIGNED

COPY = Origin("aten.clone.default")


def is_aligned(view: View) -> bool:
    """Whether tensor cores can load a matrix as it lies: contiguous one way, and in whole vectors the others."""
    address = dot(view.indices, view.func.layout)
    strides = [stride_of(address, axis) for axis in view.axes if axis.extent is not ONE]
    outer = [stride for stride in strides if stride is not ONE]
    whole = all(stride is not None and stride.divisor * view.dtype.size % ALIGNED == 0 for stride in outer)
    return whole and (not strides or any(stride_of(address, axis) is ONE for axis in view.axes[-2:]))


def padded_strides(graph: Graph, ours: set[Call]) -> dict[Func, Shape]:
    """New strides for the unaligned operands of `ours`. What the host gets to see keeps eager's."""
    others = [(node.args, node.kwargs) for node in graph.nodes if isinstance(node, Call) and node not in ours]
    on_host = {view.func for view in operands_in((others, graph.outputs), View)}
    strides = {}
    for view in (view for call in ours for view in call.args[-2:] if not is_aligned(view)):
        func = view.func
        if func not in on_host and (not isinstance(func, Input) or func.handle in ours):
            strides[func] = _padded(func)
    return strides


def aligned_copy(view: View, name: str) -> Map:
    """A matrix again, in padded lines that run the way its own elements lie closest."""
    address = dot(view.indices, view.func.layout)
    rows, columns = (
        abs(stride.lo) if (stride := stride_of(address, axis)) is not None else 0 for axis in view.axes[-2:]
    )
    copy = Map(name=name, axes=view.axes, body=view.at(view.axes), device=view.func.device, origin=COPY)
    if 0 < rows < columns:
        *batch, first, second = row_major((*view.shape[:-2], *view.shape[:-3:-1]))
        copy.strides = (*batch, second, first)
    copy.strides = _padded(copy)
    return copy


def _padded(func: Func) -> Shape:
    """The same order of dimensions, with each line a whole number of the pieces that bulk copies move."""
    order = sorted(range(len(func.axes)), key=lambda dim: (func.shape[dim] is ONE, func.layout[dim].lo, -dim))
    strides: dict[int, Expr] = {}
    step, line = ONE, SWIZZLE_BYTES // func.dtypes[0].size
    for dim in order:
        strides[dim] = step
        step = ceildiv(func.shape[dim], line) * line if step is ONE else step * func.shape[dim]
    return tuple(strides[dim] for dim in range(len(order)))
