"""Picks the innermost dimension of each tensor that passes between our own kernels.

A kernel whose tensors lie different ways must transpose through shared memory. So the kernel that writes a tensor and
each that reads it vote for the way that their other tensors lie. Eager's order stays unless another gets more votes.
"""

from collections import Counter

from ingot.index import ONE, Shape, Var, dot, stride_of
from ingot.ir.funcs import Func, Map
from ingot.ir.fusion import domain
from ingot.ir.values import Read
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.layout.strides import memory_order, strides_for
from ingot.plan.sizes import Sizes

LEAST_ELEMENTS = 1 << 12  # a smaller tensor is not worth transposing in tiles


def better_orders(roots: dict[Func, Definition], fixed: set[Func], sizes: Sizes) -> dict[Func, Shape]:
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
        if func in fixed or not isinstance(func, Map) or len(_long(func.axes)) < 2:
            continue
        if sizes.count(func.axes) < LEAST_ELEMENTS:
            continue
        order = memory_order(func.shape, func.layout, sizes)
        # A kernel with no clear wish is content with eager's order.
        votes = Counter([func.axes.index(axis) if (axis := leading(func, func)) is not None else order[0]])
        for reader, access in readers.get(func, ()):
            axis = leading(reader, func)
            along = (
                dim for dim, index in enumerate(access.indices) if axis is not None and stride_of(index, axis) is ONE
            )
            votes[next(along, order[0])] += 1
        inner, most = votes.most_common(1)[0]
        if most > votes[order[0]]:
            turned = [inner, *(dim for dim in order if dim != inner)]
            chosen[func] = strides_for(func.shape, turned, func.dtypes[0], line=0)
    return chosen


def _long(axes: tuple[Var, ...]) -> list[Var]:
    """Innermost first, which settles a tie: a sliding window is contiguous along two axes."""
    return [axis for axis in reversed(axes) if axis.extent is not ONE]
