"""Lays out the tensors around matmuls as the tensor cores want them. Where we write a tensor anyway, that is free.

A stride is padded, but no element is added: the pad is never written and never read.
"""

from collections.abc import Iterator

from ingot.index import ONE, Expr, Shape, dot, stride_of
from ingot.ir.eight_bit import EightBitMatmul
from ingot.ir.funcs import Func, Input, Map
from ingot.ir.graph import FACTORS, Graph, Matmul, MatmulArg
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.fusion.inline import reads_in
from ingot.plan.layout.saved_tensors import Saved, can_save, seen_by_host
from ingot.plan.layout.strides import (
    is_aligned,
    is_loadable,
    memory_order,
    padded_strides,
    traced_alignment,
    with_innermost,
)
from ingot.plan.matmul.definition import fits_tensor_cores
from ingot.plan.matmul.operands import Terms
from ingot.plan.rewrites.matching import sources

Use = tuple[Matmul, MatmulArg]


class MatmulLayouts:
    """The strides of the Funcs that do not keep eager's, if `ours` become kernels and other matmuls stay calls."""

    def __init__(self, graph: Graph, ours: set[Matmul], saved: Saved, context: Context) -> None:
        self.strides: dict[Func, Shape] = {}
        self._graph = graph
        self._ours = ours
        self._saved = saved
        self._context = context
        self._sizes = context.sizes
        self._uses: dict[Func, list[Use]] = {}  # on tensor cores
        matmuls = [matmul for matmul in graph.matmuls() if isinstance(context.machine(matmul.device), Gpu)]
        if not matmuls and not saved:
            return
        for matmul in matmuls:
            is_on_tensor_cores = matmul in ours if isinstance(matmul, EightBitMatmul) else fits_tensor_cores(matmul)
            for arg in FACTORS if is_on_tensor_cores else ():
                self._uses.setdefault(matmul.operands[arg].func, []).append((matmul, arg))
        funcs = graph.funcs()
        written = {func for func in funcs if isinstance(func, Map) or self._is_our_result(func)}
        self._free = written - seen_by_host(graph, saved, ours)  # nobody else needs these in eager's strides
        self._reads = {func: {access.func for access in reads_in(func.bodies)} for func in funcs}
        self._read_by_kernels = set().union(*self._reads.values())
        to_pad = {graph.outputs[at].func for at, each in saved.items() if each.is_wanted} | self._unaligned_epilogues()
        for func in funcs:
            if func in self._free and (func in self._uses or func in to_pad) and not isinstance(func, Terms):
                suitable = (each for each in self._choices(func, func in to_pad) if self._suits(func, each))
                if (layout := next(suitable, func.layout)) != func.layout:
                    self.strides[func] = layout

    def unalignable_operands(self) -> set[Use]:
        """Those that no strides of their own Func can align, though a copy written in its place is free."""
        saved = {self._graph.outputs[position].func for position in self._saved}
        return {
            use
            for func, uses in self._uses.items()
            if isinstance(func, Map) and func in self._free and func not in saved
            for use in uses
            if not self._is_loadable(*use, self.strides.get(func))
        }

    def _is_our_result(self, func: Func) -> bool:
        return isinstance(func, Input) and func.handle in self._ours

    def _order(self, func: Func) -> list[int]:
        return memory_order(func.shape, func.layout, self._sizes)

    def _unaligned_epilogues(self) -> set[Func]:
        """The results of our matmuls whose rows are unaligned, and what is made of them element by element."""
        found: dict[Func, tuple[Expr, int]] = {}  # the length of a row, and the number of elements
        for func, read in self._reads.items():
            if self._is_our_result(func):
                length = func.shape[-1]
                if self._sizes.of(length) * func.dtypes[0].size % ALIGNED and length is not ONE:
                    found[func] = length, self._sizes.count(func.axes)
            elif isinstance(func, Map) and func.axes and not read.isdisjoint(found):
                own = func.shape[self._order(func)[0]], self._sizes.count(func.axes)
                if any(found.get(source) == own for source in read):
                    found[func] = own
        return set(found)

    def _choices(self, func: Func, wants_padding: bool) -> Iterator[Shape]:
        """The best first: the order in which its source lies, so that nothing is transposed, and then eager's."""
        order = self._order(func)
        costs = self._context.costs(func.device).layout
        is_only_operand = func in self._uses and func not in self._read_by_kernels
        source = self._contiguous_in_source(func) if is_only_operand else None
        for inner in dict.fromkeys(dim for dim in (source, *order) if dim is not None):
            if inner == order[0] and not wants_padding:
                yield func.layout
            for line_dims in range(1, len(order) + 1):
                yield padded_strides(func.shape, with_innermost(inner, order), func.dtypes[0], costs, line_dims)

    def _contiguous_in_source(self, func: Func) -> int | None:
        """The dimension along which all that a Map reads in full is contiguous, if that is whole vectors long."""
        axes = {axis for axis in func.axes if axis.extent is not ONE}
        addresses = [dot(a.indices, a.func.layout) for a in sources(*func.bodies) if a.leaves >= axes]
        for dim, axis in enumerate(func.axes):
            if addresses and all(stride_of(address, axis) is ONE for address in addresses):
                return dim if self._sizes.of(axis.extent) * func.dtypes[0].size % ALIGNED == 0 else None
        return None

    def _suits(self, func: Func, layout: Shape) -> bool:
        can_be_saved = can_save(self._graph, self._saved, func, layout)
        return can_be_saved and all(self._is_loadable(*use, layout) for use in self._uses.get(func, ()))

    def _is_loadable(self, matmul: Matmul, arg: MatmulArg, layout: Shape | None) -> bool:
        view = matmul.operands[arg]
        if matmul in self._ours:
            return is_loadable(matmul, arg, layout)
        is_as_traced = layout in (None, view.func.layout)
        return is_aligned(view, layout) or (is_as_traced and traced_alignment(view, self._sizes) == ALIGNED)
