"""How a tensor holds the rows of a projection.

At most one of its dims runs along a row. The others, flattened, count the rows. So a reshape or a transpose that keeps
that dim whole changes nothing, and `[batch, classes, length]` is as good as `[tokens, classes]`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import op_of, value_of

aten = torch.ops.aten

Shape = Sequence[Any]
_RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach, aten.clone}


class NotByRows(Exception):
    """The program cannot be cut into chunks of rows. The message says why."""


@dataclass(frozen=True)
class Cut:
    """The rows that a slice keeps, as `logits[:, :-1]` does. A chunk computes the others too, and they are dropped."""

    shape: Shape = field(compare=False)  # of all the rows
    dim: int
    start: int
    end: Any = field(compare=False)
    spelling: str  # of those two, since symbolic sizes cannot be compared


@dataclass(frozen=True)
class Form:
    axis: int | None  # the dim along a row, counted from the end. None if each row has one number
    cut: Cut | None = None

    def along(self, shape: Shape, dim: int | None) -> "Form":
        """The same rows in a tensor of another shape."""
        return replace(self, axis=None if dim is None or is_one(shape[dim]) else dim % len(shape) - len(shape))

    def rows(self, shape: Shape) -> list[Any]:
        """The sizes of the dims that count them."""
        return [size for dim, size in enumerate(shape, -len(shape)) if dim != self.axis]

    def columns(self, shape: Shape) -> int:
        if not isinstance(size := 1 if self.axis is None else shape[self.axis], int):
            raise NotByRows("the length of a row is symbolic")
        return size


def shape_of(node: Any) -> Shape:
    return tuple(value_of(node).shape)


def is_one(size: Any) -> bool:
    return private.same_size(size, 1)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(private.guarded_equal, a, b))


def reshaped_operand(node: fx.Node) -> Any:
    """The operand whose elements a node has in the same order, if there is one."""
    op = op_of(node)
    if op in _RESHAPES and node.target is not aten.view.dtype:
        return node.args[0]
    if op in (aten.expand, aten.select, aten.slice, aten.select_scatter, aten.slice_scatter):
        operand = node.args[op in (aten.select_scatter, aten.slice_scatter)]
        return operand if private.same_size(value_of(operand).numel(), value_of(node).numel()) else None
    return None


def after_reshape(form: Form, old: Shape, new: Shape) -> Form:
    if form.axis is None:
        return form
    inner = math.prod(old[form.axis :][1:])
    for dim, size in enumerate(new):
        if private.same_size(size, old[form.axis]) and private.same_size(math.prod(new[dim + 1 :]), inner):
            return form.along(new, dim)
    raise NotByRows("a reshape mixes rows")


def after_permute(form: Form, old: Shape, dims: Sequence[int]) -> Form:
    order = [dim % len(old) - len(old) for dim in dims]
    counting = [dim for dim in order if dim != form.axis and not is_one(old[dim])]
    if counting != sorted(counting):
        raise NotByRows("a transpose reorders the rows")
    return form.along([old[dim] for dim in order], None if form.axis is None else order.index(form.axis))


def sliced_dim(node: fx.Node) -> int:
    """Of a `slice` or a `slice_scatter`, from the end."""
    rank = len(shape_of(node))
    return int(private.named_arguments(node).get("dim", 0)) % rank - rank


def cut_of(node: fx.Node, form: Form) -> Cut:
    """What a `slice` or a `slice_scatter` picks of its first operand's rows."""
    named = private.named_arguments(node)
    start = named.get("start") or 0
    end = torch.iinfo(torch.int64).max if named.get("end") is None else fx.map_arg(named["end"], value_of)
    if form.axis != -1 or named.get("step", 1) != 1 or not isinstance(start, int):
        raise NotByRows(f"{node.name} is no plain slice of rows")
    rows = form.rows(shape_of(node.args[0]))
    kept = form.rows(shape_of(node if op_of(node) is aten.slice else node.args[1]))
    dim = sliced_dim(node) + len(rows) + 1
    return Cut(rows, dim, start, end, f"{rows} {kept[dim] if isinstance(rows[dim], int) else end}")
