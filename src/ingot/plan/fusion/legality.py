"""Whether the members of a group can be one kernel, and whether that kernel would be fast.

The frame's axes are *rows* and *columns*: the group's reductions fold the columns. Each member spans the whole frame,
or only the rows. A reduction that folds the rows instead, as a norm's weight gradient does, may ride along.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ingot.index import ONE, Var, stride_of
from ingot.ir.funcs import Func
from ingot.machines import Gpu, Machine
from ingot.plan.fusion.contractions import product_objections, product_roles
from ingot.plan.fusion.group import Group, Member
from ingot.plan.sizes import Sizes
from ingot.strategies import can_cross, can_revisit

MOST_MEMBERS = 48
MOST_COST = 1000  # of the ops at one point: such a kernel is bound by arithmetic, and a longer one is slow to compile
MOST_SCANS = 4  # each holds a run of elements in registers
MOST_STATE = 192  # bytes, of all its reductions: every card has the shared memory for 512 threads to exchange that
MOST_TENSORS = 96  # well within a launch's 4 KB of arguments
MOST_TURNED = 1 << 16  # points of a kernel that goes through some of its tensors across memory


@dataclass(frozen=True)
class Frame:
    rows: frozenset[Var]
    columns: frozenset[Var]


def frame_of(group: Group, sizes: Sizes) -> Frame:
    """Where reductions go both ways, the columns are those that lie along memory."""
    axes = frozenset(group.axes)
    folded = [member.axes - member.kept for member in group.members if member.definition.reduces]
    folded += [frozenset([axis]) for axis in group.axes if any(member.scanned is axis for member in group.members)]
    leading = _leading_axis(group, sizes)
    columns = next((candidate for candidate in folded if leading in candidate), folded[0] if folded else frozenset())
    return Frame(axes - columns, columns)


def _leading_axis(group: Group, sizes: Sizes) -> Var | None:
    """The axis along which most of the group's traffic is contiguous."""
    traffic: dict[Var, int] = {}
    for func, (access, *_) in group.accesses.items():
        is_member = any(member.func is func for member in group.members)
        for axis in group.axes:
            if axis in access.address.leaves and stride_of(access.address, axis) is ONE:
                weight = sizes.count(access.address.leaves) * (1 if is_member else access.size)
                traffic[axis] = traffic.get(axis, 0) + weight
    return max(traffic, key=traffic.__getitem__, default=None)


def objections(
    first: Group, second: Group, aliases: dict[Func, set[Func]], sizes: Sizes, machine: Machine
) -> Iterator[str]:
    """The reasons not to join two groups that are in one frame. `aliases` holds the inputs that may overlap each."""
    group = Group(first.members + second.members)
    cost = sum(member.definition.cost for member in group.members)
    if len(group.members) > MOST_MEMBERS or len(group.accesses) > MOST_TENSORS or cost > MOST_COST:
        yield "the kernel would be too large"
    if sum(dtype.size for m in group.members if m.definition.reduces for dtype in m.func.dtypes) > MOST_STATE:
        yield "the kernel would be too large"
    written = {member.func: member.write.address for member in group.members}
    for member in group.members:
        for access in member.reads:
            if written.get(access.func, access.address) is not access.address:
                yield f"`{member.func}` reads `{access.func}` at other points than its own"
        if member.destination is not None:
            yield from _hazards(member, group, aliases.get(member.destination, set()))
    if scans := [member for member in group.members if member.scanned is not None]:
        yield from _scan_objections(scans, first, second, group, sizes)
        return
    if product_roles(group, machine):
        yield from product_objections(group, machine)
        return
    frame, axes = frame_of(group, sizes), frozenset(group.axes)
    crossing = {m.func for m in group.members if frame.columns and frame.rows and m.kept == frame.columns}
    for member in group.members:
        if member.definition.reduces and member.axes == axes and member.kept not in (frame.rows, frame.columns):
            yield f"`{member.func}` reduces over other axes than the rest"
        fits = (axes,) if member.definition.reduces else (axes, frame.rows, frame.columns or axes)
        if member.axes not in fits:
            yield f"`{member.func}` ranges over other axes than the rest"
        comes_last = member.func in crossing and member.axes != axes
        for access in member.reads:
            if access.func in written and (access.func in crossing) != comes_last:
                yield f"`{member.func}` needs all of `{access.func}`, which is complete only when the kernel ends"
    if frame.columns:
        yield from _slowdowns(first, second, group, frame, crossing, sizes, machine)


def _scan_objections(scans: list[Member], first: Group, second: Group, group: Group, sizes: Sizes) -> Iterator[str]:
    """A scan's kernel goes along each row once, and all its members keep in step."""
    axis = scans[0].scanned
    for member in group.members:
        if member.definition.reduces:
            yield f"`{member.func}` is a reduction, which has no place beside the scan `{scans[0].func}`"
        if member.axes != frozenset(group.axes) or member.scanned not in (None, axis) or axis not in group.axes:
            yield f"`{member.func}` ranges over other axes than the rest"
    if len(scans) > MOST_SCANS:
        yield "the kernel would be too large"
    leaders = {_leading_axis(part, sizes) for part in (first, second)} - {None}
    if len(leaders) > 1 and sizes.count(group.axes) > MOST_TURNED:
        yield "they run through memory in different orders"


def _hazards(update: Member, group: Group, aliases: set[Func]) -> Iterator[str]:
    for member in group.members:
        for access in member.reads:
            in_step = access.address is update.write.address and member.axes == update.axes
            if access.func in aliases or (access.func is update.destination and not in_step):
                yield f"`{member.func}` reads old elements of `{update.destination}` that other threads would overwrite"


def _slowdowns(
    first: Group, second: Group, group: Group, frame: Frame, crossing: set[Func], sizes: Sizes, machine: Machine
) -> Iterator[str]:
    rows, columns = sizes.count(frame.rows), sizes.count(frame.columns)
    along_rows = _leading_axis(group, sizes) in frame.columns
    whole = [part for part in (first, second) if len(part.axes) == len(group.axes)]
    leaders = {axis in frame.columns for part in whole if (axis := _leading_axis(part, sizes)) is not None}
    if len(leaders) > 1 and rows * columns > MOST_TURNED:
        yield "they run through memory in different orders"
    # A symbolic row may turn out too long. A GPU then makes two passes side by side, which cannot wait for each other.
    fixed = all(axis.extent.constant is not None for axis in frame.columns)
    can_part = isinstance(machine, Gpu) and not group.updates_in_place
    if crossing:
        reductions = [member for member in group.members if member.definition.reduces]
        if not any(member.func in crossing for member in reductions):
            yield "one of them is needed once, not for each row"
        if not (along_rows and (fixed or can_part) and can_cross(machine, columns)):
            yield "they reduce over different axes, and a row does not fit in registers"
    late: set[Func] = set()
    for member in group.members:
        waits = any(access.func in late for access in member.reads)
        if waits and len(member.axes) == len(group.axes) and not can_revisit(machine, rows, columns, along_rows):
            yield f"`{member.func}` needs a reduction that has too few results ({rows}) to fill the machine unsplit"
        if waits and not fixed and member.func in crossing and member.definition.reduces:
            yield f"`{member.func}` needs a reduction along rows that may not fit in registers"
        if waits or member.definition.reduces:
            late.add(member.func)
