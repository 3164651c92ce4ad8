"""A matmul's operands, and the copies of them that have aligned lines or a padded shape.

A bias comes first among a call's arguments, so an operand's *position* counts from the end: -2 is left, and -1 right.
"""

from ingot.index import ALWAYS, ONE, Expr, Shape, axes_of, less
from ingot.ir.funcs import Map, Origin, View
from ingot.ir.graph import Call
from ingot.ir.rewrite import masked
from ingot.ir.values import const, select, truth
from ingot.plan.layout.strides import strides_for, strides_of
from ingot.plan.sizes import Sizes


class AlignedCopy(Map):
    """An operand with other strides."""


class Pad(Map):
    """An operand with zeros after its elements."""


def aligned_copy(view: View, call: Call, name: str, strides: Shape) -> AlignedCopy:
    body, origin = view.at(view.axes), helper_origin("aten.clone.default", call)
    return AlignedCopy(
        name=f"{name}_aligned", axes=view.axes, body=body, device=view.func.device, strides=strides, origin=origin
    )


def padded_copy(view: View, call: Call, name: str, shape: Shape, strides: Shape) -> Pad:
    axes, inside = axes_of(shape), ALWAYS
    for axis, extent in zip(axes, view.shape, strict=True):
        inside &= less(axis, extent)
    body = select(truth(inside), masked(view.at(axes), inside), const(0, view.dtype))
    origin = helper_origin("aten.constant_pad_nd.default", call)
    return Pad(name=f"{name}_padded", axes=axes, body=body, device=view.func.device, strides=strides, origin=origin)


def name_of(call: Call) -> str:
    return call.origin.node if call.origin else "matmul"


def opposite(position: int) -> int:
    return -1 if position == -2 else -2


def rows_met(call: Call, position: int) -> Expr:
    """How many rows or columns of the other operand each element of this one meets."""
    other: View = call.args[opposite(position)]
    return other.shape[opposite(position)]


def helper_origin(op: str, call: Call) -> Origin:
    """The origin of a Func that only serves a matmul."""
    return Origin(op, call.origin.node, call.origin.source) if call.origin else Origin(op)


def matrix_strides(view: View, shape: Shape, sizes: Sizes) -> Shape:
    """For a copy of a matrix, of this shape: padded lines that run the way its own elements lie closest."""
    order = list(reversed(range(len(shape))))
    steps = [abs(sizes.of(step)) if step is not None else 0 for step in strides_of(view)[-2:]]
    if len(steps) == 2 and ((0 < steps[0] < steps[1]) or shape[-1] is ONE):
        order[:2] = order[1::-1]
    return strides_for(shape, order, view.dtype)
