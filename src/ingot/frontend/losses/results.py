"""What the loop leaves for each op that reduces the logits, and how that op's value follows from it.

Whatever is still to be summed or scaled is left unrounded, so it is rounded once, as in eager.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ingot.frontend.analysis.nodes import op_of, value_of
from ingot.frontend.losses.body import Body, reduced_dims
from ingot.frontend.losses.forms import Form, NotByRows, is_one, shape_of
from ingot.frontend.matmuls import wide_mm

aten = torch.ops.aten

_IN_TWO_STEPS: dict[object, Any] = {
    aten.sum: aten.sum.dim_IntList,
    aten.mean: aten.mean.dim,
    aten.amax: aten.amax.default,
    aten.amin: aten.amin.default,
}
LARGEST_PACKED = 2.0**14  # near the top of float16's range, which leaves the most room for a row's small elements


@dataclass(frozen=True)
class Outcome:
    parts: list[fx.Node]  # of one chunk
    is_by_row: bool  # each chunk has its own rows of them. Otherwise they are summed over the chunks
    finish: Callable[..., fx.Node]  # from the whole parts to the op's elements, in their order


def outcome_of(body: Body, node: fx.Node, source: fx.Node, form: Form, is_scaled: bool) -> Outcome:
    """`node` reduces `source`, which has this form."""
    if node.target is aten.mm.default:
        return _product(body, node, source, form, is_scaled)
    if op_of(node) in _IN_TWO_STEPS:
        dims = reduced_dims(node)
        if form.axis not in dims:
            return _column_sum(body, node, source, form)
        if is_scaled or len(dims) > 1:
            return _rows_first(body, node, source, form)
    own = form.along(shape_of(node), form.axis if op_of(node) is aten.gather else None)
    if own.axis not in (None, -1):
        raise NotByRows(f"{node.name} does not have its rows first")
    return Outcome([body.value(node, own)], True, lambda whole: _kept_rows(body, whole, form))


def _kept_rows(body: Body, whole: fx.Node, form: Form) -> fx.Node:
    return body.outer.with_cut_rows(whole, form.cut) if form.cut else whole


def _widened(body: Body, node: fx.Node, source: fx.Node, form: Form) -> fx.Node:
    """A chunk of what `node` reduces, in the type in which it does so."""
    dtype = value_of(node).dtype
    if not dtype.is_floating_point and op_of(node) is aten.sum:
        return body.add.cast(body.value(source, form), dtype)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return body.add.cast(body.add.cast(body.value(source, form), dtype), wide)


def _rows_first(body: Body, node: fx.Node, source: fx.Node, form: Form) -> Outcome:
    """A reduction along each row, and then perhaps over the rows."""
    op = _IN_TWO_STEPS[op_of(node)]
    shape = shape_of(source)
    narrow = [1 if dim == form.axis else size for dim, size in enumerate(shape, -len(shape))]

    def finish(whole: fx.Node) -> fx.Node:
        return body.outer(op, body.outer.reshape(_kept_rows(body, whole, form), narrow), reduced_dims(node))

    return Outcome([body.add(op, _widened(body, node, source, form), [1], True, like=node)], True, finish)


def _column_sum(body: Body, node: fx.Node, source: fx.Node, form: Form) -> Outcome:
    """Such as a bias's gradient."""
    shape = shape_of(source)
    kept = [dim for dim in range(-len(shape), 0) if dim not in reduced_dims(node) and not is_one(shape[dim])]
    if op_of(node) is not aten.sum or kept != [form.axis]:
        raise NotByRows(f"{node.name} reduces across the rows, and is no sum of them all")
    x = _widened(body, node, source, form)
    if form.cut:
        x = body.add(aten.where.self, body.is_kept(form.cut), x, body.add.full((), 0, value_of(x).dtype))
    return Outcome([body.add(aten.sum.dim_IntList, x, [0], like=node, dtype=value_of(x).dtype)], False, lambda x: x)


def _product(body: Body, node: fx.Node, source: fx.Node, form: Form, is_scaled: bool) -> Outcome:
    """The gradient of the projection's rows, or that of its weights."""
    add = body.add
    lhs, rhs = node.args
    is_first = lhs is source
    if form.cut or form.axis is None or lhs is rhs:
        raise NotByRows(f"{node.name} is no gradient of the projection")
    wide = body.value(source, form)
    is_half = value_of(node).itemsize == 2

    def transposed(builder: Any, x: fx.Node) -> fx.Node:
        return builder(aten.permute.default, x, [1, 0])  # type: ignore[no-any-return]

    if (form.axis == -1) != is_first:  # it sums over the rows
        other = body.by_row(rhs if is_first else lhs, replace(form, axis=-1 if is_first else -2))
        factors = (transposed(add, wide), other) if is_first else (transposed(add, other), wide)
        return Outcome([add(wide_mm if is_half else aten.mm.default, *factors, like=node)], False, lambda x: x)
    weights = body.whole(rhs) if is_first else transposed(add, body.whole(lhs))
    is_packed = is_half and is_scaled
    rows = add(wide_mm if is_packed else aten.mm.default, wide, weights, like=node)

    def finish(*parts: fx.Node) -> fx.Node:
        whole = body.outer(aten.mul.Tensor, *parts) if is_packed else parts[0]
        return whole if is_first else transposed(body.outer, whole)

    return Outcome(_packed(body, rows) if is_packed else [rows], True, finish)


def _packed(body: Body, x: fx.Node) -> list[fx.Node]:
    """As float16, times a unit for each row. That is as small as bfloat16, and its rounding is an eighth as large."""
    add = body.add
    top = add(aten.amax.default, add(aten.abs.default, x), [1], True)
    unit = add(aten.clamp_min.default, add(aten.mul.Tensor, top, 1 / LARGEST_PACKED), torch.finfo(torch.float32).tiny)
    return [add.cast(add(aten.div.Tensor, x, unit), torch.float16), unit]
