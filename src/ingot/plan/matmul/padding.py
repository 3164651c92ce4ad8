"""Shape padding: a matmul gets zeros along M, N or K, and its result is sliced.

The library's fast kernels want more than aligned strides: each contiguous extent must be whole vectors too. Both
operands are zero along a padded K, since anything else times zero could be NaN. The result's own pad is never used,
not even as the zeros of the next matmul, for an infinite operand makes it NaN.
"""

from collections import Counter
from dataclasses import replace

from ingot.index import ONE, Expr, Shape, axes_of, row_major
from ingot.ir.funcs import Func, Input, Map, Reduce, View
from ingot.ir.fusion import domain
from ingot.ir.graph import Call, Graph
from ingot.ir.memory import ALIGNED
from ingot.ir.values import read
from ingot.plan.copying import GraphCopy
from ingot.plan.layout.saved_tensors import Saved, can_save, seen_by_host
from ingot.plan.layout.strides import (
    is_aligned,
    memory_order,
    strides_for,
    traced_alignment,
)
from ingot.plan.matmul.backend import matmuls_in
from ingot.plan.matmul.operands import helper_origin, matrix_strides, padded_copy
from ingot.plan.rewrites.editing import sources
from ingot.plan.sizes import Sizes

Extents = dict[str, Expr]  # the new length of each of "m", "n" and "k" that grows


class Padder:
    """Knows which copies padding takes in a graph, and makes the copy of it in which some matmuls are padded."""

    def __init__(self, graph: Graph, saved: Saved) -> None:
        self.graph, self.saved, self.sizes = graph, saved, Sizes(graph.hints)
        self.results = dict(matmuls_in(graph))
        self.seen = seen_by_host(graph, saved) if self.results else set()
        self.uses = Counter(view.func for call in self.results for view in call.args)

    def copies(self, call: Call, extents: Extents) -> list[tuple[Shape, int]]:
        """Those that would take launches of their own: the shape of each, and how many matmuls would share it."""
        *shapes, result_shape = padded_shapes(call, extents)
        result = self.results[call]
        copies = [
            (shape, self.uses[view.func])
            for at, (view, shape) in enumerate(zip(call.args, shapes, strict=True), -len(shapes))
            if self._must_change(view, shape, at) and not self._fuses(view.func, _grow(view, shape, view.func.shape))
        ]
        return copies if self._can_lie(result, row_major(result_shape)) else [*copies, (result.shape, 1)]

    def _must_change(self, view: View, shape: Shape, at: int) -> bool:
        return shape != view.shape or (at >= -2 and traced_alignment(view, self.sizes) < ALIGNED)

    def _fuses(self, func: Func, grown: Shape | None) -> bool:
        """Whether the kernel that computes a Func can write the pad too. One that reduces has no threads for it."""
        if not isinstance(func, Map) or not self._can_lie(func, grown and self._layout(func, grown)):
            return False
        reductions = (access.func for access in sources(*func.bodies) if isinstance(access.func, Reduce))
        return all(self.sizes.count(domain(each)) < self.sizes.count(func.axes) for each in reductions)

    def _can_lie(self, func: Func, layout: Shape | None) -> bool:
        """Whether the host would take a Func with these strides. None stands for a copy that lies some other way."""
        return can_save(self.graph, self.saved, func, layout) and (layout == func.layout or func not in self.seen)

    def padded(self, pinned: set[Func], chosen: dict[Call, Extents]) -> tuple[Graph, set[Func]]:
        """The graph with these matmuls padded, and what stands for the Funcs in `pinned` there."""
        if not chosen:
            return self.graph, pinned
        copy, grown = GraphCopy(self.graph), self._grown(chosen)
        pads: dict[Func, Map] = {}

        def pad_of(func: Func, call: Call) -> Map:
            if func not in pads:
                whole = View(copy.twins[func], func.shape, func.axes)
                pads[func] = padded_copy(whole, call, func.name, grown[func], self._layout(func, grown[func]))
                copy.nodes.append(pads[func])
            return pads[func]

        def operand(call: Call, at: int, shape: Shape) -> View:
            view = call.args[at]
            if not self._must_change(view, shape, at):
                return copy.operand(view)
            if (inside := self._inside(view, shape, at)) is not None:
                return replace(inside, func=pad_of(view.func, call))
            source, name = copy.operand(view), f"{self.results[call].name}_operand{at + len(call.args)}"
            copy.nodes.append(pad := padded_copy(source, call, name, shape, matrix_strides(source, shape, self.sizes)))
            return View.of(pad)

        first_use = {view.func: call for call in reversed(chosen) for view in call.args}
        for node in self.graph.nodes:
            if isinstance(node, Call) and node in chosen:
                shapes = padded_shapes(node, chosen[node])[:-1]
                args = tuple(operand(node, at, shape) for at, shape in enumerate(shapes, -len(shapes)))
                copy.put(node, replace(node, args=args, kwargs=copy.for_host(node.kwargs)))
            elif isinstance(node, Input) and isinstance(node.handle, Call) and node.handle in chosen:
                self._add_result(copy, node, node.handle, padded_shapes(node.handle, chosen[node.handle])[-1])
            else:
                copy.add(node)
                if node in grown and self._fuses(node, grown[node]):
                    copy.twins[node] = pad_of(node, first_use[node])  # its other readers read the pad too
        return copy.finish(), {copy.twins[func] for func in pinned}

    def _grown(self, chosen: dict[Call, Extents]) -> dict[Func, Shape]:
        """The Funcs that are padded as a whole, once for all the matmuls that read them, with their new shapes."""
        grown: dict[Func, Shape] = {}
        for call, extents in chosen.items():
            shapes = padded_shapes(call, extents)[:-1]
            for at, (view, shape) in enumerate(zip(call.args, shapes, strict=True), -len(shapes)):
                wider = _grow(view, shape, grown.get(view.func, view.func.shape))
                if wider and self._must_change(view, shape, at) and self._inside(view, shape, at) is not None:
                    grown[view.func] = wider
        return grown

    def _inside(self, view: View, shape: Shape, at: int) -> View | None:
        """The padded operand as a view of its own Func once that has grown, if it is one, and aligned."""
        func = view.func
        is_whole = self.sizes.elements(view.shape) == self.sizes.elements(func.shape)
        if not is_whole or (grown := _grow(view, shape, func.shape)) is None:
            return None
        inside = View(func, shape, view.indices_at(axes_of(shape)))
        return inside if at < -2 or is_aligned(inside, self._layout(func, grown)) else None

    def _layout(self, func: Func, shape: Shape) -> Shape:
        return strides_for(shape, memory_order(func.shape, func.layout, self.sizes), func.dtypes[0])

    def _add_result(self, copy: GraphCopy, result: Input, call: Call, shape: Shape) -> None:
        name = f"{result.name}_wide" if shape != result.shape else result.name
        wide = replace(result, name=name, axes=axes_of(shape), strides=row_major(shape), handle=copy.twins[call])
        copy.put(result, wide)
        if not self._can_lie(result, wide.layout):
            origin = helper_origin("aten.slice.Tensor", call)
            sliced = Map(name=result.name, axes=result.axes, body=read(wide, result.axes), device=result.device)
            sliced.strides, sliced.origin = result.layout, origin
            copy.nodes.append(sliced)
            copy.seen_as[result] = sliced


def padded_shapes(call: Call, extents: Extents) -> list[Shape]:
    """Those of the padded call's arguments, and then its result's. A bias that broadcasts goes on doing so."""

    def grown(shape: Shape, names: str) -> Shape:
        roles = dict(zip(reversed(range(len(shape))), reversed(names), strict=False))
        return tuple(n if n is ONE else extents.get(roles.get(dim, ""), n) for dim, n in enumerate(shape))

    *bias, a, b = (view.shape for view in call.args)
    return [*(grown(shape, "mn") for shape in bias), grown(a, "mk"), grown(b, "kn"), grown((*a[:-1], b[-1]), "mn")]


def _grow(view: View, shape: Shape, before: Shape) -> Shape | None:
    """The shape that a view's Func needs for the view to have `shape`, if each axis that grows is one of the Func's."""
    grown = list(before)
    for axis, extent in zip(view.axes, shape, strict=True):
        if extent is not axis.extent:
            dims = [dim for dim, index in enumerate(view.indices) if axis in index.leaves]
            if len(dims) != 1 or view.indices[dims[0]] is not axis or view.func.shape[dims[0]] is not axis.extent:
                return None
            grown[dims[0]] = extent
    return tuple(grown)
