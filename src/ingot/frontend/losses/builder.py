"""Adds ops to a graph of ATen ops, each with its traced value."""

import math
import operator
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import value_of
from ingot.frontend.losses.forms import Cut, NotByRows, Shape, same_shape, shape_of

aten = torch.ops.aten


class Builder:
    """`builder(op, *args)` is a new node. Until something uses it, the graph means what it did."""

    def __init__(self, graph: fx.Graph, model: fx.Node, example: Tensor, measured: Iterable[fx.Node] = ()) -> None:
        """New nodes have the source line of `model`, and values that are fake as `example` is.

        A symbolic size is taken from the first of `measured` that has it.
        """
        self.graph = graph
        self.device = example.device
        self._example = example
        self._trace = model.meta.get("stack_trace")
        self._sizes: dict[Any, tuple[fx.Node, int | None]] = {}
        for node in measured:
            self.measure(node)

    def measure(self, node: fx.Node) -> None:
        value = value_of(node)
        sizes: Any = enumerate(value.shape) if private.is_strided(value) else [(None, value)]
        for dim, size in sizes:
            if private.is_size(size):
                self._sizes.setdefault(private.expression(size), (node, dim))

    def __call__(self, op: Any, *args: Any, like: fx.Node | None = None, **kwargs: Any) -> fx.Node:
        """The report knows the node by the name, the op and the line of the one that it is `like`."""
        node = self.graph.create_node("call_function", op, args, kwargs, name=like.name if like else None)
        node.meta["stack_trace"] = self._trace
        node.meta |= {key: like.meta[key] for key in ("stack_trace", "original_aten") if like and key in like.meta}
        node.meta["val"] = private.fake_result(self._example, op, *fx.map_arg((args, kwargs), value_of))
        return node

    def size(self, size: Any) -> Any:
        return size if isinstance(size, int) else self._spelt(private.expression(size))

    def _spelt(self, e: Any) -> Any:
        if e.is_Integer:
            return int(e)
        if e in self._sizes:
            node, dim = self._sizes[e]
            return node if dim is None else self(aten.sym_size.int, node, dim)
        if not (e.is_Add or e.is_Mul):
            raise NotByRows(f"only the logits have the size {e}")
        return reduce(partial(self, operator.add if e.is_Add else operator.mul), map(self._spelt, e.args))

    def full(self, shape: Shape, number: Any, dtype: torch.dtype) -> fx.Node:
        return self(aten.full.default, list(map(self.size, shape)), number, dtype=dtype, device=self.device)

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if value_of(x).dtype is dtype else self(aten._to_copy.default, x, dtype=dtype)

    def expand(self, x: fx.Node, shape: Shape) -> fx.Node:
        return x if same_shape(shape_of(x), shape) else self(aten.expand.default, x, list(map(self.size, shape)))

    def reshape(self, x: fx.Node, shape: Shape) -> fx.Node:
        """The result is row-major."""
        if private.hinted_count(value_of(x)) != math.prod(private.hinted(list(shape))):
            raise NotByRows(f"{x.name} has other rows than the projection")
        if not private.is_row_major(value_of(x)):
            x = self(aten.clone.default, x, memory_format=torch.contiguous_format)
        return x if same_shape(shape_of(x), shape) else self(aten.view.default, x, list(map(self.size, shape)))

    def with_all_rows(self, x: fx.Node, cut: Cut, columns: int) -> fx.Node:
        """`x` has the rows of a cut. The others get zeros, which are in range as indices too."""
        zeros = self.full([*cut.shape, columns], 0, value_of(x).dtype)
        part = self.reshape(x, shape_of(self(aten.slice.Tensor, zeros, cut.dim, cut.start, self.size(cut.end))))
        return self(aten.slice_scatter.default, zeros, part, cut.dim, cut.start, self.size(cut.end))

    def with_cut_rows(self, x: fx.Node, cut: Cut) -> fx.Node:
        whole = self.reshape(x, [*cut.shape, shape_of(x)[-1]])
        return self(aten.slice.Tensor, whole, cut.dim, cut.start, self.size(cut.end))

    def laid_like(self, x: fx.Node, model: fx.Node) -> fx.Node:
        """With the shape, the type and the strides of `model`, on which later views of that rely."""
        like = value_of(model)
        x = self.reshape(self.cast(x, like.dtype), like.shape)
        if private.same_strides(value_of(x), like):
            return x
        order = sorted(range(like.dim()), key=lambda dim: -private.hinted(like.stride(dim)))
        dense = self(aten.clone.default, self(aten.permute.default, x, order), memory_format=torch.contiguous_format)
        return self(aten.permute.default, dense, [order.index(dim) for dim in range(like.dim())])
