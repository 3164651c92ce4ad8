"""Which reads of a root the CPU should take from a transposed copy.

Its reductions and scans have vectors along one axis, and would load a tensor that lies another way lane by lane. An
elementwise kernel transposes in tiles, but would do so again for each repeat of a broadcast tensor.
"""

from collections import Counter

from ingot.index import Expr, Var, dot
from ingot.ir.funcs import Func, Scan
from ingot.ir.fusion import domain
from ingot.ir.rewrite import walk
from ingot.ir.values import Read
from ingot.machines import Cpu
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.sizes import Sizes
from ingot.strategies.cpu.limits import busiest_axis, is_crosswise
from ingot.strategies.orders import fastest_axis, strides_of


def crosswise_reads(func: Func, definition: Definition, cpu: Cpu, sizes: Sizes) -> list[tuple[Read, int, bool]]:
    """Each with the dimension that it wants innermost, and whether that is worth a new copy or only one at hand."""
    points = sizes.count(domain(func) if definition.reduces else func.axes)
    if points <= cpu.kernels.most_transposed_points:
        return []
    reads = [access for access in reads_in(definition.bodies) if access.func.device == func.device]
    if definition.reduces:
        traffic: Counter[Expr] = Counter()
        for access in (access for access in reads if sizes.count(access.leaves) >= points):
            traffic[_address(access)] += access.dtype.size
        along = busiest_axis(traffic, set(domain(func)).difference(func.axes))
    else:
        along = fastest_axis(dot(func.axes, func.layout))
    if along is None:
        return []
    # A crosswise gather is done in its own order, which its indices have already.
    gathers = [access for access in reads if access.loaded and is_crosswise(_address(access), along)]
    reads = [access for access in reads if access not in walk(gathers)]
    least_repeats = 1 if definition.reduces or isinstance(func, Scan) else cpu.kernels.pointwise.least_copied_repeats
    return [
        (access, dim, points >= least_repeats * sizes.count(access.func.axes))
        for access in reads
        if len(access.func.dtypes) == 1 and is_crosswise(_address(access), along)
        if (dim := _walked_dim(access, along)) is not None
    ]


def _walked_dim(access: Read, along: Var) -> int | None:
    """The dimension whose index moves fastest along the axis, if by at most one a step."""
    steps = {dim: strides_of(index).get(along, 0) for dim, index in enumerate(access.indices)}
    dim = max(steps, key=steps.__getitem__)
    return dim if 0 < steps[dim] <= 1 else None


def _address(access: Read) -> Expr:
    return dot(access.indices, access.func.layout)
