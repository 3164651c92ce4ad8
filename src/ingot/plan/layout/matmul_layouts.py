"""Lays out the tensors around matmuls as the tensor cores want them. Where we write a tensor anyway, that is free.

A stride is padded, but no element is added: the pad is never written and never read.
"""

from collections.abc import Callable, Iterator

from ingot.index import ONE, Shape, dot, stride_of
from ingot.ir.funcs import Func, Input, Map
from ingot.ir.graph import Call, Graph
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu, Machine
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.saved_tensors import Saved, can_save, seen_by_host
from ingot.plan.layout.strides import contiguous_side, is_aligned, memory_order, strides_for, traced_alignment
from ingot.plan.matmul.backend import fits_tensor_cores, matmuls_in
from ingot.plan.rewrites.editing import sources
from ingot.plan.sizes import Sizes


class Layouts:
    """The strides of the Funcs that do not keep eager's, if `ours` become kernels and other matmuls stay calls."""

    def __init__(self, graph: Graph, ours: set[Call], saved: Saved, machine_of: Callable[[str], Machine]) -> None:
        self.graph, self.ours, self.saved, self.sizes = graph, ours, saved, Sizes(graph.hints)
        self.machine_of = machine_of
        self.strides: dict[Func, Shape] = {}
        self.operands: dict[Func, list[tuple[Call, int]]] = {}
        self.free: set[Func] = set()  # what we write, and nobody else needs in eager's strides
        matmuls = [call for call, result in matmuls_in(graph) if isinstance(machine_of(result.device), Gpu)]
        if not matmuls and not saved:
            return
        written = (n for n in graph.nodes if isinstance(n, Map) or (isinstance(n, Input) and n.handle in ours))
        self.free = set[Func](written) - seen_by_host(graph, saved)
        for call in (call for call in matmuls if call in ours or fits_tensor_cores(call)):
            for at in (-2, -1):
                self.operands.setdefault(call.args[at].func, []).append((call, at))
        funcs = [node for node in graph.nodes if isinstance(node, Func)]
        self.reads = {func: {access.func for access in reads_in(func.bodies)} for func in funcs}
        self.read_by_kernels = set().union(*self.reads.values())
        wanted = {graph.outputs[at].func for at, each in saved.items() if each.is_wanted} | self._odd_epilogues()
        for func in (func for func in funcs if func in self.free and (func in self.operands or func in wanted)):
            layout = next((each for each in self._options(func, func in wanted) if self._suits(func, each)), None)
            if layout is not None and layout != func.layout:
                self.strides[func] = layout

    def stubborn_operands(self) -> set[tuple[Call, int]]:
        """The operands that no strides of their own Func can align, though a copy written in its place is free."""
        saved = {self.graph.outputs[position].func for position in self.saved}
        maps = (func for func in self.operands if isinstance(func, Map) and func in self.free and func not in saved)
        return {use for func in maps for use in self._uses(func) if not self._is_fine(*use, self.strides.get(func))}

    def _uses(self, func: Func) -> list[tuple[Call, int]]:
        return self.operands.get(func, [])

    def _order(self, func: Func) -> list[int]:
        return memory_order(func.shape, func.layout, self.sizes)

    def _odd_epilogues(self) -> set[Func]:
        """The results of our matmuls whose rows are unaligned, and what is made of them element by element."""
        rows: dict[Func, object] = {}
        for func, read in self.reads.items():
            if isinstance(func, Input) and func.handle in self.ours:
                if self.sizes.of(func.shape[-1]) * func.dtype.size % ALIGNED and func.shape[-1] is not ONE:
                    rows[func] = func.shape[-1], self.sizes.count(func.axes)
            elif isinstance(func, Map) and func.axes and not read.isdisjoint(rows):
                own = func.shape[self._order(func)[0]], self.sizes.count(func.axes)
                if any(rows.get(source) == own for source in read):
                    rows[func] = own
        return set(rows)

    def _options(self, func: Func, wants_padding: bool) -> Iterator[Shape]:
        """The best first: the order in which its source lies, so that nothing is transposed, and then eager's."""
        order = self._order(func)
        source = self._contiguous_in_source(func) if func not in self.read_by_kernels and self._uses(func) else None
        for inner in dict.fromkeys(dim for dim in (source, *order) if dim is not None):
            if inner == order[0] and not wants_padding:
                yield func.layout
            turned = [inner, *(dim for dim in order if dim != inner)]
            for line in range(1, len(order) + 1):
                yield strides_for(func.shape, turned, func.dtypes[0], line)

    def _contiguous_in_source(self, func: Func) -> int | None:
        """The dimension along which all that a Map reads in full is contiguous, if that is whole vectors long."""
        axes = {axis for axis in func.axes if axis.extent is not ONE}
        addresses = [dot(a.indices, a.func.layout) for a in sources(*func.bodies) if a.leaves >= axes]
        for dim, axis in enumerate(func.axes):
            if addresses and all(stride_of(address, axis) is ONE for address in addresses):
                return dim if self.sizes.of(axis.extent) * func.dtypes[0].size % ALIGNED == 0 else None
        return None

    def _suits(self, func: Func, layout: Shape) -> bool:
        can_be_saved = can_save(self.graph, self.saved, func, layout)
        return can_be_saved and all(self._is_fine(call, at, layout) for call, at in self._uses(func))

    def _is_fine(self, call: Call, at: int, layout: Shape | None) -> bool:
        view = call.args[at]
        if call in self.ours:
            # The instructions transpose only 16-bit types, so K must be contiguous in any other.
            along_k = contiguous_side(view, layout) == (-1 if at == -2 else -2) or ONE in view.shape[-2:]
            return is_aligned(view, layout) and (view.dtype.is_half or along_k)
        is_as_traced = layout in (None, view.func.layout)
        return is_aligned(view, layout) or (is_as_traced and traced_alignment(view, self.sizes) == ALIGNED)
