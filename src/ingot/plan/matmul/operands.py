"""Copies of a matmul's operands that have aligned rows or a padded shape."""

from ingot.index import ALWAYS, ONE, Expr, Shape, axes_of, less
from ingot.ir.funcs import Map, Origin, View
from ingot.ir.graph import Matmul, MatmulArg
from ingot.ir.rewrite import masked
from ingot.ir.values import const, select, truth
from ingot.plan.context import Context
from ingot.plan.layout.strides import matrix_order, padded_strides, strides_of


class AlignedCopy(Map):
    """An operand with other strides."""


class Pad(Map):
    """An operand with zeros after its elements."""


class Terms(Map):
    """Part of a float32 operand, in 16 bits. It lies along K, so that its tiles can be narrow."""


def aligned_copy(view: View, matmul: Matmul, name: str, strides: Shape) -> AlignedCopy:
    return AlignedCopy(
        name=f"{name}_aligned",
        axes=view.axes,
        body=view.at(view.axes),
        device=view.func.device,
        strides=strides,
        origin=helper_origin("aten.clone.default", matmul),
    )


def padded_copy(view: View, matmul: Matmul, name: str, shape: Shape, strides: Shape) -> Pad:
    axes = axes_of(shape)
    inside = ALWAYS
    for axis, extent in zip(axes, view.shape, strict=True):
        inside &= less(axis, extent)
    body = select(truth(inside), masked(view.at(axes), inside), const(0, view.dtype))
    origin = helper_origin("aten.constant_pad_nd.default", matmul)
    return Pad(name=f"{name}_padded", axes=axes, body=body, device=view.func.device, strides=strides, origin=origin)


def reuse(matmul: Matmul, factor: MatmulArg) -> Expr:
    """How many results each element of a factor goes into: N for `lhs`, and M for `rhs`."""
    return matmul.extents[factor.other.free_role]


def helper_origin(op: str, matmul: Matmul) -> Origin:
    """The origin of a Func that only serves a matmul."""
    return Origin(op, matmul.origin.node, matmul.origin.source) if matmul.origin else Origin(op)


def matrix_strides(view: View, shape: Shape, context: Context) -> Shape:
    """For a copy of a matrix, of this shape: padded lines that run along its own shorter stride."""
    column_major = False
    if len(shape) > 1:
        *_, down, across = (0 if step is None else abs(context.sizes.of(step)) for step in strides_of(view))
        column_major = 0 < down < across or shape[-1] is ONE
    order = matrix_order(len(shape), column_major)
    return padded_strides(shape, order, view.dtype, context.costs(view.func.device).layout)
