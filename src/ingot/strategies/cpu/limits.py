"""What the CPU's strategies cannot schedule well. Only an elementwise kernel can transpose."""

from collections.abc import Iterator, Sequence

from ingot.index import ONE, Expr, Loaded, Var, stride_of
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
    spanning = [member for member in proposal.members if member.axes == frame.axes]
    folding = [member for member in spanning if member.reduces or member.scanned is not None]
    leaders = {axis for member in folding if (axis := _leading_axis(member)) is not None}
    # What a reduction reads across memory even when alone is no reason to leave it alone.
    given = {
        address
        for member in folding
        if (axis := _leading_axis(member)) is not None
        for address in _whole_addresses([member])
        if is_crosswise(address, axis)
    }
    addresses = _whole_addresses(spanning) - given
    if any(is_crosswise(address, axis) for address in addresses for axis in leaders):
        yield Objection("they run through memory in different orders")
    for member in spanning:
        is_across = not leaders <= frame.columns and member not in folding
        if is_across and any(map(gathers_elements, _whole_addresses([member]))):
            yield Objection(
                "{} gathers single elements, in another order than the reduction", member.func
            )


def _leading_axis(member: Placed) -> Var | None:
    """Along which most of what it moves is contiguous."""
    traffic: dict[Var, int] = {}
    whole = _whole_addresses([member])
    for access in (member.write, *member.reads):
        if access.address in whole and (axis := fastest_axis(access.address)) is not None:
            traffic[axis] = traffic.get(axis, 0) + access.size
    return max(traffic, key=traffic.__getitem__, default=None)


def _whole_addresses(members: Sequence[Placed]) -> set[Expr]:
    """Those that move along every long axis. The others are of broadcast tensors, which stay in the cache."""
    return {
        access.address
        for member in members
        for access in (member.write, *member.reads)
        if all(axis in strides_of(access.address) or axis in access.address.leaves for axis in _long_axes(member))
    }


def _long_axes(member: Placed) -> list[Var]:
    return [axis for axis in member.axes if likely_size(axis.extent) > SHORT]
