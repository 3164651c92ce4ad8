"""Copies a tensor into another order first, where its reader could neither walk along it nor transpose it in tiles.

That happens to a scan, whose threads must follow its axis, and to a gather along the dimension that is contiguous.
"""

from dataclasses import replace

from ingot.index import ONE, Var, axes_of, dot, stride_of
from ingot.ir.funcs import Bundle, Func, Map, Origin, Scan
from ingot.ir.fusion import domain
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Read, Value, read
from ingot.machines import Gpu
from ingot.plan.context import Context
from ingot.plan.fusion.boundary import Boundary
from ingot.plan.fusion.group import single
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.fusion.pricing import Prices
from ingot.plan.layout.strides import dense_strides, memory_order, with_innermost
from ingot.strategies.orders import fastest_axis

_COPY = Origin("aten.clone.default")


def add_transposing_copies(boundary: Boundary, prices: Prices, context: Context) -> None:
    """Edits the boundary's roots. One copy serves all the readers that want its order."""
    made: dict[tuple[Func, int], Map] = {}
    for func in [node for node in boundary.nodes if isinstance(node, Func) and node in boundary.roots]:
        gpu = context.machine(func.device)
        if not isinstance(gpu, Gpu) or isinstance(func, Bundle):
            continue
        for access in reads_in(boundary.roots[func].bodies):
            definition = boundary.roots[func]
            if (dim := _wanted_dim(func, definition, access, context)) is None:
                continue
            source = access.func
            copy = made.get((source, dim)) or _copy_of(source, dim, context)
            moved: dict[Value, Value] = {access: read(copy, access.indices, 0, access.mask)}
            changed = replace(definition, bodies=rewrite(definition.bodies, replace=moved))
            copying = Definition(copy.bodies, {_COPY: None}, reduces=False)
            is_new = (source, dim) not in made
            before, after = (prices.alone(single(func, each, None), gpu) for each in (definition, changed))
            if after + (prices.alone(single(copy, copying, None), gpu) if is_new else 0) < before:
                boundary.roots[func] = changed
                if is_new:
                    made[source, dim] = copy
                    boundary.add_root(copy, copying, before=func)


def _wanted_dim(func: Func, definition: Definition, access: Read, context: Context) -> int | None:
    """The dimension of a tensor that its reader would like innermost, if that is worth an estimate."""
    source = access.func
    if not (access.loaded or isinstance(func, Scan)) or len(source.dtypes) > 1 or source.device != func.device:
        return None
    if context.sizes.count(source.axes) < context.costs(func.device).layout.least_reordered_elements:
        return None
    address = dot(access.indices, source.layout)
    axes = domain(func) if definition.reduces else func.axes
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
