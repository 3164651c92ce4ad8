"""What a strategy needs to know about a fusion: its axes, its traffic and its phases."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ingot.index import (
    ONE,
    Expr,
    Loaded,
    Var,
    as_expr,
    ceildiv,
    flatten,
    product,
    remembered,
    separate,
    stride_of,
    unflatten,
)
from ingot.ir.funcs import Func, Reduce, Scan
from ingot.ir.fusion import Fusion, domain
from ingot.ir.memory import ALIGNED, Buffer, Memory
from ingot.ir.ops import OPS
from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Cast, Load, Read, Value

UNBOUNDED = 1 << 20  # what a size with no known maximum counts as
HEAVY = 1 / 8  # of the largest access's bytes. A smaller access has no say in the schedule, on any machine
NARROW_RANGE = 4  # the greatest size of a range over its least, up to which one schedule suits all of it


@remembered
def most(extent: Expr) -> int:
    return UNBOUNDED if math.isinf(extent.hi) else max(1, int(extent.hi))


def count(axes: Iterable[object]) -> int:
    return math.prod([most(axis.extent) for axis in axes if isinstance(axis, Var)])


def likely_count(axes: Iterable[Var]) -> int:
    """What to count on for filling the machine. In a wide range of sizes, the greatest would leave it mostly idle."""
    return math.prod(likely_size(axis.extent) for axis in axes)


@remembered
def likely_size(extent: Expr) -> int:
    least = int(max(1, extent.lo))  # a difference of sizes may have no lower bound
    return most(extent) if most(extent) <= NARROW_RANGE * least else math.isqrt(least * most(extent))


def factor_of(axes: Iterable[Var]) -> int:
    """What the number of points is known to be a multiple of."""
    return product(axis.extent for axis in axes).divisor


def divide_up(n: int, divisor: int) -> int:
    return -(-n // divisor)


def power_of_two_above(n: float) -> int:
    return 1 << max(0, math.ceil(n) - 1).bit_length()


def powers_of_two(greatest: int) -> list[int]:
    return [1 << bit for bit in range(greatest.bit_length())]


def clamp(n: int, least: int, greatest: int) -> int:
    return max(least, min(n, greatest))


@dataclass(frozen=True)
class GlobalAccess:
    """A load from global memory, or a store to it."""

    buffer: Buffer
    address: Expr
    bytes: int
    value: Load | None  # None for a store
    func: Func | None  # what is stored
    taps: tuple[int, ...] = (0,)  # how far from it the loads lie that can share its vectors, as a window's do

    @property
    def element_bytes(self) -> int:
        return self.buffer.dtype.size

    def leading(self, axes: Sequence[Var]) -> Var | None:
        """The axis that is contiguous in memory."""
        return next((axis for axis in axes if stride_of(self.address, axis) in (ONE, -ONE)), None)

    def densest(self, axes: Sequence[Var]) -> Var | None:
        """That axis, or else one along which it takes every other element, as one part of a pair does."""
        halves = (axis for axis in axes if stride_of(self.address, axis) is as_expr(2))
        return next(halves, None) if (axis := self.leading(axes)) is None else axis

    def longest_vector(self, axes: Sequence[Var]) -> int:
        """In elements, that one instruction can move along `axes`."""
        return self.width(axes, ALIGNED // self.element_bytes) // self.element_bytes

    def width(self, axes: Sequence[Var], lanes: int) -> int:
        """How many bytes one instruction can move, if consecutive lanes walk `axes` in row-major order."""
        extents = [axis.extent for axis in axes]
        vector = Var("vector", ceildiv(product(extents), lanes))
        lane = Var("lane", as_expr(lanes))
        size = self.element_bytes
        if any(isinstance(leaf, Loaded) and axes[-1] in leaf.source.leaves for leaf in self.address.leaves):  # type: ignore[attr-defined]
            return size
        address = self.address.substitute(dict(zip(axes, unflatten(vector * lanes + lane, extents), strict=True)))
        base, offset = separate(address, [lane])
        if offset.leaves != {lane} and (lanes > 1 or len(self.taps) == 1):
            return size
        step = stride_of(self.address, axes[-1])
        gap = 1 if step is None else abs(step.constant or 1)
        taps = [tap for tap in self.taps if abs(tap) < gap]
        offsets = {int(offset.substitute({lane: as_expr(n)})) + tap for n in range(lanes) for tap in taps}
        run = next(n for n in range(1, len(offsets) + 1) if min(offsets) + n not in offsets)
        return size * math.gcd(run, (base + min(offsets)).divisor, max(1, min(ALIGNED, self.buffer.alignment) // size))


class Problem:
    """A fusion as rows and columns. The columns are the axes that it reduces or scans, and the rows all others."""

    def __init__(self, fusion: Fusion, lane_limit: int = ALIGNED) -> None:
        self.fusion = fusion
        self.lane_limit = lane_limit
        self.scans = [func for func in fusion.funcs if isinstance(func, Scan)]  # never beside a reduction
        self.scatters = fusion.scatters
        reductions = [func for func in fusion.funcs if isinstance(func, Reduce)]
        along = [func for func in reductions if fusion.columns.issuperset(func.reduced)] or reductions
        reduced = along[0].reduced if along else ()
        self.columns = self.scans[0].along if self.scans else reduced
        self.rows = tuple(axis for axis in max(map(domain, fusion.funcs), key=len) if axis not in self.columns)
        self.axes = self.rows + self.columns
        self.reductions = [func for func in reductions if func.reduced == self.columns]
        self.crossing = [func for func in reductions if func.reduced != self.columns]  # these fold the rows

    @cached_property
    def accesses(self) -> list[GlobalAccess]:
        loads = [v for v in self.fusion.values if isinstance(v, Load) and v.buffer.memory is Memory.GLOBAL]
        taps = {load: distances for window in windows_of(loads) for load, distances in window.items()}
        found = [GlobalAccess(v.buffer, v.index, v.dtype.size * count(v.leaves), v, None, taps[v]) for v in loads]
        for out in self.fusion.outputs:
            found.append(
                GlobalAccess(out.buffer, out.address, out.buffer.dtype.size * count(out.func.axes), None, out.func)
            )
        return found

    @cached_property
    def heavy(self) -> list[GlobalAccess]:
        """The accesses that decide the speed, largest first."""
        ranked = sorted(self.accesses, key=lambda access: -access.bytes)
        return [access for access in ranked if access.bytes >= HEAVY * ranked[0].bytes]

    @cached_property
    def along_rows(self) -> bool:
        """Whether most of the traffic is contiguous along the columns, so that a row is one stretch of memory."""
        ways = [(access.densest(self.axes), access.bytes) for access in self.heavy]
        across, along = (sum(size for axis, size in ways if axis in axes) for axes in (self.rows, self.columns))
        return across <= along

    @cached_property
    def most_lanes(self) -> int:
        """Of a vector that one instruction can move, for each heavy access."""
        return ALIGNED // max(access.element_bytes for access in self.heavy)

    def lanes(self, axes: Sequence[Var]) -> int:
        """The vector length along `axes`, merged, that takes the fewest memory instructions."""
        moving = [access for access in self.heavy if axes and not access.address.leaves.isdisjoint(axes)]
        if not moving:
            return 1
        limit = min(
            ALIGNED // max(access.element_bytes for access in moving), power_of_two_above(count(axes)), self.lane_limit
        )

        def cost(access: GlobalAccess, lanes: int) -> float:
            width = access.width(axes, lanes)
            is_gappy = access.value is None and width == access.element_bytes and access.leading(axes) is axes[-1]
            return access.bytes / width * (lanes if is_gappy else 1)  # such stores fill only parts of sectors

        return min(powers_of_two(limit), key=lambda lanes: sum(cost(access, lanes) for access in moving))

    def loads_lane_by_lane(self, lanes: int) -> bool:
        """Whether vectors along memory would fetch some tensor an element at a time, with gaps between the threads."""
        axes = self.axes if not self.columns else self.columns if self.along_rows else self.rows
        moving = (each for each in self.accesses if each.value is not None and axes[-1] in each.address.leaves)
        return bool(axes) and any(each.width(axes, lanes) == each.element_bytes for each in moving)

    def can_align(self, axis: Var) -> bool:
        """Whether starting each run along `axis` early would put every access on whole vectors."""
        moving = [access for access in self.accesses if axis in access.address.leaves]
        leads = {(access.address - axis) % self.most_lanes for access in moving}
        is_plain = all(
            stride_of(access.address, axis) is ONE
            and access.buffer.alignment >= ALIGNED
            and not any(isinstance(leaf, Loaded) for leaf in access.address.leaves)
            for access in moving
        )
        return is_plain and len(leads) == 1

    def is_dense(self, access: GlobalAccess, axes: Sequence[Var]) -> bool:
        """Whether an access walks memory in the row-major order of `axes`, from an aligned start."""
        rest = access.address - flatten(axes, [axis.extent for axis in axes])
        aligned = rest.divisor * access.element_bytes % ALIGNED == 0 and access.buffer.alignment >= ALIGNED
        return aligned and rest.leaves.isdisjoint(axes)

    @cached_property
    def cost(self) -> int:
        return cost_of(self.fusion.values)

    @cached_property
    def phases(self) -> dict[Func, int]:
        """How many reductions, one after another, each Func must wait for."""
        phases: dict[Func, int] = {}
        for func in self.fusion.funcs:
            awaited = [phases[value.func] + 1 for value in walk(func.bodies) if isinstance(value, Read)]
            phases[func] = max(awaited, default=0)
        return phases

    @cached_property
    def passes(self) -> list[list[Func]]:
        """The Funcs that span all the axes, by phase. Each entry is one pass over a row."""
        whole = [func for func in self.fusion.funcs if len(domain(func)) == len(self.axes)]
        return [[f for f in whole if self.phases[f] == phase] for phase in sorted({self.phases[f] for f in whole})]

    @property
    def revisits(self) -> bool:
        return len(self.passes) > 1

    @cached_property
    def carried(self) -> list[Value]:
        """The values along a row that one pass computes and a later one needs, users first."""
        seen: set[Value] = set()
        carried: set[Value] = set()
        for funcs in self.passes:
            values = walk((body for func in funcs for body in func.bodies), lambda value: value not in seen)
            for value in values:
                if value in seen and not value.leaves.isdisjoint(self.columns) and _touches_memory(value):
                    carried.add(_unwidened(value))
            seen.update(values)
        return [value for value in reversed(self.fusion.values) if value in carried]


def windows_of(loads: Iterable[Load], across_masks: bool = False) -> list[dict[Load, tuple[int, ...]]]:
    """The sets of loads whose addresses differ only by a constant. Each load has its distances to all of its set."""
    found: dict[object, dict[Load, int]] = {}
    for each in loads:
        shift = each.index.constant_term
        found.setdefault((each.buffer, each.index - shift, None if across_masks else each.mask), {})[each] = shift
    return [
        {each: tuple(n - own for n in window.values()) for each, own in window.items()} for window in found.values()
    ]


def cost_of(values: Iterable[Value]) -> int:
    return sum(OPS[value.op].cost if isinstance(value, Apply) else isinstance(value, Cast) for value in values)


def _unwidened(value: Value) -> Value:
    """A widened value is as cheap to widen again as to keep, and takes more room."""
    return value.source if isinstance(value, Cast) and value.source.dtype.bits < value.dtype.bits else value


def _touches_memory(value: Value) -> bool:
    return any(isinstance(part, Load | Read) for part in walk([value]))
