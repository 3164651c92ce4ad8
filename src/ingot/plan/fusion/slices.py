"""Sibling products of unequal widths, as slices of one width.

Joining a product of width 2048 with one of 512 splits the wider axis into (4, 512), of which only it has the 4. Writing
that axis out leaves five products of one width, which can share a tile and the operand that they have in common.
"""

from dataclasses import replace
from itertools import product

from ingot.index import Var, as_expr
from ingot.ir.funcs import Func
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Read, Value, read
from ingot.machines import Gpu, Machine
from ingot.plan.fusion.group import Group, Member


def in_equal_slices(group: Group, machine: Machine) -> Group:
    """The group with one member for each value of the axes that only some of its products keep, if they are few."""
    if not isinstance(machine, Gpu) or not group.products:
        return group
    kept = [member.kept for member in group.products]
    extra = frozenset.union(*kept) - frozenset.intersection(*kept)
    most = machine.gemm.fusion.most_narrow_siblings
    are_few = all(0 < (axis.extent.constant or 0) <= most for axis in extra)
    if not extra or not are_few or any(extra & (member.axes - member.kept) for member in group.members):
        return group
    clones: dict[tuple[Func, object], Func] = {}
    own_axes = {member.func: [axis for axis in group.axes if axis in extra & member.axes] for member in group.members}

    def slice_of(member: Member, at: dict[Var, int]) -> Member:
        def clone(func: Func) -> Func:
            if not own_axes.get(func):
                return func
            return clones.setdefault((func, tuple(at.get(axis) for axis in own_axes[func])), replace(func))

        def relink(_: Value, value: Value) -> Value:
            return read(clone(value.func), value.indices, value.part, value.mask) if isinstance(value, Read) else value

        moved = member.moved({axis: as_expr(n) for axis, n in at.items()})
        *reads, write = (replace(each, func=clone(each.func)) for each in (*moved.reads, moved.write))
        definition = replace(member.definition, bodies=rewrite(member.definition.bodies, relink))
        return replace(
            moved, func=write.func, definition=definition, reads=tuple(reads), write=write, whole=member.func
        )

    members = []
    for member in group.members:
        axes = own_axes[member.func]
        points = product(*(range(int(axis.extent)) for axis in axes))
        members += [slice_of(member, dict(zip(axes, point, strict=True))) for point in points]
    return Group(members)
