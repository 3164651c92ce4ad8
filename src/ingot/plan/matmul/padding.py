"""Shape padding: a matmul gets zeros along M, N or K, and its result is sliced.

The library's fast kernels want more than aligned strides: each contiguous extent must be whole vectors too. Both
operands are zero along a padded K, since anything else times zero could be NaN. The result's own pad is never used,
not even as the zeros of the next matmul, for an infinite operand makes it NaN.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ingot.index import ONE, Expr, Shape, axes_of, row_major
from ingot.ir.contractions import Role
from ingot.ir.funcs import Func, Input, Map, Reduce, View
from ingot.ir.fusion import domain
from ingot.ir.graph import Graph, Matmul, MatmulArg
from ingot.ir.memory import ALIGNED
from ingot.ir.values import read
from ingot.plan.context import Context
from ingot.plan.editing import GraphEdit
from ingot.plan.layout.saved_tensors import Saved, can_save, seen_by_host
from ingot.plan.layout.strides import is_aligned, memory_order, padded_strides, traced_alignment
from ingot.plan.matmul.operands import helper_origin, matrix_strides, padded_copy
from ingot.plan.rewrites.matching import sources

Extents = dict[Role, Expr]  # the new length of each of M, N and K that grows


class Padder:
    """Knows which copies padding takes in a graph, and makes the graph in which some matmuls are padded."""

    def __init__(self, graph: Graph, saved: Saved, context: Context) -> None:
        self.results = graph.matmuls()
        self._graph = graph
        self._saved = saved
        self._context = context
        self._sizes = context.sizes
        self._seen = seen_by_host(graph, saved) if self.results else set()
        self._uses = Counter(view.func for matmul in self.results for view in matmul.args)

    def copies(self, matmul: Matmul, extents: Extents) -> list[tuple[Shape, int]]:
        """Those that would take launches of their own: the shape of each, and how many matmuls would share it."""
        copies = [
            (shape, self._uses[view.func])
            for _, view, shape in self._changing(matmul, extents)
            if not self._fuses(view.func, _grow(view, shape, view.func.shape))
        ]
        result = self.results[matmul]
        if not self._host_accepts(result, row_major(padded_result_shape(matmul, extents))):
            copies.append((result.shape, 1))
        return copies

    def padded(self, chosen: dict[Matmul, Extents]) -> Graph:
        if not chosen:
            return self._graph
        edit = GraphEdit(self._graph)
        grown = self._grown(chosen)
        first_use = {view.func: matmul for matmul in reversed(chosen) for view in matmul.args}
        pads: dict[Func, Map] = {}

        def pad_of(func: Func, matmul: Matmul) -> Map:
            if func not in pads:
                whole = View(edit.current(func), func.shape, func.axes)
                strides = self._layout(func, grown[func])
                pads[func] = edit.insert(padded_copy(whole, matmul, func.name, grown[func], strides))
            return pads[func]

        def with_padded_operands(matmul: Matmul) -> Matmul:
            new = edit.rebuilt(matmul)
            views = {}
            for arg, view, shape in self._changing(matmul, chosen[matmul]):
                if (inside := self._inside(arg, view, shape)) is not None:
                    views[arg] = replace(inside, func=pad_of(view.func, matmul))
                else:
                    name = f"{self.results[matmul].name}_operand{list(matmul.operands).index(arg)}"
                    strides = matrix_strides(new.operands[arg], shape, self._context)
                    views[arg] = View.of(edit.insert(padded_copy(new.operands[arg], matmul, name, shape, strides)))
            return new.with_operands(views)

        for node in self._graph.nodes:
            if isinstance(node, Matmul) and node in chosen:
                edit.substitute(node, edit.insert(with_padded_operands(node)))
            elif isinstance(node, Input) and isinstance(node.handle, Matmul) and node.handle in chosen:
                self._add_result(edit, node, node.handle, padded_result_shape(node.handle, chosen[node.handle]))
            else:
                edit.keep(node)
                if isinstance(node, Func) and node in grown and self._fuses(node, grown[node]):
                    edit.substitute(node, pad_of(node, first_use[node]))  # its other readers read the pad too
        return edit.finish()

    def _changing(self, matmul: Matmul, extents: Extents) -> Iterator[tuple[MatmulArg, View, Shape]]:
        """The operands that must grow or be aligned, each with its new shape."""
        for arg, shape in padded_shapes(matmul, extents).items():
            view = matmul.operands[arg]
            if shape != view.shape or (arg is not MatmulArg.ADDEND and traced_alignment(view, self._sizes) < ALIGNED):
                yield arg, view, shape

    def _fuses(self, func: Func, grown: Shape | None) -> bool:
        """Whether the kernel that computes a Func can write the pad too. One that reduces has no threads for it."""
        if not isinstance(func, Map) or not self._host_accepts(func, grown and self._layout(func, grown)):
            return False
        reductions = (access.func for access in sources(*func.bodies) if isinstance(access.func, Reduce))
        return all(self._sizes.count(domain(each)) < self._sizes.count(func.axes) for each in reductions)

    def _host_accepts(self, func: Func, layout: Shape | None) -> bool:
        """Whether the host would take a Func with these strides. None stands for a copy with unknown ones."""
        return can_save(self._graph, self._saved, func, layout) and (layout == func.layout or func not in self._seen)

    def _grown(self, chosen: dict[Matmul, Extents]) -> dict[Func, Shape]:
        """The Funcs that are padded as a whole, once for all the matmuls that read them, with their new shapes."""
        grown: dict[Func, Shape] = {}
        for matmul, extents in chosen.items():
            for arg, view, shape in self._changing(matmul, extents):
                wider = _grow(view, shape, grown.get(view.func, view.func.shape))
                if wider and self._inside(arg, view, shape) is not None:
                    grown[view.func] = wider
        return grown

    def _inside(self, arg: MatmulArg, view: View, shape: Shape) -> View | None:
        """The padded operand as a view of its own Func once that has grown, if it is one, and aligned."""
        func = view.func
        is_whole = self._sizes.elements(view.shape) == self._sizes.elements(func.shape)
        if not is_whole or (grown := _grow(view, shape, func.shape)) is None:
            return None
        inside = View(func, shape, view.indices_at(axes_of(shape)))
        return inside if arg is MatmulArg.ADDEND or is_aligned(inside, self._layout(func, grown)) else None

    def _layout(self, func: Func, shape: Shape) -> Shape:
        order = memory_order(func.shape, func.layout, self._sizes)
        return padded_strides(shape, order, func.dtypes[0], self._context.costs(func.device).layout)

    def _add_result(self, edit: GraphEdit, result: Input, matmul: Matmul, shape: Shape) -> None:
        name = f"{result.name}_wide" if shape != result.shape else result.name
        wide = replace(result, name=name, axes=axes_of(shape), strides=row_major(shape), handle=edit.current(matmul))
        edit.substitute(result, edit.insert(wide))
        if not self._host_accepts(result, wide.layout):
            sliced = Map(
                name=result.name,
                axes=result.axes,
                body=read(wide, result.axes),
                device=result.device,
                strides=result.layout,
                origin=helper_origin("aten.slice.Tensor", matmul),
            )
            edit.show_to_host(result, edit.insert(sliced))


def padded_shapes(matmul: Matmul, extents: Extents) -> dict[MatmulArg, Shape]:
    return {arg: _padded_shape(view.shape, arg.value, extents) for arg, view in matmul.operands.items()}


def padded_result_shape(matmul: Matmul, extents: Extents) -> Shape:
    return _padded_shape(matmul.result_shape, (Role.M, Role.N), extents)


def _padded_shape(shape: Shape, roles: tuple[Role, Role], extents: Extents) -> Shape:
    """`roles` are those of the last dimensions. An addend that broadcasts goes on doing so."""
    padded = list(shape)
    for dim, role in zip(reversed(range(len(shape))), reversed(roles), strict=False):
        if role in extents and shape[dim] is not ONE:
            padded[dim] = extents[role]
    return tuple(padded)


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
