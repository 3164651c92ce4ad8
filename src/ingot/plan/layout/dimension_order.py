"""Picks the innermost dimension of each tensor that passes between our own kernels.

A kernel whose tensors lie in different orders must transpose through shared memory. So the kernel that writes a tensor
and each that reads it vote for the order of their other tensors. Eager's order stays unless another gets more votes.
"""

import math
from collections import Counter

from ingot.index import ONE, Shape, Var, dot, stride_of
from ingot.ir.funcs import Func, Reduce, Scan
from ingot.ir.fusion import domain
from ingot.ir.values import Read
from ingot.plan.context import Context
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.layout.strides import dense_strides, memory_order, with_innermost
from ingot.plan.sizes import Sizes
from ingot.strategies.orders import strides_of


def better_orders(roots: dict[Func, Definition], fixed: set[Func], context: Context) -> dict[Func, Shape]:
    """New strides for the roots that are not `fixed`, where they save a transpose."""
    sizes = context.sizes
    reads = {func: reads_in(definition.bodies) for func, definition in roots.items()}
    readers: dict[Func, list[tuple[Func, Read]]] = {}
    for func, accesses in reads.items():
        for access in accesses:
            readers.setdefault(access.func, []).append((func, access))
    chosen: dict[Func, Shape] = {}

    def leading(root: Func, without: Func) -> Var | None:
        """The axis along which all of a root's other full-size tensors are contiguous."""
        axes = _long(domain(root) if roots[root].reduces else root.axes)
        accesses = [(access.func, access.indices) for access in reads[root] if access.leaves.issuperset(axes)]
        accesses += [] if roots[root].reduces else [(root, root.axes)]
        addresses = [dot(at, chosen.get(func, func.layout)) for func, at in accesses if func is not without]
        return next((a for a in axes if addresses and all(stride_of(each, a) is ONE for each in addresses)), None)

    for func in roots:
        is_settled = func in fixed or (isinstance(func, Reduce) and func.is_tiled)
        if is_settled or len(_long(func.axes)) < 2:
            continue
        if sizes.count(func.axes) < context.costs(func.device).layout.least_reordered_elements:
            continue
        order = memory_order(func.shape, func.layout, sizes)
        # A kernel with no clear wish is content with eager's order.
        own = leading(func, func)
        if roots[func].reduces or isinstance(func, Scan):
            if own in func.axes and func.axes[order[0]] is not own:
                chosen[func] = dense_strides(func.shape, _order_of_operand(func, reads[func], chosen, sizes))
            continue
        votes = Counter([order[0] if own is None else func.axes.index(own)])
        for reader, access in readers.get(func, ()):
            axis = leading(reader, func)
            along = [] if axis is None else [dim for dim, i in enumerate(access.indices) if stride_of(i, axis) is ONE]
            votes[along[0] if along else order[0]] += 1
        inner, most = votes.most_common(1)[0]
        if most > votes[order[0]]:
            chosen[func] = dense_strides(func.shape, with_innermost(inner, order))
    return chosen


def _order_of_operand(func: Func, reads: list[Read], chosen: dict[Func, Shape], sizes: Sizes) -> list[int]:
    """A reduction or a scan across memory leaves its results as they come, whatever order eager has."""
    largest = max(reads, key=lambda access: sizes.count(access.leaves))
    strides = strides_of(dot(largest.indices, chosen.get(largest.func, largest.func.layout)))
    return sorted(range(len(func.axes)), key=lambda dim: strides.get(func.axes[dim], math.inf))


def _long(axes: tuple[Var, ...]) -> list[Var]:
    """Innermost first, which settles a tie: a sliding window is contiguous along two axes."""
    return [axis for axis in reversed(axes) if axis.extent is not ONE]
