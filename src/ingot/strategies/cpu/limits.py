"""What the CPU's strategies cannot schedule well. Only an elementwise kernel can transpose."""

from collections.abc import Collection, Iterator, Mapping

from ingot.index import ONE, Expr, Loaded, Var, stride_of
from ingot.ir.rewrite import walk
from ingot.ir.values import Load
from ingot.machines import Cpu
from ingot.strategies.cpu.loops import SHORT
from ingot.strategies.orders import fastest_axis, strides_of
from ingot.strategies.problem import likely_size
from ingot.strategies.proposal import Objection, Placed, Proposal


def is_crosswise(address: Expr, along: Var) -> bool:
    """Whether vectors along this axis would go lane by lane, where vectors along another would not."""
    own = fastest_axis(address)
    if own is None or own is along or strides_of(address).get(along, 0) <= SHORT:
        return False
    return min(likely_size(own.extent), likely_size(along.extent)) > SHORT


def gathers_elements(address: Expr) -> bool:
    """Whether it is looked up, and has no long runs as the rows of an embedding are."""
    lookups = [leaf.source.leaves for leaf in address.leaves if isinstance(leaf, Loaded)]  # type: ignore[attr-defined]
    free = [leaf for leaf in address.leaves.difference(*lookups) if isinstance(leaf, Var)]
    has_runs = any(stride_of(address, axis) is ONE and likely_size(axis.extent) > SHORT for axis in free)
    return bool(lookups) and not has_runs


def order_objections(proposal: Proposal, cpu: Cpu) -> Iterator[Objection]:
    """A large reduction or scan takes in no work whose tensors lie across its own."""
    frame = proposal.frame
    if not frame.columns or frame.row_count * frame.column_count <= cpu.kernels.most_transposed_points:
        return
    traffic = {member.func: _traffic(member) for member in proposal.members if member.axes == frame.axes}
    folding = [member.func for member in proposal.members if member.reduces or member.scanned is not None]
    busiest = {func: busiest_axis(traffic.get(func, {}), frame.columns) for func in folding}
    leaders = {func: axis for func, axis in busiest.items() if axis is not None}
    is_across = not frame.columns.issuperset(leaders.values())
    # What a reduction reads across memory even when alone is no reason to leave it alone.
    given = {address for func, axis in leaders.items() for address in traffic[func] if is_crosswise(address, axis)}
    for func, addresses in traffic.items():
        if any(is_crosswise(address, axis) for address in addresses.keys() - given for axis in leaders.values()):
            yield Objection("they run through memory in different orders")
        if is_across and func not in folding and any(map(gathers_elements, addresses)):
            yield Objection("{} gathers single elements, in another order than the reduction", func)


def busiest_axis(traffic: Mapping[Expr, int], columns: Collection[Var]) -> Var | None:
    """Along which most bytes are contiguous. In a tie it is a column, since rows can stay in the cache."""
    totals: dict[Var, int] = {}
    for address, size in traffic.items():
        if (axis := fastest_axis(address)) is not None:
            totals[axis] = totals.get(axis, 0) + size
    return max(totals, key=lambda axis: (totals[axis], axis in columns), default=None)


def _traffic(member: Placed) -> dict[Expr, int]:
    """The bytes that it moves at each address, for one point. Broadcast tensors stay in the cache, and do not count."""
    long = [axis for axis in member.axes if likely_size(axis.extent) > SHORT]
    moved = [(value.index, value.dtype.size) for value in walk(member.bodies) if isinstance(value, Load)]
    traffic: dict[Expr, int] = {}
    for address, size in [(member.write.address, member.write.size), *moved]:
        if all(axis in address.leaves or axis in strides_of(address) for axis in long):
            traffic[address] = traffic.get(address, 0) + size
    return traffic
