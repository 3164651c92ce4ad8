"""Copies a tensor into another order first, where its reader could neither walk along it nor transpose it in tiles.

On a GPU that happens to a scan, whose threads must follow its axis, and to a gather along the dimension that is
contiguous. `cpu_orders.py` has the CPU's cases.
"""

from dataclasses import replace

from ingot.index import ONE, Var, axes_of, dot, stride_of
from ingot.ir.funcs import Bundle, Func, Map, Origin, Reduce, Scan
from ingot.ir.fusion import domain
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Read, Value, read
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.group import single
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.fusion.pricing import Prices
from ingot.plan.layout.cpu_orders import crosswise_reads
from ingot.plan.layout.strides import dense_strides, memory_order, with_innermost
from ingot.strategies.orders import fastest_axis

_COPY = Origin("aten.clone.default")


def add_transposing_copies(boundary: Boundary, prices: Prices, context: Context) -> None:
    """Edits the boundary's roots. One copy serves all the readers that want its order."""
    copies = _Copies(boundary, context)
    for func in [node for node in boundary.nodes if isinstance(node, Func) and node in boundary.roots]:
        machine = context.machine(func.device)
        if isinstance(func, Bundle):
            continue
        if isinstance(machine, Gpu):
            _copy_where_faster(func, copies, prices, machine, context)
            continue
        for access, dim, is_worth_one in crosswise_reads(func, boundary.roots[func], machine, context.sizes):
            if is_worth_one or (access.func, dim) in copies.made:
                copies.adopt(func, access, dim, copies.of(access.func, dim))


class _Copies:
    def __init__(self, boundary: Boundary, context: Context) -> None:
        self.boundary = boundary
        self.context = context
        self.made: dict[tuple[Func, int], Map] = {}

    def of(self, source: Func, dim: int) -> Map:
        return self.made.get((source, dim)) or _copy_of(source, dim, self.context)

    def adopt(self, reader: Func, access: Read, dim: int, copy: Map) -> None:
        self.boundary.roots[reader] = _redirected(self.boundary.roots[reader], access, copy)
        if (access.func, dim) not in self.made:
            self.made[access.func, dim] = copy
            self.boundary.add_root(copy, _copying(copy), before=reader)


def _copy_where_faster(func: Func, copies: _Copies, prices: Prices, gpu: Gpu, context: Context) -> None:
    for access in reads_in(copies.boundary.roots[func].bodies):
        definition = copies.boundary.roots[func]
        if (dim := _wanted_dim(func, definition, access, context)) is None:
            continue
        copy = copies.of(access.func, dim)
        changed = _redirected(definition, access, copy)
        is_new = (access.func, dim) not in copies.made
        before, after = (prices.alone(single(func, each, None), gpu) for each in (definition, changed))
        if after + (prices.alone(single(copy, _copying(copy), None), gpu) if is_new else 0) < before:
            copies.adopt(func, access, dim, copy)


def _redirected(definition: Definition, access: Read, copy: Map) -> Definition:
    moved: dict[Value, Value] = {access: read(copy, access.indices, 0, access.mask)}
    return replace(definition, bodies=rewrite(definition.bodies, replace=moved))


def _copying(copy: Map) -> Definition:
    return Definition(copy.bodies, {_COPY: None}, reduces=False)


def _wanted_dim(func: Func, definition: Definition, access: Read, context: Context) -> int | None:
    """The dimension of a tensor that its reader would like innermost, if that is worth an estimate."""
    source = access.func
    if not (access.loaded or isinstance(func, Scan)) or len(source.dtypes) > 1 or source.device != func.device:
        return None
    if context.sizes.count(source.axes) < context.costs(func.device).layout.least_reordered_elements:
        return None
    address = dot(access.indices, source.layout)
    axes = domain(func) if definition.reduces else func.axes
    if isinstance(func, Reduce) and func.is_tiled and any(stride_of(address, axis) is ONE for axis in axes):
        return None  # a matmul takes an operand along either side
    along: Var | None = axes[-1] if definition.reduces else fastest_axis(dot(func.axes, func.layout))
    if along is None or stride_of(address, along) in (ONE, -ONE):
        return None
    return next((dim for dim, index in enumerate(access.indices) if stride_of(index, along) in (ONE, -ONE)), None)


def _copy_of(source: Func, dim: int, context: Context) -> Map:
    axes = axes_of(source.shape)
    order = with_innermost(dim, memory_order(source.shape, source.layout, context.sizes))
    return Map(
        name=f"{source.name}_transposed{dim}",
        axes=axes,
        body=read(source, tuple(axis * 1 for axis in axes)),
        device=source.device,
        strides=dense_strides(source.shape, order),
        origin=_COPY,
    )
