"""A group: roots that one kernel computes, placed in one *frame* of axes.

Each root's own axes are expressions of the frame's. Two groups are joined by finding the frame in which they reach the
tensors that they have in common at the same addresses. Take a group norm:

    mean[n, g] = sum over r < 40 of x[n*160 + g*40 + r]            frame (n, g, r)
    y[n, c, p] = x[n*160 + c*10 + p] - mean[n, c // 4]             frame (n, c // 4, c % 4, p)

Equal strides into `mean` and `x` pair the axes off, which splits `r` into (c % 4, p).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ingot.index import (
    ONE,
    ZERO,
    Binary,
    Expr,
    FloorDiv,
    Mod,
    Symbol,
    Var,
    as_expr,
    dot,
    exact_quotient,
    node,
    span,
    stride_of,
)
from ingot.ir.contractions import Contraction, as_contraction, factors
from ingot.ir.funcs import Func, Origin, Reduce, Scan
from ingot.ir.fusion import domain
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Read, Value, load
from ingot.plan.fusion.inline import Definition, reads_in
from ingot.plan.sizes import Sizes
from ingot.strategies.proposal import Frame, TensorAccess

Placement = dict[Var, Expr]  # axes, as expressions of a frame's
Part = tuple[Func, int]  # one result of a Func


@node
class FrameAxis(Var):
    """`path` orders the axes of a frame as they were made, with the halves of a split in their parent's place."""

    path: tuple[int, ...]  # the group that brought it, its position there, and then 0 or 1 for each split


@dataclass(frozen=True)
class Member:
    """A root in a frame. The strategies see it as a `Placed`."""

    func: Func
    definition: Definition
    placement: Placement
    reads: tuple[TensorAccess, ...]
    write: TensorAccess
    destination: Func | None  # the input that it overwrites
    whole: Func | None = None  # the root that it is a slice of

    @property
    def root(self) -> Func:
        return self.whole or self.func

    @property
    def reduces(self) -> bool:
        return self.definition.reduces

    @property
    def wants_rows(self) -> bool:
        return self.definition.wants_rows

    @cached_property
    def axes(self) -> frozenset[Var]:
        """The axes of the frame that it ranges over."""
        return _variables(*self.placement.values())

    @cached_property
    def kept(self) -> frozenset[Var]:
        """Those of its axes that it does not reduce."""
        return _variables(*(self.placement[axis] for axis in self.func.axes))

    @property
    def scanned(self) -> Expr | None:
        """Where in the frame a scan's axis lies. Its kernel needs that to be one whole axis."""
        return self.placement[self.func.along[0]] if isinstance(self.func, Scan) else None

    @cached_property
    def bodies(self) -> tuple[Value, ...]:
        """Over the frame's axes, and with reads as loads. An axis can vanish on the way, under a stride of zero."""
        return rewrite(self.definition.bodies, _as_load, self.placement)

    @cached_property
    def contraction(self) -> Contraction | None:
        func = self.func
        if not (isinstance(func, Reduce) and self.reduces and factors(func.combiner, self.definition.bodies)):
            return None  # which most members show before their bodies are rewritten
        return as_contraction(func, self.bodies, _in_order(self.kept), _in_order(self.axes - self.kept))

    def moved(self, axes: Placement) -> Member:
        if self.axes.isdisjoint(axes):
            return self
        placement = {axis: at.substitute(axes) for axis, at in self.placement.items()}
        *reads, write = (TensorAccess(a.func, a.address.substitute(axes), a.size) for a in (*self.reads, self.write))
        return replace(self, placement=placement, reads=tuple(reads), write=write)


@dataclass(eq=False)
class Group:
    members: list[Member]
    device: str = field(init=False)

    def __post_init__(self) -> None:
        self.device = self.members[0].func.device

    @cached_property
    def axes(self) -> list[Var]:
        return _in_order(frozenset().union(*(member.axes for member in self.members)))

    @cached_property
    def accesses(self) -> dict[Func, list[TensorAccess]]:
        """For each tensor that the group touches: its write if there is one, then its reads."""
        found: dict[Func, list[TensorAccess]] = {member.func: [member.write] for member in self.members}
        for member in self.members:
            for access in member.reads:
                found.setdefault(access.func, []).append(access)
        return found

    @property
    def reduces(self) -> bool:
        return any(member.reduces for member in self.members)

    @property
    def products(self) -> list[Member]:
        return [member for member in self.members if member.contraction]

    @property
    def updates_in_place(self) -> bool:
        return any(member.destination for member in self.members)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for member in self.members for origin in member.definition.origins))

    def writes(self, stored: set[Part]) -> list[tuple[Member, int]]:
        """The results of its members that go to memory."""
        results = ((member, part) for member in self.members for part in range(len(member.func.dtypes)))
        return [(member, part) for member, part in results if (member.root, part) in stored]

    def moved(self, axes: Placement) -> Group:
        return Group([member.moved(axes) for member in self.members])

    def __repr__(self) -> str:
        names = [member.func.name for member in self.members]
        return "+".join(names if len(names) < 4 else [names[0], "...", names[-1]])


def frame_of(group: Group, sizes: Sizes) -> Frame:
    """Where reductions go both along and across memory, the columns are those of one that the kernel goes on to
    use at each point, or else those that lie along memory.
    """
    folded = [member.axes - member.kept for member in group.members if member.reduces]
    folded += [frozenset([axis]) for axis in group.axes if any(member.scanned is axis for member in group.members)]
    if len(set(folded)) > 1:
        folded = _revisited(group) or folded
    leading = leading_axis(group, sizes)
    columns = next((candidate for candidate in folded if leading in candidate), folded[0] if folded else frozenset())
    rows = frozenset(group.axes) - columns
    return Frame(rows, columns, leading, sizes.count(rows), sizes.count(columns))


def _revisited(group: Group) -> list[frozenset[Var]]:
    """The reduced axes of each reduction that a member over the whole frame waits for."""
    awaited: dict[Func, list[frozenset[Var]]] = {}
    found = []
    for member in group.members:
        earlier = [axes for access in member.reads for axes in awaited.get(access.func, ())]
        found += earlier if len(member.axes) == len(group.axes) else []
        awaited[member.func] = [member.axes - member.kept] if member.reduces else list(dict.fromkeys(earlier))
    return found


def leading_axis(group: Group, sizes: Sizes) -> Var | None:
    """The axis along which most of the group's traffic is contiguous."""
    own = {member.func for member in group.members}
    traffic: dict[Var, int] = {}
    for func, (access, *_) in group.accesses.items():
        for axis in group.axes:
            if axis in access.address.leaves and stride_of(access.address, axis) is ONE:
                weight = sizes.count(access.address.leaves) * (1 if func in own else access.size)
                traffic[axis] = traffic.get(axis, 0) + weight
    return max(traffic, key=traffic.__getitem__, default=None)


def _as_load(_: Value, value: Value) -> Value:
    if not isinstance(value, Read):
        return value
    source = value.func
    size = span(source.shape, source.layout)
    buffer = Buffer(f"{id(source)}.{value.part}", value.dtype, size, Memory.GLOBAL, ALIGNED)
    return load(buffer, dot(value.indices, source.layout), value.mask)


def _variables(*expressions: Expr) -> frozenset[Var]:
    return frozenset(leaf for e in expressions for leaf in e.leaves if isinstance(leaf, Var))


def _axis(path: tuple[int, ...], extent: Expr) -> FrameAxis:
    return FrameAxis("a" + "_".join(map(str, path)), extent, path)


def _path(axis: Var) -> tuple[int, ...]:
    assert isinstance(axis, FrameAxis)
    return axis.path


def _in_order(axes: frozenset[Var]) -> list[Var]:
    return sorted(axes, key=_path)


def _renumbered(axes: list[Var], after: list[Var]) -> Placement:
    """Every group numbers its axes from the start, so that groups that are alike have equal expressions."""
    shift = _path(after[-1])[0] + 1 if after else 0
    return {axis: _axis((_path(axis)[0] + shift, *_path(axis)[1:]), axis.extent) for axis in axes}


def _outer_half(axis: Var, extent: Expr) -> Var:
    return _axis((*_path(axis), 0), extent)


def _inner_half(axis: Var, extent: Expr) -> Var:
    return _axis((*_path(axis), 1), extent)


def _halves(axis: Var, outer: Expr, inner: Expr) -> Placement:
    return {axis: _outer_half(axis, outer) * inner + _inner_half(axis, inner)}


def single(func: Func, definition: Definition, destination: Func | None) -> Group:
    """The group of one root. An axis is split by a divisor wherever that makes a division fold away."""
    own = domain(func) if isinstance(func, Reduce) and definition.reduces else func.axes
    placement: Placement = {axis: _axis((0, at), axis.extent) * 1 for at, axis in enumerate(own)}
    reads = tuple(
        TensorAccess(access.func, dot(access.indices, access.func.layout).substitute(placement), access.dtype.size)
        for access in reads_in(definition.bodies)
    )
    write = TensorAccess(func, dot(func.axes, func.layout).substitute(placement), sum(d.size for d in func.dtypes))
    member = Member(func, definition, placement, reads, write, destination)
    while split := _next_split(member):
        member = member.moved(split)
    return Group([member])


def _next_split(member: Member) -> Placement | None:
    splits = (split for access in member.reads for split in _folding_splits(access.address))
    return next((split for split in splits if member.scanned not in split), None)


def _folding_splits(e: Expr) -> Iterator[Placement]:
    for monomial, _ in e.terms:
        for atom in monomial:
            if isinstance(atom, FloorDiv | Mod) and all(isinstance(leaf, Symbol) for leaf in atom.right.leaves):
                for axis in _in_order(_variables(atom.left)):
                    # In (a*s + ...) // d, splitting `a` by d/s leaves its outer half a multiple of d.
                    stride = stride_of(atom.left, axis)
                    inner = None if stride is None else exact_quotient(atom.right, stride)
                    outer = None if inner is None or inner.lo < 2 else exact_quotient(axis.extent, inner)
                    if inner is not None and outer is not None and outer is not ONE:
                        yield _halves(axis, outer, inner)
            if isinstance(atom, Binary):
                yield from _folding_splits(atom.left)


def align(first: Group, second: Group, shared: list[Func]) -> tuple[Group, Group]:
    """Both groups in one frame, in which they agree on the addresses of the `shared` tensors, most important first."""
    second = second.moved(_renumbered(second.axes, after=first.axes))
    for func in shared:
        while step := _next_match(first, second, first.accesses[func][0].address, second.accesses[func][0].address):
            first = first.moved(step)
            second = second.moved(step)
    # What no address ties together may as well run together.
    spare = [axis for axis in first.axes if axis not in second.axes]
    pairs: Placement = {}
    for axis in second.axes:
        if axis not in first.axes and (twin := next((a for a in spare if a.extent is axis.extent), None)) is not None:
            pairs[axis] = twin
            spare.remove(twin)
    second = second.moved(pairs)
    if first.reduces and second.reduces and (cuts := _common_width(first, second)):
        return first.moved(cuts), second.moved(cuts)
    return first, second


def _common_width(first: Group, second: Group) -> Placement:
    """Cuts the one axis that each group's results have to themselves into slices of one width."""
    own = [
        [axis for axis in a.axes if axis not in b.axes and all(axis in member.kept for member in a.members)]
        for a, b in ((first, second), (second, first))
    ]
    if [len(axes) for axes in own] != [1, 1] or None in (extents := [axes[0].extent.constant for axes in own]):
        return {}
    width = as_expr(math.gcd(*(extent or 1 for extent in extents)))
    inner = _inner_half(own[0][0], width)
    return {axis: _outer_half(axis, axis.extent // width) * width + inner for (axis,) in own}


def _next_match(first: Group, second: Group, here: Expr, there: Expr) -> Placement:
    """One substitution that brings two addresses closer: it identifies two axes, or splits one to fit the other."""
    if here is there:
        return {}
    mine = [(axis, stride_of(here, axis)) for axis in first.axes if axis in here.leaves and axis not in second.axes]
    theirs = [(axis, stride_of(there, axis)) for axis in second.axes if axis in there.leaves and axis not in first.axes]
    for a, a_stride in mine:
        for b, b_stride in theirs:
            is_flipped = a_stride is not None and -a_stride is b_stride and a.extent is b.extent
            if is_flipped and any(member.scanned is a for member in first.members):  # as the gradient of a scan is
                return {b: a.extent - 1 - a}
            if a_stride is None or a_stride is not b_stride or ZERO in (a.extent, b.extent):
                continue
            if a.extent is b.extent:
                return {b: a}
            for long, short in ((a, b), (b, a)):
                if (outer := exact_quotient(long.extent, short.extent)) is not None:
                    return _halves(long, outer, short.extent)
    return {}
