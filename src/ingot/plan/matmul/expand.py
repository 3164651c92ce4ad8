"""Puts Funcs in the place of the matmuls that become kernels of our own, and prepares the operands of all."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from ingot.index import ALWAYS, axes_of
from ingot.ir.funcs import Func, Input, Map, Reduce, View
from ingot.ir.graph import Call, Graph
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Read, Value, read
from ingot.machines import Cpu
from ingot.plan.copying import GraphCopy
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.matmul_layouts import Layouts
from ingot.plan.layout.strides import is_aligned
from ingot.plan.matmul.backend import MatmulBackend, MatmulBackends
from ingot.plan.matmul.operands import aligned_copy, matrix_strides, name_of
from ingot.plan.matmul.selection import is_prologue, is_reused, takes_norm
from ingot.plan.matmul.skinny import is_read_once, turned_operand
from ingot.plan.sizes import Sizes

MOST_CHUNKS = 4


def adopt(graph: Graph, ours: set[Call], layouts: Layouts, ways: MatmulBackends) -> tuple[Graph, set[Func]]:
    """A copy of the graph in which `ours` are Funcs and `layouts` hold, and its Funcs that must not be inlined."""
    stubborn = layouts.stubborn_operands()
    if not ours and not layouts.strides and not stubborn:
        return graph, set()
    adopter, realigned = _Adopter(graph, ours, layouts, ways, stubborn), {call for call, _ in stubborn}
    for node in graph.nodes:
        if isinstance(node, Input) and isinstance(node.handle, Call) and node.handle in ours:
            adopter.add_product(node.handle, node)
        elif isinstance(node, Func):
            adopter.copy.add(node, partial(adopter.read_chunk, node))
        elif node in ours:
            continue  # it is defined where its result is
        elif isinstance(node, Call) and node in realigned:
            adopter.add_library_call(node)
        else:
            adopter.copy.add(node)
    return adopter.copy.finish(), adopter.pinned


class _Adopter:
    def __init__(
        self, graph: Graph, ours: set[Call], layouts: Layouts, ways: MatmulBackends, stubborn: set[tuple[Call, int]]
    ) -> None:
        self.layouts, self.ways, self.stubborn, self.sizes = layouts, ways, stubborn, Sizes(graph.hints)
        self.copy = GraphCopy(graph, layouts.strides)
        self.pinned: set[Func] = set()
        self._chunked = _chunked(graph, ours, self.sizes)
        self._definitions: dict[Func, list[Func]] = {}  # of the chunked results
        self._copies: dict[Hashable, View] = {}

    def add_product(self, call: Call, result: Input) -> None:
        assert call.define is not None
        on_cpu = isinstance(self.layouts.machine_of(call.args[-1].func.device), Cpu)
        operands = self._cpu_operands(call) if on_cpu else self._gpu_operands(call)
        funcs = call.define(*operands, on_cpu=on_cpu, **call.kwargs)
        assert isinstance(funcs[0], Reduce)
        funcs[0].takes_norm = takes_norm(call, self.ways.of(call), self.sizes)
        if result in self._chunked:
            self._definitions[result] = funcs
            return
        funcs[-1].strides = self.layouts.strides.get(result, result.strides)
        self.copy.nodes += funcs[:-1]
        self.copy.put(result, funcs[-1])
        self.pinned.add(funcs[-1])

    def add_library_call(self, call: Call) -> None:
        args = list(map(self.copy.operand, call.args))
        for at in (-2, -1):
            if (call, at) in self.stubborn:
                args[at] = self._aligned(args[at], call, at)
        self.copy.put(call, replace(call, args=tuple(args), kwargs=self.copy.for_host(call.kwargs)))

    def read_chunk(self, reader: Func, access: Read) -> Value | None:
        if access.func not in self._definitions:
            return None
        chunk = _chunk(self._definitions[access.func], access, reader)
        self.copy.nodes += chunk
        self.pinned.add(chunk[-1])
        return read(chunk[-1], reader.axes)

    def _cpu_operands(self, call: Call) -> list[View]:
        """Each is stored, unless it is read once. A small one is turned to lie as the other does."""
        args = list(map(self.copy.operand, call.args))
        for at in (-2, -1):
            if (turned := turned_operand(call, args, at, self.sizes)) is not None:
                self.copy.nodes.append(turned)
                args[at] = View.of(turned)
            if turned or self.ways.of(call) is MatmulBackend.STORED or not is_read_once(call, at, self.sizes):
                self.pinned.add(args[at].func)
        return args

    def _gpu_operands(self, call: Call) -> list[View]:
        """Each is stored, unless it is a prologue. An unaligned one is copied if that pays, or is free."""
        args, way = list(map(self.copy.operand, call.args)), self.ways.of(call)
        for at in (-2, -1):
            if is_prologue(call, at, way, self.sizes):
                continue
            if (way is not MatmulBackend.INGOT and is_reused(call, at, self.sizes)) or (call, at) in self.stubborn:
                args[at] = self._aligned(args[at], call, at)
            self.pinned.add(args[at].func)
        return args

    def _aligned(self, view: View, call: Call, at: int) -> View:
        """One copy serves a matrix and its transpose, as both products of a backward need a gradient."""
        if is_aligned(view):
            return view
        if (known := self._copies.get(_elements(view))) is None:
            strides = matrix_strides(view, view.shape, self.sizes)
            self.copy.nodes.append(made := aligned_copy(view, call, f"{name_of(call)}_operand{at + 2}", strides))
            known = self._copies[_elements(view)] = View.of(made)
            self._copies.setdefault(_elements(_transposed(view)), _transposed(known))
        return known


def _elements(view: View) -> Hashable:
    return view.func, view.shape, view.indices


def _transposed(view: View) -> View:
    shape = (*view.shape[:-2], view.shape[-1], view.shape[-2])
    *batch, rows, columns = axes_of(shape)
    return View(view.func, shape, view.indices_at((*batch, columns, rows)))


def _chunked(graph: Graph, ours: set[Call], sizes: Sizes) -> set[Func]:
    """The results that are only ever read in a few equal pieces, as a gate and its value from one wide weight are."""
    on_host = graph.on_host()
    pieces: dict[Func, dict[Read, Func]] = {}
    for node in (node for node in graph.nodes if isinstance(node, Func)):
        for access in reads_in(node.bodies):
            if isinstance(access.func, Input) and access.func.handle in ours and access.func not in on_host:
                pieces.setdefault(access.func, {})[access] = node
                if not isinstance(node, Map) or access.mask is not ALWAYS or access.loaded:
                    on_host.add(access.func)
    return {
        func
        for func, readers in pieces.items()
        if func not in on_host
        and 1 < len(readers) <= MOST_CHUNKS
        and {sizes.count(reader.axes) * len(readers) for reader in readers.values()} == {sizes.count(func.axes)}
    }


def _chunk(definition: list[Func], access: Read, reader: Func) -> list[Func]:
    """A matmul of its own for one piece of a wider one, over the axes of the Func that reads it."""
    total, result = definition
    assert isinstance(total, Reduce) and isinstance(result, Map)
    at, name = dict(zip(result.axes, access.indices, strict=True)), f"{result.name}_for_{reader.name}"
    piece = replace(total, name=f"{name}_sum", axes=reader.axes, elements=rewrite(total.elements, indices=at))
    (body,) = rewrite(result.bodies, indices=at, replace={read(total, total.axes): read(piece, reader.axes)})
    return [piece, replace(result, name=name, axes=reader.axes, body=body, strides=None)]
