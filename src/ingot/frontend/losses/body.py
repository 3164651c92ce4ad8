"""Writes a region's ops for one chunk of rows. Every tensor of the chunk is `[rows, columns]`, or broadcasts to that.

It works back from what is wanted, and demands a form of each operand. An op that has no rule for that form would mix
rows. What does not depend on the logits is computed outside the loop, unless it is as wide as they are.
"""

import operator
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.aliases import base_of
from ingot.frontend.analysis.nodes import op_of, value_of
from ingot.frontend.losses import forms
from ingot.frontend.losses.builder import Builder
from ingot.frontend.losses.forms import Cut, Form, NotByRows, Shape, is_one, same_shape, shape_of
from ingot.frontend.losses.region import ALONG_A_DIM, PROJECTIONS, REDUCTIONS, WITH_PLACES, Region, is_pure_elementwise

aten = torch.ops.aten

_MAKERS = {aten.arange, aten.scalar_tensor, aten.full}
_FILLED = (aten.full.default, aten.zeros.default)


@dataclass(frozen=True)
class Operand:
    outside: fx.Node
    inside: fx.Node
    is_by_row: bool  # a chunk gets its own rows. Otherwise it gets the whole


class Body:
    def __init__(
        self, region: Region, inside: Set[fx.Node], outer: Builder, stand_in: Callable[[fx.Node], fx.Node], rows: Any
    ) -> None:
        """Only the loop can compute the nodes `inside`. For any other it is given the `stand_in`.

        `rows` is the size of a chunk, or a range if it varies.
        """
        projection = region.projections[0]
        self.outer = outer
        self.operands: list[Operand] = []
        self.all_rows, self._classes = shape_of(projection)
        self._region = region
        self._inside = inside
        self._stand_in = stand_in
        self._tracer = private.Tracer()
        self.rows = rows if isinstance(rows, int) else self._tracer.size("rows", rows.start, rows.stop)
        self.add = Builder(fx.Graph(), projection, self._tracer.tensor((), (), torch.bool, outer.device))
        self._values: dict[tuple[fx.Node, Form], fx.Node] = {}
        self._given: dict[Any, fx.Node] = {}
        self.add.measure(self.by_row(projection.args[-2], Form(-1)))

    def value(self, node: Any, form: Form) -> fx.Node:
        """A chunk of `node`, whose rows are those of `form`."""
        if (node, form) not in self._values:
            columns = form.columns(shape_of(node))
            if node in self._inside:
                value = self._computed(node, form)
            elif columns == 1:
                value = self.by_row(node, form)
            else:
                value = self._computed_or_given(node, form)
            self._values[node, form] = self.add.expand(value, (self.rows, columns))
        return self._values[node, form]

    def _computed_or_given(self, node: fx.Node, form: Form) -> fx.Node:
        try:
            return self._computed(node, form)
        except NotByRows:
            is_stored = base_of(node).op != "call_function" or base_of(node).target in PROJECTIONS
            is_at_hand = is_stored and form == Form(-1) and private.is_row_major(value_of(node))
            if not is_at_hand and 2 * form.columns(shape_of(node)) > self._classes:
                raise  # a copy would be as large as the logits
            return self.by_row(node, form)

    # Operands

    def placeholder(self, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> fx.Node:
        graph = self.add.graph
        first = next((node for node in graph.nodes if node.op != "placeholder"), None)
        last = next(iter(reversed(graph.nodes)), None)
        with graph.inserting_before(first) if first else graph.inserting_after(last):
            node = graph.placeholder(f"operand_{len(graph.find_nodes(op='placeholder'))}")
        node.meta["val"] = self._tracer.tensor(shape, strides, dtype, device)
        return node

    def _operand(self, outside: fx.Node, is_by_row: bool) -> fx.Node:
        like = value_of(outside)
        shape, strides = ((self.rows, like.shape[1]), (like.shape[1], 1)) if is_by_row else (like.shape, like.stride())
        if not private.is_plain(like) or not all(isinstance(size, int) for size in (*shape[is_by_row:], *strides)):
            raise NotByRows(f"{outside.name} has a symbolic size besides the number of rows")
        self.operands.append(Operand(outside, self.placeholder(shape, strides, like.dtype, like.device), is_by_row))
        return self.operands[-1].inside

    def _from_outside(self, node: fx.Node) -> fx.Node:
        if node in self._inside:
            raise NotByRows(f"every row needs all of {node.name}")
        return self._stand_in(node)

    def by_row(self, node: Any, form: Form, shape: Shape | None = None) -> fx.Node:
        """A chunk of a tensor from outside, once that is broadcast to `shape`."""
        shape = shape or shape_of(node)
        if (key := (node, form, str(shape))) not in self._given:
            outer = self.outer
            columns = form.columns(shape)
            x = outer.expand(self._from_outside(node), shape)
            if form.axis not in (None, -1):
                dims = sorted(range(len(shape)), key=lambda dim: dim - len(shape) == form.axis)
                x = outer(aten.permute.default, x, dims)
            x = outer.with_all_rows(x, form.cut, columns) if form.cut else x
            self._given[key] = self._operand(outer.reshape(x, (self.all_rows, columns)), is_by_row=True)
        return self._given[key]

    def whole(self, node: Any) -> fx.Node:
        """What is the same for every chunk. The planner must see a constant's formula to fold it."""
        if node not in self._given:
            if _is_constant(node):
                args, kwargs = fx.map_arg((node.args, node.kwargs), self.whole)
                self._given[node] = self.add(node.target, *args, like=node, **kwargs)
            else:
                self._given[node] = self._operand(self._from_outside(node), is_by_row=False)
        return self._given[node]

    def is_kept(self, cut: Cut) -> fx.Node:
        """For each row, whether it is one of a cut's."""
        if cut not in self._given:
            ones = self.outer.with_cut_rows(self.outer.full((self.all_rows, 1), True, torch.bool), cut)
            flags = self.outer.reshape(self.outer.with_all_rows(ones, cut, 1), (self.all_rows, 1))
            self._given[cut] = self._operand(flags, is_by_row=True)
        return self._given[cut]

    def _broadcast(self, operand: fx.Node, shape: Shape, form: Form) -> fx.Node:
        """An operand of an elementwise op, whose result has this shape and form."""
        if not private.is_plain(value_of(operand)):
            raise NotByRows(f"each row needs the symbolic number {operand.name}")
        if not (own := shape_of(operand)):
            return self.whole(operand)  # it stays without dims, and so counts for less when types are promoted
        own = (1,) * (len(shape) - len(own)) + tuple(own)
        columns = form.columns(own)
        if all(map(is_one, form.rows(own))):
            return self.add.reshape(self.whole(operand), (1, columns))
        if list(map(is_one, form.rows(own))) == list(map(is_one, form.rows(shape))):  # no row is repeated
            return self.value(operand, form.along(own, form.axis))
        if columns > 1:
            raise NotByRows(f"{operand.name} would be repeated until it is as large as the logits")
        narrow = [1 if dim == form.axis else size for dim, size in enumerate(shape, -len(shape))]
        return self.by_row(operand, replace(form, axis=None), narrow)

    # Rules

    def _computed(self, node: fx.Node, form: Form) -> fx.Node:
        op = op_of(node)
        shape = shape_of(node)
        first: Any = node.args[0] if node.args else None
        if value_of(node).device != self.add.device:
            raise NotByRows(f"{node.name} is on another device")
        if node in self._region.projections and form == Form(-1):
            *bias, rows, weights = node.args
            operands = [*(self._broadcast(each, shape, form) for each in bias), self.by_row(rows, form)]  # type: ignore[arg-type]
            return self.add(node.target, *operands, self.whole(weights), like=node, **node.kwargs)
        if (source := forms.reshaped_operand(node)) is not None:
            return self.value(source, forms.after_reshape(form, shape, shape_of(source)))
        if op is aten.permute:
            dims = [dim % len(shape) for dim in private.named_arguments(node)["dims"]]
            return self.value(first, forms.after_permute(form, shape, sorted(range(len(dims)), key=dims.__getitem__)))
        if op is aten.expand:
            return self._broadcast(first, shape, form)
        if node.target in _FILLED and not isinstance(number := (*node.args, 0)[1], fx.Node):
            return self.add.full((self.rows, form.columns(shape)), number, value_of(node).dtype)
        if is_pure_elementwise(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: self._broadcast(each, shape, form))
            return self.add(node.target, *args, like=node, **kwargs)
        if op in (aten.slice, aten.slice_scatter):
            return self._sliced(node, form)
        if op in ALONG_A_DIM:
            return self._along_rows(node, form)
        if op in REDUCTIONS and form.axis is None:
            return self._reduced(node, form)
        if node.target is operator.getitem and first.target in WITH_PLACES and form.axis is None:
            return self.add(operator.getitem, self._reduced(first, form), node.args[1], like=node)
        if op in (aten.index, aten.index_put):
            return self._picked(node, form)
        raise NotByRows(f"{node.name} does not work row by row")

    def _sliced(self, node: fx.Node, form: Form) -> fx.Node:
        whole, *parts = tensors = node.args[: 1 + (op_of(node) is aten.slice_scatter)]
        if forms.sliced_dim(node) == form.axis:
            bounds = {
                key: bound for key, bound in private.named_arguments(node).items() if key in ("start", "end", "step")
            }
            if not any(isinstance(bound, fx.Node) for bound in bounds.values()):
                operands = [self.value(each, form.along(shape_of(each), form.axis)) for each in tensors]
                return self.add(
                    node.target, *operands, 1, *map(bounds.get, ("start", "end")), bounds.get("step", 1), like=node
                )
        elif not parts and form.cut == forms.cut_of(node, form):
            return self.value(whole, replace(form, cut=None))
        elif parts and form.cut is None:
            cut = forms.cut_of(node, form)
            inner = self.value(parts[0], replace(form, cut=cut))
            return self.add(aten.where.self, self.is_kept(cut), inner, self.value(whole, form))
        raise NotByRows(f"{node.name} takes other rows than the rest")

    def _along_rows(self, node: fx.Node, form: Form) -> fx.Node:
        shape = shape_of(node)
        at = list(private.named_arguments(node)).index("dim")
        dim: Any = node.args[at]
        rows = Form(dim % len(shape) - len(shape)).rows

        def operand(each: fx.Node) -> fx.Node:
            if not private.is_plain(value_of(each)) or not same_shape(rows(shape_of(each)), rows(shape)):
                raise NotByRows(f"{node.name} leaves some rows out")
            return self.value(each, form.along(shape_of(each), dim))

        if form != form.along(shape, dim):
            raise NotByRows(f"{node.name} works across the rows")
        args: Any = list(fx.map_arg(node.args, operand))
        if node.target is aten.scatter_add.default and is_one(shape_of(args[2])[1]) and _is_gathered_by(node.args[2]):
            return self._added_at(args[0], args[2], args[3], like=node)
        return self.add(node.target, *args[:at], 1, *args[at + 1 :], like=node, **node.kwargs)

    def _reduced(self, node: fx.Node, form: Form) -> fx.Node:
        source: Any = node.args[0]
        shape = shape_of(source)
        long = [dim for dim in reduced_dims(node) if not is_one(shape[dim])]
        dims = private.named_arguments(node).get("dim")
        if len(long) > 1 or dims is None:
            raise NotByRows(f"{node.name} reduces across the rows")
        x = self.value(source, form.along(shape, long[0] if long else None))
        kwargs = {key: each for key, each in node.kwargs.items() if key == "dtype"}
        return self.add(node.target, x, 1 if isinstance(dims, int) else [1], True, like=node, **kwargs)

    def _picked(self, node: fx.Node, form: Form) -> fx.Node:
        """`x[arange(n), picks]` is a gather along the rows, and its gradient a scatter."""
        args: Any = node.args
        x, indices, *update = args
        rows = shape_of(x)[:1]
        is_plain = len(shape_of(x)) == len(indices) == 2 and all(
            each and same_shape(shape_of(each), rows) for each in indices
        )
        if not (is_plain and _counts_from_zero(indices[0]) and value_of(indices[1]).dtype.is_signed):
            raise NotByRows(f"{node.name} does not pick one element of each row")
        if form.axis != (-1 if update else None):
            raise NotByRows(f"{node.name} works across the rows")
        add = self.add
        narrow = replace(form, axis=None)
        picks = add.cast(self.value(indices[1], narrow), torch.int64)
        picks = add(aten.where.self, add(aten.lt.Scalar, picks, 0), add(aten.add.Tensor, picks, shape_of(x)[1]), picks)
        wide = self.value(x, replace(form, axis=-1))
        if not update:
            return add(aten.gather.default, wide, 1, picks, like=node)
        values = add.expand(self._broadcast(update[0], rows, narrow), (self.rows, 1))
        if any(update[1:]) and _is_gathered_by(indices[1]):
            return self._added_at(wide, picks, values, like=node)
        return add(aten.scatter_add.default if any(update[1:]) else aten.scatter.src, wide, 1, picks, values, like=node)

    def _added_at(self, x: fx.Node, picks: fx.Node, values: fx.Node, like: fx.Node) -> fx.Node:
        """A gather's gradient. The forward has checked the picks, and a check in an epilogue stalls the matmul."""
        add = self.add
        columns = add(aten.arange.default, shape_of(x)[1], dtype=torch.int32, device=add.device)
        is_hit = add(aten.eq.Tensor, columns, add.cast(picks, torch.int32))
        return add(aten.where.self, is_hit, add(aten.add.Tensor, x, values), x, like=like)


def reduced_dims(node: fx.Node) -> list[int]:
    """From the end."""
    rank = len(shape_of(node.args[0]))
    dims = private.named_arguments(node).get("dim")
    return sorted(dim % rank - rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank)))


def _is_gathered_by(picks: Any) -> bool:
    return any(op_of(user) in (aten.gather, aten.index) for user in picks.users)


def _counts_from_zero(node: fx.Node) -> bool:
    is_range = op_of(node) is aten.arange and not value_of(node).is_floating_point()
    return is_range and bool(len(node.args) == 1 or (node.args[0] == 0 and node.args[2:] in ((), (1,))))


def _is_constant(node: fx.Node) -> bool:
    """Whether it is a range or a number, or a view or a cast of one, at static sizes."""
    is_passed_on = forms.reshaped_operand(node) is not None or op_of(node) is aten._to_copy
    return (op_of(node) in _MAKERS or is_passed_on) and all(map(_is_constant, node.all_input_nodes))
