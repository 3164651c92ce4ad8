"""Puts Funcs in the place of the grouped matmuls that become kernels of our own.

A gate reads two halves of one result, and its backward writes two halves of one tensor. An epilogue works at one point,
so each half becomes a Func of its own. Where the whole is needed too, the halves are written into it:

    h = x @ w                               gate = x @ w[:, :n];  value = x @ w[:, n:]
    a = silu(h[:, :n]) * h[:, n:]     ->    a = silu(gate) * value
                                            h = empty;  h[:, :n] = gate;  h[:, n:] = value
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from ingot.index import ALWAYS, ZERO, Expr, axes_of, exact_quotient
from ingot.ir.funcs import Blank, Func, Input, Map, Origin, View
from ingot.ir.graph import Call, Graph, GroupedMatmul, Update, Write
from ingot.ir.regions import region_of
from ingot.ir.rewrite import substitute
from ingot.ir.values import Read, Value, const, read
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.editing import GraphEdit
from ingot.plan.fusion.inline import reads_in
from ingot.plan.grouped.definition import define, grouped_rows, is_along_k
from ingot.plan.grouped.selection import Backends
from ingot.plan.grouped.tables import GroupTables
from ingot.plan.layout.host_views import expose
from ingot.plan.rewrites.matching import like


def expand_grouped(graph: Graph, ours: Backends, context: Context) -> Graph:
    """The graph in which the grouped matmuls of these names are Funcs. Their results and stored operands are pinned."""
    if not ours:
        return graph
    expander = _Expander(graph, context)
    for node in graph.nodes:
        if isinstance(node, Input) and isinstance(node.handle, GroupedMatmul) and node.handle.name in ours:
            expander.expand(node.handle, node, ours[node.handle.name])
        elif isinstance(node, Func):
            expander.keep(node)
        elif not (isinstance(node, GroupedMatmul) and node.name in ours):  # one of ours is defined where its result is
            expander.edit.keep(node)
            if isinstance(node, Call) and node.overwrites:
                expander.tables.clear()  # the same offsets may now hold other numbers
    return expander.edit.finish()


class _Expander:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.edit = GraphEdit(graph)
        self.tables: dict[Hashable, GroupTables] = {}
        self._context = context
        self._on_host = graph.on_host()
        self._updated = {node.destination for node in graph.nodes if isinstance(node, Update)}
        self._readers: dict[Func, list[tuple[Func, Read]]] = {}
        for func in graph.funcs():
            for access in reads_in(func.bodies):
                self._readers.setdefault(access.func, []).append((func, access))
        self._slices: dict[Read, Func] = {}  # what a read of some columns of a result has become
        self._epilogues: set[Func] = set()  # the results, and the Maps that follow them point by point

    def expand(self, matmul: GroupedMatmul, result: Input, backend: MatmulBackend) -> None:
        new = self.edit.rebuilt(matmul)
        new = replace(new, args=(*(self._operand(view, backend) for view in new.args[:2]), new.args[2]))
        tables = self._tables(new)
        if not is_along_k(matmul) and (slices := self._read_in_slices(result)):
            shape = next(reader.shape for reader, access in self._readers[result] if access in slices)
            parts = {}
            for number, first in enumerate(self._firsts(result, shape[1])):
                total, rounded = define(new, tables, shape, number)
                self.edit.insert(total)
                self.edit.pin(self.edit.insert(rounded))
                parts[first] = rounded
            self._slices |= {access: parts[first] for access, first in slices.items()}
            if result in self._on_host or any(access not in slices for _, access in self._readers[result]):
                self._write_side_by_side(result, list(parts.values()))
            return
        total, rounded = define(new, tables, result.shape)
        self.edit.insert(total)
        self.edit.substitute(result, rounded := self.edit.insert(replace(rounded, strides=result.strides)))
        self.edit.pin(rounded)
        if not is_along_k(matmul):
            self._epilogues.add(result)

    def keep(self, func: Func) -> None:
        def sliced(access: Read) -> Value | None:
            is_sliced = access in self._slices and self._slices[access].shape == func.shape
            return read(self._slices[access], func.axes) if is_sliced else None

        follows = [access for access in reads_in(func.bodies) if access.func in self._epilogues]
        if follows and isinstance(func, Map) and all(_is_in_step(access, func) for access in follows):
            self._epilogues.add(func)
        elif follows and (parts := self._computed_in_slices(func, follows[0].func)):
            self._write_side_by_side(func, [self.edit.insert(self.edit.rebuilt(part, sliced)) for part in parts])
            return
        self.edit.keep(func, sliced if self._slices else None)

    def _operand(self, view: View, backend: MatmulBackend) -> View:
        """It is stored as the library would get it, unless prologues are asked for."""
        if backend is MatmulBackend.INGOT and isinstance(view.func, Map):
            return view
        stored = expose(view).func
        self.edit.pin(stored)
        return view if stored is view.func else View.of(self.edit.insert(stored))

    def _tables(self, matmul: GroupedMatmul) -> GroupTables:
        ends: View = matmul.args[2]
        key = ends.func, ends.shape, ends.indices, grouped_rows(matmul)
        if key not in self.tables:
            origin = Origin("ingot.group_table", f"{matmul.name}_groups", matmul.origin.source if matmul.origin else "")
            self.tables[key] = GroupTables(ends, grouped_rows(matmul), self.edit, origin)
        return self.tables[key]

    def _read_in_slices(self, result: Input) -> dict[Read, Expr]:
        """The first column of each read of a slice, if those make up the result in a few equal parts."""
        found: dict[Read, Expr] = {}
        widths = set()
        for reader, access in self._readers.get(result, ()):
            if isinstance(reader, Map) and len(reader.axes) == 2 and reader.shape[0] is result.shape[0]:
                first = access.indices[1] - reader.axes[1]
                is_slice = access.indices[0] is reader.axes[0] * 1 and first.leaves <= result.shape[1].leaves
                if is_slice and access.mask is ALWAYS and reader.shape != result.shape:
                    found[access] = first
                    widths.add(reader.shape[1])
        firsts = self._firsts(result, widths.pop()) if len(widths) == 1 else []
        return found if set(firsts) == set(found.values()) else {}

    def _computed_in_slices(self, func: Func, source: Func) -> list[Map]:
        """The parts of a concatenation that is stored, if each follows a result point by point."""
        if type(func) is not Map or func not in self._on_host or func.shape[:-1] != source.shape[:-1]:
            return []
        axes = axes_of(source.shape)
        parts: list[Map] = []
        for first in self._firsts(func, source.shape[-1]):
            body = substitute(func.body, dict(zip(func.axes, (axes[0], axes[1] + first), strict=True)))
            parts.append(Map(**like(func, name=f"{func.name}_slice{len(parts)}", axes=axes, strides=None), body=body))
        reads = ((access, part) for part in parts for access in reads_in(part.bodies) if access.func in self._epilogues)
        return parts if all(_is_in_step(*pair) for pair in reads) else []

    def _firsts(self, whole: Func, width: Expr) -> list[Expr]:
        """The first column of each of its slices of this width, if it can be written slice by slice."""
        quotient = exact_quotient(whole.shape[-1], width)
        count = (quotient.constant or 0) if quotient is not None else 0
        is_few = 1 < count <= self._context.costs(whole.device).fusion.most_matmul_chunks
        is_free = whole not in self._updated and whole.layout[-1].constant == 1
        return [width * at for at in range(count)] if is_few and is_free else []

    def _write_side_by_side(self, whole: Func, parts: list[Map]) -> None:
        edit = self.edit
        (dtype,) = whole.dtypes
        fields = partial(like, whole, strides=whole.layout)
        version: Func = edit.insert(Blank(**fields(name=f"{whole.name}_empty"), body=const(0, dtype)))
        first = ZERO
        for at, part in enumerate(parts):
            row, column = part.axes
            region = region_of(View(version, part.shape, (row * 1, column + first)))
            assert region is not None
            write = edit.insert(Write(args=(View.of(version), View.of(part)), region=region, origin=whole.origin))
            version = edit.insert(Input(**fields(name=f"{whole.name}_{at}"), handle=write, dtype=dtype))
            first += part.shape[1]
        edit.substitute(whole, version)


def _is_in_step(access: Read, reader: Func) -> bool:
    return access.func.shape == reader.shape and access is read(access.func, tuple(axis * 1 for axis in reader.axes))
