"""Whether two groups can be one kernel. The planner judges dependences and traffic, and the strategies the rest."""

from collections.abc import Iterator, Mapping

from ingot import strategies
from ingot.ir.funcs import Func
from ingot.plan.context import Context
from ingot.plan.fusion.group import Group, Member, frame_of
from ingot.plan.fusion.slices import in_equal_slices
from ingot.strategies.proposal import TOO_LARGE, Objection, Proposal

MOST_MEMBERS = 48  # each join takes time in proportion to them
MOST_COST = 1000  # of the ops at one point: such a kernel is bound by arithmetic, and a longer one is slow to compile
MOST_TENSORS = 96  # well within a launch's 4 KB of arguments


def objections(first: Group, second: Group, aliases: Mapping[Func, set[Func]], context: Context) -> Iterator[Objection]:
    """The reasons not to join two groups that are in one frame. `aliases` holds the inputs that may overlap each."""
    group = Group(first.members + second.members)
    machine = context.machine(group.device)
    cost = sum(member.definition.cost for member in group.members)
    if len(group.members) > MOST_MEMBERS or len(group.accesses) > MOST_TENSORS or cost > MOST_COST:
        yield TOO_LARGE
    yield from _dependence_objections(group, aliases)

    sliced = in_equal_slices(group, machine)
    if sliced is not group and len(sliced.products) < len(group.products):
        yield Objection("their widths have no common part")
    frame = frame_of(sliced, context.sizes)
    roots = {member.func: member.root for member in sliced.members}
    for objection in strategies.objections(Proposal(sliced.members, frame), machine):
        yield objection.about(roots)


def _dependence_objections(group: Group, aliases: Mapping[Func, set[Func]]) -> Iterator[Objection]:
    """No point of a kernel can wait for another, so a value is read only at the point that computes or replaces it."""
    written = {member.func: member.write.address for member in group.members}
    for member in group.members:
        for access in member.reads:
            if written.get(access.func, access.address) is not access.address:
                yield Objection("{} reads {} at other points than its own", member.func, access.func)
        if member.destination is not None:
            for reader in _racing_readers(member, group, aliases.get(member.destination, set())):
                reason = "{} reads old elements of {} that other threads would overwrite"
                yield Objection(reason, reader.func, member.destination)


def _racing_readers(update: Member, group: Group, aliases: set[Func]) -> Iterator[Member]:
    for member in group.members:
        for access in member.reads:
            in_step = access.address is update.write.address and member.axes == update.axes
            if access.func in aliases or (access.func is update.destination and not in_step):
                yield member
